//! Dense linear algebra on row-major data, with Nx's conventions.
//!
//! faer is generic and slow to build. This crate instantiates it once, behind plain functions.

#![forbid(unsafe_code)]

mod factor;
mod layout;
mod product;
mod spectral;
mod transpose;

use exla_graph::{ElementType, Linalg};
use faer::traits::ComplexField;
use faer::traits::math_utils::nan;
use faer::{MatMut, MatRef, Par};

pub use self::product::{Factor, Split, matmul};
pub use self::transpose::transpose;

/// Runs `op` on one matrix of `F32`, `F64`, `C64` or `C128`, and says whether it found the system
/// singular. A matrix that has no such decomposition gives NaN.
pub fn decompose(
    op: Linalg,
    element: ElementType,
    shape: [usize; 2],
    inputs: &[&[u8]],
    outputs: &mut [&mut [u8]],
    threads: usize,
) -> bool {
    let typed = match element {
        ElementType::F32 => typed::<f32>,
        ElementType::F64 => typed::<f64>,
        ElementType::C64 => typed::<faer::c32>,
        _ => typed::<faer::c64>,
    };
    let mut run = move || typed(op, shape, inputs, outputs, par(threads));
    // Otherwise each of its many parallel steps would wake the threads anew.
    if threads > 1 { spindle::with_lock(threads, run) } else { run() }
}

fn typed<T: Scalar>(
    op: Linalg,
    [m, n]: [usize; 2],
    inputs: &[&[u8]],
    outputs: &mut [&mut [u8]],
    par: Par,
) -> bool {
    let a = MatRef::<T>::from_row_major_slice(bytemuck::cast_slice(inputs[0]), m, n);
    let inner =
        if matches!(op, Linalg::QrComplete | Linalg::SvdFull) { [m, n] } else { [m.min(n); 2] };
    let mut singular = false;
    let found = match (op, &mut *outputs) {
        (Linalg::Cholesky, [l]) => factor::cholesky(a, matrix_mut(l, n, n), par),
        (Linalg::QrReduced | Linalg::QrComplete, [q, r]) => {
            factor::qr(a, matrix_mut(q, m, inner[0]), matrix_mut(r, inner[0], n), par);
            true
        }
        (Linalg::Lu, [p, l, u]) => {
            factor::lu(a, [p, l, u].map(|out| matrix_mut(out, n, n)), par);
            true
        }
        (Linalg::Solve, [x]) => {
            let b: &[T] = bytemuck::cast_slice(inputs[1]);
            let b = MatRef::from_row_major_slice(b, n, b.len() / n);
            singular = factor::solve(a, b, matrix_mut(x, n, b.ncols()), par);
            true
        }
        (Linalg::Determinant, [out]) => {
            bytemuck::cast_slice_mut(out)[0] = factor::determinant(a, par);
            true
        }
        (Linalg::Eigh, [values, vectors]) => {
            spectral::eigh(a, bytemuck::cast_slice_mut(values), matrix_mut(vectors, n, n), par)
        }
        (Linalg::SvdThin | Linalg::SvdFull, [u, s, vh]) => {
            let (u, vh) = (matrix_mut(u, m, inner[0]), matrix_mut(vh, inner[1], n));
            spectral::svd(a, u, bytemuck::cast_slice_mut(s), vh, par)
        }
        _ => unreachable!("the results were inferred from the op"),
    };
    if !found {
        outputs.iter_mut().for_each(|out| bytemuck::cast_slice_mut(out).fill(nan::<T>()));
    }
    singular
}

pub(crate) trait Scalar: ComplexField + bytemuck::Pod {}
impl<T: ComplexField + bytemuck::Pod> Scalar for T {}

fn par(threads: usize) -> Par {
    if threads > 1 { Par::rayon(threads) } else { Par::Seq }
}

fn matrix_mut<T: Scalar>(bytes: &mut [u8], rows: usize, columns: usize) -> MatMut<'_, T> {
    MatMut::from_row_major_slice_mut(bytemuck::cast_slice_mut(bytes), rows, columns)
}

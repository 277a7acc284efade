//! Dense linear algebra on row-major data, with Nx's conventions.
//!
//! faer is generic and slow to build. This crate instantiates it once, behind plain functions.

#![forbid(unsafe_code)]

mod factor;
mod layout;
mod spectral;

use exla_graph::{ElementType, Linalg};
use faer::traits::ComplexField;
use faer::traits::math_utils::{nan, one};
use faer::{Accum, MatMut, MatRef, Par};

/// The strides, in elements, of a matrix's rows and columns.
pub type Strides = [usize; 2];

/// Writes the `rows` by `columns` product of two matrices of `F32` or `F64`. Each must be dense,
/// in either row-major or column-major order.
pub fn matmul(
    element: ElementType,
    [rows, depth, columns]: [usize; 3],
    factors: [(&[u8], Strides); 2],
    out: &mut [u8],
    threads: usize,
) {
    fn typed<T: Scalar>(
        [m, k, n]: [usize; 3],
        [a, b]: [(&[u8], Strides); 2],
        out: &mut [u8],
        par: Par,
    ) {
        fn view<T: Scalar>(
            (bytes, strides): (&[u8], Strides),
            rows: usize,
            columns: usize,
        ) -> MatRef<'_, T> {
            let data = bytemuck::cast_slice(bytes);
            if strides == [columns, 1] {
                MatRef::from_row_major_slice(data, rows, columns)
            } else {
                MatRef::from_column_major_slice(data, rows, columns)
            }
        }
        // faer is fastest with a column-major result, so this makes the transposed product.
        let out = matrix_mut::<T>(out, m, n).transpose_mut();
        let (a, b) = (view::<T>(a, m, k).transpose(), view::<T>(b, k, n).transpose());
        faer::linalg::matmul::matmul(out, Accum::Replace, b, a, one::<T>(), par);
    }
    match element {
        ElementType::F32 => typed::<f32>([rows, depth, columns], factors, out, par(threads)),
        _ => typed::<f64>([rows, depth, columns], factors, out, par(threads)),
    }
}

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
    typed(op, shape, inputs, outputs, par(threads))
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

//! Dense linear algebra on row-major data, with Nx's conventions.
//!
//! faer is generic and slow to build. This crate instantiates it once, behind plain functions,
//! and depends on none of our other crates, so that a change to them does not rebuild it.

#![forbid(unsafe_code)]

mod cholesky;
mod layout;
mod lu;
mod qr;
mod scalar;
mod small;
mod spectral;
mod sums;
mod transpose;
mod triangular;

use faer::traits::math_utils::nan;
use faer::{MatMut, MatRef, Par};

use self::scalar::Scalar;
pub use self::transpose::transpose;
pub use self::triangular::{Triangular, triangular_solve};

/// The types that are computed in. A complex type's number counts the bits of both parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    F32,
    F64,
    C64,
    C128,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decomposition {
    Cholesky,
    QrReduced,
    QrComplete,
    Eigh,
    SvdThin,
    SvdFull,
    Lu,
    Solve,
    Determinant,
}

/// A row-major matrix to decompose.
#[derive(Clone, Copy, Debug)]
pub struct Matrix {
    pub element: Element,
    pub rows: usize,
    pub columns: usize,
    /// The machine epsilon of the type that its entries were rounded to, which may be narrower than
    /// `element`. It decides what counts as rank-deficient.
    pub epsilon: f64,
}

/// Runs `op` on one matrix, and says whether it found the system singular. A matrix that has no
/// such decomposition gives NaN.
pub fn decompose(
    op: Decomposition,
    matrix: Matrix,
    inputs: &[&[u8]],
    outputs: &mut [&mut [u8]],
    threads: usize,
) -> bool {
    let typed = match matrix.element {
        Element::F32 => typed::<f32>,
        Element::F64 => typed::<f64>,
        Element::C64 => typed::<faer::c32>,
        Element::C128 => typed::<faer::c64>,
    };
    with_threads(threads, |par| typed(op, matrix, inputs, outputs, par))
}

fn typed<T: Scalar>(
    op: Decomposition,
    Matrix { rows: m, columns: n, epsilon, .. }: Matrix,
    inputs: &[&[u8]],
    outputs: &mut [&mut [u8]],
    par: Par,
) -> bool {
    let a = MatRef::<T>::from_row_major_slice(bytemuck::cast_slice(inputs[0]), m, n);
    let inner = if matches!(op, Decomposition::QrComplete | Decomposition::SvdFull) {
        [m, n]
    } else {
        [m.min(n); 2]
    };
    let mut singular = false;
    let found = match (op, &mut *outputs) {
        (Decomposition::Cholesky, [l]) => cholesky::cholesky(a, matrix_mut(l, n, n), epsilon, par),
        (Decomposition::QrReduced | Decomposition::QrComplete, [q, r]) => {
            qr::qr(a, matrix_mut(q, m, inner[0]), matrix_mut(r, inner[0], n), par)
        }
        (Decomposition::Lu, [p, l, u]) => {
            lu::lu(a, [p, l, u].map(|out| matrix_mut(out, n, n)), par);
            true
        }
        (Decomposition::Solve, [x]) => {
            let b: &[T] = bytemuck::cast_slice(inputs[1]);
            let b = MatRef::from_row_major_slice(b, n, b.len() / n);
            singular = lu::solve(a, b, matrix_mut(x, n, b.ncols()), par);
            true
        }
        (Decomposition::Determinant, [out]) => {
            bytemuck::cast_slice_mut(out)[0] = lu::determinant(a, par);
            true
        }
        (Decomposition::Eigh, [values, vectors]) => {
            spectral::eigh(a, bytemuck::cast_slice_mut(values), matrix_mut(vectors, n, n), par)
        }
        (Decomposition::SvdThin | Decomposition::SvdFull, [u, s, vh]) => {
            let (u, vh) = (matrix_mut(u, m, inner[0]), matrix_mut(vh, inner[1], n));
            // Nx's `pinv` inverts every value of the thin form that is not all but zero.
            let thin = op == Decomposition::SvdThin;
            let noise = if thin { spectral::noise::<T>(m.min(n), epsilon) } else { 0.0 };
            spectral::svd(a, u, bytemuck::cast_slice_mut(s), vh, noise, par)
        }
        _ => unreachable!("the results were inferred from the op"),
    };
    if !found {
        outputs.iter_mut().for_each(|out| bytemuck::cast_slice_mut(out).fill(nan::<T>()));
    }
    singular
}

/// Holds the threads for all of `run`, or each of its many parallel steps would wake them anew.
fn with_threads<R: Send>(threads: usize, run: impl FnOnce(Par) -> R + Send) -> R {
    match threads {
        0 | 1 => run(Par::Seq),
        _ => spindle::with_lock(threads, || run(Par::rayon(threads))),
    }
}

fn matrix_mut<T: Scalar>(bytes: &mut [u8], rows: usize, columns: usize) -> MatMut<'_, T> {
    MatMut::from_row_major_slice_mut(bytemuck::cast_slice_mut(bytes), rows, columns)
}

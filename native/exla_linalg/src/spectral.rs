//! Eigenvalues and singular values.

use std::cmp::Ordering;

use faer::diag::Diag;
use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::matmul::matmul;
use faer::linalg::{evd, svd};
use faer::traits::math_utils::{abs, eps, from_f64, is_finite, mul, mul_real, one, real, recip};
use faer::{Accum, Auto, Mat, MatMut, MatRef, Par};

use crate::Scalar;
use crate::layout::{store_columns, working_copy};

/// From this side on, dividing and conquering beats the QR iteration. faer would wait until 128.
const DIVIDE_FROM: usize = 24;

/// Reads only the lower triangle. The eigenvalues come largest in magnitude first.
pub fn eigh<T: Scalar>(
    a: MatRef<'_, T>,
    values: &mut [T],
    vectors: MatMut<'_, T>,
    par: Par,
) -> bool {
    let (n, mut a) = (a.nrows(), working_copy(a));
    if !a.is_all_finite() {
        return false;
    }
    // faer's tolerances are right only for a norm near 1.
    let scale = normalizer(a.norm_l2());
    (0..n).for_each(|j| a.col_as_slice_mut(j).iter_mut().for_each(|x| *x = mul_real(x, &scale)));

    let tuning =
        evd::SelfAdjointEvdParams { recursion_threshold: DIVIDE_FROM, ..Auto::<T>::auto() }.into();
    let (mut s, mut u) = (Diag::<T>::zeros(n), Mat::<T>::zeros(n, n));
    let mut scratch = MemBuffer::new(evd::self_adjoint_evd_scratch::<T>(
        n,
        evd::ComputeEigenvectors::Yes,
        par,
        tuning,
    ));
    let stack = MemStack::new(&mut scratch);
    let found = evd::self_adjoint_evd(a.as_ref(), s.as_mut(), Some(u.as_mut()), par, stack, tuning);

    let order = largest_first(&s);
    values.iter_mut().zip(&order).for_each(|(value, &i)| *value = mul_real(&s[i], &recip(&scale)));
    store_columns(vectors, |j| u.col_as_slice(order[j]));
    found.is_ok()
}

/// A power of two that brings `norm` near 1, as far as one that `f32` can invert does.
fn normalizer<R: faer::traits::RealField>(norm: R) -> R {
    let (two, half, mut scale) = (from_f64::<R>(2.0), from_f64::<R>(0.5), one::<R>());
    for _ in 0..120 {
        match mul(&norm, &scale) {
            scaled if scaled > two => scale = mul(&scale, &half),
            scaled if scaled < half => scale = mul(&scale, &two),
            _ => break,
        }
    }
    scale
}

pub fn svd<T: Scalar>(
    a: MatRef<'_, T>,
    u_out: MatMut<'_, T>,
    values: &mut [T],
    mut vh: MatMut<'_, T>,
    par: Par,
) -> bool {
    let (a, widths) = (working_copy(a), [u_out.ncols(), vh.nrows()]);
    if !a.is_all_finite() {
        return false;
    }
    // faer's way of dividing loses most digits on some clusters of values. Its iteration does not.
    let divided = (values.len() >= DIVIDE_FROM)
        .then(|| Svd::new(a.as_ref(), widths, DIVIDE_FROM, par))
        .flatten();
    let accurate = divided.filter(|svd| svd.reproduces(a.as_ref()));
    let Some(Svd { u, s, v }) = accurate.or_else(|| Svd::new(a.as_ref(), widths, 1 << 30, par))
    else {
        return false;
    };

    // Dividing also leaves the values of a rank-deficient matrix out of order.
    let order = largest_first(&s);
    let source = |j: usize| order.get(j).copied().unwrap_or(j);
    values.iter_mut().zip(&order).for_each(|(value, &i)| *value = s[i]);
    store_columns(u_out, |j| u.col_as_slice(source(j)));
    (0..vh.nrows()).for_each(|i| vh.as_mut().row_mut(i).copy_from(v.col(source(i)).adjoint()));
    true
}

struct Svd<T> {
    u: Mat<T>,
    s: Diag<T>,
    v: Mat<T>,
}

impl<T: Scalar> Svd<T> {
    /// `widths` are those of U and V.
    fn new(
        a: MatRef<'_, T>,
        widths: [usize; 2],
        recursion_threshold: usize,
        par: Par,
    ) -> Option<Self> {
        let ((m, n), tuning) =
            (a.shape(), svd::SvdParams { recursion_threshold, ..Auto::<T>::auto() }.into());
        let (mut u, mut s, mut v) =
            (Mat::zeros(m, widths[0]), Diag::zeros(m.min(n)), Mat::zeros(n, widths[1]));
        let extent = |x: &Mat<T>| match x.nrows() == x.ncols() {
            true => svd::ComputeSvdVectors::Full,
            false => svd::ComputeSvdVectors::Thin,
        };
        let mut scratch =
            MemBuffer::new(svd::svd_scratch::<T>(m, n, extent(&u), extent(&v), par, tuning));
        let stack = MemStack::new(&mut scratch);
        svd::svd(a, s.as_mut(), Some(u.as_mut()), Some(v.as_mut()), par, stack, tuning).ok()?;
        Some(Self { u, s, v })
    }

    /// Whether the factors do to a vector with no pattern what `a` does, within rounding.
    fn reproduces(&self, a: MatRef<'_, T>) -> bool {
        let ((m, n), rank) = (a.shape(), self.s.dim());
        let x = Mat::from_fn(n, 1, |i, _| from_f64::<T>(((i * i + 1) as f64).sin()));
        let (mut inner, mut error) = (Mat::<T>::zeros(rank, 1), Mat::<T>::zeros(m, 1));
        matmul(&mut inner, Accum::Replace, self.v.subcols(0, rank).adjoint(), &x, one(), Par::Seq);
        (0..rank).for_each(|i| inner[(i, 0)] = mul(&inner[(i, 0)], &self.s[i]));
        matmul(&mut error, Accum::Replace, self.u.subcols(0, rank), &inner, one(), Par::Seq);
        matmul(&mut error, Accum::Add, a, &x, from_f64(-1.0), Par::Seq);
        let roundings = from_f64::<T::Real>(64.0 + 8.0 * (m.max(n) as f64).sqrt());
        error.norm_l2() <= mul(&mul(&roundings, &eps()), &a.norm_l2())
    }
}

/// Positions by falling magnitude. Among equals, a positive value comes first.
fn largest_first<T: Scalar>(values: &Diag<T>) -> Vec<usize> {
    let key = |i: usize| (abs(&values[i]), real(&values[i]));
    let mut order: Vec<_> = (0..values.dim()).collect();
    if order.iter().all(|&i| is_finite(&values[i])) {
        order.sort_by(|&i, &j| key(j).partial_cmp(&key(i)).unwrap_or(Ordering::Equal));
    }
    order
}

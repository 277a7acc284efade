//! Eigenvalues and singular values.

use faer::diag::Diag;
use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::{evd, svd};
use faer::traits::math_utils::abs;
use faer::{Mat, MatMut, MatRef, Par};

use crate::Scalar;
use crate::layout::{store, store_columns, working_copy};

/// Reads only the lower triangle. The eigenvalues come largest in magnitude first.
pub fn eigh<T: Scalar>(
    a: MatRef<'_, T>,
    values: &mut [T],
    vectors: MatMut<'_, T>,
    par: Par,
) -> bool {
    let n = a.nrows();
    let (a, mut s, mut u) = (working_copy(a), Diag::<T>::zeros(n), Mat::<T>::zeros(n, n));
    let needed = evd::self_adjoint_evd_scratch::<T>(
        n,
        evd::ComputeEigenvectors::Yes,
        par,
        Default::default(),
    );
    let mut scratch = MemBuffer::new(needed);
    let stack = MemStack::new(&mut scratch);
    if !a.is_all_finite()
        || evd::self_adjoint_evd(
            a.as_ref(),
            s.as_mut(),
            Some(u.as_mut()),
            par,
            stack,
            Default::default(),
        )
        .is_err()
    {
        return false;
    }
    // The values are ascending, so the largest magnitude left is always at one end.
    let (mut low, mut high, mut order) = (0, n, Vec::with_capacity(n));
    while low < high {
        if abs(&s[low]) > abs(&s[high - 1]) {
            order.push(low);
            low += 1;
        } else {
            high -= 1;
            order.push(high);
        }
    }
    values.iter_mut().zip(&order).for_each(|(value, &i)| *value = s[i]);
    store_columns(vectors, |j| u.col_as_slice(order[j]));
    true
}

pub fn svd<T: Scalar>(
    a: MatRef<'_, T>,
    u_out: MatMut<'_, T>,
    values: &mut [T],
    mut vh: MatMut<'_, T>,
    par: Par,
) -> bool {
    let (m, n) = a.shape();
    let (a, mut s) = (working_copy(a), Diag::<T>::zeros(values.len()));
    let (mut u, mut v) = (Mat::<T>::zeros(m, u_out.ncols()), Mat::<T>::zeros(n, vh.nrows()));
    let extent = |x: &Mat<T>| match x.nrows() == x.ncols() {
        true => svd::ComputeSvdVectors::Full,
        false => svd::ComputeSvdVectors::Thin,
    };
    let mut scratch = MemBuffer::new(svd::svd_scratch::<T>(
        m,
        n,
        extent(&u),
        extent(&v),
        par,
        Default::default(),
    ));
    let stack = MemStack::new(&mut scratch);
    if !a.is_all_finite()
        || svd::svd(
            a.as_ref(),
            s.as_mut(),
            Some(u.as_mut()),
            Some(v.as_mut()),
            par,
            stack,
            Default::default(),
        )
        .is_err()
    {
        return false;
    }
    values.iter_mut().enumerate().for_each(|(i, value)| *value = s[i]);
    store(u_out, u.as_ref());
    vh.copy_from(v.adjoint());
    true
}

//! LU, and what follows from it.

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::lu::partial_pivoting::factor as plu;
use faer::linalg::triangular_solve;
use faer::traits::math_utils::{mul, one, recip, sub, zero};
use faer::{Auto, Mat, MatMut, MatRef, Par, c64};

use crate::Scalar;
use crate::layout::{row, store, working_copy};
use crate::scalar::exponent;
use crate::small;

fn column_major<T: Scalar>(a: MatRef<'_, T>) -> Mat<T> {
    if a.col_stride() == 1 { working_copy(a) } else { a.to_owned() }
}

struct Lu<T> {
    packed: Mat<T>,
    /// Row `i` of the factors is row `order[i]` of the matrix.
    order: Vec<usize>,
    swaps: usize,
}

impl<T: Scalar> Lu<T> {
    fn new(a: MatRef<'_, T>, par: Par) -> Self {
        let n = a.nrows();
        let (mut packed, mut order, mut inverse) =
            (column_major(a), vec![0usize; n], vec![0usize; n]);
        let mut scratch =
            MemBuffer::new(plu::lu_in_place_scratch::<usize, T>(n, n, par, Default::default()));
        let stack = MemStack::new(&mut scratch);
        let (info, _) = plu::lu_in_place(
            packed.as_mut(),
            &mut order,
            &mut inverse,
            par,
            stack,
            plu::PartialPivLuParams { recursion_threshold: 8, ..Auto::<T>::auto() }.into(),
        );
        let lu = Self { swaps: info.transposition_count, packed, order };
        let tiny_pivot = (0..n).any(|i| lu.packed[(i, i)].is_tiny());
        if tiny_pivot { Self::of_singular(a) } else { lu }
    }

    fn is_singular(&self) -> bool {
        (0..self.order.len()).any(|i| self.packed[(i, i)] == zero())
    }

    /// Plain elimination that copes with zero and subnormal pivots, whose reciprocals faer takes.
    fn of_singular(a: MatRef<'_, T>) -> Self {
        let n = a.nrows();
        let mut lu = Self { packed: column_major(a), order: (0..n).collect(), swaps: 0 };
        for k in 0..n {
            let size = |i: usize| lu.packed[(i, k)].widen().norm();
            let pivot = (k..n).fold(k, |best, i| if size(i) > size(best) { i } else { best });
            if pivot != k {
                faer::perm::swap_rows_idx(lu.packed.as_mut(), k, pivot);
                lu.order.swap(k, pivot);
                lu.swaps += 1;
            }
            if lu.packed[(k, k)] == zero() {
                continue;
            }
            let shift = -exponent(lu.packed[(k, k)].extent());
            let scale = recip(&lu.packed[(k, k)].shifted(shift));
            for x in &mut lu.packed.col_as_slice_mut(k)[k + 1..] {
                *x = mul(&x.shifted(shift), &scale);
            }
            let multipliers = lu.packed.col_as_slice(k)[k + 1..].to_vec();
            for j in k + 1..n {
                let (above, below) = lu.packed.col_as_slice_mut(j).split_at_mut(k + 1);
                below
                    .iter_mut()
                    .zip(&multipliers)
                    .for_each(|(x, l)| *x = sub(x, &mul(l, &above[k])));
            }
        }
        lu
    }
}

/// Gives P, L and U, whose product is the matrix.
pub fn lu<T: Scalar>(a: MatRef<'_, T>, [mut p, mut l, mut u]: [MatMut<'_, T>; 3], par: Par) {
    let Lu { packed, order, .. } = Lu::new(a, par);
    store(u.as_mut(), packed.as_ref());
    for (i, &source) in order.iter().enumerate() {
        let (l, u, p) = (row(l.as_mut(), i), row(u.as_mut(), i), row(p.as_mut(), source));
        l[..i].copy_from_slice(&u[..i]);
        l[i..].fill(zero());
        u[..i].fill(zero());
        p.fill(zero());
        (l[i], p[i]) = (one(), one());
    }
}

/// Returns whether the matrix is singular, in which case the solution is not finite.
pub fn solve<T: Scalar>(
    a: MatRef<'_, T>,
    b: MatRef<'_, T>,
    mut out: MatMut<'_, T>,
    par: Par,
) -> bool {
    if b.ncols() <= 2 * a.nrows() && small::solve(a, b, out.as_mut()).is_some() {
        return false;
    }
    let lu = Lu::new(a, par);
    for (i, &source) in lu.order.iter().enumerate() {
        out.as_mut().row_mut(i).copy_from(b.row(source));
    }
    triangular_solve::solve_unit_lower_triangular_in_place(lu.packed.as_ref(), out.as_mut(), par);
    triangular_solve::solve_upper_triangular_in_place(lu.packed.as_ref(), out, par);
    lu.is_singular()
}

pub fn determinant<T: Scalar>(a: MatRef<'_, T>, par: Par) -> T {
    let minor = |i: usize, j: usize, k: usize| {
        sub(&mul(&a[(i, j)], &a[(i + 1, k)]), &mul(&a[(i, k)], &a[(i + 1, j)]))
    };
    // With no division, these are exact on small integers, as they are in Nx.
    match a.nrows() {
        2 => return minor(0, 0, 1),
        3 => {
            let term = |j, k, l| mul(&a[(0, j)], &minor(1, k, l));
            return sub(&term(0, 1, 2), &sub(&term(1, 0, 2), &term(2, 0, 1)));
        }
        _ => {}
    }
    let product = |pivots: &[T], swaps| signed_product(pivots.iter().copied(), swaps);
    if let Some(determinant) = small::pivots(a.transpose(), product) {
        return determinant;
    }
    // The transpose has the same determinant, and is already column-major.
    let lu = Lu::new(a.transpose(), par);
    if lu.is_singular() {
        return zero();
    }
    signed_product((0..a.nrows()).map(|i| lu.packed[(i, i)]), lu.swaps)
}

fn signed_product<T: Scalar>(pivots: impl Iterator<Item = T>, swaps: usize) -> T {
    // The exponent is kept apart, since a part of the product may be out of range when all is not.
    let (mut product, mut shift) = (c64::from(if swaps % 2 == 1 { -1.0 } else { 1.0 }), 0i32);
    let mut tamed = |x: c64| {
        let own = if (1e-100..1e100).contains(&x.extent()) { 0 } else { exponent(x.extent()) };
        shift = shift.saturating_add(own);
        if own == 0 { x } else { x.shifted(-own) }
    };
    for pivot in pivots {
        let pivot = tamed(pivot.widen());
        product = tamed(if T::IS_REAL { (product.re * pivot.re).into() } else { product * pivot });
    }
    T::narrow(product.shifted(shift.clamp(-2000, 2000)))
}

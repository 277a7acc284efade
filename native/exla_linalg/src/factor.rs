//! Cholesky, QR and LU, and what follows from LU.

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::llt::factor as llt;
use faer::linalg::lu::partial_pivoting::factor as plu;
use faer::linalg::qr::no_pivoting::factor as qr;
use faer::linalg::{householder, triangular_solve};
use faer::traits::math_utils::{abs, conj, is_finite, mul, neg, one, real, recip, sub, zero};
use faer::{Conj, Mat, MatMut, MatRef, Par};

use crate::{Scalar, fill, working_copy};

/// Reads only the lower triangle. Fails unless the matrix is positive definite.
pub fn cholesky<T: Scalar>(a: MatRef<'_, T>, out: MatMut<'_, T>, par: Par) -> bool {
    let mut l = working_copy(a);
    let mut scratch =
        MemBuffer::new(llt::cholesky_in_place_scratch::<T>(a.nrows(), par, Default::default()));
    let stack = MemStack::new(&mut scratch);
    let found =
        llt::cholesky_in_place(l.as_mut(), Default::default(), par, stack, Default::default());
    fill(out, |i, j| if j <= i { l[(i, j)] } else { zero() });
    found.is_ok()
}

pub fn qr<T: Scalar>(a: MatRef<'_, T>, q_out: MatMut<'_, T>, r_out: MatMut<'_, T>, par: Par) {
    let ((m, n), width) = (a.shape(), q_out.ncols());
    let (size, block) = (m.min(n), qr::recommended_block_size::<T>(m, n));
    let (mut packed, mut factors) = (working_copy(a), Mat::<T>::zeros(block, size));
    let applying = householder::apply_block_householder_sequence_on_the_left_in_place_scratch::<T>(
        m, block, width,
    );
    let mut scratch = MemBuffer::new(
        qr::qr_in_place_scratch::<T>(m, n, block, par, Default::default()).or(applying),
    );
    let stack = MemStack::new(&mut scratch);
    qr::qr_in_place(packed.as_mut(), factors.as_mut(), par, stack, Default::default());

    // Applied last to first, each block of reflections changes only the trailing part of Q.
    let mut q = Mat::<T>::identity(m, width);
    for start in (0..size).step_by(block).rev() {
        let count = block.min(size - start);
        householder::apply_block_householder_on_the_left_in_place_with_conj(
            packed.submatrix(start, start, m - start, count),
            factors.submatrix(0, start, count, count),
            Conj::No,
            q.submatrix_mut(start, start, m - start, width - start),
            par,
            stack,
        );
    }

    // Each of Nx's real reflections leaves a positive diagonal. The last column keeps det(Q).
    let reflected = |i: usize| is_finite(&factors[(i % block, i)]);
    let mut flips: Vec<_> = (0..m)
        .map(|i| T::IS_REAL && i < size && reflected(i) && real(&packed[(i, i)]) < zero())
        .collect();
    flips[m - 1] ^= flips.iter().filter(|&&flip| flip).count() % 2 == 1;
    let signed = |flip: bool, value: T| if flip { sub(&zero::<T>(), &value) } else { value };
    fill(q_out, |i, j| signed(flips[j], q[(i, j)]));
    fill(r_out, |i, j| if i <= j { signed(flips[i], packed[(i, j)]) } else { zero() });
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
            (working_copy(a), vec![0usize; n], vec![0usize; n]);
        let mut scratch =
            MemBuffer::new(plu::lu_in_place_scratch::<usize, T>(n, n, par, Default::default()));
        let stack = MemStack::new(&mut scratch);
        let (info, _) = plu::lu_in_place(
            packed.as_mut(),
            &mut order,
            &mut inverse,
            par,
            stack,
            Default::default(),
        );
        let lu = Self { swaps: info.transposition_count, packed, order };
        if lu.is_singular() { Self::of_singular(a) } else { lu }
    }

    fn is_singular(&self) -> bool {
        (0..self.order.len()).any(|i| self.packed[(i, i)] == zero())
    }

    /// Plain elimination that steps over a zero pivot, which faer divides by.
    fn of_singular(a: MatRef<'_, T>) -> Self {
        let n = a.nrows();
        let mut lu = Self { packed: working_copy(a), order: (0..n).collect(), swaps: 0 };
        for k in 0..n {
            let size = |i: usize| abs(&lu.packed[(i, k)]);
            let pivot = (k..n).fold(k, |best, i| if size(i) > size(best) { i } else { best });
            if pivot != k {
                faer::perm::swap_rows_idx(lu.packed.as_mut(), k, pivot);
                lu.order.swap(k, pivot);
                lu.swaps += 1;
            }
            if lu.packed[(k, k)] == zero() {
                continue;
            }
            let scale = recip(&lu.packed[(k, k)]);
            lu.packed.col_as_slice_mut(k)[k + 1..].iter_mut().for_each(|x| *x = mul(x, &scale));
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
pub fn lu<T: Scalar>(a: MatRef<'_, T>, [p, l, u]: [MatMut<'_, T>; 3], par: Par) {
    let Lu { packed, order, .. } = Lu::new(a, par);
    let unit = |set: bool| if set { one() } else { zero() };
    fill(p, |i, j| unit(order[j] == i));
    fill(l, |i, j| if j < i { packed[(i, j)] } else { unit(i == j) });
    fill(u, |i, j| if i <= j { packed[(i, j)] } else { zero() });
}

/// Returns whether the matrix is singular, in which case the solution is not finite.
pub fn solve<T: Scalar>(a: MatRef<'_, T>, b: MatRef<'_, T>, out: MatMut<'_, T>, par: Par) -> bool {
    let lu = Lu::new(a, par);
    let mut x = Mat::zeros(b.nrows(), b.ncols());
    fill(x.as_mut(), |i, j| b[(lu.order[i], j)]);
    triangular_solve::solve_unit_lower_triangular_in_place(lu.packed.as_ref(), x.as_mut(), par);
    triangular_solve::solve_upper_triangular_in_place(lu.packed.as_ref(), x.as_mut(), par);
    fill(out, |i, j| x[(i, j)]);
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
    let lu = Lu::new(a, par);
    if lu.is_singular() {
        return zero();
    }
    let sign = if lu.swaps % 2 == 1 { neg(&one::<T>()) } else { one() };
    (0..a.nrows()).fold(sign, |product, i| mul(&product, &lu.packed[(i, i)]))
}

/// The conjugate transpose of `source`, written to `out`.
pub fn write_adjoint<T: Scalar>(out: MatMut<'_, T>, source: MatRef<'_, T>) {
    fill(out, |i, j| conj(&source[(j, i)]));
}

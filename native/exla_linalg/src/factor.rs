//! Cholesky, QR and LU, and what follows from LU.

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::llt::factor as llt;
use faer::linalg::lu::partial_pivoting::factor as plu;
use faer::linalg::qr::no_pivoting::factor as qr;
use faer::linalg::{householder, triangular_solve};
use faer::traits::math_utils::{abs, is_finite, mul, neg, one, real, recip, sub, zero};
use faer::{Auto, Conj, Mat, MatMut, MatRef, Par};

use crate::Scalar;
use crate::layout::{keep_lower, row, store, working_copy};

/// Reads only the lower triangle. Fails unless the matrix is positive definite.
pub fn cholesky<T: Scalar>(a: MatRef<'_, T>, mut out: MatMut<'_, T>, par: Par) -> bool {
    let mut factor = working_copy(a);
    let tuning = llt::LltParams { block_size: 64, ..Auto::<T>::auto() }.into();
    let mut scratch = MemBuffer::new(llt::cholesky_in_place_scratch::<T>(a.nrows(), par, tuning));
    let stack = MemStack::new(&mut scratch);
    let found = llt::cholesky_in_place(factor.as_mut(), Default::default(), par, stack, tuning);
    store(out.as_mut(), factor.as_ref());
    keep_lower(out);
    found.is_ok()
}

pub fn qr<T: Scalar>(a: MatRef<'_, T>, q_out: MatMut<'_, T>, mut r_out: MatMut<'_, T>, par: Par) {
    let ((m, n), width) = (a.shape(), q_out.ncols());
    let size = m.min(n);
    // Threads gain from larger blocks than faer recommends.
    let block = (par.degree().min(2) * qr::recommended_block_size::<T>(m, n)).min(size);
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
    let negate = |values: &mut [T]| values.iter_mut().for_each(|x| *x = sub(&zero::<T>(), x));
    (0..width).filter(|&j| flips[j]).for_each(|j| negate(q.col_as_slice_mut(j)));
    store(q_out, q.as_ref());
    store(r_out.as_mut(), packed.as_ref());
    for (i, &flip) in flips.iter().enumerate().take(width) {
        let (below, rest) = row(r_out.as_mut(), i).split_at_mut(i.min(n));
        below.fill(zero());
        if flip {
            negate(rest);
        }
    }
}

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
        if lu.is_singular() { Self::of_singular(a) } else { lu }
    }

    fn is_singular(&self) -> bool {
        (0..self.order.len()).any(|i| self.packed[(i, i)] == zero())
    }

    /// Plain elimination that steps over a zero pivot, which faer divides by.
    fn of_singular(a: MatRef<'_, T>) -> Self {
        let n = a.nrows();
        let mut lu = Self { packed: column_major(a), order: (0..n).collect(), swaps: 0 };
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
    // The transpose has the same determinant, and is already column-major.
    let lu = Lu::new(a.transpose(), par);
    if lu.is_singular() {
        return zero();
    }
    let sign = if lu.swaps % 2 == 1 { neg(&one::<T>()) } else { one() };
    (0..a.nrows()).fold(sign, |product, i| mul(&product, &lu.packed[(i, i)]))
}

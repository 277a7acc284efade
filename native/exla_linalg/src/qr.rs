//! QR by Householder reflections.
//!
//! faer's own drops any column whose remainder is below `16 · rows · ε` of its norm, which is most
//! of a tall `f32` matrix. Ours also chooses each reflection as Nx does, so the factors are Nx's.

use faer::linalg::matmul::matmul;
use faer::linalg::triangular_solve::solve_unit_lower_triangular_in_place_with_conj as solve_lower;
use faer::linalg::triangular_solve::solve_unit_upper_triangular_in_place_with_conj as solve_upper;
use faer::traits::math_utils::{from_f64, zero};
use faer::{Accum, Conj, Mat, MatMut, MatRef, Par};

use crate::Scalar;
use crate::layout::{store, working_copy};
use crate::scalar::entries;
use crate::scalar::{exponent, phase, scale};
use crate::sums::{dot, dots, squared_norm, subtract};

/// Up to this many columns are reflected one by one.
const NARROW: usize = 8;
/// The fewest entries that are worth updating with several threads.
const PARALLEL_FROM: usize = 1 << 15;

/// Fails unless the matrix is finite.
pub fn qr<T: Scalar>(a: MatRef<'_, T>, q: MatMut<'_, T>, mut r: MatMut<'_, T>, par: Par) -> bool {
    let Some(factors) = Qr::new(working_copy(a), par) else { return false };
    store(q, factors.q(r.nrows(), par).as_ref());
    let (top, mut rest) = r.as_mut().split_at_row_mut(factors.r.nrows());
    store(top, factors.r.as_ref());
    rest.fill(zero());
    true
}

pub struct Qr<T> {
    /// Q is the product of `I - v vᴴ` for the leading columns `v` of this.
    vectors: Mat<T>,
    /// For each block `V` of those columns, `Vᴴ V` above the diagonal.
    overlaps: Mat<T>,
    /// R, without the rows of zeros that a tall matrix gives.
    pub r: Mat<T>,
}

impl<T: Scalar> Qr<T> {
    pub fn new(mut a: Mat<T>, par: Par) -> Option<Self> {
        let (m, n) = a.shape();
        let shifts = (0..n).map(|j| tame(a.col_as_slice_mut(j))).collect::<Option<Vec<_>>>()?;
        let size = m.min(n);
        let block = match size {
            0..=96 => NARROW,
            97..=512 => 32,
            _ => 64,
        };
        let (mut overlaps, mut r) = (Mat::zeros(block.min(size), size), Mat::zeros(size, n));
        for start in (0..size).step_by(block) {
            let count = block.min(size - start);
            let (mut panel, rest) = a.get_mut(start.., start..).split_at_col_mut(count);
            let mut overlaps = overlaps.submatrix_mut(0, start, count, count);
            let corner = r.submatrix_mut(start, start, count, count);
            factor(panel.as_mut(), overlaps.as_mut(), corner, m == n, par);
            reflect(panel.as_ref(), overlaps.as_ref(), Order::Forwards, rest, par);
            let rows = start..start + count;
            r.get_mut(rows.clone(), rows.end..).copy_from(a.get(rows.clone(), rows.end..));
        }
        for (j, &shift) in shifts.iter().enumerate().filter(|(_, shift)| **shift != 0) {
            r.col_as_slice_mut(j).iter_mut().for_each(|x| *x = x.shifted(shift));
        }
        Some(Self { vectors: a, overlaps, r })
    }

    /// The first `width` columns of Q.
    pub fn q(&self, width: usize, par: Par) -> Mat<T> {
        let mut q = Mat::identity(self.vectors.nrows(), width);
        // Applied last to first, each block changes only the trailing part of the identity.
        for (start, vectors, overlaps) in self.blocks().rev() {
            reflect(vectors, overlaps, Order::Backwards, q.get_mut(start.., start..), par);
        }
        q
    }

    /// Multiplies `target` by Q, from the left.
    pub fn apply(&self, target: &mut Mat<T>, par: Par) {
        for (start, vectors, overlaps) in self.blocks().rev() {
            reflect(vectors, overlaps, Order::Backwards, target.get_mut(start.., ..), par);
        }
    }

    fn blocks(&self) -> impl DoubleEndedIterator<Item = (usize, MatRef<'_, T>, MatRef<'_, T>)> {
        let (block, size) = self.overlaps.shape();
        (0..size).step_by(block).map(move |start| {
            let count = block.min(size - start);
            let vectors = self.vectors.get(start.., start..start + count);
            (start, vectors, self.overlaps.submatrix(0, start, count, count))
        })
    }
}

/// Scales a column if its squares could leave the range, and returns the exponent that it was
/// divided by. Q does not depend on it. Gives nothing unless the column is finite.
fn tame<T: Scalar>(column: &mut [T]) -> Option<i32> {
    if (1e-8..1e24).contains(&squared_norm(column)) {
        return Some(0);
    }
    let shift = exponent(column.iter().fold(0.0, |largest, x| x.extent().max(largest)));
    column.iter_mut().for_each(|x| *x = x.shifted(-shift));
    squared_norm(column).is_finite().then_some(shift)
}

/// Replaces the columns of `panel` with their reflections' vectors, and writes its R to `corner`.
fn factor<T: Scalar>(
    mut panel: MatMut<'_, T>,
    overlaps: MatMut<'_, T>,
    mut corner: MatMut<'_, T>,
    square: bool,
    par: Par,
) {
    let count = panel.ncols();
    if count <= NARROW {
        return factor_narrow(panel, overlaps, corner, square);
    }
    let half = (count / 2).next_multiple_of(NARROW);
    let (mut first, between, _, second) = overlaps.split_at_mut(half, half);
    let (mut left, mut right) = panel.as_mut().split_at_col_mut(half);
    factor(left.as_mut(), first.as_mut(), corner.as_mut().get_mut(..half, ..half), square, par);
    reflect(left.as_ref(), first.as_ref(), Order::Forwards, right.as_mut(), par);
    let (mut done, mut right) = right.split_at_row_mut(half);
    corner.as_mut().get_mut(..half, half..).copy_from(done.as_ref());
    done.fill(zero());
    factor(right.as_mut(), second, corner.get_mut(half.., half..), square, par);
    dots(between, left.as_ref().get(half.., ..), right.as_ref(), Par::Seq);
}

fn factor_narrow<T: Scalar>(
    panel: MatMut<'_, T>,
    mut overlaps: MatMut<'_, T>,
    mut corner: MatMut<'_, T>,
    square: bool,
) {
    let mut columns: Vec<_> = panel.col_iter_mut().map(entries).collect();
    for j in 0..columns.len() {
        let (earlier, rest) = columns.split_at_mut(j);
        let (column, later) = rest.split_first_mut().expect("j is in range");
        let (above, vector) = column.split_at_mut(j);
        (0..j).for_each(|i| corner[(i, j)] = std::mem::replace(&mut above[i], zero()));
        corner[(j, j)] = reflection(vector, square);
        for column in later {
            let along = dot(vector, &column[j..]);
            subtract(&mut column[j..], along, vector);
        }
        (0..j).for_each(|i| overlaps[(i, j)] = dot(&earlier[i][j..], vector));
    }
}

/// Replaces `x` with the vector of a reflection that takes it to its first axis, and returns where.
///
/// As in Nx, a real column ends up positive unless it is on the axis, to within rounding. A complex
/// one ends up opposite to its first entry, unless it is the last of a square matrix.
fn reflection<T: Scalar>(x: &mut [T], square: bool) -> T {
    let (head, tail) = (x[0].widen(), squared_norm(&x[1..]));
    let norm = (head.norm_sqr() + tail).sqrt();
    // After `tame`, a sum that is too small to be accurate is far below the column's rounding.
    let noise = T::SMALLEST / T::EPSILON;
    let stays = match T::IS_REAL {
        true => tail <= noise.max((8.0 * T::EPSILON * head.re).powi(2)),
        false => norm * norm <= noise || (square && x.len() == 1),
    };
    if stays {
        x.fill(zero());
        return T::narrow(head);
    }
    let image = if T::IS_REAL { norm.into() } else { -phase(head) * norm };
    let first = match T::IS_REAL && head.re > 0.0 {
        // The same difference, without cancellation.
        true => (-tail / (head.re + norm)).into(),
        false => head - image,
    };
    let length = (2.0 / (first.norm_sqr() + tail)).sqrt();
    scale(&mut x[1..], from_f64(length));
    x[0] = T::narrow(first * length);
    T::narrow(image)
}

/// Which reflection of a block comes first. Forwards multiplies by `Qᴴ`, and backwards by Q.
enum Order {
    Forwards,
    Backwards,
}

/// The product of the reflections is `I - V T⁻¹ Vᴴ`, where T is `overlaps` with a unit diagonal.
fn reflect<T: Scalar>(
    vectors: MatRef<'_, T>,
    overlaps: MatRef<'_, T>,
    order: Order,
    target: MatMut<'_, T>,
    par: Par,
) {
    if target.ncols() == 0 {
        return;
    }
    let large = vectors.ncols() > NARROW && target.nrows() * target.ncols() >= PARALLEL_FROM;
    let par = if large { par } else { Par::Seq };
    let mut along = Mat::zeros(vectors.ncols(), target.ncols());
    dots(along.as_mut(), vectors, target.as_ref(), par);
    match order {
        Order::Forwards => solve_lower(overlaps.transpose(), Conj::Yes, along.as_mut(), par),
        Order::Backwards => solve_upper(overlaps, Conj::No, along.as_mut(), par),
    }
    matmul(target, Accum::Add, vectors, along.as_ref(), from_f64::<T>(-1.0), par);
}

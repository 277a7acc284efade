//! LU of a tiny matrix, on the stack. In a batch of those, faer spends most of its time preparing.

use faer::traits::math_utils::{abs1, mul, recip, sub, zero};
use faer::{MatMut, MatRef};

use crate::scalar::Scalar;

const LARGEST_SIDE: usize = 8;

pub struct SmallLu<T> {
    side: usize,
    packed: [[T; LARGEST_SIDE]; LARGEST_SIDE],
    reciprocals: [T; LARGEST_SIDE],
    /// Row `i` of the factors is row `order[i]` of the matrix.
    order: [usize; LARGEST_SIDE],
    pub swaps: usize,
}

impl<T: Scalar> SmallLu<T> {
    /// It gives up on a larger matrix, and on a pivot that has no reciprocal.
    pub fn new(a: MatRef<'_, T>) -> Option<Self> {
        let side = Some(a.nrows()).filter(|&side| side <= LARGEST_SIDE)?;
        let mut packed = [[zero::<T>(); LARGEST_SIDE]; LARGEST_SIDE];
        (0..side).for_each(|i| (0..side).for_each(|j| packed[i][j] = a[(i, j)]));
        let (mut reciprocals, mut order, mut swaps) =
            ([zero::<T>(); LARGEST_SIDE], std::array::from_fn(|i| i), 0);
        for k in 0..side {
            let size = |i: usize| abs1(&packed[i][k]);
            let best = (k + 1..side).fold(k, |best, i| if size(i) > size(best) { i } else { best });
            packed.swap(k, best);
            order.swap(k, best);
            swaps += usize::from(best != k);
            if packed[k][k].is_tiny() {
                return None;
            }
            reciprocals[k] = recip(&packed[k][k]);
            for i in k + 1..side {
                packed[i][k] = mul(&packed[i][k], &reciprocals[k]);
                for j in k + 1..side {
                    packed[i][j] = sub(&packed[i][j], &mul(&packed[i][k], &packed[k][j]));
                }
            }
        }
        Some(Self { side, packed, reciprocals, order, swaps })
    }

    pub fn pivots(&self) -> impl Iterator<Item = T> {
        (0..self.side).map(|i| self.packed[i][i])
    }

    pub fn solve(&self, b: MatRef<'_, T>, mut out: MatMut<'_, T>) {
        for column in 0..b.ncols() {
            let mut x = [zero::<T>(); LARGEST_SIDE];
            let less = |x: &[T], i: usize, known: std::ops::Range<usize>, start: T| {
                known.fold(start, |rest, j| sub(&rest, &mul(&self.packed[i][j], &x[j])))
            };
            for i in 0..self.side {
                x[i] = less(&x, i, 0..i, b[(self.order[i], column)]);
            }
            for i in (0..self.side).rev() {
                x[i] = mul(&less(&x, i, i + 1..self.side, x[i]), &self.reciprocals[i]);
                out[(i, column)] = x[i];
            }
        }
    }
}

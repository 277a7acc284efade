//! LU of a tiny matrix, on the stack. In a batch of those, faer spends most of its time preparing.

use faer::traits::math_utils::{abs1, mul, recip, sub, zero};
use faer::{MatMut, MatRef};

use crate::scalar::Scalar;

const LARGEST_SIDE: usize = 8;

/// Evaluates `$body` with the factors, unless the matrix is larger or a pivot has no reciprocal. The
/// commonest sides are constants, so that their loops unroll.
macro_rules! with_small_lu {
    ($a:expr, |$lu:ident| $body:expr) => {
        match $a.nrows() {
            3 => SmallLu::<_, 3>::new($a, 3).map(|$lu| $body),
            4 => SmallLu::<_, 4>::new($a, 4).map(|$lu| $body),
            side @ ..=LARGEST_SIDE => SmallLu::<_, LARGEST_SIDE>::new($a, side).map(|$lu| $body),
            _ => None,
        }
    };
}

pub fn solve<T: Scalar>(a: MatRef<'_, T>, b: MatRef<'_, T>, out: MatMut<'_, T>) -> Option<()> {
    with_small_lu!(a, |lu| lu.solve(b, out))
}

/// Gives `finish` the pivots and the number of swaps.
pub fn pivots<T: Scalar>(a: MatRef<'_, T>, finish: impl Fn(&[T], usize) -> T) -> Option<T> {
    with_small_lu!(a, |lu| finish(&lu.pivots()[..lu.side], lu.swaps))
}

struct SmallLu<T, const N: usize> {
    side: usize,
    packed: [[T; N]; N],
    reciprocals: [T; N],
    /// Row `i` of the factors is row `order[i]` of the matrix.
    order: [usize; N],
    swaps: usize,
}

impl<T: Scalar, const N: usize> SmallLu<T, N> {
    #[inline(always)]
    fn new(a: MatRef<'_, T>, side: usize) -> Option<Self> {
        #[cfg(test)]
        ROOM.set(N);
        let mut packed = [[zero::<T>(); N]; N];
        (0..side).for_each(|i| (0..side).for_each(|j| packed[i][j] = a[(i, j)]));
        let (mut reciprocals, mut order, mut swaps) =
            ([zero::<T>(); N], std::array::from_fn(|i| i), 0);
        for k in 0..side {
            let size = |i: usize| abs1(&packed[i][k]);
            let best = (k + 1..side).fold(k, |best, i| if size(i) > size(best) { i } else { best });
            if best != k {
                packed.swap(k, best);
                order.swap(k, best);
                swaps += 1;
            }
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

    fn pivots(&self) -> [T; N] {
        std::array::from_fn(|i| self.packed[i][i])
    }

    #[inline(always)]
    fn solve(&self, b: MatRef<'_, T>, mut out: MatMut<'_, T>) {
        let side = if N < LARGEST_SIDE { N } else { self.side };
        for column in 0..b.ncols() {
            let mut x = [zero::<T>(); N];
            let less = |x: &[T], i: usize, known: std::ops::Range<usize>, start: T| {
                known.fold(start, |rest, j| sub(&rest, &mul(&self.packed[i][j], &x[j])))
            };
            for i in 0..side {
                x[i] = less(&x, i, 0..i, b[(self.order[i], column)]);
            }
            for i in (0..side).rev() {
                x[i] = mul(&less(&x, i, i + 1..side, x[i]), &self.reciprocals[i]);
                out[(i, column)] = x[i];
            }
        }
    }
}

#[cfg(test)]
thread_local!(static ROOM: std::cell::Cell<usize> = const { std::cell::Cell::new(0) });

#[test]
fn tiny_systems_are_solved_on_the_stack_and_the_commonest_with_constant_sides() {
    use faer::{Mat, Par};
    let rooms = |side| {
        let (a, mut x) = (Mat::<f32>::identity(side, side), Mat::zeros(side, side));
        crate::lu::solve(a.as_ref(), a.as_ref(), x.as_mut(), Par::Seq);
        let solving = ROOM.take();
        crate::lu::determinant(a.as_ref(), Par::Seq);
        [solving, ROOM.take()]
    };
    // A determinant of three rows has a formula.
    assert_eq!([3, 4, 5, 8, 9].map(rooms), [[3, 0], [4, 4], [8, 8], [8, 8], [0, 0]]);
}

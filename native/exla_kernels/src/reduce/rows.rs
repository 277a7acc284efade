//! Reductions of elements that follow each other in memory.

use bytemuck::{cast_slice, cast_slice_mut};
use exla_graph::ElementType::{self, F32};
use exla_graph::Reducer;

use super::singles::{self, Combine, Largest, Smallest};
use crate::number::Number;

pub const LANES: usize = 32;

/// Cuts its input into as many rows as there are results, and reduces each.
pub type RowReducer = fn(&[u8], &mut [u8]);

pub fn row_reducer(reducer: Reducer, element: ElementType) -> RowReducer {
    #[inline(always)]
    fn rows<T: Number>(x: &[u8], out: &mut [u8], reduce: impl Fn(&[T]) -> T) {
        let (x, out): (&[T], &mut [T]) = (cast_slice(x), cast_slice_mut(out));
        let rows = x.chunks_exact(if out.len() == 1 { x.len() } else { x.len() / out.len() });
        vectorized!(for (dst, row) in out.iter_mut().zip(rows) {
            *dst = reduce(row);
        })
    }
    fn singles<C: Combine>(x: &[u8], out: &mut [u8], combine: impl Fn(f32, f32) -> f32) {
        let exactly = |row: &[f32]| vectorized!(along(row, row[0], &combine));
        singles::extremes::<C>(cast_slice(x), cast_slice_mut(out), &exactly)
    }
    use Reducer::*;
    with_numeric!(element, T => match reducer {
        Sum if element == F32 => |x, out| singles::sums(cast_slice(x), cast_slice_mut(out)),
        Max if element == F32 => |x, out| singles::<Largest>(x, out, f32::larger),
        Min if element == F32 => |x, out| singles::<Smallest>(x, out, f32::smaller),
        Sum => |x, out| rows(x, out, #[inline(always)] |row| along(row, T::ZERO, T::plus)),
        Product => |x, out| rows(x, out, #[inline(always)] |row| along(row, T::ONE, T::times)),
        Max | Any => |x, out| rows(x, out, #[inline(always)] |row| extreme(row, T::larger, |a: T, b| a > b)),
        Min | All => |x, out| rows(x, out, #[inline(always)] |row| extreme(row, T::smaller, |a: T, b| a < b)),
    })
}

/// A plain comparison is one instruction, and gives what `combine` does but for NaN and zeros. The
/// sum shows whether there is a NaN.
#[inline(always)]
pub fn extreme<T: Number>(x: &[T], combine: impl Fn(T, T) -> T, beats: impl Fn(T, T) -> bool) -> T {
    if T::IS_FLOAT && x.len() >= LANES {
        let best = along(x, x[0], |a, b| if beats(a, b) { a } else { b });
        if best != T::ZERO && !along(x, T::ZERO, T::plus).is_unordered() {
            return best;
        }
    }
    along(x, x[0], combine)
}

/// It is meant to be inlined into vectorized code.
#[inline(always)]
fn along<T: Number>(x: &[T], identity: T, combine: impl Fn(T, T) -> T) -> T {
    let (groups, rest) = x.as_chunks::<LANES>();
    let (eights, rest) = rest.as_chunks::<8>();
    let mut total = identity;
    if x.len() >= 8 {
        let mut eight = [identity; 8];
        if !groups.is_empty() {
            let mut lanes = [identity; LANES];
            for group in groups {
                for lane in 0..LANES {
                    lanes[lane] = combine(lanes[lane], group[lane]);
                }
            }
            // Hidden from the optimizer, which would fit the loop above to the halving below.
            lanes = std::hint::black_box(lanes);
            let half: [T; 16] = std::array::from_fn(|lane| combine(lanes[lane], lanes[lane + 16]));
            eight = std::array::from_fn(|lane| combine(half[lane], half[lane + 8]));
        }
        for group in eights {
            for lane in 0..8 {
                eight[lane] = combine(eight[lane], group[lane]);
            }
        }
        eight = std::hint::black_box(eight);
        let four: [T; 4] = std::array::from_fn(|lane| combine(eight[lane], eight[lane + 4]));
        total = combine(combine(four[0], four[2]), combine(four[1], four[3]));
    }
    rest.iter().fold(total, |total, &value| combine(total, value))
}

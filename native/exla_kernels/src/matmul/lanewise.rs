//! The kernel for many tiny matmuls that lie side by side, as the channels or the pixels of a depthwise
//! convolution do. Each lane of a vector works on one of them.

use super::sum::Sum;
use crate::simd::{for_each_isa, lanes, load, store};

/// The axis that the lanes go along, and the places of each pair of factors.
pub struct Lanes {
    pub count: usize,
    /// How far the right factor moves from lane to lane: by one, or not at all.
    pub right_step: usize,
    pub depth: Vec<[isize; 2]>,
    /// The runs of lanes in one task, and how far the left factor and the result move with each.
    pub runs: (usize, [isize; 2]),
}

/// # Safety
/// All of the places must be readable, and the results writable.
pub unsafe fn run<T: Sum>(factors: [*const T; 2], lanes: &Lanes, out: *mut T) {
    // SAFETY: the caller's promise.
    unsafe {
        match lanes.right_step {
            0 => multiply::<T, 0>(factors, lanes, out),
            _ => multiply::<T, 1>(factors, lanes, out),
        }
    }
}

for_each_isa! {
    unsafe fn multiply<T: Sum; const STEP>(isa: I, factors: [*const T; 2], all: &'a Lanes, out: *mut T) {
        let (lanes, &Lanes { count, ref depth, runs: (runs, steps), .. }) = (lanes::<T, I>(), all);
        for run in 0..runs as isize {
            let (left, right, out) = (factors[0].offset(run * steps[0]), factors[1], out.offset(run * steps[1]));
            let mut first = 0;
            macro_rules! vectors {
                ($count:literal) => {
                    // The last vectors overlap those before them.
                    while lanes <= count && first + $count / 2 * lanes < count {
                        let starts: [usize; $count] = std::array::from_fn(|v| (first + v * lanes).min(count - lanes));
                        let mut sums = [T::splat(isa, T::ZERO); $count];
                        for &[a, b] in depth {
                            let (a, b) = (left.offset(a), right.offset(b));
                            for (sum, at) in sums.iter_mut().zip(starts) {
                                let b = if STEP == 0 { T::splat(isa, *b) } else { load::<T, I>(b.add(at)) };
                                *sum = T::mul_add(isa, load::<T, I>(a.add(at)), b, *sum);
                            }
                        }
                        for (sum, at) in sums.into_iter().zip(starts) {
                            store::<T, I>(sum, out.add(at));
                        }
                        first += $count * lanes;
                    }
                };
            }
            vectors!(4);
            vectors!(2);
            vectors!(1);
            for lane in first..count {
                // In a vector too, so that a result does not depend on its lane.
                let mut sum = T::splat(isa, T::ZERO);
                for &[a, b] in depth {
                    let (a, b) = (*left.offset(a).add(lane), *right.offset(b).add(STEP * lane));
                    sum = T::mul_add(isa, T::splat(isa, a), T::splat(isa, b), sum);
                }
                *out.add(lane) = crate::simd::lane::<T, I>(&sum, 0);
            }
        }
    }
}

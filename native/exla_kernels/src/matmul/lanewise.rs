//! The kernel for a batch of tiny products that lie side by side, as the channels of a depthwise
//! convolution do. Each lane of a vector works on one of them.

use super::sum::Sum;
use crate::simd::{for_each_isa, lanes, load, store};

for_each_isa! {
    /// Sets each of `count` results to the sum of the products at its offset from each pair of places.
    ///
    /// # Safety
    /// All of those must be readable, and the results writable.
    pub unsafe fn run<T: Sum>(isa: I, factors: [*const T; 2], depth: &'a [[isize; 2]], out: *mut T, count: usize) {
        let (lanes, [left, right], mut first) = (lanes::<T, I>(), factors, 0);
        macro_rules! vectors {
            ($count:literal) => {
                while first + $count * lanes <= count {
                    let mut sums = [T::splat(isa, T::ZERO); $count];
                    for &[a, b] in depth {
                        let (a, b) = (left.offset(a).add(first), right.offset(b).add(first));
                        for (v, sum) in sums.iter_mut().enumerate() {
                            *sum = T::mul_add(isa, load::<T, I>(a.add(v * lanes)), load::<T, I>(b.add(v * lanes)), *sum);
                        }
                    }
                    for sum in sums {
                        store::<T, I>(sum, out.add(first));
                        first += lanes;
                    }
                }
            };
        }
        vectors!(4);
        vectors!(1);
        for lane in first..count {
            // In a vector too, so that a result does not depend on its lane.
            let mut sum = T::splat(isa, T::ZERO);
            for &[a, b] in depth {
                let (a, b) = (*left.offset(a).add(lane), *right.offset(b).add(lane));
                sum = T::mul_add(isa, T::splat(isa, a), T::splat(isa, b), sum);
            }
            *out.add(lane) = crate::simd::lane::<T, I>(&sum, 0);
        }
    }
}

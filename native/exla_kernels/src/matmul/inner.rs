//! The inner product of two long `f32` vectors, summed in `f64`. The thin kernel would first widen one
//! of them, and so read the two from memory in turns.

use crate::context::threads::for_chunks;

/// Each block has a sum of its own, so the result does not depend on the threads.
const BLOCK: usize = 8192;
const LANES: usize = 32;

pub fn product(left: &[f32], right: &[f32]) -> f32 {
    let mut sums = vec![0.0; left.len().div_ceil(BLOCK)];
    for_chunks(&mut sums, 1, BLOCK, |first, sums| {
        let blocks = left[first * BLOCK..].chunks(BLOCK).zip(right[first * BLOCK..].chunks(BLOCK));
        for (sum, (left, right)) in sums.iter_mut().zip(blocks) {
            *sum = vectorized!(widest if true, of_block(left, right));
        }
    });
    sums.iter().fold(0.0, |total, sum| total + sum) as f32
}

#[inline(always)]
fn of_block(left: &[f32], right: &[f32]) -> f64 {
    let [left, right] = [left, right].map(<[f32]>::as_chunks::<LANES>);
    let (term, mut sums) = (|a: f32, b: f32| f64::from(a) * f64::from(b), [0.0; LANES]);
    for (a, b) in left.0.iter().zip(right.0) {
        (0..LANES).for_each(|lane| sums[lane] += term(a[lane], b[lane]));
    }
    // Hidden from the optimizer, which would fit the loop above to the sum below.
    let sums = std::hint::black_box(sums);
    sums.iter().sum::<f64>() + left.1.iter().zip(right.1).map(|(&a, &b)| term(a, b)).sum::<f64>()
}

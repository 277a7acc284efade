//! Softmax, a few rows at a time, so that its five passes stay in the cache.

use rten_simd::SimdUnaryOp;

use crate::number::Number;
use crate::parallel::for_chunks;
use crate::reduce::{BLOCK, along};
use crate::{Input, Output};

/// How many elements to take through the passes together, if rows are shorter.
const TILE: usize = 2048;

/// Works along the last axis. Both tensors must be `f32`, and of one shape with an axis.
pub fn softmax(x: Input<'_>, out: &mut Output<'_>) {
    let length = x.ty.dims()[x.ty.rank() - 1];
    let tile = TILE.next_multiple_of(length);
    for_chunks(out.values::<f32>(), length, 4, |start, chunk| {
        for (out, x) in chunk.chunks_mut(tile).zip(x.values::<f32>()[start..].chunks(tile)) {
            for (out, row) in out.chunks_exact_mut(length).zip(x.chunks_exact(length)) {
                // A NaN that this skips still reaches the whole row, through the sum.
                let largest = along(row, f32::NEG_INFINITY, |a, b| if b > a { b } else { a });
                vectorized!(out.iter_mut().zip(row).for_each(|(slot, x)| *slot = x - largest));
            }
            rten_vecmath::Exp {}.map_mut(out);
            for row in out.chunks_exact_mut(length) {
                let total: f32 = row.chunks(BLOCK).map(|part| along(part, 0.0, f32::plus)).sum();
                let scale = total.recip();
                vectorized!(row.iter_mut().for_each(|power| *power *= scale));
            }
        }
    });
}

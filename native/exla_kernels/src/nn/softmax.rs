//! Softmax, a row at a time, so that its passes stay in the cache.

use rten_vecmath::Softmax;

use crate::context::threads::for_chunks;
use crate::number::as_uninit;
use crate::simd::dispatch;
use crate::{Input, Output};

/// Works along the last axis. Both tensors must be `f32`, and of one shape with an axis.
pub fn softmax(x: Input<'_>, out: &mut Output<'_>) {
    let length = x.ty.dims()[x.ty.rank() - 1];
    for_chunks(out.values::<f32>(), length, 4, |start, chunk| {
        let rows = x.values::<f32>()[start..].chunks_exact(length);
        for (out, row) in chunk.chunks_exact_mut(length).zip(rows) {
            // SAFETY: it writes only initialized values.
            dispatch(Softmax::new(row, unsafe { as_uninit(out) }));
        }
    });
}

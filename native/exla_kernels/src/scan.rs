//! Ops that go along an axis in order.

use exla_graph::ElementType::S64;
use exla_graph::{Extreme, Reducer};

use crate::number::Number;
use crate::parallel::for_chunks;
use crate::tensor::around;
use crate::{Input, Output, Result};

pub fn arg_reduce(
    extreme: Extreme,
    x: Input<'_>,
    axis: Option<usize>,
    last_tie: bool,
    out: &mut Output<'_>,
) -> Result<()> {
    fn typed<T: Number>(
        x: &[T],
        [_, length, inner]: [usize; 3],
        out: &mut [i64],
        beats: impl Fn(T, T) -> bool + Sync,
    ) {
        for_chunks(out, 1, length * 4, |start, chunk| {
            for (slot, index) in chunk.iter_mut().zip(start..) {
                let line = x[index / inner * length * inner + index % inner..]
                    .iter()
                    .step_by(inner)
                    .take(length);
                let wins = |value: T, best: T| beats(value, best) || value.is_unordered();
                let found = line
                    .enumerate()
                    .reduce(|best, next| if wins(*next.1, *best.1) { next } else { best });
                *slot = found.map_or(0, |(position, _)| position as i64);
            }
        });
    }

    let shape = axis.map_or([1, x.ty.count(), 1], |axis| around(x.ty.dims(), axis));
    let element = x.ty.element().working();
    let x = x.to(element)?;
    out.via(S64, |out| {
        with_number!(element, T => match extreme {
            Extreme::Max => typed(x.values(), shape, out.values(), |a: T, b| a > b || (last_tie && a == b)),
            Extreme::Min => typed(x.values(), shape, out.values(), |a: T, b| a < b || (last_tie && a == b)),
        });
        Ok(())
    })
}

pub fn cumulative(
    reducer: Reducer,
    x: Input<'_>,
    axis: usize,
    reverse: bool,
    out: &mut Output<'_>,
) -> Result<()> {
    let [_, length, inner] = around(x.ty.dims(), axis);
    // A running f32 total stops growing long before a large tensor ends.
    let element = match x.ty.element() {
        float if float.is_float() && matches!(reducer, Reducer::Sum) => {
            exla_graph::ElementType::F64
        }
        other => other.working(),
    };
    out.via(element, |out| {
        crate::convert::convert(x, out)?;
        with_number!(element, T => with_reducer!(reducer, T, |identity, combine| {
            for_chunks(out.values::<T>(), length * inner, 4, |_, chunk| {
                chunk.chunks_exact_mut(length * inner).for_each(|slab| accumulate(slab, inner, reverse, identity, combine));
            })
        }));
        Ok(())
    })
}

fn accumulate<T: Number>(
    slab: &mut [T],
    inner: usize,
    reverse: bool,
    identity: T,
    combine: impl Fn(T, T) -> T,
) {
    let mut rows = slab.chunks_exact_mut(inner);
    let mut next = || if reverse { rows.next_back() } else { rows.next() };
    let Some(mut previous) = next() else { return };
    previous.iter_mut().for_each(|value| *value = combine(identity, *value));
    while let Some(row) = next() {
        row.iter_mut().zip(previous).for_each(|(value, total)| *value = combine(*total, *value));
        previous = row;
    }
}

//! Sort, argsort and top-k.

use exla_graph::ElementType::S64;

use crate::convert::convert;
use crate::indexing::take_along_axis;
use crate::movement::{permute, transpose};
use crate::number::Number;
use crate::parallel::for_chunks;
use crate::tensor::{Scratch, intermediate};
use crate::{Error, Input, Output, Result};

/// Orders `x` along `axis`. The outputs may be shorter there, and then get the first elements.
pub fn run(
    x: Input<'_>,
    axis: usize,
    descending: bool,
    values: Option<&mut Output<'_>>,
    positions: Option<&mut Output<'_>>,
) -> Result<()> {
    let out = values
        .as_ref()
        .map(|out| out.ty)
        .or(positions.as_ref().map(|out| out.ty))
        .expect("there is an output");
    let mut swap: exla_graph::Dims = (0..out.rank()).collect();
    swap.swap(axis, out.rank() - 1);
    let (element, length, kept) = (x.ty.element().working(), x.ty.dims()[axis], out.dims()[axis]);
    let keys = x.to(element)?;
    let keys = permute(keys.input(), &swap)?;

    let mut rows = Scratch::new(intermediate(S64, &exla_graph::pick(out.dims(), &swap)))?;
    with_number!(element, T => order_rows::<T>(keys.values(), length, kept, descending, rows.output().values()))?;
    let order = match axis == out.rank() - 1 {
        true => rows,
        false => {
            Scratch::build(out.with_element(S64), |order| transpose(rows.input(), &swap, order))?
        }
    };
    values.map_or(Ok(()), |values| take_along_axis(&[x, order.input()], axis, values))?;
    positions.map_or(Ok(()), |positions| convert(order.input(), positions))
}

fn order_rows<T: Number>(
    x: &[T],
    length: usize,
    kept: usize,
    descending: bool,
    out: &mut [i64],
) -> Result<()> {
    let failure = parking_lot::Mutex::new(Ok(()));
    let flip = if descending { u64::MAX } else { 0 };
    for_chunks(out, kept, 32 * length / kept, |start, chunk| {
        // The position in the low half breaks ties, which makes an unstable sort stable.
        let mut pairs = Vec::<u128>::new();
        if pairs.try_reserve_exact(length).is_err() {
            return *failure.lock() = Err(Error::OutOfMemory(length * 16));
        }
        for (order, row) in
            chunk.chunks_exact_mut(kept).zip(x[start / kept * length..].chunks_exact(length))
        {
            pairs.clear();
            pairs.extend(
                row.iter()
                    .zip(0..)
                    .map(|(value, at)| u128::from(value.sort_key() ^ flip) << 64 | at),
            );
            sort_first(&mut pairs, kept);
            order.iter_mut().zip(&pairs).for_each(|(slot, &pair)| *slot = pair as i64);
        }
    });
    failure.into_inner()
}

fn sort_first(pairs: &mut [u128], count: usize) {
    if count < pairs.len() {
        pairs.select_nth_unstable(count);
    }
    pairs[..count].sort_unstable();
}

//! Sort, argsort and top-k.

mod lanewise;
mod merge;
mod network;
mod radix;
mod rows;
mod words;

use exla_graph::ElementType::S64;

use crate::elementwise::convert::convert;
use crate::movement::indexing::take_along_axis;
use crate::movement::shape::{permute, transpose};
use crate::tensor::{Scratch, intermediate};
use crate::{Input, Output, Result};

/// Orders `x` along `axis`. The outputs may be shorter there, and then get the first elements.
pub fn run(
    x: Input<'_>,
    axis: usize,
    descending: bool,
    mut values: Option<&mut Output<'_>>,
    positions: Option<&mut Output<'_>>,
) -> Result<()> {
    let out = values
        .as_ref()
        .map(|out| out.ty)
        .or(positions.as_ref().map(|out| out.ty))
        .expect("there is an output");
    let mut swap: exla_graph::Dims = (0..out.rank()).collect();
    swap.swap(axis, out.rank() - 1);
    let (element, length) = (x.ty.element().working(), x.ty.dims()[axis]);
    let keys = x.to(element)?;
    let keys = permute(keys.input(), &swap)?;

    let whole_rows = x.ty.element() == element && out.dims()[axis] == length;
    if let Some(values) = values.as_mut().filter(|_| whole_rows && positions.is_none()) {
        let sort = |out: &mut Output<'_>| with_number!(element, T => rows::sort::<T>(keys.values(), length, descending, out.values()));
        if axis == out.rank() - 1 {
            if sort(values)? {
                return Ok(());
            }
        } else {
            let mut sorted = Scratch::new(keys.input().ty.clone())?;
            if sort(&mut sorted.output())? {
                return transpose(sorted.input(), &swap, values);
            }
        }
    }

    let mut sorted = Scratch::new(intermediate(S64, &exla_graph::pick(out.dims(), &swap)))?;
    with_number!(element, T => rows::order::<T>(keys.values(), length, descending, sorted.output().values()))?;
    let order = match axis == out.rank() - 1 {
        true => sorted,
        false => {
            Scratch::build(out.with_element(S64), |order| transpose(sorted.input(), &swap, order))?
        }
    };
    values.map_or(Ok(()), |values| take_along_axis(&[x, order.input()], axis, values))?;
    positions.map_or(Ok(()), |positions| convert(order.input(), positions))
}

//! Reductions. Elements are combined in fixed blocks, which keeps sums accurate and makes the
//! result the same for any number of threads.

use bytemuck::{cast_slice, cast_slice_mut};
use exla_graph::ElementType::{Pred, U8};
use exla_graph::{Dims, Reducer, other_axes};

use super::rows::{LANES, RowReducer, row_reducer};
use super::widening::{self, Tiles};
use crate::context::threads::for_chunks;
use crate::elementwise::chain::ChainBuilder;
use crate::elementwise::function::Run;
use crate::kernel::{Kernel, Strided};
use crate::movement::shape::permute;
use crate::number::Number;
use crate::tensor::{Scratch, intermediate};
use crate::view::View;
use crate::{Input, Output, Result};

/// How many elements one accumulator takes before it is set aside.
const DEPTH: usize = 256;

pub fn run(reducer: Reducer, x: Input<'_>, axes: &[usize], out: &mut Output<'_>) -> Result<()> {
    let truth = matches!(reducer, Reducer::All | Reducer::Any);
    let element = if truth { U8 } else { out.ty.element().working() };
    let dims = x.ty.dims();
    let kept = other_axes(dims.len(), axes);
    let rows_from = kept.iter().rfind(|&&axis| dims[axis] > 1).map_or(0, |axis| axis + 1);
    let row: usize = dims[rows_from..].iter().product();
    let rows = x.ty.count() / row;
    // Reducing the rows first leaves little to rearrange.
    if row >= LANES && rows > out.ty.count() {
        let partial = Scratch::build(intermediate(element, &dims[..rows_from]), |partial| {
            run(reducer, x, &(rows_from..dims.len()).collect::<Dims>(), partial)
        })?;
        let others: Dims = axes.iter().copied().filter(|&axis| axis < rows_from).collect();
        return run(reducer, partial.input(), &others, out);
    }
    let converts = x.ty.element() != element;
    let packed = x.ty.element().is_packed() || out.ty.element().is_packed();
    let chains =
        rows == out.ty.count() && !packed && (2..=ChainBuilder::LONGEST_ROW).contains(&row);
    if chains && x.ty.count() >= 4096 && (converts || row < 8) {
        return as_chain(reducer, x, [rows, row], out);
    }
    // The largest or smallest of some bytes is zero exactly if their `any` or `all` is.
    let read_as = if truth && converts { Pred } else { element };
    let widen = widening::direct(x, read_as);
    let x = x.to(if widen.is_some() { x.ty.element() } else { read_as })?;

    // The axes to reduce are brought together, just before the kept axes that follow them all.
    let end = axes.iter().max().map_or(0, |last| last + 1);
    let outer = other_axes(end, axes);
    let order: Dims =
        outer.iter().copied().chain(other_axes(end, &outer)).chain(end..dims.len()).collect();
    let x = permute(x.input(), &order)?;
    let (length, inner) = (x.input().ty.count() / out.ty.count(), dims[end..].iter().product());
    out.via(element, |out| {
        with_numeric!(element, T => with_reducer!(reducer, T, |identity, combine| {
            reduce::<T>((x.input(), widen), [length, inner], out, row_reducer(reducer, element), identity, combine)
        }))?;
        if truth {
            out.bytes.iter_mut().for_each(|flag| *flag = u8::from(*flag != 0));
        }
        Ok(())
    })
}

/// A chain converts a tile at a time, and has little to do for each short row.
fn as_chain(reducer: Reducer, x: Input<'_>, dims: [usize; 2], out: &mut Output<'_>) -> Result<()> {
    let mut chain = ChainBuilder::new(&dims);
    let rows = chain.input(&Strided { element: x.ty.element(), view: View::dense(&dims) });
    let totals = chain.reduce(reducer, rows, out.ty.element());
    chain.output_for_rows(totals);
    chain.finish().run(&[x.bytes], &mut [out.bytes])
}

/// Reduces the middle axis of `x`, seen as `[_, length, inner]`. With `widen`, it has another type.
fn reduce<T: Number>(
    (x, widen): (Input<'_>, Option<Run<1>>),
    [length, inner]: [usize; 2],
    out: &mut Output<'_>,
    along: RowReducer,
    identity: T,
    combine: impl Fn(T, T) -> T + Sync + Copy,
) -> Result<()> {
    let block = if inner == 1 { DEPTH * LANES } else { DEPTH };
    let blocks = length.div_ceil(block);
    let pass = |out: &mut [T]| {
        if let Some(widen) = widen {
            let tiles = Tiles { x, widen, length, inner, block, width: size_of::<T>() };
            return tiles.reduce(cast_slice_mut(out), &|tile, dsts| match inner {
                1 => along(tile, dsts),
                _ => {
                    vectorized!(across(cast_slice(tile), cast_slice_mut(dsts), identity, combine))
                }
            });
        }
        let x = x.values::<T>();
        for_chunks(out, inner, length.min(block), |start, chunk| {
            if [inner, blocks] == [1, 1] {
                let rows = &x[start * length..][..chunk.len() * length];
                return along(cast_slice(rows), cast_slice_mut(chunk));
            }
            vectorized!(widest if T::IS_FLOAT, for (dsts, index) in chunk.chunks_exact_mut(inner).zip(start / inner..) {
                let (row, first) =
                    if blocks == 1 { (index, 0) } else { (index / blocks, index % blocks * block) };
                let part =
                    &x[(row * length + first) * inner..][..block.min(length - first) * inner];
                match dsts {
                    [_] => along(cast_slice(part), cast_slice_mut(dsts)),
                    _ => across(part, dsts, identity, combine),
                }
            })
        })
    };
    if blocks == 1 {
        pass(out.values());
        return Ok(());
    }
    let mut partial = Scratch::new(intermediate(out.ty.element(), &[out.ty.count() * blocks]))?;
    pass(partial.output().values());
    reduce((partial.input(), None), [blocks, inner], out, along, identity, combine)
}

#[inline(always)]
fn across<T: Number>(rows: &[T], out: &mut [T], identity: T, combine: impl Fn(T, T) -> T) {
    out.fill(identity);
    let (width, mut fours) = (out.len(), rows.chunks_exact(4 * out.len()));
    // Four rows at a time spare three of four loads and stores of the totals.
    for four in &mut fours {
        let [a, b, c, d] = [0, 1, 2, 3].map(|i| &four[i * width..][..width]);
        for i in 0..width {
            out[i] = combine(out[i], combine(combine(a[i], b[i]), combine(c[i], d[i])));
        }
    }
    for row in fours.remainder().chunks_exact(width) {
        out.iter_mut().zip(row).for_each(|(total, &value)| *total = combine(*total, value));
    }
}

//! The position of the largest or smallest element. The last NaN beats all.

use bytemuck::{bytes_of_mut, cast_slice};
use exla_graph::ElementType::{F32, S64};
use exla_graph::{Extreme, Reducer};

use super::rows::{RowReducer, row_reducer};
use super::singles::{self, Largest, Smallest};
use crate::Result;
use crate::context::threads::for_chunks;
use crate::number::Number;
use crate::tensor::{Input, Output, around, intermediate};

/// A long row's extreme is found block by block, and its position then in one block only.
const BLOCK: usize = 4096;
/// From this length on, threads share even one of several rows.
const SHARED_FROM: usize = 1 << 20;
/// The most elements that are widened at once, unless one row has more.
const TILE: usize = 1 << 18;
/// Shorter rows are not worth vectors.
const SHORT_ROW: usize = 24;
/// Up to this length, reading a row of `f32` twice beats a search whose end is hard to foresee.
const READ_TWICE_UP_TO: usize = BLOCK;
/// How many columns are followed together.
const BAND: usize = 256;

pub fn run(
    extreme: Extreme,
    x: Input<'_>,
    axis: Option<usize>,
    last_tie: bool,
    out: &mut Output<'_>,
) -> Result<()> {
    let shape = axis.map_or([1, x.ty.count(), 1], |axis| around(x.ty.dims(), axis));
    let element = x.ty.element();
    let is_narrow = element != element.working() && !element.is_packed();
    out.via(S64, |out| match is_narrow && x.ty.count() > TILE {
        true => in_tiles(extreme, x, shape, last_tie, out.values()),
        false => whole(extreme, x, shape, last_tie, out.values()),
    })
}

fn whole(
    extreme: Extreme,
    x: Input<'_>,
    shape: [usize; 3],
    last_tie: bool,
    out: &mut [i64],
) -> Result<()> {
    let element = x.ty.element().working();
    let x = x.to(element)?;
    if let (F32, [_, length @ ..=READ_TWICE_UP_TO, 1]) = (element, shape) {
        mark!("row read twice");
        in_rows_of_singles(extreme, x.values(), length, last_tie, out);
        return Ok(());
    }
    with_number!(element, T => match extreme {
        Extreme::Max => typed(x.values(), shape, last_tie, out, row_reducer(Reducer::Max, element), |a: T, b| a > b),
        Extreme::Min => typed(x.values(), shape, last_tie, out, row_reducer(Reducer::Min, element), |a: T, b| a < b),
    });
    Ok(())
}

fn in_rows_of_singles(extreme: Extreme, x: &[f32], length: usize, last_tie: bool, out: &mut [i64]) {
    let positions = match (extreme, last_tie) {
        (Extreme::Max, false) => singles::positions::<Largest, Smallest>,
        (Extreme::Max, true) => singles::positions::<Largest, Largest>,
        (Extreme::Min, false) => singles::positions::<Smallest, Smallest>,
        (Extreme::Min, true) => singles::positions::<Smallest, Largest>,
    };
    let beats = |a: f32, b: f32| if extreme == Extreme::Max { a > b } else { a < b };
    let along = row_reducer(if extreme == Extreme::Max { Reducer::Max } else { Reducer::Min }, F32);
    // This may run on a scheduler, so NaN must not make a long row scalar work.
    let exactly = |row: &[f32]| match length < SHORT_ROW {
        true => one_by_one(row, (last_tie, beats)),
        false => vectorized!(find(row, extreme_of(along, row), last_tie)) as i64,
    };
    for_chunks(out, 4, length + 16, |start, chunk| {
        let rows = &x[start * length..][..chunk.len() * length];
        positions(rows, chunk, &exactly)
    });
}

fn extreme_of<T: Number>(along: RowReducer, row: &[T]) -> T {
    let mut found = T::ZERO;
    along(cast_slice(row), bytes_of_mut(&mut found));
    found
}

#[inline(always)]
fn one_by_one<T: Number>(row: &[T], order: (bool, impl Fn(T, T) -> bool + Copy)) -> i64 {
    let better = |best: (T, i64), next: (T, i64)| {
        std::hint::select_unpredictable(wins(next.0, best.0, order), next, best)
    };
    row.iter().copied().zip(0..).fold((row[0], 0), better).1
}

/// Widens narrow floats a tile at a time. A tile has whole slabs, or some rows of one slab.
fn in_tiles(
    extreme: Extreme,
    x: Input<'_>,
    [_, length, inner]: [usize; 3],
    last_tie: bool,
    out: &mut [i64],
) -> Result<()> {
    let (slabs, rows) = ((TILE / (length * inner)).max(1), (TILE / inner).clamp(1, length));
    let beats = |a: f32, b: f32| if extreme == Extreme::Max { a > b } else { a < b };
    let mut found = vec![0; slabs * inner];
    let mut best = vec![0.0; slabs * inner];
    for (index, out) in out.chunks_mut(slabs * inner).enumerate() {
        for first in (0..length).step_by(rows) {
            let shape = [out.len() / inner, rows.min(length - first), inner];
            let (ty, start) =
                (intermediate(x.ty.element(), &shape), index * slabs * length + first);
            let bytes = &x.bytes[start * inner * x.width()..][..ty.byte_size()];
            let tile = Input { ty: &ty, bytes }.to(F32)?;
            whole(extreme, tile.input(), shape, last_tie, &mut found[..out.len()])?;
            for (at, position) in out.iter_mut().enumerate() {
                let row = at / inner * shape[1] + found[at] as usize;
                let value = tile.values::<f32>()[row * inner + at % inner];
                if first == 0 || wins(value, best[at], (last_tie, beats)) {
                    (best[at], *position) = (value, first as i64 + found[at]);
                }
            }
        }
    }
    Ok(())
}

fn typed<T: Number>(
    x: &[T],
    [_, length, inner]: [usize; 3],
    last_tie: bool,
    out: &mut [i64],
    along: RowReducer,
    beats: impl Fn(T, T) -> bool + Sync + Copy,
) {
    let wins = |value: T, best: T| wins(value, best, (last_tie, beats));
    if inner == 1 && length < SHORT_ROW {
        return for_chunks(out, 1, 2 * length, |start, chunk| {
            for (dst, row) in chunk.iter_mut().zip(x[start * length..].chunks_exact(length)) {
                *dst = one_by_one(row, (last_tie, beats));
            }
        });
    }
    if inner == 1 {
        let extreme_of = |block: &[T]| extreme_of(along, block);
        // Threads that have rows of their own would lose more by sharing a short one than they gain.
        let cost = if out.len() == 1 || length >= SHARED_FROM { BLOCK } else { 0 };
        return for_chunks(out, 1, length, |start, chunk| {
            for (dst, row) in chunk.iter_mut().zip(x[start * length..].chunks_exact(length)) {
                let mut extremes =
                    vec![row[0]; if length > BLOCK { length.div_ceil(BLOCK) } else { 0 }];
                for_chunks(&mut extremes, 1, cost, |first, extremes| {
                    for (extreme, block) in
                        extremes.iter_mut().zip(row[first * BLOCK..].chunks(BLOCK))
                    {
                        *extreme = extreme_of(block);
                    }
                });
                let best = extremes
                    .iter()
                    .enumerate()
                    .reduce(|best, next| if wins(*next.1, *best.1) { next } else { best });
                let first = best.map_or(0, |(block, _)| block * BLOCK);
                let block = &row[first..length.min(first + BLOCK)];
                let wanted = best.map_or_else(|| extreme_of(block), |(_, &value)| value);
                *dst = (first + vectorized!(find(block, wanted, last_tie))) as i64;
            }
        });
    }
    for_chunks(out, inner.min(BAND), 2 * length, |start, mut rest| {
        let mut index = start;
        while !rest.is_empty() {
            let count = BAND.min(inner - index % inner).min(rest.len());
            let (positions, later) = rest.split_at_mut(count);
            let slab = &x[index / inner * length * inner + index % inner..];
            // Each row reads one state and writes the other. Writing only what changes would take
            // masked stores, which are very slow on some processors.
            let mut states = [([x[0]; BAND], [0u32; BAND]); 2];
            let [mut old, mut new] = states.each_mut();
            old.0[..count].copy_from_slice(&slab[..count]);
            positions.fill(0);
            // Narrow positions share a vector's lanes with the values.
            for first in (0..length).step_by(u32::MAX as usize) {
                old.1.fill(u32::MAX);
                for at in 0..(length - first).min(u32::MAX as usize) {
                    let values = &slab[(first + at) * inner..][..count];
                    vectorized!(widest if size_of::<T>() == 4, advance(old, new, values, at as u32, (last_tie, beats)));
                    std::mem::swap(&mut old, &mut new);
                }
                let changed = positions.iter_mut().zip(old.1).filter(|pair| pair.1 != u32::MAX);
                changed.for_each(|(position, at)| *position = first as i64 + i64::from(at));
            }
            (rest, index) = (later, index + count);
        }
    });
}

#[inline(always)]
fn wins<T: Number>(value: T, best: T, (last_tie, beats): (bool, impl Fn(T, T) -> bool)) -> bool {
    beats(value, best) | (last_tie & (value == best)) | value.is_unordered()
}

/// Each column's best value so far, and its position.
type Leaders<T> = ([T; BAND], [u32; BAND]);

#[inline(always)]
fn advance<T: Number>(
    old: &Leaders<T>,
    new: &mut Leaders<T>,
    values: &[T],
    at: u32,
    order: (bool, impl Fn(T, T) -> bool + Copy),
) {
    for (i, &value) in values[..values.len().min(BAND)].iter().enumerate() {
        let (best, found) = (old.0[i], old.1[i]);
        let takes = wins(value, best, order);
        new.0[i] = std::hint::select_unpredictable(takes, value, best);
        new.1[i] = std::hint::select_unpredictable(takes, at, found);
    }
}

#[inline(always)]
fn find<T: Number>(block: &[T], wanted: T, last_tie: bool) -> usize {
    let is_wanted = |&value: &T| (value == wanted) | value.is_unordered();
    let has = |group: &[T]| group.iter().fold(false, |any, value| any | is_wanted(value));
    mark!("search in vectors");
    let from_back = last_tie || wanted.is_unordered();
    let (groups, rest) = block.as_chunks::<32>();
    let group = match from_back {
        true if has(rest) => None,
        true => groups.iter().rposition(|group| has(group)),
        false => groups.iter().position(|group| has(group)),
    };
    let mut values = group.map_or(rest, |group| &groups[group]).iter();
    let within = if from_back { values.rposition(is_wanted) } else { values.position(is_wanted) };
    // Another process may have changed shared memory meanwhile.
    within.map_or(0, |within| 32 * group.unwrap_or(groups.len()) + within)
}

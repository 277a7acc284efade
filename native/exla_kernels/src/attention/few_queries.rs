//! Attention for the few queries of one new token. The features are in the lanes, and the threads
//! share the keys: each part of them gets a softmax of its own, and the parts are merged.

use rten_simd::Isa;
use rten_simd::ops::{BitOps, NumOps};

use super::masks::{BLOCK, IS_BIASED, IS_READ};
use super::problem::{Problem, Shape};
use super::rows::WIDEST;
use super::softmax::{NO_SCORE, biased, round, weight};
use crate::Result;
use crate::context::block::Block;
use crate::context::threads::{Shared, for_ranges};
use crate::context::workspace::{Workspace, with_workspace};
use crate::matmul::Sum;
use crate::simd::{for_each_isa, lanes, load, store};

pub const MOST_ROWS: usize = 8;
/// The blocks in a part. It is fixed, so that a result does not depend on the number of threads.
const PART: usize = 4;

/// A head, its queries' rows of the masks, and the first block of a part.
struct Part {
    head: usize,
    indices: [usize; MOST_ROWS],
    first: usize,
}

/// The result of a part has these for each query: the weighted sum of the values, and then the largest
/// score and the total of the weights.
fn partial_size(shape: Shape) -> usize {
    shape.width.next_multiple_of(WIDEST) + WIDEST
}

pub fn run(problem: &Problem<'_>) -> Result<()> {
    let (shape @ Shape { depth, width, .. }, masks) = (problem.shape, &problem.masks);
    let (rows, mut parts) = (shape.rows(), Vec::new());
    for head in 0..shape.heads() {
        let indices = std::array::from_fn(|row| masks.index(shape.query(head, row.min(rows - 1))));
        let end = indices.iter().map(|&index| masks.row(index).end).max().unwrap_or(0);
        let blocks = end.div_ceil(BLOCK);
        let is_read = |block| masks.block(&indices[..rows], block).0 & IS_READ != 0;
        let firsts =
            (0..blocks).step_by(PART).filter(|&it| (it..blocks.min(it + PART)).any(is_read));
        parts.extend(firsts.map(|first| Part { head, indices, first }));
    }

    let each = rows * partial_size(shape);
    let mut partials = Block::new(parts.len() * each * size_of::<f32>())?;
    let partials: &mut [f32] = bytemuck::cast_slice_mut(&mut partials);
    let [deep, wide] = [depth, width].map(|size| size.next_multiple_of(WIDEST));
    let counts = [rows * deep, BLOCK * deep, BLOCK * wide, rows * BLOCK, BLOCK];
    let size = counts.map(Workspace::size_of::<f32>).iter().sum();
    let cost = shape.keys.min(PART * BLOCK) * (depth + width) * (rows + 4) / 4;
    let start = Shared::new(partials.as_mut_ptr());
    for_ranges(parts.len(), cost, &|indices| {
        with_workspace(size, |mut space| {
            let [queries, keys, values, scores, line] =
                counts.map(|count| space.take::<f32>(count));
            // The features that fill the last vector must add nothing.
            if deep > depth {
                queries.fill(0.0);
                keys.fill(0.0);
            }
            let mut memory = Memory { queries, keys, values, scores, line };
            for index in indices {
                let out = start.at((index * each) as isize);
                // SAFETY: the memory was sized for a block, and each part goes to one task.
                unsafe { attend(problem, &parts[index], (&raw mut memory).cast(), out) };
            }
        })
    })?;

    let mut rest = &mut *partials;
    for of_head in parts.chunk_by(|a, b| a.head == b.head) {
        let own;
        (own, rest) = rest.split_at_mut(of_head.len() * each);
        for row in 0..rows {
            let result = merge(&mut own[row * partial_size(shape)..], each, wide);
            // SAFETY: the tasks have ended.
            unsafe { problem.write(shape.query(of_head[0].head, row), result) };
        }
    }
    Ok(())
}

/// Merges one query's results for each part, which are `step` apart, into the first.
fn merge(partials: &mut [f32], step: usize, wide: usize) -> &[f32] {
    let largest = partials.chunks(step).map(|part| part[wide]).fold(NO_SCORE, f32::max);
    let share = |part: &[f32]| (part[wide] - largest).exp();
    let total: f32 = partials.chunks(step).map(|part| share(part) * part[wide + 1]).sum();
    let (first, others) = partials.split_at_mut(step.min(partials.len()));
    let factor = share(first) / total;
    let result = &mut first[..wide];
    result.iter_mut().for_each(|sum| *sum *= factor);
    for part in others.chunks(step) {
        let factor = share(part) / total;
        result.iter_mut().zip(part).for_each(|(sum, term)| *sum += factor * term);
    }
    result
}

struct Memory<'a> {
    queries: &'a mut [f32],
    /// One block.
    keys: &'a mut [f32],
    values: &'a mut [f32],
    /// A row of a block's keys for each query.
    scores: &'a mut [f32],
    line: &'a mut [f32],
}

for_each_isa! {
    unsafe fn attend<>(isa: I, problem: &'a Problem<'a>, part: &'a Part, memory: *mut Memory<'a>, out: *mut f32) {
        let (shape @ Shape { depth, width, .. }, masks) = (problem.shape, &problem.masks);
        let [deep, wide] = [depth, width].map(|size| size.next_multiple_of(WIDEST));
        let (rows, pitch, memory) = (shape.rows(), partial_size(shape), &mut *memory);
        let out = std::slice::from_raw_parts_mut(out, rows * pitch);
        out.fill(0.0);
        for row in 0..rows {
            let [batch, head, at] = shape.query(part.head, row);
            problem.query.read([batch, head], at..at + 1, 0..depth, (&mut memory.queries[row * deep..], 0));
            out[row * pitch + wide] = NO_SCORE;
        }

        for block in part.first..shape.keys.div_ceil(BLOCK).min(part.first + PART) {
            let (state, keys) = masks.block(&part.indices[..rows], block);
            if state & IS_READ == 0 {
                continue;
            }
            let (key_head, count) = (shape.key_head(part.head), keys.len());
            problem.key.read(key_head, keys.clone(), 0..depth, (memory.keys, deep));
            problem.value.read(key_head, keys.clone(), 0..width, (memory.values, wide));
            for row in 0..rows {
                let scores = &mut memory.scores[row * BLOCK..][..BLOCK];
                score(isa, &memory.queries[row * deep..][..deep], memory.keys, problem.scale, &mut scores[..count]);
                if let Some(bias) = masks.bias.filter(|_| state & IS_BIASED != 0) {
                    let [batch, head, at] = shape.query(part.head, row);
                    bias.read([batch, head], at..at + 1, keys.clone(), (memory.line, 0));
                    scores.iter_mut().zip(&memory.line[..count]).for_each(|(score, &bias)| *score = biased(*score, bias));
                    if masks.row(part.indices[row]).rounds {
                        round(&mut scores[..count], problem.softmax);
                    }
                }
                scores[count..].fill(f32::NEG_INFINITY);
                let (sums, statistics) = out[row * pitch..][..pitch].split_at_mut(wide);
                let correction = weigh(isa, scores, statistics);
                add_values(isa, &scores[..count], memory.values, correction, sums);
            }
        }
    }
}

/// # Safety
/// The query must be whole vectors, and `keys` must have a row like it for each score.
#[inline(always)]
unsafe fn score<I: Isa>(isa: I, query: &[f32], keys: &[f32], scale: f32, scores: &mut [f32]) {
    const KEYS: usize = 8;
    let (ops, lanes, deep) = (isa.f32(), lanes::<f32, I>(), query.len());
    for (group, scores) in scores.chunks_mut(KEYS).enumerate() {
        let (mut sums, keys) =
            ([ops.zero(); KEYS], keys[group * KEYS * deep..][..KEYS * deep].as_ptr());
        for at in (0..deep).step_by(lanes) {
            // SAFETY: the caller's promise.
            unsafe {
                let terms = load::<f32, I>(query.as_ptr().add(at));
                for k in 0..KEYS {
                    sums[k] = ops.mul_add(terms, load::<f32, I>(keys.add(k * deep + at)), sums[k]);
                }
            }
        }
        let totals = crate::simd::totals(isa, sums);
        scores.iter_mut().zip(totals).for_each(|(score, total)| *score = total * scale);
    }
}

/// Turns a block's scores into weights, and gives the factor by which the earlier weights change.
#[inline(always)]
fn weigh<I: Isa>(isa: I, scores: &mut [f32], statistics: &mut [f32]) -> f32 {
    let (ops, lanes, earlier) = (isa.f32(), lanes::<f32, I>(), statistics[0]);
    let mut largest = ops.splat(earlier);
    for part in scores.chunks_exact(lanes) {
        largest = ops.max(ops.load(part), largest);
    }
    let (largest, mut total) = (ops.fold_splat(largest, earlier, f32::max), ops.zero());
    for part in scores.chunks_exact_mut(lanes) {
        let weights = weight(isa, ops.sub(ops.load(part), largest));
        total = ops.add(total, weights);
        ops.store(weights, part);
    }
    let correction =
        crate::simd::lane::<f32, I>(&weight(isa, ops.sub(ops.splat(earlier), largest)), 0);
    statistics[0] = crate::simd::lane::<f32, I>(&largest, 0);
    statistics[1] = statistics[1] * correction + f32::total::<I>(total);
    correction
}

/// # Safety
/// `sums` must be whole vectors, and `values` must have a row like it for each weight.
#[inline(always)]
unsafe fn add_values<I: Isa>(
    isa: I,
    weights: &[f32],
    values: &[f32],
    correction: f32,
    sums: &mut [f32],
) {
    let (ops, lanes, wide, mut first) = (isa.f32(), lanes::<f32, I>(), sums.len(), 0);
    macro_rules! vectors {
        ($count:literal) => {
            while first + $count * lanes <= wide {
                let mut totals = [ops.zero(); $count];
                // SAFETY: the caller's promise.
                unsafe {
                    for (key, &weight) in weights.iter().enumerate() {
                        let row = values.as_ptr().add(key * wide + first);
                        for v in 0..$count {
                            totals[v] = ops.mul_add(
                                ops.splat(weight),
                                load::<f32, I>(row.add(v * lanes)),
                                totals[v],
                            );
                        }
                    }
                    for total in totals {
                        let at = sums.as_mut_ptr().add(first);
                        store::<f32, I>(
                            ops.mul_add(load::<f32, I>(at), ops.splat(correction), total),
                            at,
                        );
                        first += lanes;
                    }
                }
            }
        };
    }
    vectors!(8);
    vectors!(4);
    vectors!(1);
}

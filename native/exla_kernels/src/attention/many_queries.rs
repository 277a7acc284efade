//! Attention with a query in each lane of a vector. The softmax then needs no sum across lanes, and
//! keys and values need no transposing.

use std::ops::Range;

use rten_simd::Isa;
use rten_simd::ops::{BitOps, NumOps};

use super::masks::{BLOCK, IS_BIASED, IS_READ};
use super::problem::{Problem, Shape};
use super::rows::WIDEST;
use super::softmax::{NO_SCORE, biased, round, weight};
use crate::Result;
use crate::context::threads::{for_ranges, thread_count};
use crate::context::workspace::{Workspace, with_workspace};
use crate::simd::{Vector, for_each_isa, lanes, load, store};

/// The most queries of a task. They share the widening of each block.
const MOST_ROWS: usize = 96;
/// A task's queries are a multiple of this, which fills vectors of any size.
const FEWEST_ROWS: usize = 16;
/// The vectors of a tile. With six rows of a matmul, they fill AVX2's registers.
const VECTORS: usize = 2;

/// Evaluates `$body` on groups of `$R` rows that cover `$count`. The last may have up to three too many.
macro_rules! in_groups {
    ($count:expr, |$first:ident, $R:ident| $body:block) => {
        let mut $first = 0;
        while $first < $count {
            if matches!($count - $first, 5 | 6 | 9..) {
                const $R: usize = 6;
                $body
                $first += $R;
            } else {
                const $R: usize = 4;
                $body
                $first += $R;
            }
        }
    };
}

/// The room for the features of a value, with those that a last group has too many.
fn pitch(width: usize) -> usize {
    (width + 3).next_multiple_of(8)
}

pub fn run(problem: &Problem<'_>) -> Result<()> {
    let shape @ Shape { keys, depth, width, .. } = problem.shape;
    let (wanted, all) = ((2 * thread_count()).div_ceil(shape.heads()), shape.rows());
    let piece = all.div_ceil(all.div_ceil(MOST_ROWS).max(wanted)).next_multiple_of(FEWEST_ROWS);
    let (pieces, pitch) = (all.div_ceil(piece), pitch(width));
    let counts = [
        piece * depth,
        piece * pitch,
        2 * piece,
        BLOCK * depth,
        BLOCK * pitch,
        BLOCK * VECTORS * WIDEST,
        BLOCK,
    ];
    let size = counts.map(Workspace::size_of::<f32>).iter().sum();
    let cost = (piece * (depth + width) / 4).saturating_mul(keys);
    for_ranges(shape.heads() * pieces, cost, &|tasks| {
        with_workspace(size, |mut space| {
            let [queries, sums, statistics, keys, values, scores, line] =
                counts.map(|count| space.take::<f32>(count));
            let mut memory = Memory { queries, sums, statistics, keys, values, scores, line };
            for task in tasks {
                let first = task % pieces * piece;
                let task =
                    Task { problem, head: task / pieces, rows: first..all.min(first + piece) };
                // SAFETY: the memory was sized for a piece, and each piece goes to one task.
                unsafe { attend(&task, (&raw mut memory).cast()) };
            }
        })
    })
}

struct Task<'a> {
    problem: &'a Problem<'a>,
    head: usize,
    rows: Range<usize>,
}

struct Memory<'a> {
    /// For each tile, a row of lanes for each feature.
    queries: &'a mut [f32],
    sums: &'a mut [f32],
    /// For each tile, the largest score of each lane so far, and then the total of its weights.
    statistics: &'a mut [f32],
    /// One block. Before the first and after the last, they hold a tile's queries and results.
    keys: &'a mut [f32],
    values: &'a mut [f32],
    /// A row of one tile's lanes for each key.
    scores: &'a mut [f32],
    line: &'a mut [f32],
}

/// The lanes of each tile.
#[inline(always)]
fn tiles(rows: usize, lanes: usize) -> impl Iterator<Item = Range<usize>> {
    let (all, size) = (rows.next_multiple_of(lanes), VECTORS * lanes);
    (0..all).step_by(size).map(move |first| first..all.min(first + size))
}

for_each_isa! {
    unsafe fn attend<>(isa: I, task: &'a Task<'a>, memory: *mut Memory<'a>) {
        let (&Task { problem, head, ref rows }, memory) = (task, &mut *memory);
        let (shape @ Shape { depth, width, .. }, masks) = (problem.shape, &problem.masks);
        let (lanes, pitch, count) = (lanes::<f32, I>(), pitch(width), rows.len());
        // The last query stands in for any that are missing, and their results are dropped.
        let (mut queries, mut indices) = ([[0; 3]; MOST_ROWS], [0; MOST_ROWS]);
        for lane in 0..count.next_multiple_of(lanes) {
            queries[lane] = shape.query(head, rows.start + lane.min(count - 1));
            indices[lane] = masks.index(queries[lane]);
            problem.query.prefetch(isa, queries[lane]);
        }
        for tile in tiles(count, lanes) {
            for (row, &[batch, query_head, at]) in memory.keys.chunks_exact_mut(depth).zip(&queries[tile.clone()]) {
                problem.query.read([batch, query_head], at..at + 1, 0..depth, (row, 0));
            }
            let features = memory.queries[tile.start * depth..tile.end * depth].chunks_exact_mut(tile.len());
            exla_linalg::transpose(features, |lane| &memory.keys[lane * depth..]);
            let (largest, totals) = memory.statistics[2 * tile.start..2 * tile.end].split_at_mut(tile.len());
            largest.fill(NO_SCORE);
            totals.fill(0.0);
        }
        memory.sums.fill(0.0);
        queries[..count].iter().for_each(|&query| problem.prefetch_result(isa, query));

        for block in 0..shape.keys.div_ceil(BLOCK) {
            let (state, keys) = masks.block(&indices[..count], block);
            if state & IS_READ == 0 {
                continue;
            }
            problem.key.read(shape.key_head(head), keys.clone(), 0..depth, (memory.keys, depth));
            problem.value.read(shape.key_head(head), keys, 0..width, (memory.values, pitch));
            for lanes_of_tile in tiles(count, lanes) {
                let indices = &indices[lanes_of_tile.clone()];
                let (state, keys) = masks.block(indices, block);
                let tile = Tile {
                    problem,
                    first: lanes_of_tile.start,
                    queries: &queries[lanes_of_tile],
                    indices,
                    keys,
                    is_biased: state & IS_BIASED != 0,
                };
                match indices.len() / lanes {
                    _ if state & IS_READ == 0 => {}
                    1 => tile.add_block::<I, 1>(isa, memory),
                    _ => tile.add_block::<I, VECTORS>(isa, memory),
                }
            }
        }

        for tile in tiles(count, lanes) {
            let totals = &memory.statistics[2 * tile.start + tile.len()..2 * tile.end];
            let sums = &mut memory.sums[tile.start * pitch..tile.end * pitch];
            for row in sums.chunks_exact_mut(tile.len()) {
                row.iter_mut().zip(totals).for_each(|(sum, total)| *sum /= total);
            }
            let results = &mut memory.values[..tile.len() * width];
            exla_linalg::transpose(results.chunks_exact_mut(width), |feature| &sums[feature * tile.len()..]);
            for (&query, result) in queries[tile.start..count].iter().zip(results.chunks_exact(width)) {
                problem.write(query, result);
            }
        }
    }
}

/// The queries in a few vectors, and the keys of one block that they read.
struct Tile<'a> {
    problem: &'a Problem<'a>,
    /// Its first lane among the task's.
    first: usize,
    queries: &'a [[usize; 3]],
    /// The row of the masks for each lane.
    indices: &'a [usize],
    keys: Range<usize>,
    is_biased: bool,
}

impl Tile<'_> {
    /// # Safety
    /// The tile must have `V` vectors, and the memory must have been sized for them.
    #[inline(always)]
    unsafe fn add_block<I: Isa, const V: usize>(&self, isa: I, memory: &mut Memory<'_>) {
        let (ops, lanes, count) = (isa.f32(), lanes::<f32, I>(), self.keys.len());
        let (Shape { depth, width, .. }, across) = (self.problem.shape, V * lanes);
        let (pitch, scale) = (pitch(width), ops.splat(self.problem.scale));
        // SAFETY: the caller's promise. A block has room for whole groups of rows.
        unsafe {
            let queries = memory.queries.as_ptr().add(self.first * depth);
            in_groups!(count, |key, R| {
                let keys = memory.keys.as_ptr().add(key * depth);
                let sums = multiply::<I, R, V>(isa, (keys, [depth, 1]), queries, depth);
                for r in 0..R {
                    for v in 0..V {
                        let at = memory.scores.as_mut_ptr().add((key + r) * across + v * lanes);
                        store::<f32, I>(ops.mul(sums[r][v], scale), at);
                    }
                }
            });
            if self.is_biased {
                self.add_bias(&mut memory.scores[..count * across], memory.line, across);
            }

            let (scores, mut corrections) = (memory.scores.as_mut_ptr(), [ops.zero(); V]);
            let statistics = memory.statistics.as_mut_ptr().add(2 * self.first);
            let (mut largest, mut totals) = ([ops.zero(); V], [ops.zero(); V]);
            for v in 0..V {
                largest[v] = load::<f32, I>(statistics.add(v * lanes));
            }
            let earlier = largest;
            for key in 0..count {
                for v in 0..V {
                    largest[v] =
                        ops.max(load::<f32, I>(scores.add(key * across + v * lanes)), largest[v]);
                }
            }
            for key in 0..count {
                for v in 0..V {
                    let at = scores.add(key * across + v * lanes);
                    let weight = weight(isa, ops.sub(load::<f32, I>(at), largest[v]));
                    totals[v] = ops.add(totals[v], weight);
                    store::<f32, I>(weight, at);
                }
            }
            for v in 0..V {
                let total = statistics.add(across + v * lanes);
                corrections[v] = weight(isa, ops.sub(earlier[v], largest[v]));
                store::<f32, I>(largest[v], statistics.add(v * lanes));
                store::<f32, I>(
                    ops.mul_add(load::<f32, I>(total), corrections[v], totals[v]),
                    total,
                );
            }

            in_groups!(width, |feature, R| {
                let values = memory.values.as_ptr().add(feature);
                let sums = multiply::<I, R, V>(isa, (values, [1, pitch]), scores, count);
                let out = memory.sums.as_mut_ptr().add(self.first * pitch + feature * across);
                for r in 0..R {
                    for v in 0..V {
                        let at = out.add(r * across + v * lanes);
                        let sum = ops.mul_add(load::<f32, I>(at), corrections[v], sums[r][v]);
                        store::<f32, I>(sum, at);
                    }
                }
            });
        }
    }

    #[inline(always)]
    fn add_bias(&self, scores: &mut [f32], line: &mut [f32], across: usize) {
        let (masks, is_shared) =
            (&self.problem.masks, self.indices.iter().all(|&index| index == self.indices[0]));
        let Some(bias) = masks.bias else { return };
        for lane in 0..if is_shared { 1 } else { across } {
            if lane == 0 || self.indices[lane] != self.indices[lane - 1] {
                let [batch, head, at] = self.queries[lane];
                bias.read([batch, head], at..at + 1, self.keys.clone(), (line, 0));
            }
            for (row, &bias) in scores.chunks_exact_mut(across).zip(&*line) {
                match is_shared {
                    true => row.iter_mut().for_each(|score| *score = biased(*score, bias)),
                    false => row[lane] = biased(row[lane], bias),
                }
            }
        }
        if self.indices.iter().any(|&index| masks.row(index).rounds) {
            round(scores, self.problem.softmax);
        }
    }
}

/// Multiplies `R` rows by `depth` rows of `V` vectors. `steps` lead to the next row of the left
/// factor, and to its next term.
#[inline(always)]
unsafe fn multiply<I: Isa, const R: usize, const V: usize>(
    isa: I,
    (mut left, steps): (*const f32, [usize; 2]),
    mut right: *const f32,
    depth: usize,
) -> [[Vector<I>; V]; R] {
    let (ops, lanes) = (isa.f32(), lanes::<f32, I>());
    let mut sums = [[ops.zero(); V]; R];
    // SAFETY: the caller has both factors.
    unsafe {
        for _ in 0..depth {
            let mut terms = [ops.zero(); V];
            for v in 0..V {
                terms[v] = load::<f32, I>(right.add(v * lanes));
            }
            for r in 0..R {
                let factor = ops.splat(*left.add(r * steps[0]));
                for v in 0..V {
                    sums[r][v] = ops.mul_add(factor, terms[v], sums[r][v]);
                }
            }
            (left, right) = (left.wrapping_add(steps[1]), right.add(V * lanes));
        }
    }
    sums
}

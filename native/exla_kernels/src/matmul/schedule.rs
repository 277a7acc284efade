//! Chooses the kernel for a matmul in one type, and cuts the matmul into tasks for it.

use std::any::TypeId;

use bytemuck::{cast_slice, cast_slice_mut};

use super::contraction::{Axis, Contraction, Matrices, Task, size, strides};
use super::lanewise::Lanes;
use super::packed::{self, Blocking, Finish, Packer};
use super::panels::{self, Pack};
use super::source::{Bf16, Reader, Source};
use super::sum::{Sum, tile_width_here};
use super::thin::{self, Lines, Multiply};
use super::tiny::{self, Tiny};
use super::{lanewise, pairs, streamed, tiles, transposed};
use crate::Result;
use crate::context::block::Block;
use crate::context::threads::{Shared, for_chunks, for_ranges, thread_count};
use crate::view::{Axes, place};

/// The deepest that one running total goes in the packed kernel, before its sums are set aside.
const DEEPEST_PART: usize = 8192;
/// The same for the kernels that set no sums aside.
const DEEPEST_WHOLE: usize = 2 * DEEPEST_PART;
/// The same for the tiny kernel, whose threads share such parts.
const TINY_PART: usize = 512;
/// From this many rows on, `bf16` is packed in pairs on a processor that is faster so.
const PAIRS_FROM: usize = 33;
/// The most partial sums to set aside, where there is a choice.
const MOST_PARTIAL_SUMS: usize = 4 << 20;
/// About the bytes of a matrix that stay in the cache while groups of rows take turns at them.
const TURN_BYTES: usize = 128 << 10;
/// The most rows in a task of the packed kernel, and how many take as long as packing their blocks.
const MOST_PACKED_ROWS: usize = 1024;
const PACKING_ROWS: usize = 32;
/// The fewest multiplications that are worth a task.
const TASK_WORK: usize = 1 << 18;

/// Everything that the kernels need for one type of factor.
#[derive(Clone, Copy)]
pub struct Factor<T> {
    reader: Reader<T>,
    pack: Pack<T>,
    bits: usize,
    source: TypeId,
    tiny: Option<tiny::Multiply<T>>,
    thin: fn(Lines, usize) -> Multiply<T>,
    streamed: streamed::Multiply<T>,
}

impl<T: Sum> Factor<T> {
    pub fn of<S: Source<T>>() -> Self {
        Self {
            reader: Reader::of::<S>(),
            pack: panels::pack::<T, S>,
            bits: S::BITS,
            source: TypeId::of::<S>(),
            tiny: tiny::choose::<T, S>(),
            thin: thin::choose::<T, S>,
            streamed: streamed::choose::<T, S>(),
        }
    }
}

enum Method<T> {
    Packed(Packer<T>),
    Thin(Lines, Multiply<T>),
    Streamed(streamed::Multiply<T>),
    Transposed(transposed::Readers<T>),
    Lanewise(Lanes),
    Tiny(Tiny, tiny::Multiply<T>),
}

/// An extent, cut into equal pieces but for the last.
#[derive(Clone, Copy)]
struct Cut {
    size: usize,
    piece: usize,
    count: usize,
}

impl Cut {
    /// About `count` pieces, each a multiple of `unit`.
    fn new(size: usize, count: usize, unit: usize) -> Self {
        let piece = size.div_ceil(count.max(1)).next_multiple_of(unit);
        Self { size, piece, count: size.div_ceil(piece) }
    }

    /// Takes the piece that the lowest digit of `index` names.
    #[inline]
    fn take(self, index: &mut usize) -> (usize, std::ops::Range<usize>) {
        let number = if self.count == 1 {
            0
        } else {
            std::mem::replace(index, *index / self.count) % self.count
        };
        (number, number * self.piece..self.size.min((number + 1) * self.piece))
    }
}

pub struct Schedule<T> {
    method: Method<T>,
    /// Whether the factors have changed places.
    swapped: bool,
    left: Reader<T>,
    offsets: [isize; 2],
    /// The axes of the batch in the left factor, the right one and the result.
    batch: [Axes; 3],
    matrices: Matrices,
    rows: Cut,
    depth: Cut,
    columns: Cut,
    tasks: usize,
    result_count: usize,
}

/// Along which axes the right factor is stored, if a thin kernel can read it.
fn thin_lines(shape: &Contraction) -> Option<Lines> {
    let run = |group: &[Axis]| {
        strides(group, |axis| axis.right).pop().filter(|axis| axis.1 == 1).map_or(0, |axis| axis.0)
    };
    let rows = size(&shape.rows);
    // If the result is stored along the rows, the packed kernel reads the matrix where it lies too.
    let is_turned = shape.rows.last().is_some_and(|axis| axis.out == 1);
    let most = if is_turned { 3 * thin::ROWS } else { 5 * thin::MOST_ROWS };
    match (rows <= thin::ROWS, run(&shape.columns), run(&shape.depth)) {
        (true, columns, depth) if columns > depth => Some(Lines::Rows),
        (true, _, depth) => (depth > 0).then_some(Lines::Columns),
        // A few more rows take turns at a part of the matrix.
        (false, _, depth) => {
            (rows <= most && depth >= 128 && is_large(shape)).then_some(Lines::Columns)
        }
    }
}

/// If the lanewise kernel suits the matmul, takes the axes that it goes along, and makes a batch of
/// the rest.
fn take_lanes(shape: &mut Contraction) -> Option<Lanes> {
    let moves = |axis: &&Axis, right| [axis.left, axis.right, axis.out] == [1, right, 1];
    // Rows that overlap in memory are those of a convolution. With one filter, it is no matmul.
    let slides = |axis: &&Axis| {
        let has_one_filter =
            shape.columns.is_empty() && shape.depth.iter().any(|tap| tap.left == 1);
        has_one_filter && moves(axis, 0) && (16..=4096).contains(&axis.size)
    };
    let along = match shape.batch.last().filter(|axis| moves(axis, 1)) {
        Some(_) => shape.batch.pop()?,
        None => shape.rows.last().filter(slides).is_some().then(|| shape.rows.pop())??,
    };
    let free =
        std::mem::take(&mut shape.rows).into_iter().chain(std::mem::take(&mut shape.columns));
    shape.batch.extend(free);
    shape.batch.sort_by_key(|axis| -axis.out);
    let runs =
        shape.batch.last().filter(|axis| axis.right == 0 && axis.size * along.size <= 1 << 14);
    let runs = runs.map(|axis| (axis.size, [axis.left, axis.out]));
    runs.inspect(|_| _ = shape.batch.pop());
    let axes = Matrices::of(shape);
    let depth =
        (0..size(&shape.depth)).map(|p| [place(&axes.left_depth, p), place(&axes.right_depth, p)]);
    let (count, right_step) = (along.size, along.right as usize);
    Some(Lanes { count, right_step, depth: depth.collect(), runs: runs.unwrap_or((1, [0; 2])) })
}

/// Whether the right factor is likely to come from memory, and not from a cache.
fn is_large(shape: &Contraction) -> bool {
    size(&shape.depth) * size(&shape.columns) >= 1 << 16
}

fn suits_streaming<T>(shape: &Contraction) -> bool {
    let is_run = |stride| matches!(strides(&shape.columns, stride)[..], [(n, 1)] if n >= 4 * tile_width_here::<T>());
    size(&shape.rows) <= streamed::MOST_ROWS
        && is_large(shape)
        && size(&shape.depth) <= DEEPEST_WHOLE
        && strides(&shape.depth, |axis| axis.right).len() == 1
        && is_run(|axis| axis.right)
        && is_run(|axis| axis.out)
}

fn suits_transposing(shape: &Contraction) -> bool {
    let (rows, columns) = (size(&shape.rows), size(&shape.columns));
    rows <= transposed::MOST_ROWS.min(columns / 2)
        && is_large(shape)
        && matches!(strides(&shape.depth, |axis| axis.right)[..], [(128..=DEEPEST_WHOLE, 1)])
        && strides(&shape.columns, |axis| axis.right).len() == 1
        && matches!(strides(&shape.columns, |axis| axis.out)[..], [(_, 1)])
}

impl<T: Sum> Schedule<T> {
    /// The contraction must have been simplified.
    pub fn new(mut shape: Contraction, mut factors: [Factor<T>; 2]) -> Self {
        let (result_count, k) = (shape.result_count(), size(&shape.depth));
        let suits_lanes = k <= 1024 && factors.iter().all(|factor| factor.reader.is_plain);
        let lanes = suits_lanes.then(|| take_lanes(&mut shape)).flatten();

        // Thin kernels want the few vectors on the left, and the packed one wants the result's rows.
        let mut other = shape.clone();
        other.swap();
        let tiny_parts = k.div_ceil(TINY_PART).min(MOST_PARTIAL_SUMS / result_count).max(1);
        let may_be_tiny = factors[0].source == factors[1].source && k / tiny_parts <= DEEPEST_PART;
        let tiny =
            factors[0].tiny.filter(|_| may_be_tiny && lanes.is_none()).and_then(|multiply| {
                let turned = || Tiny::of::<T>(&other).map(|tiny| (tiny, multiply, true));
                Tiny::of::<T>(&shape).map(|tiny| (tiny, multiply, false)).or_else(turned)
            });
        let swapped = match (thin_lines(&shape), thin_lines(&other)) {
            _ if lanes.is_some() || tiny.is_some() => tiny.is_some_and(|tiny| tiny.2),
            (Some(_), Some(_)) => size(&other.rows) < size(&shape.rows),
            (None, None) => shape.rows.last().is_some_and(|axis| axis.out == 1),
            (straight, _) => straight.is_none(),
        };
        if swapped {
            shape = other;
            factors.reverse();
        }

        let threads = thread_count();
        let is_bf16 = factors.iter().all(|factor| factor.source == TypeId::of::<Bf16>());
        let prefers_pairs = is_bf16 && size(&shape.rows) >= PAIRS_FROM && pairs::suit(&shape);
        let (method, [rows, depth, columns]) = if let Some(lanes) = lanes {
            (Method::Lanewise(lanes), [1, k, 1].map(|size| Cut::new(size, 1, 1)))
        } else if let Some((tiny, multiply, _)) = tiny {
            shape.batch.pop();
            let (depth, items) = (Cut::new(k, tiny_parts, 1), tiny.batch.size);
            // The matrices of a task stay in the first-level cache from one tile to the next.
            let each = (4 * TINY_PART).div_ceil(depth.piece * tiny.work());
            let batch = Cut::new(items, items.div_ceil(each), 1);
            (Method::Tiny(tiny, multiply), [batch, depth, Cut::new(1, 1, 1)])
        } else if let Some(lines) = thin_lines(&shape) {
            let (m, n, batch) = (size(&shape.rows), size(&shape.columns), size(&shape.batch));
            // Each task reads a stretch of memory of its own, which is what prefetching is best at.
            let wanted = (k * n / (TASK_WORK / 8)).min(2 * threads / batch);
            let turns = m.div_ceil(thin::MOST_ROWS);
            let in_turns = if turns > 1 { k * n * factors[1].bits / (8 * TURN_BYTES) } else { 0 };
            let pieces = n.div_ceil(thin::BLOCK).max(in_turns);
            let (parts, pieces) = match lines {
                Lines::Rows => ((wanted / pieces).max(k / 1024), pieces),
                Lines::Columns if n >= 16 * wanted => (1, pieces.max(wanted)),
                Lines::Columns => (wanted, pieces),
            };
            let parts = parts.min(MOST_PARTIAL_SUMS / result_count).min(256);
            let cuts = [Cut::new(m, turns, 1), Cut::new(k, parts, 16), Cut::new(n, pieces, 16)];
            (Method::Thin(lines, (factors[1].thin)(lines, m)), cuts)
        } else if suits_streaming::<T>(&shape) && !prefers_pairs {
            let (m, n) = (size(&shape.rows), size(&shape.columns));
            let each = threads.div_ceil(size(&shape.batch));
            let pieces = n.div_ceil(streamed::MOST_COLUMNS).next_multiple_of(each);
            let columns = Cut::new(n, pieces, tile_width_here::<T>());
            (Method::Streamed(factors[1].streamed), [Cut::new(m, 1, 1), Cut::new(k, 1, 1), columns])
        } else if suits_transposing(&shape) && !prefers_pairs {
            let (m, n) = (size(&shape.rows), size(&shape.columns));
            let each = threads.div_ceil(size(&shape.batch));
            let pieces = (m * n).div_ceil(transposed::MOST_SUMS).next_multiple_of(each);
            let [Factor { pack: batch, .. }, Factor { reader: matrix, bits, .. }] = factors;
            let cuts = [Cut::new(m, 1, 1), Cut::new(k, 1, 1), Cut::new(n, pieces, 8 * tiles::ROWS)];
            (Method::Transposed(transposed::Readers { batch, matrix, bits }), cuts)
        } else {
            shape.make_columns_contiguous();
            let sizes = [&shape.rows, &shape.depth, &shape.columns].map(|group| size(group));
            let (blocking, cuts) = packed_cuts::<T>(sizes, size(&shape.batch), threads);
            let [Factor { reader: left, .. }, Factor { pack, bits, .. }] = factors;
            let in_pairs = is_bf16 && pairs::suit(&shape);
            (Method::Packed(Packer { left, pack, bits, blocking, in_pairs }), cuts)
        };
        Self {
            method,
            swapped,
            left: factors[0].reader,
            offsets: shape.offsets,
            batch: [
                strides(&shape.batch, |axis| axis.left),
                strides(&shape.batch, |axis| axis.right),
                strides(&shape.batch, |axis| axis.out),
            ],
            matrices: Matrices::of(&shape),
            tasks: size(&shape.batch) * rows.count * depth.count * columns.count,
            rows,
            depth,
            columns,
            result_count,
        }
    }

    pub fn method_name(&self) -> &'static str {
        match self.method {
            Method::Packed(Packer { in_pairs: true, .. }) => "packed in pairs",
            Method::Packed(_) => "packed",
            Method::Thin(Lines::Rows, _) => "thin, by rows",
            Method::Thin(Lines::Columns, _) => "thin, by columns",
            Method::Streamed(_) => "streamed",
            Method::Transposed(_) => "transposed",
            Method::Lanewise(..) => "lanewise",
            Method::Tiny(..) => "tiny",
        }
    }

    /// The results in a row, if [`Self::run`] can have parts of rows finished as they are complete.
    pub fn finished_width(&self) -> Option<usize> {
        let can = !matches!(self.method, Method::Thin(..) | Method::Lanewise(_) | Method::Tiny(..));
        (can && self.depth.count == 1).then_some(self.columns.size)
    }

    /// # Safety
    /// Every place that the contraction names must be readable in the factors.
    pub unsafe fn run(
        &self,
        mut factors: [*const u8; 2],
        out: &mut [u8],
        finish: Option<&Finish<'_, T>>,
    ) -> Result<()> {
        let out: &mut [T] = cast_slice_mut(out);
        assert_eq!(out.len(), self.result_count);
        if self.swapped {
            factors.reverse();
        }
        let factors = factors.map(|factor| Shared::new(factor.cast_mut()));
        if self.depth.count == 1 {
            // SAFETY: the caller's promise.
            return unsafe { self.run_tasks(&factors, out, finish) };
        }
        let mut parts = Block::new(self.depth.count * size_of_val(out))?;
        // SAFETY: as above.
        unsafe { self.run_tasks(&factors, cast_slice_mut(&mut parts), None) }?;
        add_parts(cast_slice(&parts), out);
        Ok(())
    }

    /// `out` has a whole result for each part of the depth.
    unsafe fn run_tasks(
        &self,
        factors: &[Shared<u8>; 2],
        out: &mut [T],
        finish: Option<&Finish<'_, T>>,
    ) -> Result<()> {
        let (out, [rows, depth, columns]) =
            (Shared::new(out.as_mut_ptr()), [self.rows, self.depth, self.columns]);
        let area = depth.piece.min(depth.size) * columns.piece.min(columns.size);
        let cost = match self.method {
            Method::Lanewise(ref lanes) => area * lanes.count * lanes.runs.0 / 4,
            Method::Tiny(tiny, _) => rows.piece * (area + 4) * tiny.work(),
            _ => area.saturating_mul(rows.piece + 4) / 4,
        };
        for_ranges(self.tasks, cost + 64, &|tasks| {
            for mut index in tasks {
                let ((_, rows), (_, columns)) = match self.method {
                    Method::Thin(..) => (rows.take(&mut index), columns.take(&mut index)),
                    _ => {
                        let columns = columns.take(&mut index);
                        (rows.take(&mut index), columns)
                    }
                };
                let (part, depth) = depth.take(&mut index);
                let [left, right, result] = [0, 1, 2].map(|i| place(&self.batch[i], index));
                let task = Task {
                    left: (factors[0].at(0).cast_const(), self.offsets[0] + left),
                    right: (factors[1].at(0).cast_const(), self.offsets[1] + right),
                    out: out.at((part * self.result_count) as isize + result),
                    rows,
                    depth,
                    columns,
                };
                // SAFETY: the caller's promise, and no two tasks have a result in common.
                unsafe {
                    match &self.method {
                        Method::Packed(packer) => {
                            packed::run(&self.matrices, packer, &task, finish)?
                        }
                        &Method::Thin(lines, multiply) => {
                            thin::run(&self.matrices, self.left, (lines, multiply), &task)?
                        }
                        &Method::Streamed(multiply) => {
                            streamed::run(&self.matrices, (self.left, multiply), &task, finish)?
                        }
                        &Method::Transposed(readers) => {
                            transposed::run(&self.matrices, readers, &task, finish)?
                        }
                        Method::Tiny(tiny, multiply) => multiply(tiny, &task),
                        Method::Lanewise(lanes) => {
                            let starts = [task.left, task.right]
                                .map(|(base, at)| base.cast::<T>().offset(at));
                            lanewise::run(starts, lanes, task.out)
                        }
                    }
                }
            }
            Ok(())
        })
    }
}

fn packed_cuts<T>([m, k, n]: [usize; 3], batch: usize, threads: usize) -> (Blocking, [Cut; 3]) {
    let width = tile_width_here::<T>();
    // Four parts divide evenly among two threads or four.
    let parts = if k > DEEPEST_PART { k.div_ceil(DEEPEST_PART).next_multiple_of(4) } else { 1 };
    let parts = parts.min(MOST_PARTIAL_SUMS / (batch * m * n)).max(1);
    let work = (m * n).saturating_mul(k) / parts;
    let blocking = Blocking::new::<T>(m, k.div_ceil(parts));
    // A task waits for its first block, and packs its blocks anew. So there are few tasks, but for a
    // large matmul enough that a slow thread can take fewer.
    let (others, for_each_thread) =
        (batch * parts, (work / (128 * TASK_WORK * threads)).clamp(1, 4));
    let most = if threads == 1 { 1 } else { (work / TASK_WORK).max(1) };
    let wanted = (for_each_thread * threads).div_ceil(others).min(most);
    let even = (wanted..=most).find(|count| (count * others).is_multiple_of(threads));
    let cuts = |(count, across): (usize, usize)| {
        let down = (count / across).max(m.div_ceil(MOST_PACKED_ROWS));
        [Cut::new(m, down, tiles::ROWS), Cut::new(n, across, width)]
    };
    let time = |[rows, columns]: &[Cut; 2]| {
        let rounds = (others * rows.count * columns.count).div_ceil(threads);
        rounds.saturating_mul((rows.piece + PACKING_ROWS) * columns.piece.min(n))
    };
    let grids = [wanted].into_iter().chain(even).flat_map(|count| {
        (1..=count)
            .filter(move |across| count.is_multiple_of(*across))
            .map(move |across| (count, across))
    });
    let [rows, columns] = grids.map(cuts).min_by_key(time).expect("one task is wanted");
    (blocking, [rows, Cut::new(k, parts, 2), columns])
}

/// Adds whole results pairwise, so that the error grows only with the logarithm of their number.
fn add_parts<T: Sum>(parts: &[T], out: &mut [T]) {
    const CHUNK: usize = 256;
    fn add<T: Sum>(parts: &[T], stride: usize, count: usize, out: &mut [T]) {
        let include = |out: &mut [T], part: &[T]| {
            vectorized!(out.iter_mut().zip(part).for_each(|(sum, &term)| *sum = sum.plus(term)))
        };
        if count <= 8 {
            out.copy_from_slice(&parts[..out.len()]);
            return (1..count).for_each(|index| include(out, &parts[index * stride..]));
        }
        let mut second = [T::ZERO; CHUNK];
        add(parts, stride, count / 2, out);
        add(&parts[count / 2 * stride..], stride, count - count / 2, &mut second[..out.len()]);
        include(out, &second);
    }
    let (stride, count) = (out.len(), parts.len() / out.len());
    for_chunks(out, CHUNK, count, |start, chunk| {
        for (chunk, start) in chunk.chunks_mut(CHUNK).zip((start..).step_by(CHUNK)) {
            add(&parts[start..], stride, count, chunk);
        }
    });
}

#[test]
fn a_packed_matmul_has_few_tasks_of_one_size() {
    let counts =
        |sizes, batch, threads| packed_cuts::<f32>(sizes, batch, threads).1.map(|cut| cut.count);
    assert_eq!(counts([196, 1024, 256], 1, 2), [1, 1, 2]);
    assert_eq!(counts([800, 400, tile_width_here::<f32>()], 1, 2), [2, 1, 1]);
    assert_eq!(counts([512, 384, 1536], 1, 2), [1, 1, 8]);
    assert_eq!(counts([256, 64, 256], 3, 2), [1, 1, 2]);
    assert_eq!(counts([32, 32, 32], 1, 2), [1; 3]);
}

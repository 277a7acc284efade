//! The kernels for a few vectors against a matrix. They read each of its elements once, in the order
//! in which memory has them, so that memory sets their speed.

use rten_simd::Isa;

use super::contraction::{Matrices, Task};
use super::source::{Reader, Source};
use super::sum::Sum;
use crate::Result;
use crate::context::workspace::{Workspace, with_workspace};
use crate::simd::{for_each_isa, has_many_registers, lanes, load, prefetch, store};
use crate::view::{place, places};

/// The most vectors.
pub const ROWS: usize = 4;
/// The same against a large matrix that is stored column by column.
pub const MOST_ROWS: usize = 8;
/// The most elements of the vectors, and of the sums, to keep at hand.
pub const BLOCK: usize = 2048;

/// Adds to `sums[i][j]` the sum over `p` of `vectors[i][p]` times element `(p, j)` of the matrix.
pub struct Part<'a, T> {
    vectors: [*const T; MOST_ROWS],
    sums: [*mut T; MOST_ROWS],
    base: *const u8,
    start: isize,
    /// The matrix has `length` elements in a row from each of these places on.
    lines: &'a [isize],
    length: usize,
}

pub type Multiply<T> = for<'a> unsafe fn(&'a Part<'a, T>);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lines {
    /// The matrix is stored row by row, so the sums gather multiples of its rows.
    Rows,
    /// It is stored column by column, so each sum is a dot product.
    Columns,
}

pub fn choose<T: Sum, S: Source<T>>(lines: Lines, vectors: usize) -> Multiply<T> {
    match (lines, vectors) {
        (Lines::Rows, 1) => |part| {
            // SAFETY: the promise of the pointer's caller.
            unsafe { by_rows::<T, S, 1>(part) }
        },
        (Lines::Rows, _) => |part| {
            // SAFETY: as above.
            unsafe { by_rows::<T, S, ROWS>(part) }
        },
        (Lines::Columns, 1) => |part| {
            // SAFETY: as above.
            unsafe { by_columns::<T, S, 1>(part) }
        },
        (Lines::Columns, ..=ROWS) => |part| {
            // SAFETY: as above.
            unsafe { by_columns::<T, S, ROWS>(part) }
        },
        (Lines::Columns, _) => |part| {
            // SAFETY: as above.
            unsafe { by_columns::<T, S, MOST_ROWS>(part) }
        },
    }
}

/// Lines are read several at a time, one from each of so many equal shares of the matrix. Each share
/// is then one long stream through memory, which is half as fast again as reading neighbouring lines.
macro_rules! in_streams {
    ($together:expr, $alone:expr, $isa:expr, $part:expr, $streams:literal) => {{
        let share = $part.lines.len() / $streams;
        for first in 0..share {
            $together($isa, $part, std::array::from_fn(|stream| first + stream * share));
        }
        for line in share * $streams..$part.lines.len() {
            $alone($isa, $part, [line]);
        }
    }};
}

/// How far ahead in each stream to ask for, in bytes.
const AHEAD: usize = 1024;

for_each_isa! {
    unsafe fn by_rows<T: Sum, S: Source<T>; const M>(isa: I, part: &'a Part<'a, T>) {
        match M {
            1 => in_streams!(add_rows::<T, S, I, M, 8>, add_rows::<T, S, I, M, 1>, isa, part, 8),
            _ => in_streams!(add_rows::<T, S, I, M, 2>, add_rows::<T, S, I, M, 1>, isa, part, 2),
        }
    }
}

/// Adds multiples of the chosen rows.
#[inline(always)]
unsafe fn add_rows<T: Sum, S: Source<T>, I: Isa, const M: usize, const P: usize>(
    isa: I,
    part: &Part<'_, T>,
    chosen: [usize; P],
) {
    let (lanes, line, sums) = (lanes::<T, I>(), 512 / S::BITS, part.sums);
    let base = part.base;
    let rows: [isize; P] = chosen.map(|row| part.start + part.lines[row]);
    // SAFETY: the part describes readable vectors and rows, and writable sums.
    unsafe {
        let mut factors = [[T::splat(isa, T::ZERO); P]; M];
        for (factors, vector) in factors.iter_mut().zip(part.vectors) {
            for (p, factor) in factors.iter_mut().enumerate() {
                *factor = T::splat(isa, *vector.add(chosen[p]));
            }
        }
        macro_rules! step {
            ($j:expr) => {
                let mut totals = [T::splat(isa, T::ZERO); M];
                for p in 0..P {
                    let row = S::load::<I>(base, rows[p] + $j as isize);
                    for i in 0..M {
                        totals[i] = T::mul_add(isa, factors[i][p], row, totals[i]);
                    }
                }
                for i in 0..M {
                    store::<T, I>(
                        T::add(isa, load::<T, I>(sums[i].add($j)), totals[i]),
                        sums[i].add($j),
                    );
                }
            };
        }
        let mut j = 0;
        while j + line <= part.length {
            for row in rows {
                prefetch(isa, S::address(base, row + j as isize).wrapping_add(AHEAD));
            }
            for _ in 0..line / lanes {
                step!(j);
                j += lanes;
            }
        }
        while j + lanes <= part.length {
            step!(j);
            j += lanes;
        }
        for j in j..part.length {
            for i in 0..M {
                let term = |p: usize| {
                    (*part.vectors[i].add(chosen[p])).times(S::get(base, rows[p] + j as isize))
                };
                *sums[i].add(j) = (*sums[i].add(j)).plus((0..P).map(term).fold(T::ZERO, T::plus));
            }
        }
    }
}

for_each_isa! {
    unsafe fn by_columns<T: Sum, S: Source<T>; const M>(isa: I, part: &'a Part<'a, T>) {
        if const { M == 1 } {
            in_streams!(add_dots::<T, S, I, M, 4, 2>, add_dots::<T, S, I, M, 1, 4>, isa, part, 4)
        } else if const { has_many_registers::<I>() } {
            in_streams!(add_dots::<T, S, I, M, 3, 1>, add_dots::<T, S, I, M, 1, 1>, isa, part, 3)
        } else if const { M == ROWS } {
            in_streams!(add_dots::<T, S, I, M, 2, 1>, add_dots::<T, S, I, M, 1, 2>, isa, part, 2)
        } else {
            for line in 0..part.lines.len() {
                add_dots::<T, S, I, M, 1, 1>(isa, part, [line]);
            }
        }
    }
}

/// Adds the dot products with the chosen columns, each in `U` running totals.
#[inline(always)]
unsafe fn add_dots<T: Sum, S: Source<T>, I: Isa, const M: usize, const J: usize, const U: usize>(
    isa: I,
    part: &Part<'_, T>,
    chosen: [usize; J],
) {
    let (lanes, vectors) = (lanes::<T, I>(), part.vectors);
    let (base, line) = (part.base, (512 / S::BITS).max(U * lanes));
    let columns: [isize; J] = chosen.map(|column| part.start + part.lines[column]);
    // SAFETY: the part describes readable vectors and columns, and writable sums.
    unsafe {
        let mut totals = [[[T::splat(isa, T::ZERO); U]; M]; J];
        macro_rules! step {
            ($p:expr, $u:expr) => {
                let mut values = [T::splat(isa, T::ZERO); J];
                for j in 0..J {
                    values[j] = S::load::<I>(base, columns[j] + $p as isize);
                }
                for i in 0..M {
                    let vector = load::<T, I>(vectors[i].add($p));
                    for j in 0..J {
                        totals[j][i][$u] = T::mul_add(isa, vector, values[j], totals[j][i][$u]);
                    }
                }
                $p += lanes;
            };
        }
        let mut p = 0;
        while p + line <= part.length {
            // Where a step reads two cache lines, asking for both is slower.
            for column in columns {
                prefetch(isa, S::address(base, column + p as isize).wrapping_add(AHEAD));
            }
            for _ in 0..line / (U * lanes) {
                for u in 0..U {
                    step!(p, u);
                }
            }
        }
        while p + lanes <= part.length {
            step!(p, 0);
        }
        for j in 0..J {
            let mut joined = [T::splat(isa, T::ZERO); M];
            for i in 0..M {
                joined[i] = totals[j][i][0];
                for &other in &totals[j][i][1..] {
                    joined[i] = T::add(isa, joined[i], other);
                }
            }
            let mut totals = T::totals(isa, joined);
            for p in p..part.length {
                let value = S::get(base, columns[j] + p as isize);
                (0..M).for_each(|i| totals[i] = totals[i].plus((*vectors[i].add(p)).times(value)));
            }
            for i in 0..M {
                *part.sums[i].add(chosen[j]) = (*part.sums[i].add(chosen[j])).plus(totals[i]);
            }
        }
    }
}

/// # Safety
/// The task must lie within readable factors and a result, and no other thread may use its part of
/// that. The right factor's innermost axis along `lines` must have a stride of one.
pub unsafe fn run<T: Sum>(
    axes: &Matrices,
    left: Reader<T>,
    (lines, multiply): (Lines, Multiply<T>),
    task: &Task<T>,
) -> Result<()> {
    let (rows, columns, most) = (task.rows.len(), task.columns.len(), task.depth.len().min(BLOCK));
    // One more row takes the sums that are dropped.
    let sum_rows = rows + 1;
    let size = Workspace::size_of::<T>(sum_rows * columns)
        + Workspace::size_of::<T>(rows * most)
        + Workspace::size_of::<isize>(most.max(columns));
    let follows = matches!(axes.left_depth[..], [(_, 1)]);

    with_workspace(size, |mut space| {
        let (sums, copies) = (space.take::<T>(sum_rows * columns), space.take::<T>(rows * most));
        let table = space.take::<isize>(most.max(columns));
        sums.fill(T::ZERO);
        for first in task.depth.clone().step_by(most) {
            let (depth, (base, start)) = (most.min(task.depth.end - first), task.left);
            let mut vectors = [std::ptr::null(); MOST_ROWS];
            places(&axes.left_depth, first, &mut table[..if follows { 1 } else { depth }]);
            for (row, copy) in copies.chunks_exact_mut(depth).take(rows).enumerate() {
                let start = start + place(&axes.left_rows, task.rows.start + row);
                // The last vector stands in for any that are missing, and their sums are dropped.
                vectors[row..].fill(if follows && left.is_plain {
                    base.cast::<T>().wrapping_offset(start + table[0])
                } else {
                    // SAFETY: the caller's promise.
                    unsafe { left.read(base, start, table, follows, copy) };
                    copy.as_ptr()
                });
            }

            let (along, across, range, count) = match lines {
                Lines::Rows => (
                    &axes.right_columns,
                    &axes.right_depth,
                    task.columns.clone(),
                    first..first + depth,
                ),
                Lines::Columns => (
                    &axes.right_depth,
                    &axes.right_columns,
                    first..first + depth,
                    task.columns.clone(),
                ),
            };
            places(across, count.start, &mut table[..count.len()]);
            let (run, mut at, sums) = (along[along.len() - 1].0, range.start, sums.as_mut_ptr());
            while at < range.end {
                let length = if along.len() == 1 {
                    range.end - at
                } else {
                    (run - at % run).min(range.end - at)
                };
                let done = at - range.start;
                let (skipped, summed) = if lines == Lines::Rows { (0, done) } else { (done, 0) };
                let part = Part {
                    vectors: vectors.map(|vector| vector.wrapping_add(skipped)),
                    sums: std::array::from_fn(|i| {
                        sums.wrapping_add(i.min(rows) * columns + summed)
                    }),
                    base: task.right.0,
                    start: task.right.1 + place(along, at),
                    lines: &table[..count.len()],
                    length,
                };
                // SAFETY: the caller's promise.
                unsafe { multiply(&part) };
                at += length;
            }
        }

        let out_follows = matches!(axes.out_columns[..], [(_, 1)]);
        places(
            &axes.out_columns,
            task.columns.start,
            &mut table[..if out_follows { 1 } else { columns }],
        );
        for (row, sums) in sums.chunks_exact(columns).take(rows).enumerate() {
            let out = task.out.wrapping_offset(place(&axes.out_rows, task.rows.start + row));
            // SAFETY: the caller's promise.
            unsafe {
                match out_follows {
                    true => out.offset(table[0]).copy_from_nonoverlapping(sums.as_ptr(), columns),
                    false => {
                        sums.iter().zip(&*table).for_each(|(&sum, &place)| *out.offset(place) = sum)
                    }
                }
            }
        }
    })
}

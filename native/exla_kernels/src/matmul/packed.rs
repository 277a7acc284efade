//! The kernel for products with many rows and columns.
//!
//! A block of the right factor is widened and packed into panels, which stay in the second-level
//! cache. Six rows of the left factor at a time, read where they lie, then sweep over the panels,
//! and meanwhile ask memory for the next block.

use rten_simd::Isa;

use super::contraction::{Matrices, Task};
use super::source::{Reader, Source};
use super::sum::{Sum, tile_width, tile_width_here};
use crate::Result;
use crate::context::workspace::{Workspace, with_workspace};
use crate::simd::{for_each_isa, from_lanes, has_many_registers, lanes, load, prefetch, store};
use crate::view::places;

pub const ROWS: usize = 6;
/// The most bytes in a row of the left factor's part, so that six stay in the first-level cache.
const DEPTH_BYTES: usize = 1536;
/// About the bytes of the packed block.
const BLOCK_BYTES: usize = 192 << 10;
/// The most elements in a row of a tile, on any instruction set.
const WIDEST: usize = 64;
/// The bytes of a cache line.
const LINE: usize = 64;

/// The most rows for which reading the right factor from memory is much of the work.
pub const FEW_ROWS: usize = 128;

/// How a task's part of the right factor is cut into blocks.
#[derive(Clone, Copy)]
pub struct Blocking {
    depth: usize,
    pub width: usize,
}

impl Blocking {
    /// With few rows, the cache must also hold the next block, which arrives during the sweeps.
    pub fn new<T>(rows: usize, depth: usize) -> Self {
        let (depth_bytes, bytes) = match rows <= FEW_ROWS {
            true => (DEPTH_BYTES / 2, BLOCK_BYTES / 4),
            false => (DEPTH_BYTES, BLOCK_BYTES),
        };
        let depth = depth.div_ceil(depth.div_ceil(depth_bytes / size_of::<T>()));
        let fitting = bytes / size_of::<T>() / depth;
        Self { depth, width: fitting.min(1024).next_multiple_of(tile_width_here::<T>()) }
    }
}

pub type Pack<T> = unsafe fn(&Block<'_>, *mut T);

/// A block of the right factor: element `(p, j)` is at `start + depth[p] + columns[j]`.
pub struct Block<'a> {
    base: *const u8,
    start: isize,
    depth: &'a [isize],
    columns: &'a [isize],
}

fn is_run(places: &[isize]) -> bool {
    places.iter().zip(places[0]..).all(|(&place, next)| place == next)
}

/// # Safety
/// The block must be readable, and there must be room for its panels.
pub unsafe fn pack<T: Sum, S: Source<T>>(block: &Block<'_>, panels: *mut T) {
    let Block { base, start, depth, columns } = *block;
    // SAFETY: the caller's promise.
    unsafe {
        if depth.len() < 8 || !is_run(depth) || is_run(columns) {
            return pack_rows::<T, S>(block, panels);
        }
        // The factor is stored column by column, so each panel is a transposition.
        let (width, zeros) = (tile_width_here::<T>(), [T::ZERO; DEPTH_BYTES / 4]);
        let mut widened = vec![T::ZERO; if S::IS_PLAIN { 0 } else { width * depth.len() }];
        for (index, part) in columns.chunks(width).enumerate() {
            for (column, place) in widened.chunks_exact_mut(depth.len()).zip(part) {
                super::source::widen::<T, S>(base, start + place + depth[0], column);
            }
            let size = width * depth.len();
            let panel = std::slice::from_raw_parts_mut(panels.add(index * size), size);
            let mut sources = [&zeros[..]; WIDEST];
            for (j, place) in part.iter().enumerate() {
                sources[j] = match S::IS_PLAIN {
                    true => std::slice::from_raw_parts(
                        base.cast::<T>().offset(start + place + depth[0]),
                        depth.len(),
                    ),
                    false => &widened[j * depth.len()..],
                };
            }
            exla_linalg::transpose(panel.chunks_exact_mut(width), |j| sources[j]);
        }
    }
}

for_each_isa! {
    /// Goes through the block row by row, which is how memory has it.
    unsafe fn pack_rows<T: Sum, S: Source<T>>(isa: I, block: &'a Block<'a>, panels: *mut T) {
        /// How many rows ahead to ask for. The processor does not foresee a jump to the next row.
        const AHEAD: usize = 8;
        let Block { base, start, depth, columns } = *block;
        let (lanes, width) = (lanes::<T, I>(), tile_width::<T, I>());
        let whole = if is_run(columns) { columns.len() / width } else { 0 };
        for (p, place) in depth.iter().enumerate() {
            let first = start + place + columns[0];
            let ahead = depth.get(p + AHEAD).map_or(0, |later| later - place);
            for panel in 0..whole {
                let (from, to) = (first + (panel * width) as isize, panels.add((panel * depth.len() + p) * width));
                for at in (0..width).step_by(512 / S::BITS) {
                    prefetch(isa, S::address(base, from + ahead + at as isize));
                }
                for at in (0..width).step_by(lanes) {
                    store::<T, I>(S::load::<I>(base, from + at as isize), to.add(at));
                }
            }
        }
        for left in (whole * width..columns.len().next_multiple_of(width)).step_by(lanes) {
            let part = &columns[left.min(columns.len())..(left + lanes).min(columns.len())];
            let to = panels.add(left / width * width * depth.len() + left % width);
            let follows = part.len() == lanes && is_run(part);
            for (p, place) in depth.iter().enumerate() {
                if follows {
                    store::<T, I>(S::load::<I>(base, start + place + part[0]), to.add(p * width));
                } else if part.len() == lanes {
                    let values = from_lanes::<T, I>(|j| S::get(base, start + place + part[j]));
                    store::<T, I>(values, to.add(p * width));
                } else {
                    store::<T, I>(T::splat(isa, T::ZERO), to.add(p * width));
                    for (j, column) in part.iter().enumerate() {
                        *to.add(p * width + j) = S::get(base, start + place + column);
                    }
                }
            }
        }
    }
}

/// Up to six rows of the left factor and of the result, and the panels to multiply them with.
struct Sliver<'a, T> {
    count: usize,
    left: [*const T; ROWS],
    depth: &'a [isize],
    panels: *const T,
    out: [*mut T; ROWS],
    columns: usize,
    /// Whether the result has the sums of earlier blocks.
    adds: bool,
    /// Offsets from `next` into the next block, of which each tile asks for `quota` pairs.
    ahead: &'a [[isize; 2]],
    next: *const u8,
    quota: usize,
}

for_each_isa! {
    unsafe fn sweep<T: Sum>(isa: I, sliver: &'a Sliver<'a, T>) {
        match (sliver.count.div_ceil(2), const { has_many_registers::<I>() }) {
            (1, false) => tiles::<T, I, 2, 2>(isa, sliver),
            (2, false) => tiles::<T, I, 4, 2>(isa, sliver),
            (_, false) => tiles::<T, I, 6, 2>(isa, sliver),
            (1, true) => tiles::<T, I, 2, 4>(isa, sliver),
            (2, true) => tiles::<T, I, 4, 4>(isa, sliver),
            (_, true) => tiles::<T, I, 6, 4>(isa, sliver),
        }
    }
}

/// Each tile is `R` rows of `V` vectors, and is summed in registers.
#[inline(always)]
unsafe fn tiles<T: Sum, I: Isa, const R: usize, const V: usize>(isa: I, sliver: &Sliver<'_, T>) {
    let (lanes, width, mut panel) = (lanes::<T, I>(), V * lanes::<T, I>(), sliver.panels);
    let left: [*const T; R] = std::array::from_fn(|r| sliver.left[r]);
    let (mut ahead, next) = (sliver.ahead, sliver.next);
    // SAFETY: the sliver describes readable rows, whole panels and writable results.
    unsafe {
        for column in (0..sliver.columns).step_by(width) {
            let mut sums = [[T::splat(isa, T::ZERO); V]; R];
            (0..R).for_each(|r| prefetch(isa, sliver.out[r].wrapping_add(column + width - 1)));
            macro_rules! step {
                ($place:expr) => {{
                    let mut right = [T::splat(isa, T::ZERO); V];
                    for v in 0..V {
                        right[v] = load::<T, I>(panel.add(v * lanes));
                    }
                    for r in 0..R {
                        let factor = T::splat(isa, *left[r].offset($place));
                        for v in 0..V {
                            sums[r][v] = T::mul_add(isa, factor, right[v], sums[r][v]);
                        }
                    }
                    panel = panel.add(width);
                }};
            }
            let (fours, rest) = sliver.depth.as_chunks::<4>();
            let wanted;
            (wanted, ahead) = ahead.split_at(sliver.quota.min(ahead.len()).min(fours.len()));
            for (&[a, b, c, d], &[first, second]) in fours.iter().zip(wanted) {
                prefetch(isa, next.wrapping_offset(first));
                step!(a);
                step!(b);
                prefetch(isa, next.wrapping_offset(second));
                step!(c);
                step!(d);
            }
            for &[a, b, c, d] in &fours[wanted.len()..] {
                step!(a);
                step!(b);
                step!(c);
                step!(d);
            }
            for &place in rest {
                step!(place);
            }

            let count = width.min(sliver.columns - column);
            for r in 0..R {
                if r >= sliver.count {
                    break;
                }
                let out = sliver.out[r].add(column);
                if count == width {
                    for v in 0..V {
                        let at = out.add(v * lanes);
                        let sum = if sliver.adds {
                            T::add(isa, load::<T, I>(at), sums[r][v])
                        } else {
                            sums[r][v]
                        };
                        store::<T, I>(sum, at);
                    }
                } else {
                    let row = sums[r];
                    store_part(std::hint::black_box(&row).as_ptr().cast(), out, count, sliver.adds);
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn store_part<T: Sum>(sums: *const T, out: *mut T, count: usize, adds: bool) {
    for j in 0..count {
        // SAFETY: both have `count` elements.
        unsafe { *out.add(j) = if adds { (*out.add(j)).plus(*sums.add(j)) } else { *sums.add(j) } };
    }
}

/// Lists an offset from its first element into each cache line of a block that is stored in runs, and
/// gives their number.
fn list_lines(block: &Block<'_>, bits: usize, lines: &mut [isize]) -> usize {
    let (starts, run) = match block {
        Block { depth, columns, .. } if is_run(columns) => (depth, columns),
        Block { depth, columns, .. } if is_run(depth) => (columns, depth),
        _ => return 0,
    };
    let each = (run.len() * bits).div_ceil(8 * LINE);
    // Each row writes whole groups, and the next one overwrites what is too many.
    vectorized!(for (row, start) in starts.iter().enumerate() {
        let mut at = (start - starts[0]) * bits as isize / 8;
        for group in lines[row * each..][..each.next_multiple_of(4)].as_chunks_mut::<4>().0 {
            (*group, at) =
                (std::array::from_fn(|i| at + (i * LINE) as isize), at + 4 * LINE as isize);
        }
    });
    starts.len() * each
}

/// It is given the starts of some runs of results whose sums are complete, and their length.
pub type Finish<'a, T> = dyn Fn(&[*mut T], usize) + Sync + 'a;

/// How the two factors are read.
#[derive(Clone, Copy)]
pub struct Packer<T> {
    pub left: Reader<T>,
    pub pack: Pack<T>,
    /// The bits of an element of the right factor.
    pub bits: usize,
    pub blocking: Blocking,
}

/// # Safety
/// The task must lie within readable factors and a result whose columns follow each other, and no
/// other thread may use its part of that.
pub unsafe fn run<T: Sum>(
    axes: &Matrices,
    packer: &Packer<T>,
    task: &Task<T>,
    finish: Option<&Finish<'_, T>>,
) -> Result<()> {
    let (Packer { left, pack, bits, blocking }, tile) = (*packer, tile_width_here::<T>());
    let (rows, most) = (task.rows.len(), blocking.depth);
    let across = task.columns.len().div_ceil(blocking.width);
    let widest = task.columns.len().div_ceil(across).next_multiple_of(tile);
    let down = task.depth.len().div_ceil(most);
    let blocks = task.columns.len().div_ceil(widest) * down;
    let line_count =
        if blocks > 1 { most * widest * bits / (8 * LINE) + most + widest + 4 } else { 0 };
    let tables = [most, most, most, widest, rows, rows];
    let size = tables.map(Workspace::size_of::<isize>).iter().sum::<usize>()
        + Workspace::size_of::<isize>(line_count)
        + Workspace::size_of::<T>(most * widest)
        + Workspace::size_of::<T>(ROWS * most);
    let step = axes.left_depth[axes.left_depth.len() - 1].1;
    // Rows that stride through memory would evict each other from the cache on every sweep.
    let in_place = left.is_plain && (step.abs() <= 4 || widest <= 2 * tile);
    let follows = matches!(axes.left_depth[..], [(_, 1)]);
    // The depths and the columns of a block.
    let extents = |index: usize| {
        let first = task.depth.start + index % down * most;
        let column = task.columns.start + index / down * widest;
        (first..task.depth.end.min(first + most), column..task.columns.end.min(column + widest))
    };

    with_workspace(size, |mut space| {
        let (panels, copies) = (space.take::<T>(most * widest), space.take::<T>(ROWS * most));
        let lines = space.take::<isize>(line_count);
        let [left_depth, right_depth, counting, right_columns, left_rows, out_rows] =
            tables.map(|count| space.take::<isize>(count));
        places(&[(most, 1)], 0, counting);
        places(&axes.left_rows, task.rows.start, left_rows);
        places(&axes.out_rows, task.rows.start, out_rows);
        macro_rules! locate {
            ($index:expr) => {{
                let ((depths, columns), (base, start)) = (extents($index), task.right);
                let (depth, across) =
                    (&mut right_depth[..depths.len()], &mut right_columns[..columns.len()]);
                places(&axes.right_depth, depths.start, depth);
                places(&axes.right_columns, columns.start, across);
                Block { base, start, depth, columns: across }
            }};
        }

        // Along single axes, every block lies as the first does.
        let all_alike = axes.right_depth.len() == 1 && axes.right_columns.len() == 1;
        let mut block = locate!(0);
        let mut listed = if all_alike && blocks > 1 { list_lines(&block, bits, lines) } else { 0 };
        for index in 0..blocks {
            // SAFETY: the caller's promise, and the panels were sized for the block.
            unsafe { pack(&block, panels.as_mut_ptr()) };
            if index + 1 < blocks {
                block = locate!(index + 1);
                listed = if all_alike { listed } else { list_lines(&block, bits, lines) };
            } else {
                listed = 0;
            }
            let first = block.start + block.depth[0] + block.columns[0];
            let next = block.base.wrapping_offset(first * bits as isize / 8);
            let ((depths, columns), pairs) = (extents(index), lines[..listed].as_chunks::<2>().0);
            let (depth, tiles) = (depths.len(), columns.len().div_ceil(tile));
            let quota = pairs.len().div_ceil(rows.div_ceil(ROWS) * tiles).max(1);
            let mut ahead = pairs.chunks(quota * tiles);
            places(&axes.left_depth, depths.start, &mut left_depth[..depth]);

            let (base, start) = task.left;
            for (sources, targets) in left_rows.chunks(ROWS).zip(out_rows.chunks(ROWS)) {
                if !in_place {
                    for (copy, place) in copies.chunks_exact_mut(depth).zip(sources) {
                        // SAFETY: the caller's promise.
                        unsafe {
                            left.read(base, start + place, &left_depth[..depth], follows, copy)
                        };
                    }
                }
                // The last row stands in for any that are missing, and their sums are dropped.
                let each = std::array::from_fn::<_, ROWS, _>(|r| r.min(sources.len() - 1));
                let sliver = Sliver {
                    count: sources.len(),
                    left: each.map(|r| match in_place {
                        true => base.cast::<T>().wrapping_offset(start + sources[r]),
                        false => copies[r * depth..].as_ptr(),
                    }),
                    depth: if in_place { &left_depth[..depth] } else { &counting[..depth] },
                    panels: panels.as_ptr(),
                    out: each
                        .map(|r| task.out.wrapping_offset(targets[r] + columns.start as isize)),
                    columns: columns.len(),
                    adds: depths.start > task.depth.start,
                    ahead: ahead.next().unwrap_or_default(),
                    next,
                    quota,
                };
                // SAFETY: the caller's promise.
                unsafe { sweep(&sliver) };
                if let Some(finish) = finish.filter(|_| depths.end == task.depth.end) {
                    finish(&sliver.out[..sliver.count], sliver.columns);
                }
            }
        }
    })
}

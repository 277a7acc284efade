//! The kernel for matmuls with many rows and columns.
//!
//! A block of the right factor is widened and packed into panels, which stay in the second-level
//! cache. Six rows of the left factor at a time, read where they lie, then sweep over the panels,
//! and meanwhile ask memory for the next block.

use super::contraction::{Matrices, Task};
use super::pairs;
use super::panels::{Block, DEPTH_BYTES, LINE, Pack, list_lines};
use super::source::Reader;
use super::sum::{Sum, tile_width_here};
use super::tiles::{ROWS, Sliver, sweep};
use crate::Result;
use crate::context::workspace::{Workspace, with_workspace};
use crate::view::places;

/// About the bytes of the packed block.
const BLOCK_BYTES: usize = 96 << 10;

/// The most rows for which reading the right factor from memory is much of the work.
const FEW_ROWS: usize = 128;

/// How a task's part of the right factor is cut into blocks.
#[derive(Clone, Copy)]
pub struct Blocking {
    depth: usize,
    width: usize,
}

impl Blocking {
    /// With few rows, the cache must also hold the next block, which arrives during the sweeps.
    pub fn new<T>(rows: usize, depth: usize) -> Self {
        let (depth_bytes, bytes) = match rows <= FEW_ROWS {
            true => (DEPTH_BYTES / 2, BLOCK_BYTES / 2),
            false => (DEPTH_BYTES, BLOCK_BYTES),
        };
        let depth =
            depth.div_ceil(depth.div_ceil(depth_bytes / size_of::<T>())).next_multiple_of(2);
        let fitting = bytes / size_of::<T>() / depth;
        Self { depth, width: fitting.min(1024).next_multiple_of(tile_width_here::<T>()) }
    }
}

/// It is given the starts of the same columns of some rows, whose sums are complete, and their number.
pub type Finish<'a, T> = dyn Fn(&[*mut T], usize) + Sync + 'a;

/// How the two factors are read.
#[derive(Clone, Copy)]
pub struct Packer<T> {
    pub left: Reader<T>,
    pub pack: Pack<T>,
    /// The bits of an element of the right factor.
    pub bits: usize,
    pub blocking: Blocking,
    /// Whether the matmul [suits](pairs::suit) the instruction for pairs of `bf16`.
    pub in_pairs: bool,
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
    let (Packer { left, pack, bits, blocking, in_pairs }, tile) = (*packer, tile_width_here::<T>());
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
        let (base, start) = task.left;
        let left_pairs = |row: isize, depth: usize| {
            base.cast::<u16>().wrapping_offset(start + row + depth as isize)
        };
        let in_pairs = in_pairs
            && left_rows.iter().all(|&row| {
                // SAFETY: the caller's promise, and such a matmul's rows are runs of `bf16`.
                unsafe { pairs::are_safe(left_pairs(row, task.depth.start), task.depth.len()) }
            });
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
            let in_pairs = in_pairs && unsafe { pairs::pack(&block, panels.as_mut_ptr().cast()) };
            if !in_pairs {
                // SAFETY: as above.
                unsafe { pack(&block, panels.as_mut_ptr()) };
            }
            if index + 1 < blocks {
                block = locate!(index + 1);
                listed = if all_alike { listed } else { list_lines(&block, bits, lines) };
            } else {
                listed = 0;
            }
            let first = block.start + block.depth[0] + block.columns[0];
            let next = block.base.wrapping_offset(first * bits as isize / 8);
            let ((depths, columns), wanted) = (extents(index), lines[..listed].as_chunks::<2>().0);
            let (depth, tiles) = (depths.len(), columns.len().div_ceil(tile));
            let quota = wanted.len().div_ceil(rows.div_ceil(ROWS) * tiles).max(1);
            let mut ahead = wanted.chunks(quota * tiles);
            places(&axes.left_depth, depths.start, &mut left_depth[..depth]);

            let mut sliver = Sliver {
                count: ROWS,
                left: [std::ptr::null(); ROWS],
                depth: match in_place {
                    _ if in_pairs => &counting[..depth / 2],
                    true => &left_depth[..depth],
                    false => &counting[..depth],
                },
                panels: panels.as_ptr(),
                out: [std::ptr::null_mut(); ROWS],
                columns: columns.len(),
                adds: depths.start > task.depth.start,
                ahead: &[],
                next,
                quota,
            };
            for (sources, targets) in left_rows.chunks(ROWS).zip(out_rows.chunks(ROWS)) {
                if !in_place && !in_pairs {
                    for (copy, place) in copies.chunks_exact_mut(depth).zip(sources) {
                        // SAFETY: the caller's promise.
                        unsafe {
                            left.read(base, start + place, &left_depth[..depth], follows, copy)
                        };
                    }
                }
                (sliver.count, sliver.ahead) = (sources.len(), ahead.next().unwrap_or_default());
                for slot in 0..ROWS {
                    // The last row stands in for any that are missing, and their sums are dropped.
                    let r = slot.min(sources.len() - 1);
                    sliver.left[slot] = match in_place {
                        _ if in_pairs => left_pairs(sources[r], depths.start).cast(),
                        true => base.cast::<T>().wrapping_offset(start + sources[r]),
                        false => copies.as_ptr().wrapping_add(r * depth),
                    };
                    sliver.out[slot] =
                        task.out.wrapping_offset(targets[r] + columns.start as isize);
                }
                // SAFETY: the caller's promise.
                unsafe { if in_pairs { pairs::sweep(&sliver) } else { sweep(&sliver) } };
                if let Some(finish) = finish.filter(|_| depths.end == task.depth.end) {
                    finish(&sliver.out[..sliver.count], sliver.columns);
                }
            }
        }
    })
}

//! The kernel for a batch of rows against a matrix that is stored column by column, as PyTorch stores
//! weights. Packing would transpose all of that matrix. So the batch is packed instead, six columns of
//! the matrix at a time sweep over it, and only the result is transposed.

use smallvec::SmallVec;

use super::contraction::{Matrices, Task};
use super::packed::Finish;
use super::panels::{Block, DEPTH_BYTES, LINE, Pack, list_lines};
use super::source::Reader;
use super::sum::{Sum, tile_width_here};
use super::tiles::{ROWS, Sliver, sweep};
use crate::Result;
use crate::context::workspace::{Workspace, with_workspace};
use crate::view::{place, places};

pub const MOST_ROWS: usize = 128;
/// The most sums of a task. They stay in the second-level cache, beside the packed batch.
pub const MOST_SUMS: usize = 48 << 10;
const PANEL_BYTES: usize = 192 << 10;

/// How the two factors are read.
#[derive(Clone, Copy)]
pub struct Readers<T> {
    pub batch: Pack<T>,
    pub matrix: Reader<T>,
    /// The bits of an element of the matrix.
    pub bits: usize,
}

/// # Safety
/// The task must lie within readable factors and a result whose columns follow each other, and no
/// other thread may use its part of that. The right factor must have one axis of columns, and one of
/// depth, with a stride of one.
pub unsafe fn run<T: Sum>(
    axes: &Matrices,
    Readers { batch, matrix, bits }: Readers<T>,
    task: &Task<T>,
    finish: Option<&Finish<'_, T>>,
) -> Result<()> {
    let (tile, rows, columns) = (tile_width_here::<T>(), task.rows.len(), task.columns.len());
    let (tiles, stride) = (rows.div_ceil(tile), axes.right_columns[0].1);
    let fitting = PANEL_BYTES / size_of::<T>() / (tiles * tile).max(LINE);
    let most = task.depth.len().div_ceil(task.depth.len().div_ceil(fitting));
    let counts = [most * tiles * tile, ROWS * most, columns * rows];
    let tables = [most, most, rows, ROWS * (most * bits).div_ceil(8 * LINE) + 4];
    let size = counts.map(Workspace::size_of::<T>).iter().sum::<usize>()
        + tables.map(Workspace::size_of::<isize>).iter().sum::<usize>();

    with_workspace(size, |mut space| {
        let [panels, copies, sums] = counts.map(|count| space.take::<T>(count));
        let [counting, left_depth, left_rows, lines] = tables.map(|count| space.take(count));
        places(&[(most, 1)], 0, counting);
        places(&axes.left_rows, task.rows.start, left_rows);
        let ((base, origin), apart) = (task.right, [0, 1, 2, 3, 4, 5].map(|r| r * stride));

        for first in task.depth.clone().step_by(most) {
            let depth = most.min(task.depth.end - first);
            places(&axes.left_depth, first, &mut left_depth[..depth]);
            for (panel, columns) in panels.chunks_mut(depth * tile).zip(left_rows.chunks(tile)) {
                let piece = DEPTH_BYTES / size_of::<T>();
                for (panel, depth) in
                    panel.chunks_mut(piece * tile).zip(left_depth[..depth].chunks(piece))
                {
                    let block = Block { base: task.left.0, start: task.left.1, depth, columns };
                    // SAFETY: the caller's promise, and the panel has room for the block.
                    unsafe { batch(&block, panel.as_mut_ptr()) };
                }
            }
            let six = Block { base, start: 0, depth: &counting[..depth], columns: &apart };
            let listed = list_lines(&six, bits, lines);
            let ahead = lines[..listed].as_chunks::<2>().0;

            for (sums, column) in
                sums.chunks_mut(ROWS * rows).zip(task.columns.clone().step_by(ROWS))
            {
                let (count, start) =
                    (sums.len() / rows, origin + column as isize * stride + first as isize);
                if !matrix.is_plain {
                    for (copy, offset) in copies.chunks_exact_mut(depth).zip(&apart[..count]) {
                        // SAFETY: the caller's promise.
                        unsafe { (matrix.widen)(base, start + offset, copy) };
                    }
                }
                // The last column stands in for any that are missing, and their sums are dropped.
                let (each, sums) = (std::array::from_fn(|r| r.min(count - 1)), sums.as_mut_ptr());
                let sliver = Sliver {
                    count,
                    left: each.map(|r: usize| match matrix.is_plain {
                        true => base.cast::<T>().wrapping_offset(start + apart[r]),
                        false => copies[r * depth..].as_ptr(),
                    }),
                    depth: &counting[..depth],
                    panels: panels.as_ptr(),
                    out: each.map(|r| sums.wrapping_add(r * rows)),
                    columns: rows,
                    adds: first > task.depth.start,
                    ahead,
                    next: base
                        .wrapping_offset((start + ROWS as isize * stride) * bits as isize / 8),
                    quota: ahead.len().div_ceil(tiles).max(1),
                };
                // SAFETY: the caller's promise.
                unsafe { sweep(&sliver) };
            }
        }

        let start = |row| {
            task.out.wrapping_offset(place(&axes.out_rows, row) + task.columns.start as isize)
        };
        // SAFETY: the caller's promise.
        let row = |row| unsafe { std::slice::from_raw_parts_mut(start(row), columns) };
        exla_linalg::transpose(task.rows.clone().map(row), |column| &sums[column * rows..]);
        if let Some(finish) = finish {
            finish(&task.rows.clone().map(start).collect::<SmallVec<[_; MOST_ROWS]>>(), columns);
        }
    })
}

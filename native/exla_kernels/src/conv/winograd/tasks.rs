//! Runs Winograd's convolution on tensors whose channels follow each other. A task takes some tiles
//! and some filters through all of the steps, so that nothing transformed leaves the cache.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::transforms::{self, Filters, POINTS, Planes, Zeros};
use crate::Result;
use crate::context::threads::{Shared, for_ranges, thread_count};
use crate::context::workspace::{Workspace, with_workspace};
use crate::matmul::{Finish, ROWS, Sliver, sweep, tile_width_here};
use crate::view::{View, places};

/// The floats in a cache line. The channels and the filters must be multiples of it.
pub const LINE: usize = 16;
/// The channels of the deepest block, and the filters of the narrowest.
const SIDE: usize = 64;
const WIDEST: usize = 4 * SIDE;
const MOST_TILES: usize = 9 * ROWS;

static PADDING: [f32; SIDE] = [0.0; SIDE];

pub struct Tasks {
    /// Images, rows, columns and channels.
    input: View,
    /// Rows and columns of taps, channels and filters.
    kernel: View,
    /// The padding above and to the left.
    margins: [isize; 2],
    /// The rows and the columns of a result.
    sizes: [usize; 2],
    tiles: usize,
    tiles_in_task: usize,
    /// The channels and the filters that are transformed at once.
    block: [usize; 2],
}

/// A task's memory.
struct Buffers<'a> {
    filters: Planes,
    inputs: Planes,
    sums: Planes,
    /// For results beyond the image's edge.
    dropped: *mut f32,
    /// The offsets of the cache lines in a block of the kernel.
    lines: &'a [[isize; 2]],
    counting: &'a [isize],
    /// The first filter and channel of what `filters` has.
    transformed: Option<[usize; 2]>,
}

impl Tasks {
    pub fn new(input: View, kernel: View, margins: [isize; 2], sizes: [usize; 2]) -> Self {
        let tiles = input.axes[0].0 * sizes[0].div_ceil(2) * sizes[1].div_ceil(2);
        // With few tiles, reading the kernel is much of the work, and long runs of it come faster.
        let (filters, threads) = (kernel.axes[3].0, thread_count());
        let widest = if tiles <= 4 * ROWS { WIDEST } else { 2 * SIDE };
        let width = filters.div_ceil(threads).next_multiple_of(SIDE).min(widest);
        let (block, across) =
            ([if width > SIDE { SIDE / 2 } else { SIDE }, width], filters.div_ceil(width));
        let (fewest, most) = (tiles.div_ceil(MOST_TILES), tiles.div_ceil(2 * ROWS));
        let is_even = |down: &usize| (down * across).is_multiple_of(threads);
        let down = (fewest..most).find(is_even).unwrap_or(most);
        let tiles_in_task = tiles.div_ceil(down).next_multiple_of(2);
        Self { input, kernel, margins, sizes, tiles, tiles_in_task, block }
    }

    pub fn result_count(&self) -> usize {
        self.input.axes[0].0 * self.sizes[0] * self.sizes[1] * self.kernel.axes[3].0
    }

    /// Gives up, and says false, on a filter with [many zeros](Zeros::are_many) or a sum that is not finite.
    ///
    /// # Safety
    /// Both views must be readable, and `out` must be writable for all results.
    pub unsafe fn run(
        &self,
        [input, kernel]: [*const f32; 2],
        out: *mut f32,
        finish: Option<&Finish<'_, f32>>,
    ) -> Result<bool> {
        let (channels, filters) = (self.kernel.axes[2].0, self.kernel.axes[3].0);
        let (each, down) = (self.tiles_in_task, self.tiles.div_ceil(self.tiles_in_task));
        let [depth, width] = self.block;
        let starts = [input.cast_mut(), kernel.cast_mut(), out].map(Shared::new);
        let strides = [depth * width, each * depth, each * width].map(Planes::stride);
        let line_count = 9 * depth * width / LINE;
        let size = Workspace::size_of::<f32>(POINTS * strides.iter().sum::<usize>() + width)
            + Workspace::size_of::<isize>(line_count + depth);
        let suits = AtomicBool::new(true);
        for_ranges(down * filters.div_ceil(width), each * channels * width * 4, &|tasks| {
            with_workspace(size, |mut space| {
                let [filter_planes, inputs, sums] = strides
                    .map(|apart| Planes { start: space.take(POINTS * apart).as_mut_ptr(), apart });
                let dropped = space.take(width).as_mut_ptr();
                let (lines, counting) = space.take(line_count + depth).split_at_mut(line_count);
                let bytes = |axis: usize| self.kernel.axes[axis].1 * size_of::<f32>() as isize;
                let block = [(3, bytes(0)), (3, bytes(1)), (depth, bytes(2)), (width / LINE, 64)];
                let listed = if channels > depth { line_count } else { 0 };
                places(&block, 0, &mut lines[..listed]);
                places(&[(depth, 1)], 0, counting);
                let mut buffers = Buffers {
                    filters: filter_planes,
                    inputs,
                    sums,
                    dropped,
                    lines: lines[..listed].as_chunks().0,
                    counting,
                    transformed: None,
                };
                for task in tasks.take_while(|_| suits.load(Relaxed)) {
                    let (tile, filter) = (task % down * each, task / down * width);
                    let part =
                        [tile..self.tiles.min(tile + each), filter..filters.min(filter + width)];
                    let [input, kernel, out] = starts.each_ref().map(|start| start.at(0));
                    // SAFETY: the caller's promise, and no two tasks have a result in common.
                    let is_done = unsafe {
                        self.multiply([input, kernel], &part, &mut buffers)
                            && self.write(&part, &buffers, out, finish)
                    };
                    if !is_done {
                        suits.store(false, Relaxed);
                    }
                }
            })
        })?;
        Ok(suits.into_inner())
    }

    /// The image of each tile, and the row and the column of its first result.
    fn corners(&self, tiles: &Range<usize>) -> impl Iterator<Item = [usize; 3]> {
        let [down, across] = self.sizes.map(|size| size.div_ceil(2));
        let row = tiles.start / across;
        let first = [row / down, row % down * 2, tiles.start % across * 2];
        let next = move |&[image, row, column]: &[usize; 3]| match () {
            () if column + 2 < 2 * across => Some([image, row, column + 2]),
            () if row + 2 < 2 * down => Some([image, row + 2, 0]),
            () => Some([image + 1, 0, 0]),
        };
        std::iter::successors(Some(first), next).take(tiles.len())
    }

    /// Where the channels of each pixel of a tile start.
    #[inline]
    fn pixels(&self, start: *const f32, [image, row, column]: [usize; 3]) -> [*const f32; POINTS] {
        let along = |axis: usize, first: usize| -> [Option<isize>; 4] {
            let (size, stride) = self.input.axes[axis + 1];
            std::array::from_fn(|i| {
                let at = (first + i) as isize - self.margins[axis];
                (0..size as isize).contains(&at).then(|| at * stride)
            })
        };
        let (rows, columns) = (along(0, row), along(1, column));
        let start = start.wrapping_offset(image as isize * self.input.axes[0].1);
        std::array::from_fn(|at| match (rows[at / 4], columns[at % 4]) {
            (Some(row), Some(column)) => start.wrapping_offset(row + column),
            _ => PADDING.as_ptr(),
        })
    }

    /// Leaves the transformed results in the buffers' sums, unless a filter has many zeros.
    unsafe fn multiply(
        &self,
        [input, kernel]: [*const f32; 2],
        [tiles, filters]: &[Range<usize>; 2],
        buffers: &mut Buffers<'_>,
    ) -> bool {
        let (channels, tile, [most, width]) =
            (self.kernel.axes[2].0, tile_width_here::<f32>(), self.block);
        let strides = [0, 1, 2].map(|axis| self.kernel.axes[axis].1);
        let kernel = kernel.wrapping_offset(self.kernel.offset).wrapping_add(filters.start);
        let Buffers { inputs, sums, .. } = *buffers;
        for first in (0..channels).step_by(most) {
            let depth = most.min(channels - first);
            let start = kernel.wrapping_offset(first as isize * strides[2]);
            if buffers.transformed.replace([filters.start, first]) != Some([filters.start, first]) {
                let block = Filters { start, strides, channels: depth, count: filters.len() };
                let zeros = &mut [Zeros::default(); WIDEST][..filters.len()];
                // SAFETY: the caller's promise, and the planes were sized for a block.
                unsafe { transforms::filters(&block, tile, buffers.filters, zeros) };
                if zeros.iter().any(|zeros| zeros.are_many(depth)) {
                    return false;
                }
            }
            let input = input.wrapping_offset(self.input.offset).wrapping_add(first);
            for (index, corner) in self.corners(tiles).enumerate() {
                let out = Planes { start: inputs.at(0, index * most), ..inputs };
                // SAFETY: as above.
                unsafe { transforms::input(&self.pixels(input, corner), depth, out) };
            }

            let wanted = if first + most < channels { buffers.lines } else { &[] };
            let panels = filters.len().div_ceil(tile);
            let quota = wanted.len().div_ceil(POINTS * tiles.len().div_ceil(ROWS) * panels).max(1);
            let mut ahead = wanted.chunks(quota * panels);
            for point in 0..POINTS {
                for row in (0..tiles.len()).step_by(ROWS) {
                    let count = ROWS.min(tiles.len() - row);
                    // The last tile stands in for any that are missing, and their sums are dropped.
                    let rows: [usize; ROWS] = std::array::from_fn(|r| row + r.min(count - 1));
                    let sliver = Sliver {
                        count,
                        left: rows.map(|row| inputs.at(point, row * most).cast_const()),
                        depth: &buffers.counting[..depth],
                        panels: buffers.filters.at(point, 0),
                        out: rows.map(|row| sums.at(point, row * width)),
                        columns: filters.len(),
                        adds: first > 0,
                        ahead: ahead.next().unwrap_or_default(),
                        next: start.wrapping_offset(most as isize * strides[2]).cast(),
                        quota,
                    };
                    // SAFETY: all of that is inside the planes.
                    unsafe { sweep(&sliver) };
                }
            }
        }
        true
    }

    /// Turns the sums into results, and says whether those are finite.
    unsafe fn write(
        &self,
        [tiles, filters]: &[Range<usize>; 2],
        &Buffers { sums, dropped, .. }: &Buffers<'_>,
        out: *mut f32,
        finish: Option<&Finish<'_, f32>>,
    ) -> bool {
        let ([height, width], mut is_finite) = (self.sizes, true);
        let (mut written, mut count) = ([dropped; 4 * MOST_TILES], 0);
        for (index, [image, row, column]) in self.corners(tiles).enumerate() {
            let pixels = [[0, 0], [0, 1], [1, 0], [1, 1]].map(|[i, j]| {
                if row + i >= height || column + j >= width {
                    return dropped;
                }
                let pixel = (image * height + row + i) * width + column + j;
                written[count] = out.wrapping_add(pixel * self.kernel.axes[3].0 + filters.start);
                count += 1;
                written[count - 1]
            });
            let sums = Planes { start: sums.at(0, index * self.block[1]), ..sums };
            // SAFETY: the caller's promise.
            unsafe { transforms::output(sums, filters.len(), pixels, &mut is_finite) };
        }
        if let Some(finish) = finish {
            finish(&written[..count], filters.len());
        }
        is_finite
    }
}

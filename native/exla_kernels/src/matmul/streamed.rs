//! The kernel for a small batch of rows against a matrix that is stored row by row, as a dense layer's
//! weights are. Reading the matrix takes about as long as the arithmetic, so the two must overlap.
//!
//! It goes through a few whole rows of the matrix at a time, and asks memory for the next ones
//! meanwhile. The first rows of the batch widen each tile as they use it, and leave it for the others.

use rten_simd::Isa;

use super::contraction::{Matrices, Task};
use super::packed::Finish;
use super::panels::LINE;
use super::source::{Reader, Source};
use super::sum::{Sum, tile_width_here};
use super::tiles::ROWS;
use crate::Result;
use crate::context::workspace::{Workspace, with_workspace};
use crate::simd::{for_each_isa, has_many_registers, lanes, load, prefetch_far, store};
use crate::view::{place, places};

/// With more rows, the packed kernel's deeper blocks gain more than its packing costs.
pub const MOST_ROWS: usize = 96;
/// The most columns of a task, whose sums stay in the second-level cache.
pub const MOST_COLUMNS: usize = 1024;
/// The rows of the matrix in a band.
const DEPTH: usize = 32;
/// The rows of the batch that read the matrix itself.
const LEADING: usize = 4;

/// Some rows of the matrix, and what to multiply them with.
pub struct Band<T> {
    /// The batch's rows, which are an even number and `DEPTH` apart.
    left: *const T,
    rows: usize,
    base: *const u8,
    start: isize,
    stride: isize,
    depth: usize,
    /// The first column of the last tile. It overlaps the one before, if the columns do not fill it.
    last: isize,
    tiles: usize,
    panel: *mut T,
    /// For each tile, a row of sums for each row of the batch.
    sums: *mut T,
    adds: bool,
    is_last: bool,
}

pub type Multiply<T> = unsafe fn(&Band<T>);

pub fn choose<T: Sum, S: Source<T>>() -> Multiply<T> {
    // SAFETY: the promise of the pointer's caller.
    |band| unsafe { multiply::<T, S>(band) }
}

for_each_isa! {
    unsafe fn multiply<T: Sum, S: Source<T>>(isa: I, band: &'a Band<T>) {
        match const { has_many_registers::<I>() } {
            true => tiles::<T, S, I, 4>(isa, band),
            false => tiles::<T, S, I, 2>(isa, band),
        }
    }
}

/// The cache lines of the next band, in the order of memory, which is the fastest to deliver them.
#[derive(Clone, Copy)]
struct Ahead {
    next: *const u8,
    /// The lines in a row, those that are left of it, and the bytes from its end to the next row.
    lines: usize,
    left: usize,
    gap: isize,
    /// How many to ask for at a time. They are spread out, so that few wait for memory at once.
    burst: usize,
}

impl Ahead {
    /// `groups` will each take a burst for every four rows of a band.
    fn new(first: *const u8, lines: usize, stride: isize, groups: usize) -> Self {
        let (gap, burst) = (stride - (lines * LINE) as isize, (4 * lines).div_ceil(groups));
        Self { next: first, lines, left: lines, gap, burst }
    }

    #[inline(always)]
    fn take(&mut self) -> *const u8 {
        let line = self.next;
        (self.next, self.left) = (line.wrapping_add(LINE), self.left - 1);
        if self.left == 0 {
            (self.next, self.left) = (self.next.wrapping_offset(self.gap), self.lines);
        }
        line
    }
}

#[inline(always)]
unsafe fn tiles<T: Sum, S: Source<T>, I: Isa, const V: usize>(isa: I, band: &Band<T>) {
    let (width, bytes) = (V * lanes::<T, I>(), band.stride * S::BITS as isize / 8);
    let groups = band.tiles * (1 + (band.rows - LEADING).div_ceil(ROWS));
    let lines = if band.is_last { 0 } else { (band.tiles * width * S::BITS).div_ceil(8 * LINE) };
    let first = S::address(band.base, band.start + DEPTH as isize * band.stride);
    let (ahead, mut asked) = (&mut Ahead::new(first, lines, bytes, groups), 0);
    for tile in 0..band.tiles {
        let column = ((tile * width) as isize).min(band.last);
        let (sums, mut row) = (band.sums.wrapping_add(tile * band.rows * width), 0);
        while row < band.rows {
            ahead.burst = if asked < lines * DEPTH { ahead.burst } else { 0 };
            asked += ahead.burst * DEPTH / 4;
            let (left, sums) =
                (band.left.wrapping_add(row * DEPTH), sums.wrapping_add(row * width));
            // SAFETY: the band describes readable rows, and room for the panel and the sums.
            row += unsafe {
                match band.rows - row {
                    _ if row == 0 => {
                        group::<T, S, I, LEADING, V, true>(isa, band, left, column, sums, ahead)
                    }
                    2 => group::<T, S, I, 2, V, false>(isa, band, left, column, sums, ahead),
                    4 | 8 => group::<T, S, I, 4, V, false>(isa, band, left, column, sums, ahead),
                    _ => group::<T, S, I, ROWS, V, false>(isa, band, left, column, sums, ahead),
                }
            };
        }
    }
}

/// Multiplies `R` rows by one tile, and gives `R`. If it `WIDENS`, it fills the panel, and else reads it.
#[inline(always)]
unsafe fn group<
    T: Sum,
    S: Source<T>,
    I: Isa,
    const R: usize,
    const V: usize,
    const WIDENS: bool,
>(
    isa: I,
    band: &Band<T>,
    mut left: *const T,
    column: isize,
    out: *mut T,
    ahead: &mut Ahead,
) -> usize {
    let (lanes, mut panel, mut at) = (lanes::<T, I>(), band.panel, band.start + column);
    let (base, stride, mut lines) = (band.base, band.stride, *ahead);
    let mut sums = [[T::splat(isa, T::ZERO); V]; R];
    // SAFETY: the caller's promise.
    unsafe {
        macro_rules! step {
            () => {{
                let mut right = [T::splat(isa, T::ZERO); V];
                for v in 0..V {
                    if WIDENS {
                        right[v] = S::load::<I>(base, at + (v * lanes) as isize);
                        store::<T, I>(right[v], panel.add(v * lanes));
                    } else {
                        right[v] = load::<T, I>(panel.add(v * lanes));
                    }
                }
                for r in 0..R {
                    let factor = T::splat(isa, *left.add(r * DEPTH));
                    for v in 0..V {
                        sums[r][v] = T::mul_add(isa, factor, right[v], sums[r][v]);
                    }
                }
                (left, panel, at) = (left.add(1), panel.add(V * lanes), at + stride);
            }};
        }
        for _ in 0..band.depth / 4 {
            (0..lines.burst).for_each(|_| prefetch_far(isa, lines.take()));
            step!();
            step!();
            step!();
            step!();
        }
        *ahead = lines;
        for _ in 0..band.depth % 4 {
            step!();
        }
        for r in 0..R {
            for v in 0..V {
                let at = out.add((r * V + v) * lanes);
                let sum =
                    if band.adds { T::add(isa, load::<T, I>(at), sums[r][v]) } else { sums[r][v] };
                store::<T, I>(sum, at);
            }
        }
    }
    R
}

/// # Safety
/// The task must lie within readable factors and a result whose columns follow each other, and no
/// other thread may use its part of that. The right factor must have one axis of depth, and one of at
/// least a tile of columns, which follow each other.
pub unsafe fn run<T: Sum>(
    axes: &Matrices,
    (left, multiply): (Reader<T>, Multiply<T>),
    task: &Task<T>,
    finish: Option<&Finish<'_, T>>,
) -> Result<()> {
    let (width, count, columns) = (tile_width_here::<T>(), task.rows.len(), task.columns.len());
    let (rows, tiles) = (count.next_multiple_of(2).max(LEADING), columns.div_ceil(width));
    let counts = [rows * DEPTH, DEPTH * width, tiles * rows * width];
    let size = counts.map(Workspace::size_of::<T>).iter().sum();
    let (follows, stride) = (matches!(axes.left_depth[..], [(_, 1)]), axes.right_depth[0].1);
    let last = columns as isize - width as isize;

    with_workspace(size, |mut space| {
        let [copies, panel, sums] = counts.map(|count| space.take::<T>(count));
        let (mut table, mut starts) = ([0; DEPTH], [0; MOST_ROWS]);
        places(&axes.left_rows, task.rows.start, &mut starts[..count]);
        copies[count * DEPTH..].fill(T::ZERO);
        for first in task.depth.clone().step_by(DEPTH) {
            let depth = DEPTH.min(task.depth.end - first);
            places(&axes.left_depth, first, &mut table[..if follows { 1 } else { depth }]);
            for (copy, start) in copies.chunks_exact_mut(DEPTH).zip(&starts[..count]) {
                // SAFETY: the caller's promise.
                unsafe {
                    left.read(task.left.0, task.left.1 + start, &table, follows, &mut copy[..depth])
                };
            }
            let band = Band {
                left: copies.as_ptr(),
                rows,
                base: task.right.0,
                start: task.right.1 + first as isize * stride + task.columns.start as isize,
                stride,
                depth,
                last,
                tiles,
                panel: panel.as_mut_ptr(),
                sums: sums.as_mut_ptr(),
                adds: first > task.depth.start,
                is_last: first + DEPTH >= task.depth.end,
            };
            // SAFETY: as above.
            unsafe { multiply(&band) };
        }

        let mut written = [std::ptr::null_mut(); MOST_ROWS];
        for row in 0..count {
            let first = place(&axes.out_rows, task.rows.start + row) + task.columns.start as isize;
            // SAFETY: the caller's promise.
            let out = unsafe { std::slice::from_raw_parts_mut(task.out.offset(first), columns) };
            for (tile, out) in out.chunks_mut(width).enumerate() {
                let end = (tile * rows + row + 1) * width;
                out.copy_from_slice(&sums[end - out.len()..end]);
            }
            written[row] = out.as_mut_ptr();
        }
        finish.inspect(|finish| finish(&written[..count], columns));
    })
}

#[test]
fn the_bursts_ask_for_every_line_of_the_next_band() {
    for (lines, groups) in [(1, 1), (3, 40), (12, 9), (48, 36), (64, 272)] {
        let mut ahead = Ahead::new(std::ptr::null(), lines, 8192, groups);
        let asked = (0..groups * DEPTH / 4 * ahead.burst).map(|_| ahead.take().addr());
        let band = (0..DEPTH).flat_map(|row| (0..lines).map(move |line| 8192 * row + LINE * line));
        assert!(asked.take(DEPTH * lines).eq(band), "{lines} lines in {groups} groups");
    }
}

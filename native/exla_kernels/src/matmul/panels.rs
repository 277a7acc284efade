//! Widens a block of a matmul's right factor, and packs it into panels as wide as a tile.

use super::source::Source;
use super::sum::{Sum, tile_width, tile_width_here};
use crate::simd::{for_each_isa, from_lanes, lane, lanes, prefetch, store};

/// The most bytes in a column of a panel. Six such rows of the left factor stay in the first-level cache.
pub const DEPTH_BYTES: usize = 1536;
/// The most elements in a row of a tile, on any instruction set.
pub const WIDEST: usize = 64;
/// The bytes of a cache line.
pub const LINE: usize = 64;

pub type Pack<T> = unsafe fn(&Block<'_>, *mut T);

/// A block of the right factor: element `(p, j)` is at `start + depth[p] + columns[j]`.
pub struct Block<'a> {
    pub base: *const u8,
    pub start: isize,
    pub depth: &'a [isize],
    pub columns: &'a [isize],
}

pub fn is_run(places: &[isize]) -> bool {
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
            // As in a convolution with a stride of two.
            let alternates = part.len() == lanes && part.iter().zip((part[0]..).step_by(2)).all(|(&at, next)| at == next);
            for (p, place) in depth.iter().enumerate() {
                if alternates && S::IS_PLAIN {
                    mark!("every other column");
                    let first = start + place + part[0];
                    let both = [S::load::<I>(base, first), S::load::<I>(base, first + lanes as isize - 1)];
                    let values = from_lanes::<T, I>(|j| lane::<T, I>(&both[2 * j / lanes], 2 * j % lanes + 2 * j / lanes));
                    store::<T, I>(values, to.add(p * width));
                } else if follows {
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

/// Lists an offset from its first element into each cache line of a block that is stored in runs, and
/// gives their number.
pub fn list_lines(block: &Block<'_>, bits: usize, lines: &mut [isize]) -> usize {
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

#[test]
fn every_other_column_is_packed_in_whole_vectors() {
    struct OnlyVectors;
    impl Source<f32> for OnlyVectors {
        const BITS: usize = 32;
        const IS_PLAIN: bool = true;

        unsafe fn get(_: *const u8, _: isize) -> f32 {
            -1.0
        }
    }
    let width = tile_width_here::<f32>();
    let numbers: Vec<_> = (0..3 * width).map(|i| i as f32).collect();
    let packed = |step: isize| {
        let (columns, mut panel): (Vec<_>, _) =
            ((0..width as isize).map(|j| j * step).collect(), vec![0.0; width]);
        let block =
            Block { base: numbers.as_ptr().cast(), start: 0, depth: &[0], columns: &columns };
        // SAFETY: the block is one row of a panel, inside the numbers.
        unsafe { pack::<f32, OnlyVectors>(&block, panel.as_mut_ptr()) };
        panel
    };
    assert!(packed(2).iter().eq(numbers.iter().step_by(2).take(width)));
    assert_eq!(packed(3), vec![-1.0; width]);
}

//! The kernel for matmuls with a result of a few dozen rows and columns at most: a batch of tiny matrices, or the
//! covariance of a few features. Any other kernel would spend most of its time preparing.

use rten_simd::Isa;
use rten_simd::ops::BitOps;

use super::contraction::{Axis, Contraction, Task};
use super::source::Source;
use super::sum::{Sum, lanes_here};
use super::thin;
use crate::simd::{first_lanes, for_each_isa, from_lanes, lanes};

const MOST_ROWS: usize = 32;
const MOST_COLUMNS: usize = 32;
/// The most rows of a tile, which is one vector wide.
const TILE: usize = 8;
/// The deepest sum that may use one lane only, or have to gather the right factor's rows.
const SHALLOW: usize = 16;

/// The axes of one matmul, and the last axis of the batch. A task's `rows` are a range of that.
#[derive(Clone, Copy)]
pub struct Tiny {
    pub batch: Axis,
    rows: Axis,
    depth: Axis,
    columns: Axis,
    /// Where the right factor ends. Before that, a vector may be loaded with more than a row.
    end: isize,
}

impl Tiny {
    /// The multiplications of vectors for each step of the depth, roughly.
    pub fn work(&self) -> usize {
        (self.rows.size + 4) * self.columns.size.div_ceil(TILE)
    }

    pub fn of<T>(shape: &Contraction) -> Option<Self> {
        const ONE: Axis = Axis { size: 1, left: 1, right: 1, out: 1 };
        let only = |group: &[Axis]| (group.len() <= 1).then(|| *group.first().unwrap_or(&ONE));
        let (rows, depth, columns) =
            (only(&shape.rows)?, only(&shape.depth)?, only(&shape.columns)?);
        let fits = rows.size <= MOST_ROWS && columns.size <= MOST_COLUMNS && columns.out == 1;
        let (is_narrow, is_shallow) = (columns.size <= lanes_here::<T>(), depth.size <= SHALLOW);
        let pays = match columns.size > 1 && columns.right == 1 {
            true => is_narrow || is_shallow || rows.size > thin::ROWS,
            false => is_narrow && is_shallow && rows.size <= TILE,
        };
        let batch = *shape.batch.last().unwrap_or(&ONE);
        (fits && pays).then(|| Self { batch, rows, depth, columns, end: shape.span(1).end })
    }
}

pub type Multiply<T> = unsafe fn(&Tiny, &Task<T>);

/// Both factors must be of this type. Weights of the narrowest types do not meet each other.
pub fn choose<T: Sum, S: Source<T>>() -> Option<Multiply<T>> {
    if const { S::BITS < 16 } {
        return None;
    }
    // SAFETY: the promise of the pointer's caller.
    Some(|tiny, task| unsafe { run::<T, S>(tiny, task) })
}

for_each_isa! {
    unsafe fn run<T: Sum, S: Source<T>>(isa: I, tiny: &'a Tiny, task: &'a Task<T>) {
        for column in (0..tiny.columns.size).step_by(lanes::<T, I>()) {
            for row in (0..tiny.rows.size).step_by(TILE) {
                match tiny.rows.size - row {
                    ..=2 => tile::<T, S, I, 2>(isa, tiny, task, [row, column]),
                    3 | 4 => tile::<T, S, I, 4>(isa, tiny, task, [row, column]),
                    _ => tile::<T, S, I, TILE>(isa, tiny, task, [row, column]),
                }
            }
        }
    }
}

/// Works out the tile at `row` and `column`, for each of the task's matmuls.
///
/// # Safety
/// The factors must be readable up to their ends, and the task's results writable.
#[inline(always)]
unsafe fn tile<T: Sum, S: Source<T>, I: Isa, const M: usize>(
    isa: I,
    &Tiny { batch, rows, depth, columns, end }: &Tiny,
    task: &Task<T>,
    [row, column]: [usize; 2],
) {
    let (lanes, bases) = (lanes::<T, I>(), [task.left.0, task.right.0]);
    let (height, width) = (rows.size - row, lanes.min(columns.size - column));
    let mask = first_lanes::<T, I>(isa, width);
    let last_whole = if columns.right == 1 { end - lanes as isize } else { -1 };
    // The last row and column stand in for any that are missing, and their sums are dropped.
    let places: [isize; M] =
        std::array::from_fn(|i| (row + i.min(height - 1)) as isize * rows.left);
    let across = |j: usize| j.min(width - 1) as isize * columns.right;
    let (left, right) = (task.left.1, task.right.1 + column as isize * columns.right);
    for item in task.rows.start as isize..task.rows.end as isize {
        let mut sums = [T::splat(isa, T::ZERO); M];
        // SAFETY: the caller's promise. The mask keeps each store to a row of results.
        unsafe {
            for p in task.depth.start as isize..task.depth.end as isize {
                let left = left + item * batch.left + p * depth.left;
                let right = right + item * batch.right + p * depth.right;
                let terms = match right <= last_whole {
                    true => S::load::<I>(bases[1], right),
                    false => from_lanes::<T, I>(|j| S::get(bases[1], right + across(j))),
                };
                for i in 0..M {
                    let factor = T::splat(isa, S::get(bases[0], left + places[i]));
                    sums[i] = T::mul_add(isa, factor, terms, sums[i]);
                }
            }
            for i in 0..M {
                if i < height {
                    let out = task.out.offset(item * batch.out + (row + i) as isize * rows.out);
                    isa.f32().store_ptr_mask(sums[i], out.add(column).cast(), mask);
                }
            }
        }
    }
}

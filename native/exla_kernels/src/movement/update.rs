//! Ops that change part of a tensor. Each takes an output that already holds the tensor.

use exla_graph::other_axes;
use parking_lot::Mutex;

use super::indexing::{clamp, index_of, widen};
use super::strided::StridedCopy;
use crate::Result;
use crate::context::threads::{for_each, thread_count};
use crate::kernel::Strided;
use crate::number::{Number, Plain};
use crate::tensor::{Input, Output};
use crate::view::{View, places};

pub struct PutSlice {
    copy: StridedCopy,
    /// For each axis, how many starts fit, and its stride.
    axes: Vec<(usize, usize)>,
    starts: Vec<Strided>,
}

impl PutSlice {
    /// The update must have the tensor's type, which must not be packed.
    pub fn new(dims: &[usize], update: &Strided, starts: &[Strided]) -> Self {
        let mut target = View::dense(dims);
        let room = |(whole, part): (&(usize, isize), &(usize, isize))| {
            (whole.0 - part.0 + 1, whole.1 as usize)
        };
        let axes = target.axes.iter().zip(&update.view.axes).map(room).collect();
        update
            .view
            .axes
            .iter()
            .enumerate()
            .for_each(|(axis, part)| target.narrow(axis, 0, part.0, 1));
        Self {
            copy: StridedCopy::new(update.element.bits() / 8, &update.view, &target),
            axes,
            starts: starts.into(),
        }
    }

    pub fn write(&self, update: &[u8], starts: &[&[u8]], out: &mut [u8]) {
        let each = self.axes.iter().zip(&self.starts).zip(starts);
        let shifts = each
            .map(|((&(room, stride), start), bytes)| clamp(index_of(start, bytes), room) * stride);
        self.copy.run_shifted(update, out, shifts.sum());
    }
}

/// How many threads share a scatter of so many elements, which come in runs of `length`.
fn scatter_parts(count: usize, length: usize) -> usize {
    (count >> 16).min(length / 16).clamp(1, thread_count())
}

/// A write that is out of bounds is dropped. `out` and `updates` must be of one unpacked type, and of
/// a native one to add.
pub fn scatter(
    indices: Input<'_>,
    updates: Input<'_>,
    axes: &[usize],
    add: bool,
    out: &mut Output<'_>,
) -> Result<()> {
    #[inline(always)]
    fn typed<T: Plain>(
        (indices, limits): (&[i64], &[(usize, isize)]),
        (runs, length): (&[isize], usize),
        updates: &[T],
        out: &mut [T],
        combine: impl Fn(T, T) -> T + Sync,
    ) {
        if let ([_], [0], 1) = (limits, runs, length) {
            for (&index, &update) in indices.iter().zip(updates) {
                out.get_mut(index as usize).into_iter().for_each(|x| *x = combine(*x, update));
            }
            return;
        }
        let starts = || {
            indices.chunks_exact(limits.len()).map(|index| {
                let step = |start, (&at, &(size, stride)): (&i64, &(usize, isize))| {
                    ((at as u64) < size as u64).then(|| start + at as usize * stride as usize)
                };
                index.iter().zip(limits).try_fold(0, step)
            })
        };
        if let ([0], 1) = (runs, length) {
            let kept = starts().zip(updates).filter_map(|(start, update)| Some((start?, *update)));
            return kept.for_each(|(start, update)| out[start] = combine(out[start], update));
        }
        // Each thread goes through all updates, and makes those within its part. That keeps their order.
        let size = out.len().div_ceil(scatter_parts(updates.len(), length));
        let write = |first: usize, out: &mut [T]| {
            vectorized!(for (start, update) in
                starts().zip(updates.chunks_exact(runs.len() * length))
            {
                let Some(start) = start else { continue };
                for (run, values) in runs.iter().zip(update.chunks_exact(length)) {
                    let at = start + *run as usize;
                    let (from, to) = (at.max(first), (at + length).min(first + out.len()));
                    if from < to {
                        let pairs =
                            out[from - first..to - first].iter_mut().zip(&values[from - at..]);
                        pairs.for_each(|(dst, &value)| *dst = combine(*dst, value));
                    }
                }
            })
        };
        if size == out.len() {
            return write(0, out);
        }
        let parts: Vec<_> = out.chunks_mut(size).map(Mutex::new).collect();
        for_each(parts.len(), &|index| write(index * size, &mut parts[index].lock()));
    }

    let (whole, indices) = (View::dense(out.ty.dims()), widen(indices)?);
    let mut part = whole.permuted(&other_axes(out.ty.rank(), axes)).merged();
    let length = if part.axes[part.axes.len() - 1].1 == 1 {
        part.axes.pop().map_or(1, |axis| axis.0)
    } else {
        1
    };
    let mut runs = crate::Block::new(8 * part.count())?;
    places(&part.axes, 0, bytemuck::cast_slice_mut(&mut runs));
    let (runs, limits) = ((bytemuck::cast_slice(&runs), length), whole.permuted(axes).axes);
    let starts = (indices.values::<i64>(), &limits[..]);
    match add {
        true => {
            with_numeric!(out.ty.element(), T => typed::<T>(starts, runs, updates.values(), out.values(), T::plus))
        }
        false => {
            with_width!(updates.width(), T => typed::<T>(starts, runs, updates.values(), out.values(), |_, new| new))
        }
    }
    Ok(())
}

#[test]
fn only_a_large_scatter_of_long_rows_is_shared() {
    assert_eq!([scatter_parts(1 << 20, 4), scatter_parts(1 << 12, 256)], [1, 1]);
    assert_eq!(scatter_parts(1 << 17, 256), thread_count().min(2));
}

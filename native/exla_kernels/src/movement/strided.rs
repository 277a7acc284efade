//! Copies between strided views.

use bytemuck::{cast_slice, cast_slice_mut, pod_read_unaligned};

use super::runs::copy_runs;
use crate::context::threads::{Shared, for_chunks, for_each_range};
use crate::number::Plain;
use crate::view::{View, merge_together};

/// The fewest rows of a transposition for a thread to take, so that it reads whole cache lines.
const BAND: usize = 64;

/// The size of an axis, and its strides in the source and the target.
type Axis = (usize, isize, usize);

/// A copy from one view to another of the same dimensions, whose strides are those of a part of a
/// dense tensor.
pub struct StridedCopy {
    width: usize,
    offsets: [isize; 2],
    /// There is at least one.
    axes: smallvec::SmallVec<[Axis; 6]>,
    count: usize,
}

impl StridedCopy {
    pub fn new(width: usize, from: &View, to: &View) -> Self {
        let mut views = [from.clone(), to.clone()];
        merge_together(&mut views, 0);
        let each = views[0].axes.iter().zip(&views[1].axes);
        let mut axes: smallvec::SmallVec<_> =
            each.map(|(from, to)| (from.0, from.1, to.1 as usize)).collect();
        if axes.is_empty() {
            axes.push((1, 1, 1));
        }
        Self { width, offsets: [from.offset, to.offset], axes, count: from.count() }
    }

    pub fn to_dense(width: usize, from: &View) -> Self {
        Self::new(width, from, &View::dense(&from.dims()))
    }

    pub fn run(&self, source: &[u8], target: &mut [u8]) {
        self.run_shifted(source, target, 0);
    }

    /// Writes `shift` elements further on.
    pub fn run_shifted(&self, source: &[u8], target: &mut [u8], shift: usize) {
        with_width!(self.width, T => self.typed::<T>(cast_slice(source), &mut cast_slice_mut(target)[shift..], None))
    }

    /// Also sets every other element of the target to `background`.
    pub fn run_over(&self, source: &[u8], target: &mut [u8], background: &[u8]) {
        with_width!(self.width, T => self.typed::<T>(cast_slice(source), cast_slice_mut(target), Some(pod_read_unaligned(background))))
    }

    fn typed<T: Plain>(&self, source: &[T], target: &mut [T], background: Option<T>) {
        let (before, rest) = target.split_at_mut(self.offsets[1] as usize);
        let (target, after) = rest.split_at_mut(extent(&self.axes));
        if let Some(value) = background {
            [before, after].into_iter().for_each(|edge| fill(edge, value));
        }
        if let (&[(rows, 1, to), (columns, from @ 2.., 1)], None) = (&self.axes[..], background) {
            let source = &source[self.offsets[0] as usize..];
            return transpose_in_blocks([rows, columns], (source, from as usize), (target, to));
        }
        let (size, step, row) = self.axes[0];
        let part = |start: usize, chunk: &mut [T]| {
            let mut axes = self.axes.clone();
            axes[0].0 = if size == 1 { 1 } else { chunk.len().div_ceil(row) };
            background.inspect(|&value| fill_gaps(&axes, chunk, value));
            copy(&axes, self.offsets[0] + (start / row) as isize * step, source, chunk);
        };
        if size == 1 || (background.is_none() && 16 * self.count < target.len()) {
            return part(0, target);
        }
        let cost = if self.axes[self.axes.len() - 1].1 == 1 { 1 } else { 2 };
        for_chunks(target, if step == 1 { row * BAND } else { row }, cost, part);
    }
}

/// Each matrix comes with the distance between its rows. A flat one is shared among threads too.
fn transpose_in_blocks<T: Plain>(
    [rows, columns]: [usize; 2],
    (source, from): (&[T], usize),
    (target, to): (&mut [T], usize),
) {
    assert!((rows - 1) * to + columns <= target.len() && columns <= to);
    let width = block_width(columns);
    let (across, target) = (columns.div_ceil(width), Shared::new(target.as_mut_ptr()));
    let cost = 2 * rows.min(BAND) * columns.min(width);
    for_each_range(rows.div_ceil(BAND) * across, cost, &|blocks| {
        for block in blocks {
            let (top, left) = (block / across * BAND, block % across * width);
            let (first, length) = (top * to + left, width.min(columns - left));
            // SAFETY: the block is inside the target, and goes to one task.
            let row = |i: usize| unsafe {
                std::slice::from_raw_parts_mut(target.at((first + i * to) as isize), length)
            };
            let lines = (0..BAND.min(rows - top)).map(row);
            exla_linalg::transpose(lines, |j| &source[(left + j) * from + top..]);
        }
    });
}

fn block_width(columns: usize) -> usize {
    columns.div_ceil(columns.div_ceil(16 * BAND)).next_multiple_of(BAND)
}

/// How far a copy reaches in its target.
fn extent(axes: &[Axis]) -> usize {
    1 + axes.iter().map(|&(size, _, stride)| (size - 1) * stride).sum::<usize>()
}

pub fn fill<T: Plain>(out: &mut [T], value: T) {
    for_chunks(out, 1024, 1, |_, chunk| vectorized!(chunk.fill(value)));
}

/// Sets the elements of `out` that a copy leaves out, and may set others.
fn fill_gaps<T: Plain>(axes: &[Axis], out: &mut [T], value: T) {
    let (within, beyond) = out.split_at_mut(extent(axes));
    beyond.fill(value);
    match *axes {
        [(_, _, 1)] => {}
        [(_, _, stride), (length, _, 1)] if length >= 16 => {
            within[length..].chunks_mut(stride).for_each(|gap| gap[..stride - length].fill(value))
        }
        [(_, _, stride), ref inner @ ..] if stride >= 64 && !inner.is_empty() => {
            within.chunks_mut(stride).for_each(|part| fill_gaps(inner, part, value))
        }
        _ => within.fill(value),
    }
}

/// Fills `out` with elements that are `stride` apart.
#[inline(always)]
pub fn read_run<T: Plain>(source: &[T], start: isize, stride: isize, out: &mut [T]) {
    let (first, count) = (start as usize, out.len());
    match stride {
        1 => out.copy_from_slice(&source[first..][..count]),
        0 => out.fill(source[first]),
        -1 => {
            let values = source[first + 1 - count..=first].iter().rev();
            vectorized!(out.iter_mut().zip(values).for_each(|(dst, &value)| *dst = value))
        }
        2 if count >= 16 => {
            let (pairs, last) = source[first..][..2 * count - 1].as_chunks::<2>();
            out[count - 1] = last[0];
            vectorized!(out.iter_mut().zip(pairs).for_each(|(dst, pair)| *dst = pair[0]))
        }
        _ => out
            .iter_mut()
            .zip(0..)
            .for_each(|(dst, i)| *dst = source[(start + i * stride) as usize]),
    }
}

fn copy<T: Plain>(axes: &[Axis], offset: isize, source: &[T], out: &mut [T]) {
    let at = |index: usize, stride: isize| offset + index as isize * stride;
    match *axes {
        [(size, from, 1)] => read_run(source, offset, from, &mut out[..size]),
        [(size, 1, to)] => {
            let values = &source[offset as usize..][..size];
            out.chunks_mut(to).zip(values).for_each(|(gap, &value)| gap[0] = value)
        }
        [(size, from, to)] => (0..size).for_each(|i| out[i * to] = source[at(i, from) as usize]),
        [(rows, 1, to), (columns, from, 1)] if from > 1 && rows * columns >= 64 => {
            let rows = out.chunks_mut(to).take(rows).map(|row| &mut row[..columns]);
            exla_linalg::transpose(rows, |j| &source[at(j, from) as usize..]);
        }
        [(rows, from, to), (columns, 1, 1)] if size_of::<T>() * columns >= 64 => {
            let (width, mut starts) = (size_of::<T>(), [0; BAND]);
            for first in (0..rows).step_by(BAND) {
                let starts = &mut starts[..BAND.min(rows - first)];
                starts
                    .iter_mut()
                    .zip(first..)
                    .for_each(|(start, i)| *start = at(i, from) as usize * width);
                let out = cast_slice_mut(&mut out[first * to..]);
                copy_runs(cast_slice(source), starts, columns * width, out, to * width);
            }
        }
        [(rows, from, to), (columns, stride, 1)] => (0..rows)
            .for_each(|i| read_run(source, at(i, from), stride, &mut out[i * to..][..columns])),
        // The axis along which the source is stored goes next to the last, for a transposition.
        [first @ (_, 1, _), second @ (_, _, _), ref inner @ ..]
            if inner.last().is_some_and(|last| last.1 > 1) && second.1 != 1 =>
        {
            let rest: smallvec::SmallVec<[_; 6]> =
                [first].into_iter().chain(inner.iter().copied()).collect();
            (0..second.0)
                .for_each(|i| copy(&rest, at(i, second.1), source, &mut out[i * second.2..]))
        }
        [(size, from, to), ref inner @ ..] => {
            (0..size).for_each(|i| copy(inner, at(i, from), source, &mut out[i * to..]))
        }
        [] => unreachable!("a copy has an axis"),
    }
}

#[test]
fn a_flat_transposition_is_cut_into_even_blocks() {
    assert_eq!([1000, 1100, 60_000].map(block_width), [1024, 576, 1024]);
}

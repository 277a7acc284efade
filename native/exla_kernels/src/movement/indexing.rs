//! Slicing and gathering. A read that is out of bounds is clamped, as in XLA. `checks` refuses it first.

use bytemuck::{cast_slice, cast_slice_mut};
use exla_graph::ElementType::{S64, U64};
use exla_graph::{Dims, other_axes, pick};

use super::runs::copy_runs;
use super::shape::{permute, read_view};
use crate::context::threads::for_chunks;
use crate::kernel::Strided;
use crate::number::Plain;
use crate::tensor::{Operand, around};
use crate::view::View;
use crate::{Input, Output, Result};

/// Indices of any integer type, as `i64`.
pub fn widen(indices: Input<'_>) -> Result<Operand<'_>> {
    if indices.ty.element() != U64 {
        return indices.to(S64);
    }
    let mut wide = indices.copy_as(S64)?;
    wide.output()
        .values::<u64>()
        .iter_mut()
        .for_each(|index| *index = (*index).min(i64::MAX as u64));
    Ok(Operand::Owned(wide))
}

/// The value of a scalar of any integer type.
#[inline]
pub fn index_of(scalar: &Strided, bytes: &[u8]) -> i64 {
    let bits = scalar.element.bits();
    let (first, mut word) = (scalar.view.offset as usize * bits / 8, [0; 8]);
    word.iter_mut()
        .zip(&bytes[first..first + bits.div_ceil(8)])
        .for_each(|(dst, &byte)| *dst = byte);
    let raised = u64::from_le_bytes(word) << (64 - bits);
    match scalar.element.is_signed() {
        true => raised as i64 >> (64 - bits),
        false => (raised >> (64 - bits)).min(i64::MAX as u64) as i64,
    }
}

pub fn clamp(index: i64, size: usize) -> usize {
    (index.max(0) as usize).min(size - 1)
}

fn window(dims: &[usize], starts: &[Input<'_>], lengths: &[usize], steps: &[usize]) -> View {
    let mut view = View::dense(dims);
    for (axis, &start) in starts.iter().enumerate() {
        let start =
            clamp(index_of(&Strided::dense(start.ty), start.bytes), dims[axis] - lengths[axis] + 1);
        view.narrow(axis, start, lengths[axis].div_ceil(steps[axis]), steps[axis] as isize);
    }
    view
}

pub fn slice(
    inputs: &[Input<'_>],
    lengths: &[usize],
    steps: &[usize],
    out: &mut Output<'_>,
) -> Result<()> {
    read_view(inputs[0], &window(inputs[0].ty.dims(), &inputs[1..], lengths, steps), out)
}

/// Fills the rows of `out`, which have `length` elements, with rows of `x`. For the rows from some
/// number on, `sources` tells which.
fn copy_rows(
    x: Input<'_>,
    length: usize,
    out: &mut Output<'_>,
    sources: &(dyn Fn(usize, &mut [usize]) + Sync),
) -> Result<()> {
    const BATCH: usize = 64;
    fn typed<T: Plain>(
        x: &[T],
        length: usize,
        out: &mut [T],
        sources: &(dyn Fn(usize, &mut [usize]) + Sync),
    ) {
        for_chunks(out, length, 2, |start, chunk| {
            let mut rows = [0; BATCH];
            let firsts = (start / length..).step_by(BATCH);
            for (batch, first) in chunk.chunks_mut(BATCH * length).zip(firsts) {
                sources(first, &mut rows[..batch.len() / length]);
                if length == 1 {
                    batch.iter_mut().zip(&rows).for_each(|(dst, &row)| *dst = x[row]);
                    continue;
                }
                let (starts, size) = (&mut rows[..batch.len() / length], length * size_of::<T>());
                starts.iter_mut().for_each(|start| *start *= size);
                copy_runs(cast_slice(x), starts, size, cast_slice_mut(batch), size);
            }
        });
    }
    let element = out.ty.element().unpacked();
    let x = x.to(element)?;
    out.via(element, |out| {
        with_width!(x.input().width(), T => typed::<T>(x.values(), length, out.values(), sources));
        Ok(())
    })
}

/// Picks single elements from each row of `x`, which has `size` of them. Each row of `out` has
/// `length`, and its indices start `step` after those of the row before.
fn pick_in_rows(
    x: Input<'_>,
    size: usize,
    (indices, step): (&[i64], usize),
    length: usize,
    out: &mut Output<'_>,
) -> Result<()> {
    let element = out.ty.element().unpacked();
    let x = x.to(element)?;
    out.via(element, |out| {
        with_width!(x.input().width(), T => for_chunks(out.values::<T>(), 1, 4, |mut at, mut rest| {
            while !rest.is_empty() {
                let (row, column) = (at / length, at % length);
                let (run, later) = rest.split_at_mut((length - column).min(rest.len()));
                let source = &x.values::<T>()[row * size..][..size];
                for (dst, &index) in run.iter_mut().zip(&indices[row * step + column..]) {
                    *dst = source[clamp(index, size)];
                }
                (at, rest) = (at + run.len(), later);
            }
        }));
        Ok(())
    })
}

/// The order that puts `axes` first.
fn leading(rank: usize, axes: &[usize]) -> Dims {
    axes.iter().copied().chain(other_axes(rank, axes)).collect()
}

pub fn gather(inputs: &[Input<'_>], axes: &[usize], out: &mut Output<'_>) -> Result<()> {
    let (x, indices) =
        (permute(inputs[0], &leading(inputs[0].ty.rank(), axes))?, widen(inputs[1])?);
    let (sizes, indices) = (pick(inputs[0].ty.dims(), axes), indices.values::<i64>());
    let length = inputs[0].ty.count() / sizes.iter().product::<usize>();
    if let (&[size], 1) = (&sizes[..], length) {
        return pick_in_rows(x.input(), size, (indices, 0), indices.len(), out);
    }
    copy_rows(x.input(), length, out, &|first, rows| {
        let indices = &indices[first * sizes.len()..];
        if let [height, width] = sizes[..] {
            let pairs = rows.iter_mut().zip(indices.as_chunks().0);
            return pairs
                .for_each(|(row, &[i, j])| *row = clamp(i, height) * width + clamp(j, width));
        }
        for (row, index) in rows.iter_mut().zip(indices.chunks_exact(sizes.len())) {
            *row =
                index.iter().zip(&sizes).fold(0, |row, (&at, &size)| row * size + clamp(at, size));
        }
    })
}

pub fn take(inputs: &[Input<'_>], axis: usize, out: &mut Output<'_>) -> Result<()> {
    let ([_, size, inner], indices) = (around(inputs[0].ty.dims(), axis), widen(inputs[1])?);
    let indices = indices.values::<i64>();
    if inner == 1 {
        return pick_in_rows(inputs[0], size, (indices, 0), indices.len(), out);
    }
    copy_rows(inputs[0], inner, out, &|first, rows| {
        let (mut slab, mut at) = (first / indices.len(), first % indices.len());
        for row in rows {
            *row = slab * size + clamp(indices[at], size);
            (slab, at) = if at + 1 == indices.len() { (slab + 1, 0) } else { (slab, at + 1) };
        }
    })
}

pub fn take_along_axis(inputs: &[Input<'_>], axis: usize, out: &mut Output<'_>) -> Result<()> {
    let ([_, size, inner], indices) = (around(inputs[0].ty.dims(), axis), widen(inputs[1])?);
    let (indices, slab) = (indices.values::<i64>(), out.ty.dims()[axis] * inner);
    if inner == 1 {
        return pick_in_rows(inputs[0], size, (indices, slab), slab, out);
    }
    copy_rows(inputs[0], 1, out, &|first, places| {
        for (place, i) in places.iter_mut().zip(first..) {
            *place = (i / slab * size + clamp(indices[i], size)) * inner + i % inner;
        }
    })
}

//! Slicing, gathering and scattering. A read that is out of bounds is clamped and a write dropped,
//! as in XLA, although `check_values` refuses both first.

use exla_graph::ElementType::{S64, U64};
use exla_graph::{Binary, Dims, other_axes, pick};

use crate::binary::arithmetic_run;
use crate::convert::{convert, map};
use crate::movement::{permute, read_view};
use crate::number::Plain;
use crate::parallel::for_chunks;
use crate::strided::View;
use crate::tensor::{Operand, Scratch, around};
use crate::{Input, Output, Result};

/// Indices of any integer type, as `i64`.
fn widen(indices: Input<'_>) -> Result<Operand<'_>> {
    if indices.ty.element() != U64 {
        return indices.to(S64);
    }
    let mut wide = Scratch::new(indices.ty.with_element(S64))?;
    map(indices, &mut wide.output(), |index: u64| index.min(i64::MAX as u64));
    Ok(Operand::Owned(wide))
}

fn clamp(index: i64, size: usize) -> usize {
    (index.max(0) as usize).min(size - 1)
}

fn window(
    dims: &[usize],
    starts: &[Input<'_>],
    lengths: &[usize],
    steps: &[usize],
) -> Result<View> {
    let mut view = View::dense(dims);
    for (axis, &start) in starts.iter().enumerate() {
        let start = clamp(widen(start)?.values()[0], dims[axis] - lengths[axis] + 1);
        view.narrow(axis, start, lengths[axis].div_ceil(steps[axis]), steps[axis] as isize);
    }
    Ok(view)
}

pub fn slice(
    inputs: &[Input<'_>],
    lengths: &[usize],
    steps: &[usize],
    out: &mut Output<'_>,
) -> Result<()> {
    read_view(inputs[0], &window(inputs[0].ty.dims(), &inputs[1..], lengths, steps)?, out)
}

pub fn put_slice(inputs: &[Input<'_>], out: &mut Output<'_>) -> Result<()> {
    let element = out.ty.element();
    let view = window(
        out.ty.dims(),
        &inputs[2..],
        inputs[1].ty.dims(),
        &Dims::from_elem(1, out.ty.rank()),
    )?;
    let (x, update) = (inputs[0].to_unpacked(element)?, inputs[1].to_unpacked(element)?);
    out.via(element.unpacked(), |out| {
        convert(x.input(), out)?;
        view.write(update.input().width(), update.input().bytes, out.bytes);
        Ok(())
    })
}

/// Fills row `i` of `out`, which has `length` elements, with row `source_row(i)` of `x`.
fn copy_rows(
    x: Input<'_>,
    length: usize,
    out: &mut Output<'_>,
    source_row: impl Fn(usize) -> usize + Sync,
) -> Result<()> {
    fn typed<T: Plain>(
        x: &[T],
        length: usize,
        out: &mut [T],
        source_row: &(dyn Fn(usize) -> usize + Sync),
    ) {
        for_chunks(out, length, 2, |start, chunk| {
            for (row, index) in chunk.chunks_exact_mut(length).zip(start / length..) {
                match row {
                    [only] => *only = x[source_row(index)],
                    _ => row.copy_from_slice(&x[source_row(index) * length..][..length]),
                }
            }
        });
    }
    let element = out.ty.element().unpacked();
    let x = x.to(element)?;
    out.via(element, |out| {
        with_width!(x.input().width(), T => typed::<T>(x.values(), length, out.values(), &source_row));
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
    copy_rows(x.input(), length, out, |row| {
        let index = indices[row * sizes.len()..].iter().zip(&sizes);
        index.fold(0, |flat, (&index, &size)| flat * size + clamp(index, size))
    })
}

pub fn take(inputs: &[Input<'_>], axis: usize, out: &mut Output<'_>) -> Result<()> {
    let ([_, size, inner], indices) = (around(inputs[0].ty.dims(), axis), widen(inputs[1])?);
    let indices = indices.values::<i64>();
    copy_rows(inputs[0], inner, out, |row| {
        row / indices.len() * size + clamp(indices[row % indices.len()], size)
    })
}

pub fn take_along_axis(inputs: &[Input<'_>], axis: usize, out: &mut Output<'_>) -> Result<()> {
    let ([_, size, inner], indices) = (around(inputs[0].ty.dims(), axis), widen(inputs[1])?);
    let (indices, slab) = (indices.values::<i64>(), out.ty.dims()[axis] * inner);
    copy_rows(inputs[0], 1, out, |i| {
        (i / slab * size + clamp(indices[i], size)) * inner + i % inner
    })
}

pub fn scatter(
    inputs: &[Input<'_>],
    axes: &[usize],
    add: bool,
    out: &mut Output<'_>,
) -> Result<()> {
    let element = if add { out.ty.element().working() } else { out.ty.element().unpacked() };
    let (indices, updates) = (widen(inputs[1])?, inputs[2].to(element)?);
    let (width, whole) = (element.bits() / 8, View::dense(out.ty.dims()));
    let (mut place, rows) =
        (whole.permuted(&other_axes(out.ty.rank(), axes)), inputs[1].ty.dims()[0]);
    let updates = updates.input().bytes.chunks_exact(updates.input().bytes.len() / rows);
    let size = inputs[2].ty.count() / rows * width;
    let (mut old, mut sum) = (crate::Block::new(size)?, crate::Block::new(size)?);

    out.via(element, |out| {
        convert(inputs[0], out)?;
        for (index, update) in indices.values::<i64>().chunks_exact(axes.len()).zip(updates) {
            let each = index.iter().zip(axes).map(|(&index, &axis)| {
                let (size, stride) = whole.axes[axis];
                (0..size as i64).contains(&index).then(|| index as isize * stride)
            });
            let Some(offset) = each.sum() else { continue };
            place.offset = offset;
            if add {
                place.read(width, out.bytes, &mut old);
                arithmetic_run(Binary::Add, element)([&old, update], &mut sum);
            }
            place.write(width, if add { &sum } else { update }, out.bytes);
        }
        Ok(())
    })
}

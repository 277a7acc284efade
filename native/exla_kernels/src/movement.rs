//! Creation, and ops that only move elements.

use exla_graph::ElementType::{S64, U8};
use exla_graph::{Dims, Padding, pick};

use crate::strided::View;
use crate::tensor::{Operand, Scratch, intermediate};
use crate::{Input, Output, Result};

/// Fills `out` from a view on `x`, whose elements are first converted to those of `out`.
pub fn read_view(x: Input<'_>, view: &View, out: &mut Output<'_>) -> Result<()> {
    let element = out.ty.element();
    let x = x.to_unpacked(element)?;
    out.via(element.unpacked(), |out| {
        view.read(x.input().width(), x.input().bytes, out.bytes);
        Ok(())
    })
}

/// `x` with its axes in the given order, copied only if that moves elements.
pub fn permute<'a>(x: Input<'a>, order: &[usize]) -> Result<Operand<'a>> {
    if order.iter().filter(|&&axis| x.ty.dims()[axis] > 1).is_sorted() {
        return Ok(Operand::Borrowed(x));
    }
    let ty = intermediate(x.ty.element(), &pick(x.ty.dims(), order));
    Scratch::build(ty, |out| transpose(x, order, out)).map(Operand::Owned)
}

pub fn iota(axis: Option<usize>, out: &mut Output<'_>) -> Result<()> {
    let length = axis.map_or(out.ty.count(), |axis| out.ty.dims()[axis]);
    let mut counted = Scratch::new(intermediate(S64, &[length]))?;
    counted.output().values::<i64>().iter_mut().zip(0..).for_each(|(slot, index)| *slot = index);
    match axis {
        Some(axis) => broadcast(counted.input(), &[axis], out),
        None => crate::convert::convert(counted.input(), out),
    }
}

pub fn eye(out: &mut Output<'_>) -> Result<()> {
    let &[.., rows, columns] = out.ty.dims() else { unreachable!("the rank was checked") };
    out.via(U8, |out| {
        out.bytes.fill(0);
        for matrix in out.bytes.chunks_exact_mut(rows * columns) {
            (0..rows.min(columns)).for_each(|i| matrix[i * columns + i] = 1);
        }
        Ok(())
    })
}

pub fn broadcast(x: Input<'_>, axes: &[usize], out: &mut Output<'_>) -> Result<()> {
    let mut view = View { offset: 0, axes: out.ty.dims().iter().map(|&dim| (dim, 0)).collect() };
    for (&axis, (size, stride)) in axes.iter().zip(View::dense(x.ty.dims()).axes) {
        view.axes[axis].1 = if size > 1 { stride } else { 0 };
    }
    read_view(x, &view, out)
}

pub fn transpose(x: Input<'_>, axes: &[usize], out: &mut Output<'_>) -> Result<()> {
    read_view(x, &View::dense(x.ty.dims()).permuted(axes), out)
}

pub fn reverse(x: Input<'_>, axes: &[usize], out: &mut Output<'_>) -> Result<()> {
    let mut view = View::dense(x.ty.dims());
    axes.iter().for_each(|&axis| view.narrow(axis, x.ty.dims()[axis] - 1, x.ty.dims()[axis], -1));
    read_view(x, &view, out)
}

pub fn pad(inputs: &[Input<'_>], padding: &[Padding], out: &mut Output<'_>) -> Result<()> {
    let element = out.ty.element();
    let (x, fill) = (inputs[0].to_unpacked(element)?, inputs[1].to_unpacked(element)?);
    let x = x.input();
    out.via(element.unpacked(), |out| {
        broadcast(fill.input(), &[], out)?;
        let (mut source, mut target, mut kept) =
            (View::dense(x.ty.dims()), View::dense(out.ty.dims()), Dims::new());
        for (axis, pad) in padding.iter().enumerate() {
            let step = pad.interior + 1;
            let [before, after] =
                [pad.low, pad.high].map(|edge| ((-edge).max(0) as usize).div_ceil(step));
            let count = x.ty.dims()[axis].saturating_sub(before + after);
            if count == 0 {
                return Ok(());
            }
            source.narrow(axis, before, count, 1);
            target.narrow(axis, (pad.low + (before * step) as i64) as usize, count, step as isize);
            kept.push(count);
        }
        let cropped = match kept[..] == *x.ty.dims() {
            true => Operand::Borrowed(x),
            false => Operand::Owned(Scratch::build(intermediate(x.ty.element(), &kept), |part| {
                read_view(x, &source, part)
            })?),
        };
        target.write(x.width(), cropped.input().bytes, out.bytes);
        Ok(())
    })
}

/// Joins along `axis`, which may be a new one.
pub fn concatenate(inputs: &[Input<'_>], axis: usize, out: &mut Output<'_>) -> Result<()> {
    let (element, outer) = (out.ty.element(), out.ty.dims()[..axis].iter().product::<usize>());
    out.via(element.unpacked(), |out| {
        let (whole, mut start) = (View::dense(&[outer, out.ty.count() / outer]), 0);
        for x in inputs {
            let (mut target, length, x) =
                (whole.clone(), x.ty.count() / outer, x.to_unpacked(element)?);
            target.narrow(1, start, length, 1);
            target.write(x.input().width(), x.input().bytes, out.bytes);
            start += length;
        }
        Ok(())
    })
}

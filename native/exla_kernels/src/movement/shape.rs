//! Creation, and ops that only move elements.

use exla_graph::ElementType::{S64, U8};
use exla_graph::{Padding, TensorType, pick};
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::pad::Pad;
use super::strided::StridedCopy;
use crate::context::threads::{copy_bytes, for_chunks, for_ranges};
use crate::kernel::Strided;
use crate::number::Plain;
use crate::tensor::{Operand, Scratch, intermediate};
use crate::view::View;
use crate::{Input, Output, Result};

/// Fills `out` from a view on `x`, whose elements are first converted to those of `out`.
pub fn read_view(x: Input<'_>, view: &View, out: &mut Output<'_>) -> Result<()> {
    let element = out.ty.element();
    let x = x.to_unpacked(element)?;
    out.via(element.unpacked(), |out| {
        StridedCopy::to_dense(x.input().width(), view).run(x.input().bytes, out.bytes);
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
    let Some(axis) = axis else { return count_up(out) };
    let mut line = Scratch::new(intermediate(out.ty.element(), &[length]))?;
    count_up(&mut line.output())?;
    read_view(line.input(), &View::dense(&[length]).broadcast(out.ty.dims(), &[axis]), out)
}

/// Converts a block of numbers at a time, so that no wide copy of the whole is made.
fn count_up(out: &mut Output<'_>) -> Result<()> {
    const BLOCK: usize = 4096;
    let (element, count) = (out.ty.element(), out.ty.count());
    let blocks: Vec<_> = out.bytes.chunks_mut(BLOCK * element.bits() / 8).map(Mutex::new).collect();
    for_ranges(blocks.len(), 2 * BLOCK, &|mut indices| {
        indices.try_for_each(|index| {
            let (first, length) = (index * BLOCK, BLOCK.min(count - index * BLOCK));
            let mut counted = Scratch::new(intermediate(S64, &[length]))?;
            counted
                .output()
                .values::<i64>()
                .iter_mut()
                .zip(first as i64..)
                .for_each(|(x, n)| *x = n);
            let (ty, mut bytes) = (intermediate(element, &[length]), blocks[index].lock());
            crate::elementwise::convert::convert(
                counted.input(),
                &mut Output { ty: &ty, bytes: &mut bytes },
            )
        })
    })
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

pub fn transpose(x: Input<'_>, axes: &[usize], out: &mut Output<'_>) -> Result<()> {
    read_view(x, &View::dense(x.ty.dims()).permuted(axes), out)
}

pub fn pad(inputs: &[Input<'_>], padding: &[Padding], out: &mut Output<'_>) -> Result<()> {
    let element = out.ty.element();
    let (x, fill) = (inputs[0].to_unpacked(element)?, inputs[1].to_unpacked(element)?);
    out.via(element.unpacked(), |out| {
        Pad::new(&Strided::dense(x.input().ty), padding).fill(
            x.input().bytes,
            Some(fill.input().bytes),
            out.bytes,
        );
        Ok(())
    })
}

/// Whether joining so many tensors takes one element from each in turn, and has a loop of its own.
pub fn interleaves(count: usize, axis: usize, out: &TensorType) -> bool {
    (2..=3).contains(&count) && out.dims()[axis..].iter().product::<usize>() == count
}

fn interleave<T: Plain, const N: usize>(parts: [&[T]; N], out: &mut [T]) {
    #[inline(always)]
    fn fill<T: Plain, const N: usize>(parts: [&[T]; N], out: &mut [[T; N]]) {
        let parts = parts.map(|part| &part[..out.len()]);
        for (i, group) in out.iter_mut().enumerate() {
            (0..N).for_each(|part| group[part] = parts[part][i]);
        }
    }
    for_chunks(out.as_chunks_mut::<N>().0, 64, N, |start, chunk| {
        vectorized!(fill(parts.map(|part| &part[start..]), chunk))
    });
}

/// Joins along `axis`, which may be a new one.
pub fn concatenate(inputs: &[Input<'_>], axis: usize, out: &mut Output<'_>) -> Result<()> {
    let (element, outer) = (out.ty.element(), out.ty.dims()[..axis].iter().product::<usize>());
    out.via(element.unpacked(), |out| {
        if interleaves(inputs.len(), axis, out.ty) {
            let parts = inputs.iter().map(|x| x.to_unpacked(element));
            let parts = parts.collect::<Result<SmallVec<[_; 4]>>>()?;
            with_width!(parts[0].input().width(), T => match &parts[..] {
                [a, b] => interleave::<T, 2>([a, b].map(Operand::values), out.values()),
                [a, b, c] => interleave::<T, 3>([a, b, c].map(Operand::values), out.values()),
                _ => unreachable!("no more are interleaved"),
            });
            return Ok(());
        }
        if outer == 1 {
            mark!("plain join");
            let mut rest = &mut *out.bytes;
            for x in inputs {
                let x = x.to_unpacked(element)?;
                let part =
                    rest.split_off_mut(..x.input().bytes.len()).expect("the parts make the whole");
                copy_bytes(x.input().bytes, part);
            }
            return Ok(());
        }
        let (whole, mut start) = (View::dense(&[outer, out.ty.count() / outer]), 0);
        for x in inputs {
            let (mut target, length, x) =
                (whole.clone(), x.ty.count() / outer, x.to_unpacked(element)?);
            target.narrow(1, start, length, 1);
            StridedCopy::new(x.input().width(), &View::dense(&[outer, length]), &target)
                .run(x.input().bytes, out.bytes);
            start += length;
        }
        Ok(())
    })
}

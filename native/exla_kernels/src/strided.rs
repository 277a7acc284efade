//! Copies between a dense tensor and a strided window on another.

use bytemuck::{cast_slice, cast_slice_mut};
use smallvec::SmallVec;

use crate::number::Plain;
use crate::parallel::for_chunks;

/// The fewest rows of a transposition for a thread to take, so that it reads whole cache lines.
const BAND: usize = 32;

/// A tensor's elements as places in another's memory, counted in elements.
#[derive(Clone)]
pub struct View {
    pub offset: isize,
    /// The size and stride of each axis.
    pub axes: SmallVec<[(usize, isize); 6]>,
}

impl View {
    pub fn dense(dims: &[usize]) -> Self {
        let stride = |axis: usize| dims[axis + 1..].iter().product::<usize>() as isize;
        Self { offset: 0, axes: (0..dims.len()).map(|axis| (dims[axis], stride(axis))).collect() }
    }

    pub fn permuted(&self, order: &[usize]) -> Self {
        Self { offset: self.offset, axes: order.iter().map(|&axis| self.axes[axis]).collect() }
    }

    /// Keeps `count` elements of `axis`, from `start` on and `step` apart.
    pub fn narrow(&mut self, axis: usize, start: usize, count: usize, step: isize) {
        let stride = self.axes[axis].1;
        self.offset += start as isize * stride;
        self.axes[axis] = (count, if count > 1 { stride * step } else { 0 });
    }

    /// The same places with as few axes as possible, but at least one.
    fn merged(&self) -> Self {
        let mut axes = SmallVec::<[(usize, isize); 6]>::new();
        for &(size, stride) in self.axes.iter().filter(|(size, _)| *size != 1) {
            match axes.last_mut() {
                Some(outer) if outer.1 == stride * size as isize => {
                    *outer = (outer.0 * size, stride)
                }
                _ => axes.push((size, stride)),
            }
        }
        if axes.is_empty() {
            axes.push((1, 1));
        }
        Self { offset: self.offset, axes }
    }

    /// Fills `out` with the viewed elements of `source`.
    pub fn read(&self, width: usize, source: &[u8], out: &mut [u8]) {
        with_width!(width, T => self.merged().read_typed::<T>(cast_slice(source), cast_slice_mut(out)))
    }

    /// Writes the dense `source` to the viewed elements of `out`.
    pub fn write(&self, width: usize, source: &[u8], out: &mut [u8]) {
        let view = self.merged();
        with_width!(width, T => write(&view.axes, view.offset, cast_slice::<u8, T>(source), cast_slice_mut(out)))
    }

    fn read_typed<T: Plain>(&self, source: &[T], out: &mut [T]) {
        let row = out.len() / self.axes[0].0;
        let unit = if self.axes[0].1 == 1 { row * BAND } else { row };
        for_chunks(out, unit, 2, |start, chunk| {
            let mut axes = self.axes.clone();
            axes[0].0 = chunk.len() / row;
            read(&axes, self.offset + (start / row) as isize * axes[0].1, source, chunk);
        });
    }
}

fn read<T: Plain>(axes: &[(usize, isize)], offset: isize, source: &[T], out: &mut [T]) {
    let at = |index: usize, stride: isize| offset + index as isize * stride;
    match *axes {
        [(size, 1)] => out.copy_from_slice(&source[offset as usize..][..size]),
        [(_, 0)] => out.fill(source[offset as usize]),
        [(_, stride)] => {
            out.iter_mut().enumerate().for_each(|(i, slot)| *slot = source[at(i, stride) as usize])
        }
        [(rows, 1), (columns, stride)] if stride > 1 && rows * columns >= 64 => {
            exla_linalg::transpose(out.chunks_exact_mut(columns), |j| {
                &source[at(j, stride) as usize..]
            });
        }
        [(size, stride), ref inner @ ..] => {
            for (i, part) in out.chunks_exact_mut(out.len() / size).enumerate() {
                read(inner, at(i, stride), source, part);
            }
        }
        [] => unreachable!("a merged view has an axis"),
    }
}

fn write<T: Plain>(axes: &[(usize, isize)], offset: isize, source: &[T], out: &mut [T]) {
    let at = |index: usize, stride: isize| offset + index as isize * stride;
    match *axes {
        [(size, 1)] => out[offset as usize..][..size].copy_from_slice(source),
        [(_, stride)] => {
            source.iter().enumerate().for_each(|(i, &value)| out[at(i, stride) as usize] = value)
        }
        [(size, stride), ref inner @ ..] => {
            for (i, part) in source.chunks_exact(source.len() / size).enumerate() {
                write(inner, at(i, stride), part, out);
            }
        }
        [] => unreachable!("a merged view has an axis"),
    }
}

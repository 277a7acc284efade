//! Reads rows of an operand of attention as `f32`.

use std::ops::Range;

use exla_graph::ElementType::{self, BF16, F16};
use rten_simd::Isa;

use crate::kernel::Strided;
use crate::matmul::{Bf16, Half, Same, Source};
use crate::simd::{for_each_isa, lanes, prefetch, store};

/// The most lanes that a vector has.
pub const WIDEST: usize = 16;

/// A float tensor with the axes batch, head, row and column.
#[derive(Clone, Copy)]
pub struct Tensor<'a> {
    pub bytes: &'a [u8],
    pub element: ElementType,
    offset: isize,
    pub axes: [(usize, isize); 4],
}

impl<'a> Tensor<'a> {
    /// # Safety
    /// `bytes` must have all of the view's elements, aligned.
    pub unsafe fn new(Strided { element, view }: &Strided, bytes: &'a [u8]) -> Self {
        let axes = view.axes[..].try_into().expect("it has four axes");
        Self { bytes, element: *element, offset: view.offset, axes }
    }

    /// Where an element is, given its leading indices.
    #[inline(always)]
    fn place<const N: usize>(&self, indices: [usize; N]) -> isize {
        let each = indices.into_iter().zip(self.axes);
        each.fold(self.offset, |sum, (at, axis)| sum + at as isize * axis.1)
    }

    /// Asks for a row early. Heads are interleaved, and the processor does not foresee the jumps.
    #[inline(always)]
    pub fn prefetch<I: Isa>(&self, isa: I, row: [usize; 3]) {
        let (start, width) = (self.place(row), self.element.bits() / 8);
        let first = self.bytes.as_ptr().wrapping_offset(start * width as isize);
        (0..self.axes[3].0 * width)
            .step_by(64)
            .for_each(|at| prefetch(isa, first.wrapping_add(at)));
    }

    /// Widens some columns of some rows of one head. The rows go `pitch` apart in `out`.
    #[inline]
    pub fn read(
        &self,
        [batch, head]: [usize; 2],
        rows: Range<usize>,
        columns: Range<usize>,
        (out, pitch): (&mut [f32], usize),
    ) {
        let ends = [batch + 1, head + 1, rows.end, columns.end];
        assert!(ends.iter().zip(self.axes).all(|(&end, axis)| end <= axis.0));
        assert!(!rows.is_empty() && (rows.len() - 1) * pitch + columns.len() <= out.len());
        let part = Part {
            base: self.bytes.as_ptr(),
            start: self.place([batch, head, rows.start, columns.start]),
            rows: (rows.len(), self.axes[2].1),
            columns: (columns.len(), self.axes[3].1),
            out: out.as_mut_ptr(),
            pitch,
        };
        // SAFETY: the part is inside the tensor, and fits in `out`.
        unsafe {
            match self.element {
                BF16 => widen::<Bf16>(&part),
                F16 => widen::<Half>(&part),
                _ => widen::<Same>(&part),
            }
        }
    }
}

struct Part {
    base: *const u8,
    start: isize,
    rows: (usize, isize),
    columns: (usize, isize),
    out: *mut f32,
    pitch: usize,
}

for_each_isa! {
    unsafe fn widen<S: Source<f32>>(isa: I, part: &'a Part) {
        /// The heads of a cache are interleaved, and the processor does not foresee the jumps.
        const AHEAD: isize = 16;
        let Part { base, start, rows: (count, step), columns: (length, stride), out, pitch } = *part;
        let lanes = lanes::<f32, I>();
        let whole = if stride == 1 { length - length % lanes } else { 0 };
        for row in 0..count {
            let (first, out) = (start + row as isize * step, out.add(row * pitch));
            if count > 1 {
                // The first row asks for all of those up to its own turn's.
                for ahead in if row == 0 { 1 } else { AHEAD }..=AHEAD {
                    for at in (0..whole as isize).step_by(512 / S::BITS) {
                        prefetch(isa, S::address(base, first + ahead * step + at));
                    }
                }
            }
            for at in (0..whole).step_by(lanes) {
                store::<f32, I>(S::load::<I>(base, first + at as isize), out.add(at));
            }
            for at in whole..length {
                *out.add(at) = S::get(base, first + at as isize * stride);
            }
        }
    }
}

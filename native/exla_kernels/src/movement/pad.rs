//! Padding, which convolutions and windows also start with.

use bytemuck::{cast_slice_mut, pod_read_unaligned};
use exla_graph::{Dims, Padding};

use super::strided::{StridedCopy, fill};
use crate::kernel::Strided;
use crate::view::View;
use crate::{Error, Result};

pub struct Pad {
    result: View,
    width: usize,
    /// Nothing if negative padding leaves none of the operand.
    copy: Option<StridedCopy>,
}

impl Pad {
    /// The operand must not be of a packed type.
    pub fn new(x: &Strided, padding: &[Padding]) -> Self {
        let (dims, width) = (x.view.dims(), x.element.bits() / 8);
        let size = |(dim, pad): (&usize, &Padding)| {
            ((dim + (dim - 1) * pad.interior) as i64 + pad.low + pad.high) as usize
        };
        let result = View::dense(&dims.iter().zip(padding).map(size).collect::<Dims>());
        let (mut source, mut target) = (x.view.clone(), result.clone());
        for (axis, pad) in padding.iter().enumerate() {
            let step = pad.interior + 1;
            let [before, after] =
                [pad.low, pad.high].map(|edge| ((-edge).max(0) as usize).div_ceil(step));
            let count = dims[axis].saturating_sub(before + after);
            if count == 0 {
                return Self { result, width, copy: None };
            }
            source.narrow(axis, before, count, 1);
            target.narrow(axis, (pad.low + (before * step) as i64) as usize, count, step as isize);
        }
        Self { result, width, copy: Some(StridedCopy::new(width, &source, &target)) }
    }

    pub fn result(&self) -> &View {
        &self.result
    }

    pub fn byte_size(&self) -> Result<usize> {
        let size =
            self.result.axes.iter().try_fold(self.width, |size, axis| size.checked_mul(axis.0));
        size.ok_or(Error::OutOfMemory(usize::MAX))
    }

    /// With no `value`, it pads with zeros.
    pub fn fill(&self, source: &[u8], value: Option<&[u8]>, out: &mut [u8]) {
        let zero = 0u128;
        let value = &value.unwrap_or(bytemuck::bytes_of(&zero))[..self.width];
        match &self.copy {
            Some(copy) => copy.run_over(source, out, value),
            None => {
                with_width!(self.width, T => fill::<T>(cast_slice_mut(out), pod_read_unaligned(value)))
            }
        }
    }
}

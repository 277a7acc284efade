//! Winograd's F(2×2, 3×3), after Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks".
//!
//! A tile of 2×2 results takes 16 multiplications for each channel, where the direct method takes 36.
//! Its transforms only add and halve, so it is about as accurate. Larger tiles are not.

#![expect(
    clippy::needless_range_loop,
    reason = "loops of fixed length over registers unroll best so"
)]

mod tasks;
mod transforms;

use std::ops::Range;

use exla_graph::ElementType::F32;
use exla_graph::{Conv, TensorType};

use self::tasks::{LINE, Tasks};
use super::direct::Convolution;
use crate::Result;
use crate::context::block::Block;
use crate::context::threads::Shared;
use crate::kernel::{Following, Kernel, Strided};
use crate::matmul::Epilogue;
use crate::movement::strided::StridedCopy;
use crate::view::View;

/// With fewer channels, filters or tiles, the transforms cost more than they save.
const FEWEST_CHANNELS: usize = 32;
const FEWEST_TILES: usize = 12;

pub struct Winograd {
    tasks: Tasks,
    spans: [Range<isize>; 2],
    /// For each operand and the result, the copy to or from channels last, and its bytes.
    copies: [Option<(StridedCopy, usize)>; 3],
    epilogue: Epilogue,
    /// The transforms would make NaN of an infinity, overflow early, or let a pixel show through a
    /// mask as rounding. Then this runs instead.
    direct: Convolution,
}

fn is_plain(conv: &Conv) -> bool {
    let steps = [&conv.strides, &conv.input_dilation, &conv.kernel_dilation];
    steps.iter().all(|steps| steps[..] == [1, 1]) && conv.feature_groups * conv.batch_groups == 1
}

impl Winograd {
    pub fn new(conv: &Conv, input: &Strided, kernel: &Strided, out: &TensorType) -> Option<Self> {
        if !is_plain(conv) || [input.element, kernel.element, out.element()] != [F32; 3] {
            return None;
        }
        let images = input.view.permuted(&conv.input_permutation).permuted(&[0, 2, 3, 1]);
        let taps = kernel.view.permuted(&conv.kernel_permutation).permuted(&[2, 3, 1, 0]);
        let order = [0, 2, 3, 1].map(|axis| conv.output_permutation[axis]);
        let [batch, height, width, filters] = order.map(|axis| out.dims()[axis]);
        let tiles = batch * height.div_ceil(2) * width.div_ceil(2);
        let has_enough = |count: usize| count >= FEWEST_CHANNELS && count.is_multiple_of(LINE);
        // Tiles that hang over the edge waste some of their work.
        let pays = tiles >= FEWEST_TILES && 16 * tiles <= 6 * batch * height * width;
        if taps.dims()[..2] != [3, 3]
            || !has_enough(taps.axes[2].0)
            || !has_enough(filters)
            || !pays
        {
            return None;
        }

        let last = |view: View| match view.axes[3].1 {
            1 => (view, None),
            _ => {
                let copy = StridedCopy::to_dense(size_of::<f32>(), &view);
                (View::dense(&view.dims()), Some((copy, view.count() * size_of::<f32>())))
            }
        };
        let ((images, to_images), (taps, to_taps)) = (last(images), last(taps));
        let to_result = (order != [0, 1, 2, 3]).then(|| {
            let back = [0, 1, 2, 3].map(|axis| order.iter().take_while(|&&at| at != axis).count());
            let results = View::dense(&[batch, height, width, filters]).permuted(&back);
            (StridedCopy::to_dense(size_of::<f32>(), &results), out.byte_size())
        });
        let margins = [0, 1].map(|axis| conv.padding[axis].0 as isize);
        Some(Self {
            tasks: Tasks::new(images, taps, margins, [height, width]),
            spans: [input.view.span(), kernel.view.span()],
            copies: [to_images, to_taps, to_result],
            epilogue: Epilogue::new(filters),
            direct: Convolution::new(conv, input, kernel, out),
        })
    }
}

impl Kernel for Winograd {
    fn run(&self, inputs: &[&[u8]], outputs: &mut [&mut [u8]]) -> Result<()> {
        let mut blocks = [None, None, None];
        for (block, copy) in blocks.iter_mut().zip(&self.copies) {
            *block = copy.as_ref().map(|(_, size)| Block::new(*size)).transpose()?;
        }
        let factors = [0, 1].map(|i| {
            Strided::check(F32, &self.spans[i], inputs[i]);
            let Some((block, (copy, _))) = blocks[i].as_mut().zip(self.copies[i].as_ref()) else {
                return inputs[i].as_ptr().cast();
            };
            copy.run(inputs[i], block);
            block.as_ptr().cast_const().cast()
        });
        let results: &mut [f32] =
            bytemuck::cast_slice_mut(blocks[2].as_deref_mut().unwrap_or(outputs[0]));
        assert_eq!(results.len(), self.tasks.result_count());
        let (operands, start) = (&inputs[2..], Shared::new(results.as_mut_ptr()));
        self.epilogue.check(operands);
        // SAFETY: everything has been checked, and the tasks give parts of their rows.
        let is_done = unsafe {
            let finish = |rows: &[*mut f32], length| {
                self.epilogue.apply(operands, start.at(0), rows, length)
            };
            self.tasks.run(factors, start.at(0), (self.epilogue.len() > 0).then_some(&finish))?
        };
        if !is_done {
            drop(blocks);
            return self.direct.run(inputs, outputs);
        }
        if let Some((results, (copy, _))) = blocks[2].as_ref().zip(self.copies[2].as_ref()) {
            copy.run(results, outputs[0]);
        }
        Ok(())
    }

    fn absorbs(&self) -> bool {
        self.copies[2].is_none() && self.direct.absorbs()
    }

    fn absorb(&mut self, following: &Following<'_>) -> bool {
        let mut longer = self.epilogue.clone();
        let takes =
            self.absorbs() && longer.push(following).is_some() && self.direct.absorb(following);
        if takes {
            self.epilogue = longer;
        }
        takes
    }

    fn name(&self) -> String {
        format!("conv (Winograd{})", self.epilogue.describe())
    }
}

//! Once its input is padded, a convolution is a contraction whose rows and depth both move through
//! the input's spatial axes.

use exla_graph::{Conv, ElementType, Padding, TensorType};
use smallvec::SmallVec;

use crate::Result;
use crate::context::block::Block;
use crate::kernel::{Following, Kernel, Strided};
use crate::matmul::{Axis, Contraction, Matmul};
use crate::movement::pad::Pad;
use crate::view::View;

pub struct Convolution {
    pad: Option<Pad>,
    matmul: Matmul,
}

impl Convolution {
    /// The input must not be of a packed type.
    pub fn new(conv: &Conv, input: &Strided, kernel: &Strided, out: &TensorType) -> Self {
        let mut padding = vec![Padding::NONE; out.rank()];
        for (i, &(low, high)) in conv.padding.iter().enumerate() {
            padding[conv.input_permutation[i + 2]] =
                Padding { low, high, interior: conv.input_dilation[i] - 1 };
        }
        let pad =
            padding.iter().any(|&pad| pad != Padding::NONE).then(|| Pad::new(input, &padding));
        let source =
            pad.as_ref().map_or(&input.view, Pad::result).permuted(&conv.input_permutation);
        let weights = kernel.view.permuted(&conv.kernel_permutation);
        let result = View::dense(out.dims()).permuted(&conv.output_permutation);
        let shape = contraction(conv, &source, &weights, &result);
        let elements: [ElementType; 2] = [input.element, kernel.element];
        Self { pad, matmul: Matmul::new(shape, elements, out.element()) }
    }
}

/// Each view has its batch (for the kernel, output feature) axis, its features, and then the rest.
fn contraction(conv: &Conv, input: &View, kernel: &View, out: &View) -> Contraction {
    let ([batch, features], [filters, channels]) =
        ([input.axes[0], input.axes[1]], [kernel.axes[0], kernel.axes[1]]);
    let groups = conv.feature_groups * conv.batch_groups;
    let (images, group_filters) = (out.axes[0].0, filters.0 / groups);
    let group = Axis {
        size: groups,
        left: if conv.batch_groups > 1 {
            images as isize * batch.1
        } else {
            channels.0 as isize * features.1
        },
        right: group_filters as isize * filters.1,
        out: group_filters as isize * out.axes[1].1,
    };
    let mut shape =
        Contraction { offsets: [input.offset, kernel.offset], ..Contraction::default() };
    shape.batch.push(group);
    shape.rows.push(Axis { size: images, left: batch.1, right: 0, out: out.axes[0].1 });
    shape.depth.push(Axis { size: channels.0, left: features.1, right: channels.1, out: 0 });
    shape.columns.push(Axis { size: group_filters, left: 0, right: filters.1, out: out.axes[1].1 });
    for (i, &(_, stride)) in input.axes[2..].iter().enumerate() {
        let ((positions, out), (taps, right)) = (out.axes[i + 2], kernel.axes[i + 2]);
        // A step along an axis of one element is never taken, and may be too large to compute.
        let step = |count: usize, step: usize| if count > 1 { stride * step as isize } else { 0 };
        shape.rows.push(Axis {
            size: positions,
            left: step(positions, conv.strides[i]),
            right: 0,
            out,
        });
        shape.depth.push(Axis {
            size: taps,
            left: step(taps, conv.kernel_dilation[i]),
            right,
            out: 0,
        });
    }
    shape
}

impl Kernel for Convolution {
    fn run(&self, inputs: &[&[u8]], outputs: &mut [&mut [u8]]) -> Result<()> {
        let Some(pad) = &self.pad else { return self.matmul.run(inputs, outputs) };
        let mut padded = Block::new(pad.byte_size()?)?;
        pad.fill(inputs[0], None, &mut padded);
        let mut inputs = SmallVec::<[_; 8]>::from_slice(inputs);
        inputs[0] = &padded;
        self.matmul.run(&inputs, outputs)
    }

    fn absorbs(&self) -> bool {
        self.matmul.absorbs()
    }

    fn absorb(&mut self, following: &Following<'_>) -> bool {
        self.matmul.absorb(following)
    }

    fn name(&self) -> String {
        format!("conv ({})", self.matmul.describe())
    }
}

//! A convolution of a dilated input, such as a transposed one or the gradient of a strided one.
//!
//! Most of its terms fall into the holes of the input. The results that meet the real elements with
//! the same taps are evenly spaced, and together they are a convolution with no holes: one phase.

use exla_graph::{Conv, TensorType};

use super::direct::Convolution;
use crate::Result;
use crate::context::block::Block;
use crate::context::threads::for_chunks;
use crate::kernel::{Kernel, Strided};
use crate::movement::strided::StridedCopy;
use crate::view::View;

/// With more phases, preparing them costs more than the holes do.
const MOST_PHASES: usize = 64;

pub struct Phases {
    phases: Vec<Phase>,
    /// Whether some results meet only holes, and so belong to no phase.
    has_gaps: bool,
}

struct Phase {
    convolution: Convolution,
    size: usize,
    /// Takes its results to their places among the others.
    spread: StridedCopy,
}

/// Evenly spaced positions along an axis.
#[derive(Clone, Copy)]
struct Comb {
    first: usize,
    count: usize,
    step: usize,
}

impl Comb {
    fn new(first: usize, step: usize, size: usize) -> Self {
        Self { first, count: (size - first).div_ceil(step), step }
    }

    fn narrow(self, view: &mut View, axis: usize) {
        view.narrow(axis, self.first, self.count, self.step as isize);
    }
}

/// What a phase is along one spatial axis.
#[derive(Clone, Copy)]
struct Strand {
    results: Comb,
    taps: Comb,
    stride: usize,
    dilation: usize,
    padding: (i64, i64),
}

/// The strands of spatial axis `i`, which has these numbers of inputs, taps and results.
fn strands(conv: &Conv, i: usize, [inputs, taps, results]: [usize; 3]) -> Option<Vec<Strand>> {
    let (spacing, stride, dilation) =
        (conv.input_dilation[i], conv.strides[i], conv.kernel_dilation[i]);
    if spacing > MOST_PHASES || stride.max(dilation) > i32::MAX as usize {
        return None;
    }
    let period = |step: usize| (1..=spacing).find(|times| (times * step).is_multiple_of(spacing));
    let (result_step, tap_step) = (period(stride)?, period(dilation)?);
    let place =
        |result: usize, tap: usize| (result * stride + tap * dilation) as i64 - conv.padding[i].0;
    let strand = |first: usize| {
        let tap = (0..tap_step.min(taps)).find(|&tap| place(first, tap) % spacing as i64 == 0)?;
        let (results, taps) =
            (Comb::new(first, result_step, results), Comb::new(tap, tap_step, taps));
        let (stride, dilation) = (stride * result_step / spacing, dilation * tap_step / spacing);
        let start = place(first, tap) / spacing as i64;
        let reach = (results.count - 1) * stride + (taps.count - 1) * dilation + 1;
        let padding = (-start, start + reach as i64 - inputs as i64);
        Some(Strand { results, taps, stride, dilation, padding })
    };
    Some((0..result_step.min(results)).filter_map(strand).collect())
}

impl Phases {
    pub fn new(conv: &Conv, input: &Strided, kernel: &Strided, out: &TensorType) -> Option<Self> {
        if conv.input_dilation.iter().all(|&spacing| spacing == 1) || out.element().is_packed() {
            return None;
        }
        let mut all = vec![Vec::new()];
        for i in 0..conv.strides.len() {
            let sizes = [
                input.view.axes[conv.input_permutation[i + 2]].0,
                kernel.view.axes[conv.kernel_permutation[i + 2]].0,
                out.dims()[conv.output_permutation[i + 2]],
            ];
            let choices = strands(conv, i, sizes)?;
            if all.len() * choices.len() > MOST_PHASES {
                return None;
            }
            let longer = |so_far: &Vec<Strand>| {
                choices.iter().map(|&next| [so_far, &[next][..]].concat()).collect::<Vec<_>>()
            };
            all = all.iter().flat_map(longer).collect();
        }
        let phases: Vec<_> =
            all.iter().map(|strands| Phase::new(conv, strands, input, kernel, out)).collect();
        let has_gaps = phases.iter().map(|phase| phase.size).sum::<usize>() < out.byte_size();
        Some(Self { phases, has_gaps })
    }
}

impl Phase {
    fn new(
        conv: &Conv,
        strands: &[Strand],
        input: &Strided,
        kernel: &Strided,
        out: &TensorType,
    ) -> Self {
        let (mut conv, mut kernel) = (conv.clone(), kernel.clone());
        let mut target = View::dense(out.dims());
        for (i, strand) in strands.iter().enumerate() {
            strand.taps.narrow(&mut kernel.view, conv.kernel_permutation[i + 2]);
            strand.results.narrow(&mut target, conv.output_permutation[i + 2]);
            (conv.strides[i], conv.kernel_dilation[i]) = (strand.stride, strand.dilation);
            (conv.padding[i], conv.input_dilation[i]) = (strand.padding, 1);
        }
        let ty = crate::tensor::intermediate(out.element(), &target.dims());
        Self {
            convolution: Convolution::new(&conv, input, &kernel, &ty),
            size: ty.byte_size(),
            spread: StridedCopy::new(ty.element().bits() / 8, &View::dense(ty.dims()), &target),
        }
    }
}

impl Kernel for Phases {
    fn run(&self, inputs: &[&[u8]], outputs: &mut [&mut [u8]]) -> Result<()> {
        if self.has_gaps {
            for_chunks(outputs[0], 4096, 1, |_, chunk| chunk.fill(0));
        }
        for Phase { convolution, size, spread } in &self.phases {
            let mut results = Block::new(*size)?;
            convolution.run(inputs, &mut [&mut results])?;
            spread.run(&results, outputs[0]);
        }
        Ok(())
    }

    fn name(&self) -> String {
        format!("conv in {} phases", self.phases.len())
    }
}

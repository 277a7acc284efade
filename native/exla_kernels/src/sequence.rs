//! Small compiled programs, run on the kernels.

use exla_graph::{Step, Steps, TensorType};
use smallvec::SmallVec;

use crate::{Block, Input, Output, Result};

/// The alignment of the widest element.
const ALIGNMENT: usize = 16;

pub struct Sequence {
    program: Steps,
    /// Where each step's value starts in one block of scratch memory, and then where they end.
    offsets: Vec<usize>,
}

impl Sequence {
    /// Gives nothing unless every op has a kernel.
    pub fn new(parameters: &[TensorType], program: Steps) -> Option<Self> {
        let types: Vec<_> =
            parameters.iter().chain(program.steps.iter().map(|(_, ty)| ty)).collect();
        let mut offsets = vec![0];
        for (step, ty) in &program.steps {
            if let Step::Op(op, operands) = step {
                let operands: Vec<_> = operands.iter().map(|&number| types[number]).collect();
                crate::supports(op, &operands, std::slice::from_ref(ty)).then_some(())?;
            }
            offsets.push(offsets[offsets.len() - 1] + ty.byte_size().next_multiple_of(ALIGNMENT));
        }
        Some(Self { program, offsets })
    }

    /// Runs on arguments of the parameters' types, and has `keep` copy each result.
    pub fn run<T, E: From<crate::Error>>(
        &self,
        arguments: &[Input<'_>],
        keep: impl Fn(Input<'_>) -> Result<T, E>,
    ) -> Result<Vec<T>, E> {
        let mut scratch = Block::new(self.offsets[self.program.steps.len()])?;
        for ((step, ty), &offset) in self.program.steps.iter().zip(&self.offsets) {
            let (earlier, rest) = scratch.split_at_mut(offset);
            let bytes = &mut rest[..ty.byte_size()];
            match step {
                Step::Constant(data) => {
                    bytes.chunks_exact_mut(data.len()).for_each(|part| part.copy_from_slice(data))
                }
                Step::Op(op, operands) => {
                    let inputs: SmallVec<[_; 4]> = operands
                        .iter()
                        .map(|&number| self.value(number, arguments, earlier))
                        .collect();
                    crate::run(op, &inputs, &mut [Output { ty, bytes }])?;
                }
            }
        }
        self.program
            .results
            .iter()
            .map(|&number| keep(self.value(number, arguments, &scratch)))
            .collect()
    }

    #[inline]
    fn value<'a>(&'a self, number: usize, arguments: &[Input<'a>], scratch: &'a [u8]) -> Input<'a> {
        let Some(step) = number.checked_sub(arguments.len()) else { return arguments[number] };
        let ty = &self.program.steps[step].1;
        Input { ty, bytes: &scratch[self.offsets[step]..][..ty.byte_size()] }
    }
}

//! Chooses and prepares the kernel for an op whose operands have known layouts.

use std::ops::Range;

use exla_graph::{Dims, Domain, Fused, Op, TensorType};
use smallvec::SmallVec;

use crate::checks::check_domain;
use crate::context::threads::copy_bytes;
use crate::kernel::{Kernel, Strided};
use crate::matmul::{Contraction, Matmul};
use crate::movement::pad::Pad;
use crate::movement::shape::interleaves;
use crate::movement::strided::StridedCopy;
use crate::movement::update::{PutSlice, scatter};
use crate::quantized::QuantizedMatmul;
use crate::tensor::{Input, Output};
use crate::view::View;
use crate::{Error, Result};

/// Whether the op's kernel reads this operand through any view. If not, it must be contiguous.
pub fn reads_views(op: &Op, operand: usize, operands: &[&TensorType], result: &TensorType) -> bool {
    let element = result.element();
    let only_moves = |values: &[&TensorType]| {
        !element.is_packed() && values.iter().all(|ty| ty.element() == element)
    };
    match op {
        Op::Dot(_) => true,
        Op::Conv(_) => !operands[0].element().is_packed(),
        Op::Concatenate { .. } | Op::Stack { .. } | Op::Pad { .. } => only_moves(operands),
        Op::PutSlice => operand == 1 && only_moves(&operands[..2]),
        _ => false,
    }
}

/// The op must have been checked against `types`, and have these `results`.
pub fn prepare(
    op: &Op,
    operands: &[Strided],
    types: &[&TensorType],
    results: &[TensorType],
) -> Box<dyn Kernel> {
    let (out, width) = (&results[0], results[0].element().bits() / 8);
    let viewed = reads_views(op, 1, types, out);
    let interleaved = |axis| {
        interleaves(operands.len(), axis, out) && operands.iter().all(|x| x.view.is_contiguous())
    };
    match op {
        Op::Dot(dot) => {
            let shape = Contraction::of_dot(dot, &operands[0].view, &operands[1].view);
            Box::new(Matmul::new(shape, [operands[0].element, operands[1].element], out.element()))
        }
        Op::Conv(conv) if viewed => crate::conv::prepare(conv, &operands[0], &operands[1], out),
        Op::Pad { padding } if viewed => {
            Box::new(Padded(Pad::new(&operands[0], padding), range(&operands[1])))
        }
        Op::Concatenate { axis } | Op::Stack { axis } if viewed && !interleaved(*axis) => {
            let mut start = 0;
            let each = operands.iter().map(|Strided { view, .. }| {
                let (mut source, mut target) = (view.clone(), View::dense(out.dims()));
                if matches!(op, Op::Stack { .. }) {
                    source.axes.insert(*axis, (1, 0));
                }
                target.narrow(*axis, start, source.axes[*axis].0, 1);
                start += source.axes[*axis].0;
                StridedCopy::new(width, &source, &target)
            });
            Box::new(Copies("concatenate", each.collect()))
        }
        Op::PutSlice if viewed => Box::new(Put(
            PutSlice::new(out.dims(), &operands[1], &operands[2..]),
            range(&operands[0]),
        )),
        _ => Box::new(Dense {
            op: op.clone(),
            operands: operands.iter().zip(types).map(|(x, &ty)| (ty.clone(), range(x))).collect(),
            results: results.into(),
        }),
    }
}

/// A kernel that makes a view dense. Its type must not be packed.
pub fn prepare_copy(x: &Strided) -> Box<dyn Kernel> {
    Box::new(Copies("copy", vec![StridedCopy::to_dense(x.element.bits() / 8, &x.view)]))
}

/// A kernel with no output, which fails unless the indices are in `domain`. They must be contiguous.
pub fn prepare_index_check(indices: &Strided, domain: Domain) -> Box<dyn Kernel> {
    let ty = TensorType::from_dims(indices.element, indices.view.dims()).expect("it is a value");
    Box::new(IndexCheck { ty, bytes: range(indices), domain })
}

/// The bytes of a contiguous view.
fn range(x: &Strided) -> Range<usize> {
    let start = x.view.offset as usize * x.element.bits() / 8;
    start..start + (x.view.count() * x.element.bits()).div_ceil(8)
}

struct Copies(&'static str, Vec<StridedCopy>);

impl Kernel for Copies {
    fn run(&self, inputs: &[&[u8]], outputs: &mut [&mut [u8]]) -> Result<()> {
        self.1.iter().zip(inputs).for_each(|(copy, input)| copy.run(input, outputs[0]));
        Ok(())
    }

    fn name(&self) -> String {
        self.0.into()
    }
}

struct IndexCheck {
    ty: TensorType,
    bytes: Range<usize>,
    domain: Domain,
}

impl Kernel for IndexCheck {
    fn run(&self, inputs: &[&[u8]], _: &mut [&mut [u8]]) -> Result<()> {
        let indices = Input { ty: &self.ty, bytes: &inputs[0][self.bytes.clone()] };
        check_domain(indices, &self.domain)
    }

    fn name(&self) -> String {
        "check indices".into()
    }
}

/// A pad, and the bytes of its value.
struct Padded(Pad, Range<usize>);

impl Kernel for Padded {
    fn run(&self, inputs: &[&[u8]], outputs: &mut [&mut [u8]]) -> Result<()> {
        self.0.fill(inputs[0], Some(&inputs[1][self.1.clone()]), outputs[0]);
        Ok(())
    }

    fn name(&self) -> String {
        "pad".into()
    }
}

/// An update, and the bytes of the tensor that it changes.
struct Put(PutSlice, Range<usize>);

impl Kernel for Put {
    fn run(&self, inputs: &[&[u8]], outputs: &mut [&mut [u8]]) -> Result<()> {
        if !inputs[0].is_empty() {
            copy_bytes(&inputs[0][self.1.clone()], outputs[0]);
        }
        self.0.write(inputs[1], &inputs[2..], outputs[0]);
        Ok(())
    }

    fn may_overwrite(&self, input: usize) -> bool {
        input == 0 && self.1.start == 0
    }

    fn name(&self) -> String {
        "put_slice".into()
    }
}

/// Any op, on contiguous operands.
struct Dense {
    op: Op,
    operands: Vec<(TensorType, Range<usize>)>,
    results: Vec<TensorType>,
}

impl Dense {
    /// The axes of a scatter that needs no conversion, and whether it adds.
    fn plain_scatter(&self) -> Option<(&Dims, bool)> {
        let (Op::Scatter { axes, add }, element) = (&self.op, self.results[0].element()) else {
            return None;
        };
        let native = element == if *add { element.working() } else { element.unpacked() };
        (native && [0, 2].iter().all(|&i| self.operands[i].0.element() == element))
            .then_some((axes, *add))
    }
}

impl Kernel for Dense {
    fn run(&self, inputs: &[&[u8]], outputs: &mut [&mut [u8]]) -> Result<()> {
        let input = |i: usize| Input {
            ty: &self.operands[i].0,
            bytes: &inputs[i][self.operands[i].1.clone()],
        };
        let mut outputs: SmallVec<[_; 3]> =
            self.results.iter().zip(outputs).map(|(ty, bytes)| Output { ty, bytes }).collect();
        if let Some((axes, add)) = self.plain_scatter().filter(|_| inputs[0].is_empty()) {
            return scatter(input(1), input(2), axes, add, &mut outputs[0]);
        }
        match crate::run::run(
            &self.op,
            &(0..inputs.len()).map(input).collect::<SmallVec<[_; 4]>>(),
            &mut outputs,
        ) {
            // A program does not raise for this. The solution is not finite.
            Err(Error::Singular) => Ok(()),
            outcome => outcome,
        }
    }

    fn may_overwrite(&self, input: usize) -> bool {
        input == 0 && self.plain_scatter().is_some() && self.operands[0].1.start == 0
    }

    fn name(&self) -> String {
        match (&self.op, &self.operands[..]) {
            (Op::Fused(Fused::QuantizedDot(op)), [x, blocks]) => {
                QuantizedMatmul::new(*op, &x.0, &blocks.0).name()
            }
            (op, _) => op.name().into(),
        }
    }
}

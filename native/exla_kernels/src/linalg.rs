//! Batches of dense linear algebra.

use exla_graph::ElementType::{C128, F64};
use exla_graph::Linalg;

use crate::convert::convert;
use crate::parallel::thread_count;
use crate::tensor::Scratch;
use crate::{Error, Input, Output, Result, check_room};

/// Up to this side, double precision costs next to nothing and gives correctly rounded results.
const DOUBLE_UP_TO: usize = 32;

/// The side from which one matrix gains from threads.
fn parallel_from(op: Linalg) -> usize {
    if op == Linalg::Eigh { 160 } else { 384 }
}

/// Runs `op` on each matrix, and fails at the end if any system was singular.
pub fn run(op: Linalg, inputs: &[Input<'_>], outputs: &mut [Output<'_>]) -> Result<()> {
    let &[.., rows, columns] = inputs[0].ty.dims() else { unreachable!("the rank was checked") };
    let (count, side) = (inputs[0].ty.count() / (rows * columns), rows.max(columns));
    let element = match outputs[outputs.len() - 1].ty.element() {
        large if side > DOUBLE_UP_TO => large.working(),
        complex if complex.is_complex() => C128,
        _ => F64,
    };
    // faer aborts when it cannot allocate, so ask first for as much as it may need.
    let largest =
        outputs.iter().map(|out| out.ty.count()).fold(inputs[0].ty.count(), usize::max) / count;
    if largest > 1 << 22 {
        check_room(largest * element.bits())?;
    }

    let inputs = inputs.iter().map(|x| x.to(element)).collect::<Result<Vec<_>>>()?;
    let needs_scratch = |out: &Output<'_>| {
        (out.ty.element() != element).then(|| Scratch::new(out.ty.with_element(element)))
    };
    let mut scratches =
        outputs.iter().map(|out| needs_scratch(out).transpose()).collect::<Result<Vec<_>>>()?;
    let mut results: Vec<_> = (outputs.iter_mut().zip(&mut scratches))
        .map(|(out, scratch)| {
            scratch.as_mut().map_or(&mut *out.bytes, |scratch| scratch.output().bytes)
        })
        .map(|bytes| bytes.chunks_exact_mut(bytes.len() / count))
        .collect();

    let (threads, mut singular) =
        (if side >= parallel_from(op) { thread_count() } else { 1 }, false);
    for index in 0..count {
        let whole = inputs.iter().map(|x| x.input().bytes);
        let operands: Vec<_> = whole
            .map(|bytes| &bytes[index * (bytes.len() / count)..][..bytes.len() / count])
            .collect();
        let mut parts: Vec<_> = results.iter_mut().filter_map(Iterator::next).collect();
        singular |=
            exla_linalg::decompose(op, element, [rows, columns], &operands, &mut parts, threads);
    }
    for (out, scratch) in outputs.iter_mut().zip(&scratches) {
        scratch.as_ref().map_or(Ok(()), |scratch| convert(scratch.input(), out))?;
    }
    if singular { Err(Error::Singular) } else { Ok(()) }
}

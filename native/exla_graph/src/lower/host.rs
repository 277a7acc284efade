//! Ops that a host kernel does faster than XLA's code for the CPU. The text has them as portable
//! StableHLO, and each has a custom call to put in its place.

use std::ops::Range;

use super::writer::join;
use super::{Value, Writer};
use crate::ElementType::{F32, F64};
use crate::{Attribute, Dims, Dot, Linalg, Op, Reducer, other_axes, pick};

/// The custom call that runs the op in its `op` attribute, which [`parse_host_op`] reads.
pub const KERNEL_TARGET: &str = "exla_kernel";

/// The one `op` that is no [`Op`]: softmax along the last axis of an `f32` tensor.
pub const SOFTMAX: &str = "softmax";

/// A part of a program's text, and what to compile in its place on the host.
#[derive(Clone, Debug)]
pub struct HostEdit {
    range: Range<usize>,
    text: String,
}

/// `edits` must be those of the program that `text` is from.
pub fn apply_host_edits(text: &str, edits: &[HostEdit]) -> String {
    let (mut edited, mut done) = (String::with_capacity(text.len()), 0);
    for edit in edits {
        edited.extend([&text[done..edit.range.start], &edit.text]);
        done = edit.range.end;
    }
    edited + &text[done..]
}

/// Reads an op's name and its lists of axes, such as `qr_reduced`, `sum:1,2` or `dot:1::0:`.
pub fn parse_host_op(text: &str) -> Option<Op> {
    let mut fields = text.split(':');
    let name = fields.next()?;
    let mut axes = || {
        fields.next()?.split_terminator(',').map(|axis| axis.parse().ok()).collect::<Option<Dims>>()
    };
    match Reducer::from_name(name) {
        Some(reducer) => Some(Op::Reduce { reducer, axes: axes()?, keep_axes: false }),
        None if name == "dot" => Some(Op::Dot(Box::new(Dot {
            left_contract: axes()?,
            left_batch: axes()?,
            right_contract: axes()?,
            right_batch: axes()?,
        }))),
        None => Linalg::from_name(name).map(Op::Linalg),
    }
}

fn count(dims: &[usize]) -> usize {
    dims.iter().product()
}

/// Each of these is called right after its op has been written, from `start` on.
impl Writer {
    pub(super) fn offer_reduction(
        &mut self,
        start: usize,
        reducer: Reducer,
        x: &Value,
        axes: &[usize],
        result: &Value,
    ) {
        let adjacent = axes
            .iter()
            .max()
            .zip(axes.iter().min())
            .is_some_and(|(last, first)| last - first < axes.len());
        // XLA fuses a reduction of up to 32 elements with its operand. A longer one is a pass of its
        // own, and it keeps NaN in a maximum only with code that is not vectorized.
        if x.element.is_float()
            && adjacent
            && count(&x.dims) >= 4096
            && count(&pick(&x.dims, axes)) > 32
        {
            self.offer(start, reducer.name(), &[axes], std::slice::from_ref(x), result);
        }
    }

    /// XLA drops the ops that led up to the result, once nothing uses them.
    pub(super) fn offer_softmax(&mut self, start: usize, x: &Value, result: &Value) {
        // The kernel sums a row in one run, which would lose accuracy on a longer one.
        if count(&x.dims) >= 4096 && (33..=8192).contains(&x.dims[x.rank() - 1]) {
            self.offer(start, SOFTMAX, &[], std::slice::from_ref(x), result);
        }
    }

    pub(super) fn offer_dot(
        &mut self,
        start: usize,
        dot: &Dot,
        [left, right]: [&Value; 2],
        result: &Value,
    ) {
        let free = |x: &Value, contract: &[usize], batch: &[usize]| {
            count(&pick(&x.dims, &other_axes(x.rank(), &[contract, batch].concat())))
        };
        let sides = [
            free(left, &dot.left_contract, &dot.left_batch),
            count(&pick(&left.dims, &dot.left_contract)),
            free(right, &dot.right_contract, &dot.right_batch),
        ];
        // XLA fuses thin products, and spreads them over threads better.
        if matches!(left.element, F32 | F64) && sides.iter().all(|&side| side >= 16) {
            let (left, left_contract) = self.untransposed(left, &dot.left_contract);
            let (right, right_contract) = self.untransposed(right, &dot.right_contract);
            let axes = [&left_contract[..], &dot.left_batch, &right_contract, &dot.right_batch];
            self.offer(start, "dot", &axes, &[left, right], result);
        }
    }

    /// The kernel reads a matrix either way round, so it need not be transposed first.
    fn untransposed(&self, x: &Value, contract: &[usize]) -> (Value, Dims) {
        match (self.transposed_from.get(&x.id), contract) {
            (Some(source), &[axis]) => (source.clone(), Dims::from_elem(1 - axis, 1)),
            _ => (x.clone(), contract.into()),
        }
    }

    fn offer(
        &mut self,
        start: usize,
        name: &str,
        axes: &[&[usize]],
        operands: &[Value],
        result: &Value,
    ) {
        let op = axes
            .iter()
            .fold(name.to_string(), |op, axes| format!("{op}:{}", join(*axes)))
            .replace(' ', "");
        let (range, attributes) =
            (start..self.text.len(), [("op".into(), Attribute::String(op.into()))]);
        self.custom_call(KERNEL_TARGET, &attributes, false, operands, std::slice::from_ref(result));
        self.host_edits.push(HostEdit { text: self.text.split_off(range.end), range });
    }
}

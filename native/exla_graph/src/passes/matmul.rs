//! What the matmul kernel absorbs: it reads its factors in any layout and type.

use crate::ElementType::{self, BF16, F16, F32, F64, Pred};
use crate::rewrite::{Editor, Match, Pattern, Rule};
use crate::{Dims, Dot, Op, Result, ValueId, other_axes, pick};

fn is_dot(op: &Op) -> bool {
    matches!(op, Op::Dot(_))
}

fn is_transpose(op: &Op) -> bool {
    matches!(op, Op::Transpose { .. })
}

fn dot_at(editor: &Editor, id: ValueId) -> (Dot, [ValueId; 2]) {
    match editor.op_of(id) {
        Some((Op::Dot(dot), &[left, right])) => ((**dot).clone(), [left, right]),
        _ => unreachable!("the pattern has a matmul here"),
    }
}

/// The transpose of a matmul, as gradients have it, is the matmul of the swapped factors.
pub fn transposed_matmul() -> Rule {
    let matmul = Pattern::op(is_dot, [Pattern::Any, Pattern::Any]).named("matmul");
    Rule { name: "transposed_matmul", pattern: Pattern::op(is_transpose, [matmul]), replace: swap }
}

fn swap(editor: &mut Editor, found: &Match) -> Result<Option<Vec<ValueId>>> {
    let (dot, [left, right]) = dot_at(editor, found["matmul"]);
    let turns =
        matches!(editor.op_of(found.root), Some((Op::Transpose { axes }, _)) if axes[..] == [1, 0]);
    let matrices = [left, right].iter().all(|&id| editor.ty(id).rank() == 2);
    if !turns || !matrices || !dot.left_batch.is_empty() || found.escapes(editor) {
        return Ok(None);
    }
    let swapped =
        Dot { left_contract: dot.right_contract, right_contract: dot.left_contract, ..dot };
    let element = editor.ty(found.root).element();
    Ok(Some(vec![editor.op_as(Op::Dot(swapped.into()), &[right, left], element)?]))
}

/// A factor need not be transposed first, as long as its free axes stay in order.
pub fn transposed_factor() -> Rule {
    let turned = || Pattern::any_op(is_transpose);
    let pattern = Pattern::op(is_dot, [turned(), Pattern::Any])
        .or(Pattern::op(is_dot, [Pattern::Any, turned()]));
    Rule { name: "transposed_factor", pattern, replace: read_in_place }
}

fn read_in_place(editor: &mut Editor, found: &Match) -> Result<Option<Vec<ValueId>>> {
    let (mut dot, factors) = dot_at(editor, found.root);
    let untransposed = |factor, contract: &mut Dims, batch: &mut Dims| {
        let Some((Op::Transpose { axes }, &[source])) = editor.op_of(factor) else { return factor };
        let free = other_axes(axes.len(), &[&contract[..], batch].concat());
        if !pick(axes, &free).is_sorted() {
            return factor;
        }
        (*contract, *batch) = (pick(axes, contract), pick(axes, batch));
        source
    };
    let sources = [
        untransposed(factors[0], &mut dot.left_contract, &mut dot.left_batch),
        untransposed(factors[1], &mut dot.right_contract, &mut dot.right_batch),
    ];
    if sources == factors {
        return Ok(None);
    }
    let element = editor.ty(found.root).element();
    Ok(Some(vec![editor.op_as(Op::Dot(dot.into()), &sources, element)?]))
}

/// A matmul widens its factors in registers, so a conversion that loses nothing need not be stored.
/// That is how quantized and half-precision weights are read where they lie.
pub fn widened_factor() -> Rule {
    let is_matmul = |op: &Op| matches!(op, Op::Dot(_) | Op::Conv(_));
    let converted = || Pattern::any_op(|op| *op == Op::Convert);
    let pattern = Pattern::op(is_matmul, [converted(), Pattern::Any])
        .or(Pattern::op(is_matmul, [Pattern::Any, converted()]));
    Rule { name: "widened_factor", pattern, replace: skip_widening }
}

fn is_exact(from: ElementType, to: ElementType) -> bool {
    match to {
        F16 | BF16 => from.bits() <= 8 && from != Pred,
        F32 => from.bits() <= 16 && from != Pred,
        F64 => from.bits() <= 32 && from != Pred,
        _ => false,
    }
}

fn skip_widening(editor: &mut Editor, found: &Match) -> Result<Option<Vec<ValueId>>> {
    let (op, factors) = editor.op_of(found.root).expect("the pattern is an op");
    let source = |mut factor| {
        while let Some((Op::Convert, &[x])) = editor.op_of(factor) {
            let [from, to] = [x, factor].map(|id| editor.ty(id).element());
            if from != to && !is_exact(from, to) {
                break;
            }
            factor = x;
        }
        factor
    };
    let (sources, element) =
        ([source(factors[0]), source(factors[1])], editor.ty(found.root).element());
    if sources == factors || !element.is_float() {
        return Ok(None);
    }
    Ok(Some(vec![editor.op_as(op.clone(), &sources, element)?]))
}

//! Tells from a mask's formula whether it hides every key after the query's own position.

use crate::Binary::{Add, Subtract};
use crate::passes::uniform::uniform;
use crate::{Compare, Graph, Logical, Op, ValueId};

/// Giving up at this depth keeps a pass linear.
const DEPTH: usize = 12;

/// If `mask` hides the later keys, the masks that it is combined with, such as one for padding. It
/// broadcasts to scores of `[queries, keys]`, and so do they.
pub fn besides_causal(graph: &Graph, mask: ValueId, scores: [usize; 2]) -> Option<Vec<ValueId>> {
    let mut masks = parts(graph, mask);
    let count = masks.len();
    masks.retain(|&id| !is_causal(graph, id, scores));
    (masks.len() < count).then_some(masks)
}

/// The masks that must all keep a key for `mask` to keep it.
pub fn parts(graph: &Graph, mask: ValueId) -> Vec<ValueId> {
    let mut masks = Vec::new();
    conjuncts(graph, mask, DEPTH, &mut masks);
    masks
}

fn conjuncts(graph: &Graph, id: ValueId, depth: usize, masks: &mut Vec<ValueId>) {
    match graph.op_of(id).filter(|_| depth > 0) {
        _ if uniform(graph, id).is_some_and(|keeps| keeps != 0.0) => {}
        Some((op, operands)) if *op == Op::Logical(Logical::And) || only_broadcasts(graph, id) => {
            operands.iter().for_each(|&operand| conjuncts(graph, operand, depth - 1, masks))
        }
        _ => masks.push(id),
    }
}

fn is_causal(graph: &Graph, id: ValueId, scores: [usize; 2]) -> bool {
    let Some((Op::Compare(compare), operands)) = graph.op_of(id) else { return false };
    let sides = [0, 1].map(|i| linear(graph, operands[i], scores, DEPTH));
    let [Some(left), Some(right)] = sides else { return false };
    let difference = [0, 1, 2].map(|i| left[i] - right[i]);
    match compare {
        Compare::GreaterEqual => difference == [1, -1, 0],
        Compare::Greater => difference == [1, -1, 1],
        Compare::LessEqual => difference == [-1, 1, 0],
        Compare::Less => difference == [-1, 1, -1],
        _ => false,
    }
}

/// Whether the op only adds leading axes, or broadcasts with the last axes aligned.
fn only_broadcasts(graph: &Graph, id: ValueId) -> bool {
    match graph.op_of(id) {
        Some((Op::Reshape { dims }, &[x])) => dims.ends_with(graph.ty(x).dims()),
        Some((Op::Broadcast { dims, axes }, _)) => {
            axes.iter().copied().eq(dims.len() - axes.len()..dims.len())
        }
        _ => false,
    }
}

/// The `[a, b, c]` for which a wide signed integer is `a * query + b * key + c`.
fn linear(graph: &Graph, id: ValueId, scores: [usize; 2], depth: usize) -> Option<[i64; 3]> {
    if let Some(number) = uniform(graph, id) {
        return (number.fract() == 0.0 && number.abs() < 1e6).then_some([0, 0, number as i64]);
    }
    let (ty, (op, operands)) = (graph.ty(id), graph.op_of(id)?);
    (ty.element().is_signed() && ty.element().bits() >= 32).then_some(())?;
    let operand = |i: usize| linear(graph, operands[i], scores, depth.checked_sub(1)?);
    let combined = |sign: i64| {
        let (left, right) = (operand(0)?, operand(1)?);
        Some([0, 1, 2].map(|i| left[i] + sign * right[i]))
    };
    let along = |axis: usize| match ty.rank() - axis {
        2 if ty.dims()[axis] == scores[0] => Some([1, 0, 0]),
        1 if ty.dims()[axis] == scores[1] => Some([0, 1, 0]),
        _ => None,
    };
    match op {
        _ if counts_elements(graph, id) => {
            along(ty.dims().iter().position(|&dim| dim == ty.count())?)
        }
        Op::Iota { axis: Some(axis), .. } => along(*axis),
        Op::Convert => operand(0),
        _ if only_broadcasts(graph, id) => operand(0),
        Op::Binary(Add) => combined(1),
        Op::Binary(Subtract) => combined(-1),
        _ => None,
    }
}

/// Whether the value is 0, 1, 2, ... in the order of its memory.
fn counts_elements(graph: &Graph, id: ValueId) -> bool {
    match graph.op_of(id) {
        Some((Op::Iota { dims, axis }, _)) => {
            axis.is_none_or(|axis| dims[axis] == graph.ty(id).count())
        }
        Some((Op::Reshape { .. }, &[x])) => counts_elements(graph, x),
        _ => false,
    }
}

//! The guard against long dot products that keep one running total.

use super::tools::{Outcome, operands};
use crate::ElementType::F32;
use crate::rewrite::{Editor, Match, Pattern, Rule};
use crate::{Binary, Dims, Dot, Op, Padding, Reducer, Result, Target, ValueId, other_axes, pick};

/// The fewest terms for which a matmul is split.
const LONG: usize = 1 << 14;
/// The same on a GPU, whose kernels add 16 terms or more before they touch the total.
const LONG_ON_GPU: usize = 16 * LONG;
/// With more rows and more columns than this, a matmul goes to a library that works in blocks.
const THIN: usize = 16;
/// The terms in each partial sum, which is as many as XLA's sums take at a time.
const BLOCK: usize = 32;

pub fn rules(target: Target) -> Vec<Rule> {
    let pattern = Pattern::any_op(|op| matches!(op, Op::Dot(_)));
    let replace =
        if target == Target::Cuda { sum_in_blocks::<LONG_ON_GPU> } else { sum_in_blocks::<LONG> };
    vec![Rule { name: "running_total", pattern, replace }]
}

/// One side of a matmul.
struct Factor {
    value: ValueId,
    /// The batch axes, the free axes, and the contracted axes.
    axes: [Dims; 3],
    /// The number of elements along each of those.
    sizes: [usize; 3],
}

impl Factor {
    fn new(editor: &Editor, value: ValueId, batch: &Dims, contract: &Dims) -> Self {
        let dims = editor.ty(value).dims();
        let free = other_axes(dims.len(), &[&batch[..], contract].concat());
        let axes = [batch.clone(), free, contract.clone()];
        Self { value, sizes: axes.each_ref().map(|axes| pick(dims, axes).iter().product()), axes }
    }

    /// The factor with the axes batch, free and term.
    fn in_rows(&self, editor: &mut Editor) -> Result<ValueId> {
        let axes = self.axes.iter().flatten().copied().collect();
        let ordered = editor.op(Op::Transpose { axes }, &[self.value])?;
        editor.reshape(ordered, &self.sizes)
    }

    /// The factor with the axes batch, free, block and term. Zeros fill the last block.
    fn in_blocks(&self, editor: &mut Editor) -> Result<ValueId> {
        let [batch, free, terms] = self.sizes;
        let (blocks, element) = (terms.div_ceil(BLOCK), editor.ty(self.value).element());
        let (rows, zero) = (self.in_rows(editor)?, editor.integer(0)?);
        let padding = [0, 0, blocks * BLOCK - terms].map(|high| Padding {
            low: 0,
            high: high as i64,
            interior: 0,
        });
        let padded = editor.op_as(Op::Pad { padding: padding.into() }, &[rows, zero], element)?;
        editor.reshape(padded, &[batch, free, blocks, BLOCK])
    }
}

/// XLA adds the terms of a thin matmul one by one, so 20 million ones come to 2^24. Its sums are
/// trees, so the matmul becomes a sum of the terms, or of short matmuls.
fn sum_in_blocks<const FEWEST: usize>(editor: &mut Editor, found: &Match) -> Outcome {
    let (Some((Op::Dot(dot), _)), out) = (editor.op_of(found.root), editor.ty(found.root).clone())
    else {
        return Ok(None);
    };
    let (values, working) = (operands(editor, found), out.element().working());
    let left = Factor::new(editor, values[0], &dot.left_batch, &dot.left_contract);
    let right = Factor::new(editor, values[1], &dot.right_batch, &dot.right_contract);
    let narrower = left.sizes[1].min(right.sizes[1]);
    if working.component() != F32 || left.sizes[2] < FEWEST || narrower > THIN {
        return Ok(None);
    }
    let (terms, axis) = if narrower == 1 {
        let factors = [left.in_rows(editor)?, right.in_rows(editor)?];
        (editor.op_as(Op::Binary(Binary::Multiply), &factors, working)?, 2)
    } else {
        let factors = [left.in_blocks(editor)?, right.in_blocks(editor)?];
        let (contract, batch) = (Dims::from_slice(&[3]), Dims::from_slice(&[0, 2]));
        let dot = Dot {
            left_contract: contract.clone(),
            left_batch: batch.clone(),
            right_contract: contract,
            right_batch: batch,
        };
        (editor.op_as(Op::Dot(Box::new(dot)), &factors, working)?, 1)
    };
    let sum =
        Op::Reduce { reducer: Reducer::Sum, axes: Dims::from_slice(&[axis]), keep_axes: false };
    let total = editor.op_as(sum, &[terms], out.element())?;
    Ok(Some(vec![editor.reshape(total, out.dims())?]))
}

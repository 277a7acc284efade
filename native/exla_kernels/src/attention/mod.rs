//! Attention as one kernel, in the manner of FlashAttention.
//!
//! It takes a block of keys at a time, with a running softmax, so scores are never stored whole. It
//! skips the blocks that the bias masks. The query heads of a group read their keys together.

#![expect(
    clippy::needless_range_loop,
    reason = "loops of fixed length over registers unroll best so"
)]

mod few_queries;
mod many_queries;
mod masks;
mod problem;
mod rows;
mod softmax;

use std::ops::Range;

use exla_graph::ElementType;

use self::masks::Masks;
use self::problem::{Problem, Shape};
use self::rows::Tensor;
use crate::Result;
use crate::context::threads::Shared;
use crate::kernel::{Kernel, Strided};
use crate::view::View;

/// Runs a [`Fused::TiledAttention`](exla_graph::Fused::TiledAttention), on operands in any layout.
pub struct Attention {
    shape: Shape,
    /// The query, key, value, scale and perhaps bias, each with the places that it covers.
    operands: Vec<(Strided, Range<isize>)>,
    softmax: ElementType,
    written: Option<usize>,
}

impl Attention {
    /// With `written`, only so many keys have values, and the others have zeros.
    pub fn new(operands: &[Strided], softmax: ElementType, written: Option<usize>) -> Self {
        let [query, key, value] = [0, 1, 2].map(|i| operands[i].view.dims());
        let shape = Shape {
            batch: query[0],
            key_heads: key[1],
            group: query[1] / key[1],
            queries: query[2],
            keys: key[2],
            depth: key[3],
            width: value[3],
        };
        let mut operands: Vec<_> = operands.iter().map(|x| (x.clone(), x.view.span())).collect();
        if let Some((bias, _)) = operands.get_mut(4) {
            bias.view = bias.view.broadcast_to(&[query[0], query[1], query[2], key[2]]);
        }
        Self { shape, operands, softmax, written }
    }

    /// How the result lies in the output. A position's heads are together, as the next layer wants them.
    pub fn result(&self) -> View {
        let Shape { batch, key_heads, group, queries, width, .. } = self.shape;
        View::dense(&[batch, queries, key_heads * group, width]).permuted(&[0, 2, 1, 3])
    }

    fn has_few_queries(&self) -> bool {
        self.shape.rows() <= few_queries::MOST_ROWS
    }
}

impl Kernel for Attention {
    fn run(&self, inputs: &[&[u8]], outputs: &mut [&mut [u8]]) -> Result<()> {
        for ((x, span), bytes) in self.operands.iter().zip(inputs) {
            Strided::check(x.element, span, bytes);
        }
        let element = self.operands[0].0.element;
        assert_eq!(outputs[0].len(), self.result().count() * element.bits() / 8);
        // SAFETY: each operand has been checked.
        let tensor = |i: usize| unsafe { Tensor::new(&self.operands[i].0, inputs[i]) };
        let bias = (self.operands.len() > 4).then(|| tensor(4));
        let problem = Problem {
            shape: self.shape,
            query: tensor(0),
            key: tensor(1),
            value: tensor(2),
            scale: bytemuck::pod_read_unaligned(
                &inputs[3][4 * self.operands[3].1.start as usize..][..4],
            ),
            masks: Masks::new(bias, self.shape.keys, self.softmax)?,
            softmax: self.softmax,
            out: Shared::new(outputs[0].as_mut_ptr()),
        };
        match self.has_few_queries() {
            true => few_queries::run(&problem)?,
            false => many_queries::run(&problem)?,
        }
        problem.write_swamped_rows(self.written)
    }

    fn name(&self) -> String {
        let kind = if self.has_few_queries() { "few" } else { "many" };
        let written = self.written.map(|count| format!(", {count} values")).unwrap_or_default();
        format!("attention ({}, {kind} queries{written})", self.operands[0].0.element)
    }
}

//! The operands of an [`Attention`], by name.

use crate::ElementType::{self, F16};
use crate::rewrite::Editor;
use crate::{Attention, Binary, Dims, Fused, Graph, Op, Result, ValueId};

pub const HEADS: usize = 1;
/// The axis of positions in a query, key or value, and of queries in the scores.
pub const POSITIONS: usize = 2;
/// The axis of keys in the scores.
pub const KEYS: usize = 3;

#[derive(Clone)]
pub struct Operands {
    pub query: ValueId,
    pub key: ValueId,
    pub value: ValueId,
    pub scale: Option<(Binary, ValueId)>,
    pub biases: Vec<ValueId>,
    /// The mask, and the score of a key that it hides.
    pub mask: Option<(ValueId, ValueId)>,
    pub softmax: ElementType,
    pub reciprocal: bool,
}

pub fn is_attention(op: &Op) -> bool {
    matches!(op, Op::Fused(Fused::Attention(_)))
}

/// A key whose bias is this far below the best one's has no weight, and counts as masked.
pub fn masked_below(softmax: ElementType) -> f32 {
    if softmax == F16 { -32768.0 } else { -(2f32.powi(29)) }
}

/// In a [`Fused::TiledAttention`], a bias at or below this replaces the score, as a mask does.
pub const REPLACING_BIAS: f32 = -1e30;

/// Gives `x` four axes, by adding leading ones.
pub fn with_four_axes(editor: &mut Editor, x: ValueId) -> Result<ValueId> {
    let mut dims = Dims::from_elem(1, 4 - editor.ty(x).rank());
    dims.extend_from_slice(editor.ty(x).dims());
    editor.reshape(x, &dims)
}

impl Operands {
    /// `id` must be the result of an attention.
    pub fn of(graph: &Graph, id: ValueId) -> Self {
        let Some((&Op::Fused(Fused::Attention(op)), &[query, key, value, ref rest @ ..])) =
            graph.op_of(id)
        else {
            unreachable!("it is an attention")
        };
        let (scale, rest) = rest.split_at(usize::from(op.scaling.is_some()));
        let (biases, mask) = rest.split_at(op.biases);
        Self {
            query,
            key,
            value,
            scale: op.scaling.map(|scaling| (scaling, scale[0])),
            biases: biases.into(),
            mask: op.masked.then(|| (mask[0], mask[1])),
            softmax: op.softmax,
            reciprocal: op.reciprocal,
        }
    }

    pub fn push(&self, editor: &mut Editor) -> Result<ValueId> {
        let op = Attention {
            scaling: self.scale.map(|scale| scale.0),
            biases: self.biases.len(),
            masked: self.mask.is_some(),
            softmax: self.softmax,
            reciprocal: self.reciprocal,
        };
        let mut operands = vec![self.query, self.key, self.value];
        operands.extend(self.scale.map(|scale| scale.1));
        operands.extend(&self.biases);
        operands.extend(self.mask.into_iter().flat_map(<[_; 2]>::from));
        editor.op(Op::Fused(Fused::Attention(op)), &operands)
    }

    /// The dimensions of the scores: batch, heads, queries and keys.
    pub fn scores(&self, graph: &Graph) -> [usize; 4] {
        let query = graph.ty(self.query).dims();
        [query[0], query[HEADS], query[POSITIONS], graph.ty(self.key).dims()[POSITIONS]]
    }

    /// The query heads that each key head serves.
    pub fn group(&self, graph: &Graph) -> usize {
        graph.ty(self.query).dims()[HEADS] / graph.ty(self.key).dims()[HEADS]
    }

    /// The biases and the mask.
    pub fn overlays(&self) -> impl Iterator<Item = ValueId> {
        self.biases.iter().copied().chain(self.mask.map(|mask| mask.0))
    }

    /// The same attention, with `change` applied to each bias and to the mask.
    pub fn with_overlays(
        &self,
        mut change: impl FnMut(ValueId) -> Result<ValueId>,
    ) -> Result<Self> {
        let biases = self.biases.iter().map(|&bias| change(bias)).collect::<Result<_>>()?;
        let mask = self.mask.map(|(mask, fill)| change(mask).map(|mask| (mask, fill)));
        Ok(Self { biases, mask: mask.transpose()?, ..self.clone() })
    }

    /// The same attention over the first `length` keys.
    pub fn first_keys(&self, editor: &mut Editor, length: usize) -> Result<Self> {
        Ok(Self {
            key: editor.prefix(self.key, POSITIONS, length)?,
            value: editor.prefix(self.value, POSITIONS, length)?,
            ..self.with_overlays(|x| editor.prefix(x, KEYS, length))?
        })
    }
}

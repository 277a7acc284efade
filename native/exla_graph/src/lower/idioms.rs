//! Patterns of several ops that a host kernel does best as one.

use crate::graph::Entry;
use crate::{Binary, Dot, ElementType::F32, Graph, Node, Op, Reducer, Unary, ValueId};

pub struct Idioms<'a> {
    graph: &'a Graph,
    /// How many ops take each value.
    uses: Vec<u32>,
}

impl<'a> Idioms<'a> {
    pub fn new(graph: &'a Graph) -> Self {
        let mut uses = vec![0; graph.types.len()];
        graph.entries.iter().flat_map(|entry| &entry.operands).for_each(|&id| uses[id] += 1);
        Self { graph, uses }
    }

    fn definition(&self, id: ValueId) -> &'a Entry {
        &self.graph.entries[self.graph.definitions[id]]
    }

    /// If `op` transposes a matrix product that nothing else uses, as gradients do, this is the
    /// product of the swapped factors. XLA would see to that, but not through a host kernel.
    pub fn transposed_product(&self, op: &Op, entry: &Entry) -> Option<(Op, [ValueId; 2])> {
        let (Op::Transpose { axes }, &[operand]) = (op, &entry.operands[..]) else { return None };
        let source = self.definition(operand);
        let (Node::Op(Op::Dot(dot), _), &[left, right]) = (&source.node, &source.operands[..])
        else {
            return None;
        };
        let matrices = [left, right].iter().all(|&id| self.graph.types[id].rank() == 2);
        (axes[..] == [1, 0] && matrices && dot.left_batch.is_empty() && self.uses[operand] == 1)
            .then(|| {
                let (left_contract, right_contract) =
                    (dot.right_contract.clone(), dot.left_contract.clone());
                (
                    Op::Dot(Box::new(Dot { left_contract, right_contract, ..(**dot).clone() })),
                    [right, left],
                )
            })
    }

    /// If `id` is the softmax of an `f32` tensor along its last axis, this is that tensor. With
    /// `e = exp(x - max(x))`, it may be written `e / sum(e)` or, as Axon has it, `1 / sum(e) * e`.
    pub fn softmax(&self, id: ValueId) -> Option<ValueId> {
        let times_reciprocal = |[powers, scale]: [ValueId; 2]| {
            let [one, total] = self.operands(scale, &Op::Binary(Binary::Divide))?;
            self.is_one(one).then_some([powers, total])
        };
        let [powers, total] = self.operands(id, &Op::Binary(Binary::Divide)).or_else(|| {
            let [left, right] = self.operands(id, &Op::Binary(Binary::Multiply))?;
            times_reciprocal([left, right]).or_else(|| times_reciprocal([right, left]))
        })?;
        let [shifted] = self.operands(powers, &Op::Unary(Unary::Exp))?;
        let [x, largest] = self.operands(shifted, &Op::Binary(Binary::Subtract))?;
        let axes = [self.graph.types[x].rank().checked_sub(1)?];
        let reduction = |reducer| Op::Reduce { reducer, axes: axes[..].into(), keep_axes: true };
        // A gradient uses the powers again, so they would be computed twice.
        (self.operands(total, &reduction(Reducer::Sum))? == [powers]
            && self.operands(largest, &reduction(Reducer::Max))? == [x]
            && self.graph.types[x].element() == F32
            && self.uses[powers] == 2)
            .then_some(x)
    }

    /// The operands of `id`, if it is an `f32` result of `op`.
    fn operands<const N: usize>(&self, id: ValueId, op: &Op) -> Option<[ValueId; N]> {
        let entry = self.definition(id);
        let matches = matches!(&entry.node, Node::Op(found, _) if found == op);
        (matches && self.graph.types[id].element() == F32)
            .then(|| entry.operands[..].try_into().ok())?
    }

    fn is_one(&self, id: ValueId) -> bool {
        let Node::Constant(ty, bytes) = &self.definition(id).node else { return false };
        ty.rank() == 0
            && match ty.element() {
                F32 => bytes[..] == 1f32.to_ne_bytes(),
                element => {
                    element.is_integer()
                        && matches!(bytes[..], [1, ref rest @ ..] if rest.iter().all(|&byte| byte == 0))
                }
            }
    }
}

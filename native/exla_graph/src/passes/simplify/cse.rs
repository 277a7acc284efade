//! Common-subexpression elimination. Each layer of a model writes the same masks and tables again.

use std::sync::Arc;

use foldhash::{HashMap, HashMapExt};

use crate::rewrite::{Log, rebuild};
use crate::scopes::SMALL;
use crate::{IndexChecks, Module, Node, Op, Result, Target, TensorType, ValueId};

const NAME: &str = "common_value";
/// Larger constants are rarely equal, and slow to compare.
const LARGEST_CONSTANT: usize = 4096;

#[derive(PartialEq, Eq, Hash)]
enum Key {
    Constant(TensorType, Arc<[u8]>),
    /// An op that checks its indices has its scope too. Shared by two branches, it would run before both.
    Op(Op, Vec<ValueId>, TensorType, Option<usize>),
    /// The condition, and the results of each branch.
    If(ValueId, [Vec<ValueId>; 2]),
}

pub fn apply(module: &Module, target: Target, log: &mut Log) -> Result<Module> {
    // A reducer may use nothing from outside, and only what has no parameter in it could be shared.
    let has_reducers = module.live().any(|entry| entry.node.is_fold());
    let enabled = log.allows(NAME);
    let mut known = HashMap::<Key, Vec<ValueId>>::with_capacity(module.graph.entries().len());
    let checks = IndexChecks::find(module)?;
    let mut varies = vec![false; module.graph.value_count()];
    rebuild(module, |editor, entry, node, operands| {
        let is_fixed = matches!(node, Node::Op(..) | Node::Constant(..))
            && !entry.operands.iter().any(|&id| varies[id]);
        varies[entry.values.clone()].fill(!is_fixed);
        let key = match &node {
            _ if !enabled || (has_reducers && is_fixed && !crate::scopes::is_inlined(&node)) => {
                None
            }
            Node::Constant(ty, bytes) if bytes.len() <= LARGEST_CONSTANT => {
                Some(Key::Constant(ty.clone(), bytes.clone()))
            }
            Node::Op(op, _) => Some(Key::Op(
                op.clone(),
                operands.clone(),
                module.graph.ty(entry.values.end - 1).clone(),
                checks.home(module.graph.position(entry.values.start)),
            )),
            // A branch that a reducer shared could take constants out of it.
            Node::If(regions) if !has_reducers => {
                Some(Key::If(operands[0], regions.each_ref().map(|region| region.results.clone())))
            }
            _ => None,
        };
        let Some(key) = key else { return editor.push(node, operands) };
        // XLA fuses these into whatever reads them. Taken from before a loop, a transposed or
        // widened weight would be stored instead.
        let is_better_repeated = |first: ValueId| {
            matches!(&key, Key::Op(op, _, ty, _) if ty.byte_size() > SMALL && (op.is_view() || op.is_elementwise()))
                && target != Target::Host
                && !editor.is_local(first)
        };
        if let Some(values) = known.get(&key).filter(|values| !is_better_repeated(values[0])) {
            if !matches!(key, Key::Constant(..)) {
                log.record(NAME);
            }
            return Ok(values.clone());
        }
        let values = editor.push(node, operands)?;
        known.insert(key, values.clone());
        Ok(values)
    })
}

//! Lets a matmul or a convolution absorb the arithmetic that follows it: a bias, a batch norm, a
//! residual, a ReLU. The matmul is put off until the last of those ops, when all operands exist.

use std::collections::HashMap;

use exla_graph::ElementType::F32;
use exla_graph::{Binary, Entry, Graph, Node, Op, ValueId};
use exla_kernels::{Following, Operand, Result, Strided};

use super::builder::Builder;
use super::chains::Chains;

pub const NAME: &str = "epilogue";
/// A smaller result stays in the cache anyway.
const FEWEST_RESULTS: usize = 4096;

/// Nothing may be put off past such an entry, since it may change what an earlier one reads.
pub fn is_barrier(entry: &Entry) -> bool {
    match entry.node {
        Node::Op(Op::PutSlice | Op::Scatter { .. }, _) => true,
        Node::Op(..) | Node::Constant(..) => false,
        _ => true,
    }
}

/// A batch of matmuls is left to [attention](super::attention).
fn may_lead(graph: &Graph, entry: &Entry) -> bool {
    let is_matmul = match &entry.node {
        Node::Op(Op::Dot(dot), _) => dot.left_batch.is_empty(),
        node => matches!(node, Node::Op(Op::Conv(_), _)),
    };
    let result = || graph.ty(entry.values.start);
    is_matmul && result().element() == F32 && result().count() >= FEWEST_RESULTS
}

/// Groups a scope's entries, in the order in which to plan them. Each group is one entry, or a
/// matmul with the ops that follow it, each of which is the only use of the one before.
pub fn group(builder: &Builder<'_>, entries: &[usize]) -> Vec<Vec<usize>> {
    use Binary::*;
    let (graph, mut groups) = (builder.graph, Vec::<Vec<usize>>::with_capacity(entries.len()));
    // The results that a group ends in, if it may grow.
    let mut ends = HashMap::<ValueId, usize>::new();
    for &index in entries {
        let entry = &graph.entries()[index];
        let mut members = Vec::new();
        if let Node::Op(Op::Binary(Add | Subtract | Multiply | Divide | Max | Min), _) = entry.node
        {
            let fits = |id: &&ValueId| graph.ty(**id) == graph.ty(entry.values.start);
            let joined = entry.operands.iter().filter(fits).find_map(|id| ends.remove(id));
            members = joined.map(|at| std::mem::take(&mut groups[at])).unwrap_or_default();
        } else if is_barrier(entry) {
            ends = HashMap::new();
        }
        let grows = !members.is_empty() || (builder.has_epilogues && may_lead(graph, entry));
        if grows && builder.remaining[entry.values.start] == 1 {
            ends.insert(entry.values.start, groups.len());
        }
        members.push(index);
        groups.push(members);
    }
    groups
}

/// Plans the matmul that leads a group, with as many of the others as its kernel absorbs. Gives the
/// number of entries that it has planned, which is none if the kernel has no epilogue.
pub fn plan(builder: &mut Builder<'_>, chains: &mut Chains, group: &[usize]) -> Result<usize> {
    let graph = builder.graph;
    let (matmul, mut last) = (&graph.entries()[group[0]], graph.entries()[group[0]].values.start);
    let (Node::Op(op, _), result) = (&matmul.node, graph.ty(last)) else { return Ok(0) };
    let types: Vec<_> = matmul.operands.iter().map(|&id| graph.ty(id)).collect();
    if !exla_kernels::reads_views(op, 0, &types, result) {
        return Ok(0);
    }
    chains.close_for(builder, &matmul.operands)?;
    let factors =
        matmul.operands.iter().map(|&id| builder.locate(id)).collect::<Result<Vec<_>>>()?;
    let (mut inputs, views): (super::steps::Locals, Vec<_>) =
        factors.into_iter().map(|x| (x.local, x.strided)).unzip();
    let results = std::slice::from_ref(result);
    let mut kernel = exla_kernels::prepare(op, &views, &types, results);
    if !kernel.absorbs() {
        return Ok(0);
    }

    let mut planned = 1;
    for entry in group[1..].iter().map(|&index| &graph.entries()[index]) {
        let Node::Op(Op::Binary(op), _) = entry.node else { unreachable!("it was grouped so") };
        let result_is_left = entry.operands[0] == last;
        let other = entry.operands[usize::from(result_is_left)];
        let mut absorb = |operand| kernel.absorb(&Following { op, result_is_left, operand });
        if let Some(number) = graph.number(other).filter(|&n| f64::from(n as f32) == n) {
            if !absorb(Operand::Number(number as f32)) {
                break;
            }
        } else {
            chains.close_for(builder, &[other])?;
            let x = builder.locate(other)?;
            let spread = Strided { view: x.view().broadcast_to(result.dims()), ..x.strided };
            if !absorb(Operand::Input(&spread)) {
                break;
            }
            inputs.push(x.local);
        }
        (planned, last) = (planned + 1, entry.values.start);
    }
    builder.epilogues += usize::from(planned > 1);
    let work = exla_kernels::work(op, &types, results);
    let work = work.saturating_add((planned - 1) as u64 * result.count() as u64 / 4);
    let location = builder.kernel(kernel, inputs, results, work)?.remove(0);
    builder.bind(last, location);
    Ok(planned)
}

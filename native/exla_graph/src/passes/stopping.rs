//! Lets the loops of a program that XLA compiles be stopped from outside.
//!
//! XLA cannot cancel a run, and a custom call in a loop would keep it from compiling the loop whole.
//! So the program takes a stop flag as an extra argument, which each loop's condition reads. The flag
//! is an array whose bytes are all 1 until the run is stopped, and each round reads the next byte, since
//! XLA would hoist a read of a fixed one. A stopped run's results mean nothing.

use std::collections::HashSet;

use super::counting::{counter, step};
use crate::ElementType::{S32, U8};
use crate::rewrite::{Editor, Log, rebuild};
use crate::scopes::{self, MAIN, Scopes};
use crate::{Binary, Graph, Logical, Module, Node, Op, Region, Result, TensorType, ValueId, work};

pub const NAME: &str = "stoppable_loop";
pub const TABLE_BYTES: usize = 16;

/// A loop that surely does less [`work`] than this, about 30 ms of it, is left to finish.
const LEFT_ALONE: f64 = 6e7;
const STARTING_AN_OP: f64 = 64.0;

pub fn table_type() -> TensorType {
    TensorType::new(U8, [TABLE_BYTES]).expect("it is small")
}

/// Whether [`apply`] has anything to do.
pub fn is_needed(module: &Module) -> Result<bool> {
    let has_loop = module.live().any(|entry| matches!(entry.node, Node::While(_)));
    Ok(has_loop && !long_loops(module)?.is_empty())
}

pub fn apply(module: &Module, log: &mut Log) -> Result<Module> {
    let (long, mut table) = (long_loops(module)?, None);
    let mut watched = rebuild(module, |editor, entry, mut node, mut operands| {
        let table = match table {
            Some(table) => table,
            None => *table.insert(editor.push(Node::Parameter(table_type()), Vec::new())?[0]),
        };
        if let Node::While(regions) = &mut node
            && long.contains(&entry.values.start)
        {
            log.record(NAME);
            watch(editor, regions, &mut operands, table)?;
        }
        Ok(editor.push(node, operands)?[..entry.values.len()].into())
    })?;
    watched.main.parameters.extend(table);
    Ok(watched)
}

fn watch(
    editor: &mut Editor,
    [condition, body]: &mut [Region; 2],
    initial: &mut Vec<ValueId>,
    table: ValueId,
) -> Result<()> {
    let counts = |&at: &usize| step(editor, body, at).is_some_and(|step| step % 2 != 0);
    let counter = match (0..initial.len()).find(counts) {
        Some(at) => at,
        None => {
            for region in [&mut *condition, &mut *body] {
                let parameter = Node::Parameter(TensorType::scalar(S32));
                region.parameters.extend(editor.push(parameter, Vec::new())?);
            }
            let (at, one) = (initial.len(), constant(editor, 1)?);
            body.results.push(editor.op(Op::Binary(Binary::Add), &[body.parameters[at], one])?);
            initial.push(constant(editor, 0)?);
            at
        }
    };
    let round = editor.op_as(Op::Convert, &[condition.parameters[counter]], S32)?;
    let mask = constant(editor, TABLE_BYTES as i32 - 1)?;
    let index = editor.op(Op::Binary(Binary::BitwiseAnd), &[round, mask])?;
    let one_entry = Op::Slice { lengths: [1][..].into(), strides: [1][..].into() };
    let entry = editor.op(one_entry, &[table, index])?;
    let goes_on = editor.reshape(entry, &[])?;
    condition.results[0] =
        editor.op(Op::Logical(Logical::And), &[condition.results[0], goes_on])?;
    Ok(())
}

fn constant(editor: &mut Editor, number: i32) -> Result<ValueId> {
    let node = Node::Constant(TensorType::scalar(S32), number.to_ne_bytes().into());
    Ok(editor.push(node, Vec::new())?[0])
}

/// The first result of each loop that may run for long.
fn long_loops(module: &Module) -> Result<HashSet<ValueId>> {
    let mut long = HashSet::new();
    work_after_stop(&module.graph, &scopes::assign(module)?, MAIN, &mut long);
    Ok(long)
}

/// The most work that a scope still does in a stopped run, given the loops that it adds to `long`.
fn work_after_stop(
    graph: &Graph,
    scopes: &Scopes,
    scope: usize,
    long: &mut HashSet<ValueId>,
) -> f64 {
    let each = scopes.all[scope].entries.iter().map(|&index| {
        let (entry, child) = (&graph.entries()[index], scopes.first_child[index]);
        let mut inside = || {
            let children = child..child + entry.node.regions().len();
            children.map(|child| work_after_stop(graph, scopes, child, long)).sum::<f64>()
        };
        match &entry.node {
            Node::Op(op, _) => {
                let operands: Vec<_> = entry.operands.iter().map(|&id| graph.ty(id)).collect();
                let results: Vec<_> = entry.values.clone().map(|id| graph.ty(id).clone()).collect();
                STARTING_AN_OP + work(op, &operands, &results) as f64
            }
            Node::If(_) | Node::Switch(_) => inside(),
            Node::While(_) => {
                let round = inside();
                let all = counter(graph, entry).map(|counter| counter.rounds as f64 * round);
                all.filter(|&all| all <= LEFT_ALONE).unwrap_or_else(|| {
                    long.insert(entry.values.start);
                    round
                })
            }
            Node::Parameter(_) | Node::Constant(..) | Node::Barrier => 0.0,
            // A reducer cannot see the table, so it counts as one op. It may be a long one, as may
            // a custom call.
            _ => LEFT_ALONE,
        }
    });
    each.sum()
}

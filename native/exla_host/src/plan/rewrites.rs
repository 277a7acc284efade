//! The last rewrites before planning, which depend on what our kernels can read.
//! None of these changes a result by more than the order of a sum.

use exla_graph::rewrite::{self, Editor, Log, Match, Pattern, Rule};
use exla_graph::{Dims, Module, Op, Result, ValueId};

use exla_graph::passes::matmul;
use exla_kernels::ChainBuilder;

pub fn apply(module: &Module, log: &mut Log) -> Result<Module> {
    let rules = [
        matmul::transposed_matmul(),
        matmul::transposed_factor(),
        matmul::widened_factor(),
        Rule {
            name: "converted_table",
            pattern: Pattern::op(
                |op| matches!(op, Op::Take { .. } | Op::Gather { .. }),
                [
                    Pattern::op(|op| *op == Op::Convert, [Pattern::value("table")]),
                    Pattern::value("indices"),
                ],
            ),
            replace: convert_after_lookup,
        },
        Rule {
            name: "rows_first",
            pattern: Pattern::op(|op| matches!(op, Op::Reduce { .. }), [Pattern::value("x")]),
            replace: reduce_rows_first,
        },
    ];
    rewrite::apply(module, &rules, log)
}

/// Converting the few rows that are looked up spares a converted copy of an embedding table.
fn convert_after_lookup(editor: &mut Editor, found: &Match) -> Result<Option<Vec<ValueId>>> {
    let (result, table) = (editor.ty(found.root).clone(), found["table"]);
    if result.count() > editor.ty(table).count()
        || editor.ty(table).element() == exla_graph::ElementType::Pred
    {
        return Ok(None);
    }
    let lookup = editor.op_of(found.root).expect("the pattern is an op").0.clone();
    let rows = editor.op(lookup, &[table, found["indices"]])?;
    Ok(Some(vec![editor.op_as(Op::Convert, &[rows], result.element())?]))
}

/// A chain can reduce the last axis. With that done first, its large result is never stored.
fn reduce_rows_first(editor: &mut Editor, found: &Match) -> Result<Option<Vec<ValueId>>> {
    let Some((&Op::Reduce { reducer, ref axes, .. }, _)) = editor.op_of(found.root) else {
        return Ok(None);
    };
    let (x, result) = (editor.ty(found["x"]), editor.ty(found.root).clone());
    let last = x.rank().saturating_sub(1);
    let suits = axes.contains(&last)
        && x.dims()[last] >= 32
        && result.count() < x.count() / x.dims()[last]
        && result.element() == result.element().working()
        && editor.op_of(found["x"]).is_some_and(|(op, _)| ChainBuilder::takes(op, [x]));
    if !suits {
        return Ok(None);
    }
    let steps = [Dims::from_elem(last, 1), axes.clone()];
    let reduced = steps.into_iter().try_fold(found["x"], |x, axes| {
        editor.op_as(Op::Reduce { reducer, axes, keep_axes: true }, &[x], result.element())
    })?;
    Ok(Some(vec![editor.reshape(reduced, result.dims())?]))
}

//! Hands our kernels the ops that they do faster, more accurately or more safely than XLA's code for
//! the CPU.

use crate::rewrite::{self, Editor, Log, Match, Pattern, Rule};
use crate::{KernelCall, Module, Node, Op, Result, ValueId, pick};

use crate::passes::matmul;
use crate::passes::recognise::softmax;

/// Below this many elements, calling a kernel costs more than it saves.
const WORTH_A_CALL: usize = 4096;

pub fn apply(module: &Module, log: &mut Log) -> Result<Module> {
    // Patterns look at ops, so these go first, while every node still is one.
    let idioms = [matmul::transposed_matmul(), matmul::transposed_factor(), softmax::rule()];
    let calls = [
        Rule {
            name: "kernel_for_fused_op",
            pattern: Pattern::any_op(|op| matches!(op, Op::Fused(_))),
            replace: call_kernel,
        },
        Rule {
            name: "kernel_for_matmul",
            pattern: Pattern::any_op(|op| matches!(op, Op::Dot(_))),
            replace: |editor, found| call_kernel_if(is_large_matmul, editor, found),
        },
        Rule {
            name: "kernel_for_reduction",
            pattern: Pattern::any_op(|op| matches!(op, Op::Reduce { .. })),
            replace: |editor, found| call_kernel_if(is_long_reduction, editor, found),
        },
        Rule {
            name: "kernel_with_workspace",
            pattern: Pattern::any_op(|op| {
                matches!(
                    op,
                    Op::Fft { .. } | Op::Sort { .. } | Op::Argsort { .. } | Op::TopK { .. }
                )
            }),
            replace: call_kernel_if_large,
        },
    ];
    rewrite::apply(&rewrite::apply(module, &idioms, log)?, &calls, log)
}

fn call_kernel(editor: &mut Editor, found: &Match) -> Result<Option<Vec<ValueId>>> {
    let (op, operands) = editor.op_of(found.root).expect("the pattern is an op");
    if operands.iter().any(|&id| editor.ty(id).element().is_packed()) {
        return Ok(None);
    }
    let call = KernelCall { op: op.clone(), element: editor.ty(found.root).element() };
    editor.push(Node::Kernel(call), operands.into()).map(Some)
}

fn call_kernel_if(
    pays: fn(&Editor, ValueId) -> bool,
    editor: &mut Editor,
    found: &Match,
) -> Result<Option<Vec<ValueId>>> {
    let wanted = editor.ty(found.root).element().is_float() && pays(editor, found.root);
    if wanted { call_kernel(editor, found) } else { Ok(None) }
}

/// XLA's code for these takes a workspace that it does not declare, and aborts if there is none.
fn call_kernel_if_large(editor: &mut Editor, found: &Match) -> Result<Option<Vec<ValueId>>> {
    let operand = editor.definition(found.root).operands[0];
    let is_large = [found.root, operand].iter().any(|&id| editor.ty(id).count() >= WORTH_A_CALL);
    if is_large { call_kernel(editor, found) } else { Ok(None) }
}

fn size(editor: &Editor, id: ValueId, axes: &[usize]) -> usize {
    pick(editor.ty(id).dims(), axes).iter().product()
}

/// XLA fuses thin matmuls, and spreads them over threads better. But it keeps one running total,
/// which loses digits in a deep matmul.
fn is_large_matmul(editor: &Editor, id: ValueId) -> bool {
    let Some((Op::Dot(dot), &[left, right])) = editor.op_of(id) else { return false };
    let sides @ [_, depth, _] = dot.sizes(editor.ty(left).dims(), editor.ty(right).dims());
    depth >= WORTH_A_CALL || sides.iter().all(|&side| side >= 16)
}

/// XLA fuses a reduction of up to 32 elements with its operand. A longer one is a pass of its own,
/// and it keeps NaN in a maximum only with code that is not vectorized.
fn is_long_reduction(editor: &Editor, id: ValueId) -> bool {
    let Some((Op::Reduce { axes, .. }, &[x])) = editor.op_of(id) else { return false };
    let span = axes.iter().max().zip(axes.iter().min()).map(|(last, first)| last - first + 1);
    span == Some(axes.len()) && editor.ty(x).count() >= WORTH_A_CALL && size(editor, x, axes) > 32
}

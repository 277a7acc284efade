//! Gives attention the form that the host's kernel takes: one scale and at most one bias.

use crate::Binary::{Add, Divide};
use crate::ElementType::{F32, F64};
use crate::passes::attention::{Operands, REPLACING_BIAS, is_attention};
use crate::passes::uniform::uniform;
use crate::rewrite::{Editor, Match, Pattern, Rule};
use crate::{Fused, Op, Result, ValueId};

pub fn rule() -> Rule {
    Rule { name: "tiled_attention", pattern: Pattern::any_op(is_attention), replace }
}

fn replace(editor: &mut Editor, found: &Match) -> Result<Option<Vec<ValueId>>> {
    let Operands { query, key, value, scale, biases, mask, softmax, .. } =
        Operands::of(editor, found.root);
    if softmax == F64 {
        return editor.decline("the kernel computes in f32");
    }
    // Only a very low bias replaces a score. The least number of `f32` may stand for any other fill,
    // when that has no bias to be compared with.
    let fill = mask.and_then(|(_, fill)| uniform(editor, fill)).map(|fill| fill as f32);
    if fill.is_some_and(|fill| fill > REPLACING_BIAS) && !biases.is_empty() {
        return editor.decline("a mask with a moderate fill comes after a bias");
    }

    let mut bias = None;
    for &term in &biases {
        bias = Some(match bias {
            None => editor.convert(term, softmax)?,
            Some(sum) => editor.op_as(Op::Binary(Add), &[sum, term], softmax)?,
        });
    }
    if let Some((mask, own_fill)) = mask {
        let (kept, fill) = match bias {
            Some(bias) => (bias, editor.convert(own_fill, softmax)?),
            None if fill == Some(f32::NEG_INFINITY) => {
                (editor.float(0.0)?, editor.float(f32::NEG_INFINITY)?)
            }
            None => (editor.float(0.0)?, editor.float(f32::MIN)?),
        };
        bias = Some(editor.select(mask, kept, fill)?);
    }

    let mut factor = editor.float(1.0)?;
    if let Some((op, scale)) = scale {
        let rounded = editor.convert(scale, softmax)?;
        let scale = editor.convert(rounded, F32)?;
        factor = if op == Divide { editor.binary(Divide, factor, scale)? } else { scale };
    }
    let operands: Vec<_> = [query, key, value, factor].into_iter().chain(bias).collect();
    let op = Fused::TiledAttention { bias: bias.is_some(), softmax };
    Ok(Some(vec![editor.op(Op::Fused(op), &operands)?]))
}

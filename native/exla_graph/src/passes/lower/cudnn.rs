//! Puts attention in the form that cuDNN runs as one kernel, which never stores the scores.
//!
//! cuDNN differs from Nx in three ways, and the ops around its call make up for them. It overflows on
//! a bias near the type's least number. In Nx such a bias swallows the scores, so that a row with
//! every key masked gives the mean of the values. And its only mask that hides NaN is the causal one.

use super::causal::{besides_causal, parts};
use super::masking::Masking;
use crate::Binary::{Divide, Max};
use crate::ElementType::{self, BF16, F16, F32};
use crate::passes::attention::{
    HEADS, KEYS, Operands, POSITIONS, is_attention, masked_below, with_four_axes,
};
use crate::passes::simplify::cse;
use crate::passes::uniform::uniform;
use crate::rewrite::{self, Editor, Log, Match, Pattern, Rule};
use crate::{
    Compare, Dims, FlashAttention, Fused, Graph, Module, Op, Reducer, Result, Target, ValueId,
};

pub const NAME: &str = "cudnn_attention";
/// cuDNN accepts a bias of one row for all queries, but its documents do not promise that.
pub const ONE_ROW_BIAS: &str = "cudnn_one_row_bias";

pub fn apply(module: Module, log: &mut Log) -> Result<Module> {
    if !log.allows(NAME) || !module.has_op(is_attention) {
        return Ok(module);
    }
    let replace = if log.allows(ONE_ROW_BIAS) { replace::<true> } else { replace::<false> };
    let rule = Rule { name: NAME, pattern: Pattern::any_op(is_attention), replace };
    // Each layer prepares the same mask.
    cse::apply(&rewrite::apply(&module, &[rule], log)?, Target::Cuda, &mut Log::default())
}

/// The bias of a masked key. It is a power of two, so that cuDNN's scaling of it is exact.
pub fn masked_bias(element: ElementType) -> f32 {
    if element == F16 { -32768.0 } else { -(2f32.powi(41)) }
}

/// A bias at or below this swallows the scores: the numbers there are 32 or more apart.
fn swallowing_bias(softmax: ElementType) -> f32 {
    -(2f32.powi(match softmax {
        BF16 => 12,
        F16 => 15,
        _ => 28,
    }))
}

fn replace<const ONE_ROW: bool>(
    editor: &mut Editor,
    found: &Match,
) -> Result<Option<Vec<ValueId>>> {
    let attention = Operands::of(editor, found.root);
    let selecting = attention.mask.map(|mask| mask.0);
    let mut attention = with_explicit_mask(editor, attention)?;
    let (result, [_, _, queries, keys]) = (editor.ty(found.root), attention.scores(editor));
    let (element, width) = (result.element(), result.dims()[3]);
    if !matches!(element, F16 | BF16) {
        return editor.decline("cuDNN takes only f16 and bf16");
    }
    if editor.ty(attention.query).dims()[3] != width || !width.is_multiple_of(8) || width > 256 {
        return editor.decline("cuDNN takes heads of one size, a multiple of 8 up to 256");
    }
    if !(2..=i32::MAX as usize).contains(&keys) {
        return editor.decline("cuDNN needs at least two keys");
    }
    if attention.biases.iter().any(|&bias| editor.ty(bias).element() != element) {
        return editor.decline("cuDNN would round the bias to the query's type");
    }

    let other_masks = attention
        .mask
        .filter(|_| attention.biases.is_empty() && (2..=keys).contains(&queries))
        .and_then(|(mask, _)| besides_causal(editor, mask, [queries, keys]));
    let added = selecting.map(|mask| other_masks.clone().unwrap_or_else(|| parts(editor, mask)));
    let varies =
        |&mask: &ValueId| editor.ty(mask).dims().iter().rev().skip(1).take(2).any(|&size| size > 1);
    if added.iter().flatten().any(varies) {
        return editor.decline("cuDNN cannot hide a key's NaN from only some queries");
    }
    for mask in added.unwrap_or_default() {
        attention.key = cleared(editor, attention.key, mask)?;
    }

    let scale = constant_scale(editor, &mut attention)?;
    let flash =
        FlashAttention { scale_bits: scale.to_bits(), causal: false, bias: false, lengths: false };
    Ok(Some(vec![match other_masks {
        Some(masks) => causal::<ONE_ROW>(editor, &attention, flash, &masks)?,
        None if attention.overlays().next().is_none() => call(editor, &attention, flash, &[])?,
        None => biased::<ONE_ROW>(editor, &attention, flash)?,
    }]))
}

/// The keys, with zeros for those that `mask` hides from every head and query.
fn cleared(editor: &mut Editor, key: ValueId, mask: ValueId) -> Result<ValueId> {
    let mask = with_four_axes(editor, mask)?;
    let kept = editor.transpose(mask, &[0, HEADS, KEYS, POSITIONS])?;
    or_zeros(editor, kept, key)
}

fn or_zeros(editor: &mut Editor, kept: ValueId, x: ValueId) -> Result<ValueId> {
    let (zero, element) = (editor.float(0.0)?, editor.ty(x).element());
    let zero = editor.convert(zero, element)?;
    editor.select(kept, x, zero)
}

/// Bumblebee adds its mask as a bias of 0 or the least number.
fn with_explicit_mask(editor: &mut Editor, mut attention: Operands) -> Result<Operands> {
    let as_mask = |&bias: &ValueId| {
        let bias = without_leading_ones(editor, bias);
        let (Op::Select, &[mask, kept, fill]) = editor.op_of(bias)? else { return None };
        let hides = uniform(editor, fill)? <= masked_below(attention.softmax).into();
        let is_simple = editor.ty(mask).rank() > 0 && editor.ty(fill).rank() == 0;
        (hides && is_simple && uniform(editor, kept)? == 0.0).then_some((mask, fill))
    };
    if let ([bias], None) = (&attention.biases[..], attention.mask)
        && let Some((mask, fill)) = as_mask(bias)
    {
        attention.mask = Some((with_four_axes(editor, mask)?, fill));
        attention.biases.clear();
    }
    Ok(attention)
}

/// Undoes [`with_four_axes`].
fn without_leading_ones(graph: &Graph, id: ValueId) -> ValueId {
    match graph.op_of(id) {
        Some((Op::Reshape { .. }, &[x])) if graph.ty(id).dims().ends_with(graph.ty(x).dims()) => x,
        _ => id,
    }
}

/// The scale for cuDNN. One that is not a positive constant is applied to the query instead.
fn constant_scale(editor: &mut Editor, attention: &mut Operands) -> Result<f32> {
    let Some((op, scale)) = attention.scale.take() else { return Ok(1.0) };
    let factor = uniform(editor, scale).map(|scale| if op == Divide { 1.0 / scale } else { scale });
    if let Some(factor) = factor.filter(|factor| (1e-20..1e20).contains(factor)) {
        return Ok(factor as f32);
    }
    let element = editor.ty(attention.query).element();
    attention.query = editor.op_as(Op::Binary(op), &[attention.query, scale], element)?;
    Ok(1.0)
}

fn call(
    editor: &mut Editor,
    &Operands { query, key, value, .. }: &Operands,
    flash: FlashAttention,
    others: &[ValueId],
) -> Result<ValueId> {
    editor.op(Op::Fused(Fused::FlashAttention(flash)), &[&[query, key, value], others].concat())
}

/// A bias as cuDNN takes it: in the query's type, with a full axis of keys. With `ONE_ROW`, a bias
/// that is the same for all queries is not repeated for them.
fn full_bias<const ONE_ROW: bool>(
    editor: &mut Editor,
    attention: &Operands,
    bias: ValueId,
) -> Result<ValueId> {
    let bias = with_four_axes(editor, bias)?;
    let (element, mut dims) =
        (editor.ty(attention.query).element(), Dims::from(editor.ty(bias).dims()));
    let first = if ONE_ROW { KEYS } else { POSITIONS };
    dims[first..].copy_from_slice(&attention.scores(editor)[first..]);
    let bias = editor.convert(bias, element)?;
    editor.broadcast(bias, &dims)
}

/// cuDNN skips the later keys, and gets the other `masks` as a bias.
fn causal<const ONE_ROW: bool>(
    editor: &mut Editor,
    whole: &Operands,
    flash: FlashAttention,
    masks: &[ValueId],
) -> Result<ValueId> {
    let [_, _, queries, keys] = whole.scores(editor);
    let square = whole.first_keys(editor, queries)?;
    let flash = FlashAttention { causal: true, bias: !masks.is_empty(), ..flash };
    let Some((mask, fill)) = square.mask.filter(|_| flash.bias) else {
        return call(editor, &square, flash, &[]);
    };
    let element = editor.ty(whole.query).element();
    let (mut bias, hidden) = (editor.float(0.0)?, editor.float(masked_bias(element))?);
    for &other in masks {
        let other = with_four_axes(editor, other)?;
        let other = editor.prefix(other, KEYS, queries)?;
        bias = editor.select(other, bias, hidden)?;
    }
    let bias = full_bias::<ONE_ROW>(editor, &square, bias)?;
    let result = call(editor, &square, flash, &[bias])?;

    // A row with every key masked gives the mean of all values, or NaN if the fill is infinite.
    let count =
        if uniform(editor, fill).is_some_and(f64::is_finite) { keys as f32 } else { f32::NAN };
    let (values, count) = (editor.convert(whole.value, F32)?, editor.float(count)?);
    let total = editor.reduce(Reducer::Sum, values, &[POSITIONS])?;
    let mean = editor.op_as(Op::Binary(Divide), &[total, count], element)?;
    let group = whole.group(editor);
    let mean = editor.repeat(mean, HEADS, group)?;
    let sees_a_key = editor.reduce(Reducer::Any, mask, &[KEYS])?;
    editor.select(sees_a_key, result, mean)
}

/// Any mask and biases. cuDNN stops at the last key that has any weight.
fn biased<const ONE_ROW: bool>(
    editor: &mut Editor,
    attention: &Operands,
    flash: FlashAttention,
) -> Result<ValueId> {
    let Masking { bias, largest, relative, lengths } = Masking::new(editor, attention)?;
    let element = editor.ty(attention.query).element();

    // Where the bias swallows the scores, a query of zeros takes them out.
    let limit = editor.float(swallowing_bias(attention.softmax))?;
    let scores_count = editor.compare(Compare::Greater, largest, limit)?;
    let query = or_zeros(editor, scores_count, attention.query)?;
    let bias = editor.select(scores_count, bias, relative)?;

    let hidden = editor.float(masked_bias(element))?;
    let bias = if element == F16 && attention.softmax == F16 {
        let least = editor.float(-65504.0)?;
        editor.binary(Max, bias, least)?
    } else {
        let limit = editor.float(masked_bias(element).max(-(2f32.powi(24))))?;
        let is_masked = editor.compare(Compare::Less, bias, limit)?;
        editor.select(is_masked, hidden, bias)?
    };
    let bias = full_bias::<ONE_ROW>(editor, attention, bias)?;
    let batch = attention.scores(editor)[0];
    let lengths = editor.broadcast(lengths, &[batch])?;
    let flash = FlashAttention { bias: true, lengths: true, ..flash };
    call(editor, &Operands { query, ..attention.clone() }, flash, &[bias, lengths])
}

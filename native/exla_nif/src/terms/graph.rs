//! Graphs, as `EXLA.Graph.Nodes` writes them.

use std::sync::Arc;

use exla_graph::collective::{Collective, Operation, Phase, Reduction};
use exla_graph::{
    Attribute, Change, Condition, CustomCall, Effect, ElementType, Graph, Node, Options, Precision,
    Region, Sharding, Target, TensorType, XlaValue, packing,
};
use exla_runtime::error::{Result, refuse};
use exla_runtime::memory::require_headroom;
use rustler::{Binary, Term};

use super::decode::{FromTerm, decode, each, expected, named, tagged};

/// A list of `{node, operands}`.
pub fn decode_graph(nodes: Term<'_>) -> Result<Graph> {
    let mut graph = Graph::default();
    each(nodes, |entry| {
        let (node, operands) = decode(entry)?;
        Ok(graph.push(node, operands).map(drop)?)
    })?;
    Ok(graph)
}

/// `{precision, aliases, nil | {mesh, shardings}, target}`.
pub fn decode_options(term: Term<'_>) -> Result<Options> {
    let ((precision, indices), mut aliases, sharding, target): ((_, _), Vec<_>, Option<_>, _) =
        decode(term)?;
    aliases.sort_unstable();
    Ok(Options {
        precision: named(
            precision,
            ":precision to be :default, :high or :highest",
            Precision::from_name,
        )?,
        check_indices: named(indices, ":indices to be :check or :clamp", |name| match name {
            "check" => Some(true),
            "clamp" => Some(false),
            _ => None,
        })?,
        aliases,
        sharding: sharding.map(|(mesh, parameters)| Sharding { mesh, parameters }),
        target: named(target, "a target", Target::from_name)?,
        ..Options::default()
    })
}

impl<'a> FromTerm<'a> for Node {
    fn from_term(term: Term<'a>) -> Result<Self> {
        let (name, fields) = tagged(term, "a node")?;
        Ok(match (name.as_str(), &fields[..]) {
            ("op", &[op, element]) => Self::Op(decode(op)?, decode(element)?),
            ("parameter", &[ty]) => Self::Parameter(decode(ty)?),
            ("constant", &[ty, data]) => {
                let (ty, data): (TensorType, Binary<'_>) = (decode(ty)?, decode(data)?);
                require_headroom(data.len())?;
                let mut bytes = Arc::<[u8]>::from(data.as_slice());
                if ty.element().is_packed() {
                    packing::flip_order(ty.element(), Arc::make_mut(&mut bytes));
                }
                Self::Constant(ty, bytes)
            }
            ("if", &[then, otherwise]) => Self::If([decode(then)?, decode(otherwise)?]),
            ("while", &[condition, body]) => Self::While([decode(condition)?, decode(body)?]),
            ("fold", &[axes, keep, reducer]) => Self::Fold {
                axes: decode(axes)?,
                keep_axes: decode(keep)?,
                reducer: decode(reducer)?,
            },
            ("window_fold", &[window, reducer]) => {
                Self::WindowFold { window: Box::new(decode(window)?), reducer: decode(reducer)? }
            }
            ("custom_call", &[target, attributes, results]) => Self::CustomCall(CustomCall {
                target: decode(target)?,
                attributes: decode(attributes)?,
                results: decode(results)?,
            }),
            ("effect", &[effect, results]) => Self::Effect(decode(effect)?, decode(results)?),
            _ => return Err(expected("a node", term)),
        })
    }
}

impl<'a> FromTerm<'a> for Effect {
    fn from_term(term: Term<'a>) -> Result<Self> {
        let (name, fields) = tagged(term, "an effect")?;
        Ok(match (name.as_str(), &fields[..]) {
            ("call", &[callback]) => Self::Call { callback: decode(callback)? },
            ("observe", &[callback, shown]) => {
                Self::Observe { callback: decode(callback)?, shown: decode(shown)? }
            }
            ("signal", &[condition, change, timeout]) => Self::Signal {
                condition: named(condition, "a signal's condition", Condition::from_name)?,
                change: named(change, "a signal's change", Change::from_name)?,
                timeout_ms: decode(timeout)?,
            },
            ("store", &[on_gpu]) => Self::Store { on_gpu: decode(on_gpu)? },
            ("load", &[on_gpu]) => Self::Load { on_gpu: decode(on_gpu)? },
            ("collective", &[operation, rank, size, structure, timeout]) => {
                Self::Collective(Collective {
                    operation: decode(operation)?,
                    phase: Phase::Whole,
                    rank: decode(rank)?,
                    size: decode(size)?,
                    structure: decode(structure)?,
                    timeout_ms: decode(timeout)?,
                })
            }
            _ => return Err(expected("an effect", term)),
        })
    }
}

/// `{:all_reduce, reduction}`, `{:broadcast, root}`, `:all_gather` or `:barrier`.
impl<'a> FromTerm<'a> for Operation {
    fn from_term(term: Term<'a>) -> Result<Self> {
        let (name, fields) = tagged(term, "a collective")?;
        match (name.as_str(), &fields[..]) {
            ("all_reduce", &[how]) => {
                named(how, "a reduction", Reduction::from_name).map(Self::AllReduce)
            }
            ("broadcast", &[root]) => decode(root).map(|root| Self::Broadcast { root }),
            ("all_gather", []) => Ok(Self::AllGather),
            ("barrier", []) => Ok(Self::Barrier),
            _ => Err(expected("a collective", term)),
        }
    }
}

impl<'a> FromTerm<'a> for XlaValue {
    fn from_term(term: Term<'a>) -> Result<Self> {
        (decode(term).map(Self::Bool))
            .or_else(|_| decode(term).map(Self::Int))
            .or_else(|_| decode(term).map(Self::Float))
            .or_else(|_| decode(term).map(Self::String))
            .map_err(|_| expected("a boolean, number or string in :xla_options", term))
    }
}

impl<'a> FromTerm<'a> for Region {
    fn from_term(term: Term<'a>) -> Result<Self> {
        decode(term).map(|(parameters, results)| Self { parameters, results })
    }
}

/// A boolean, a binary, a number, `{number, type}` or `{numbers, type}`.
impl<'a> FromTerm<'a> for Attribute {
    fn from_term(term: Term<'a>) -> Result<Self> {
        if let Ok(bytes) = term.decode::<Binary<'_>>() {
            return Ok(Self::String(bytes.to_vec()));
        }
        if let Ok(flag) = term.decode() {
            return Ok(Self::Bool(flag));
        }
        let default = if term.is_float() { ElementType::F64 } else { ElementType::S64 };
        let (value, element) = if term.is_number() { (term, default) } else { decode(term)? };
        if !value.is_list() {
            return number_attribute(value, element);
        }
        if !element.is_integer() && !matches!(element, ElementType::F32 | ElementType::F64) {
            refuse!("an attribute that is an array must have an integer, f32 or f64 type");
        }
        let items = decode::<Vec<Term<'_>>>(value)?.into_iter();
        let items = items.map(|item| number_attribute(item, element)).collect::<Result<_>>()?;
        Ok(Self::Array(element, items))
    }
}

/// A float may also be given by its bits, big-endian, since Erlang has no infinity or NaN.
fn number_attribute(number: Term<'_>, element: ElementType) -> Result<Attribute> {
    let bits = number.decode::<Binary<'_>>().map_or(&[][..], |bits| bits.as_slice());
    let fits = |integer: &i128| {
        let (least, most) = element.integer_range();
        (least..=most).contains(integer)
    };
    Ok(match element {
        ElementType::F32 => Attribute::F32(match bits.try_into() {
            Ok(bits) => f32::from_be_bytes(bits),
            Err(_) => decode::<f64>(number)? as f32,
        }),
        ElementType::F64 => Attribute::F64(match bits.try_into() {
            Ok(bits) => f64::from_be_bytes(bits),
            Err(_) => decode(number)?,
        }),
        _ => match number.decode().ok().filter(|_| element.is_integer()).filter(fits) {
            Some(integer) => Attribute::Int(integer, element),
            None => refuse!(
                "an attribute must be a boolean, a binary, or a number that fits its integer, f32 or f64 type"
            ),
        },
    })
}

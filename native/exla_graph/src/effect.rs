//! What a program does besides computing, and how that is written in a custom call.

use serde::{Deserialize, Serialize};

use crate::Attribute;
use crate::collective::{Collective, Operation, Phase, Reduction};

/// The custom call through which XLA's code has an effect. Its handler gets the run's id, a `u64`,
/// as an extra first argument and returns it as an extra first result.
pub const EFFECT_TARGET: &str = "exla_ordered";
/// With this attribute, an [`IndexFault`](crate::IndexFault) follows the id. If it tells of one, the
/// effect must not happen.
pub const CHECKED_ATTRIBUTE: &str = "checked";
/// With this attribute, the handler may queue the effect on a GPU's stream and return.
pub const QUEUED_ATTRIBUTE: &str = "queued";

named_enum! {
    /// What a signal waits for.
    Condition { Always = "always", Equal = "equal", AtLeast = "at_least" }
}

named_enum! {
    /// What a signal does to the pad once its condition holds.
    Change { None = "none", Set = "set", Add = "add" }
}

/// Effects happen in the order in which they were written.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Effect {
    /// Gives its operands to a callback, whose answer is its results.
    Call { callback: usize },
    /// Shows its first `shown` operands to a callback, and passes all of them on.
    Observe { callback: usize, shown: usize },
    /// Operands: the pads' id, `s64` numbers (the index, the awaited value and the new value), and
    /// a tensor to pass on.
    Signal { condition: Condition, change: Change, timeout_ms: Option<u64> },
    /// Operands: the slot's id, and the tensor to store and pass on.
    Store { on_gpu: bool },
    /// Operands: the slot's id, and a tensor that must be computed first.
    Load { on_gpu: bool },
    /// Operands: the group's name as `u8`s, and this rank's tensors. A barrier passes those on.
    Collective(Collective),
}

impl Effect {
    pub fn name(self) -> &'static str {
        match self {
            Self::Call { .. } => "call",
            Self::Observe { .. } => "observe",
            Self::Signal { .. } => "signal",
            Self::Store { .. } => "store",
            Self::Load { .. } => "load",
            Self::Collective(Collective { operation, .. }) => match operation {
                Operation::AllReduce(_) => "all_reduce",
                Operation::Broadcast { .. } => "broadcast",
                Operation::AllGather => "all_gather",
                Operation::Barrier => "barrier",
            },
        }
    }

    /// Whether a CUDA graph may hold it. A graph replays what was queued on the stream, and so
    /// would leave out anything that the handler does on the host.
    pub fn fits_cuda_graph(self) -> bool {
        match self {
            Self::Call { .. } | Self::Observe { .. } => false,
            // The host finds the pad, slot or group.
            Self::Signal { .. } | Self::Store { .. } | Self::Load { .. } | Self::Collective(_) => {
                false
            }
        }
    }

    /// The custom call's attributes. Dumps hold them, so `docs/formats.md` specifies them.
    pub(crate) fn attributes(self) -> Vec<(String, Attribute)> {
        let timeout =
            |ms: Option<u64>| ("timeout", ms.map_or_else(String::new, |ms| ms.to_string()));
        let mut fields = vec![("action", self.name().to_string())];
        match self {
            Self::Call { callback } => fields.push(("index", callback.to_string())),
            Self::Observe { callback, shown } => {
                fields.extend([("index", callback.to_string()), ("shown", shown.to_string())])
            }
            Self::Signal { condition, change, timeout_ms } => fields.extend([
                ("condition", condition.name().into()),
                ("change", change.name().into()),
                timeout(timeout_ms),
            ]),
            Self::Store { on_gpu } | Self::Load { on_gpu } => {
                fields.extend(on_gpu.then(|| ("memory", "gpu".into())))
            }
            Self::Collective(Collective {
                operation,
                phase,
                rank,
                size,
                structure,
                timeout_ms,
            }) => {
                fields.extend(match operation {
                    Operation::AllReduce(reduction) => Some(("op", reduction.name().into())),
                    Operation::Broadcast { root } => Some(("root", root.to_string())),
                    Operation::AllGather | Operation::Barrier => None,
                });
                fields.extend([
                    ("phase", phase.name().into()),
                    ("rank", rank.to_string()),
                    ("size", size.to_string()),
                    ("structure", structure.to_string()),
                    timeout(timeout_ms),
                ])
            }
        }
        let each = fields.into_iter();
        each.map(|(name, text)| (name.into(), Attribute::String(text.into()))).collect()
    }

    /// Reads a custom call's attributes, or names the one that is missing or invalid.
    pub fn parse<'a>(attribute: impl Fn(&str) -> Option<&'a [u8]>) -> Result<Self, &'static str> {
        let text = |name| attribute(name).and_then(|bytes| str::from_utf8(bytes).ok()).ok_or(name);
        let number = |name| text(name)?.parse::<usize>().map_err(|_| name);
        let timeout = || match text("timeout")? {
            "" => Ok(None),
            digits => digits.parse().map(Some).map_err(|_| "timeout"),
        };
        let collective = |operation| {
            Ok(Self::Collective(Collective {
                operation,
                phase: Phase::from_name(text("phase")?).ok_or("phase")?,
                rank: number("rank")?,
                size: number("size")?,
                structure: text("structure")?.parse().map_err(|_| "structure")?,
                timeout_ms: timeout()?,
            }))
        };
        let on_gpu = text("memory") == Ok("gpu");
        Ok(match text("action")? {
            "call" => Self::Call { callback: number("index")? },
            "observe" => Self::Observe {
                callback: number("index")?,
                shown: attribute("shown").map_or(Ok(usize::MAX), |_| number("shown"))?,
            },
            "signal" => Self::Signal {
                condition: Condition::from_name(text("condition")?).ok_or("condition")?,
                change: Change::from_name(text("change")?).ok_or("change")?,
                timeout_ms: timeout()?,
            },
            "store" => Self::Store { on_gpu },
            "load" => Self::Load { on_gpu },
            "all_reduce" => {
                let reduction = Reduction::from_name(text("op")?).ok_or("op")?;
                return collective(Operation::AllReduce(reduction));
            }
            "broadcast" => return collective(Operation::Broadcast { root: number("root")? }),
            "all_gather" => return collective(Operation::AllGather),
            "barrier" => return collective(Operation::Barrier),
            _ => return Err("action"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(attributes: &[(String, Attribute)]) -> Result<Effect, &'static str> {
        Effect::parse(|name| {
            attributes.iter().find_map(|attribute| match attribute {
                (known, Attribute::String(text)) if known == name => Some(&text[..]),
                _ => None,
            })
        })
    }

    const WAIT: Effect =
        Effect::Signal { condition: Condition::AtLeast, change: Change::Add, timeout_ms: Some(5) };

    #[test]
    fn an_effect_is_read_back_from_its_attributes() {
        let observe = Effect::Observe { callback: 1, shown: 2 };
        let (store, load) = (Effect::Store { on_gpu: true }, Effect::Load { on_gpu: false });
        for effect in [Effect::Call { callback: 3 }, observe, WAIT, store, load] {
            assert_eq!(parse(&effect.attributes()), Ok(effect));
        }
    }

    #[test]
    fn a_collective_is_read_back_from_its_attributes() {
        use Operation::*;
        for operation in [AllReduce(Reduction::Mean), Broadcast { root: 2 }, AllGather, Barrier] {
            let (phase, timeout_ms) = (Phase::Scatter, None);
            let call = Collective { operation, phase, rank: 1, size: 3, structure: 7, timeout_ms };
            let effect = Effect::Collective(call);
            assert_eq!(parse(&effect.attributes()), Ok(effect));
        }
    }

    #[test]
    fn an_unknown_condition_is_refused() {
        let mut attributes = WAIT.attributes();
        attributes[1].1 = Attribute::String("at_most".into());
        assert_eq!(parse(&attributes), Err("condition"));
    }

    #[test]
    fn a_hook_that_does_not_say_how_much_it_shows_shows_everything() {
        let attributes = Effect::Observe { callback: 4, shown: 1 }.attributes();
        assert_eq!(parse(&attributes[..2]), Ok(Effect::Observe { callback: 4, shown: usize::MAX }));
    }
}

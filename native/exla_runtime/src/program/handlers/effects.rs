//! The effects that a program can have, on either engine: callbacks, signals, collectives, and the
//! use of slots.

use std::sync::Arc;

use exla_graph::{Effect, ElementType, TensorType};

use super::access::Access;
use super::collective;
use super::signal::Signal;
use crate::error::{Error, Result, refuse};
use crate::memory::{Dependencies, HostBytes, Tensor};
use crate::program::callback::Run;
use crate::sharing::state::{State, Target};

/// How many of its operands an effect reads on the host.
pub fn inputs_read(effect: Effect) -> usize {
    match effect {
        Effect::Call { .. } => usize::MAX,
        Effect::Observe { shown, .. } => shown,
        Effect::Signal { .. } => 2,
        Effect::Store { .. } | Effect::Load { .. } | Effect::Collective(_) => 1,
    }
}

/// The number in a `u64` scalar, such as the id of a run or a slot.
pub fn id(ty: Option<&TensorType>, bytes: Option<&HostBytes<'_>>) -> Result<u64> {
    match bytes.filter(|_| ty == Some(&TensorType::scalar(ElementType::U64))) {
        Some(bytes) => Ok(u64::from_ne_bytes(bytes[..].try_into().expect("it has eight bytes"))),
        None => refuse!("the custom call must start with an id, a u64"),
    }
}

/// `inputs` has the bytes of the operands that the effect [reads](inputs_read).
pub fn act(
    effect: Effect,
    inputs: &[HostBytes<'_>],
    access: &Access<'_>,
    run: &Arc<Run>,
) -> Result<()> {
    run.check()?;
    // An earlier effect may have been queued, and have failed.
    run.outcome.check()?;
    run.dependencies.get().map_or(Ok(()), Dependencies::check)?;
    let types: Vec<_> = access.argument_types().collect();
    let ask = |callback| {
        let copy = |(ty, bytes): (&&TensorType, &HostBytes<'_>)| {
            Tensor::from_bytes((*ty).clone(), bytes, run.place)
        };
        let arguments = types.iter().zip(inputs).map(copy).collect::<Result<_>>()?;
        run.ask(callback, arguments).ok_or_else(|| Error::Argument("the callback failed".into()))
    };
    match effect {
        Effect::Observe { callback, .. } => {
            return ask(callback).and_then(|_| access.pass_through(0));
        }
        Effect::Call { callback } => return access.write_all(&ask(callback)?),
        Effect::Collective(call) => {
            return collective::act(call, inputs.first().map_or(&[], |name| name), access, run);
        }
        _ => {}
    }

    let Some(state) = State::find(id(types.first().copied(), inputs.first())?) else {
        refuse!("the signal pad or slot does not exist on this node")
    };
    match (effect, &state.target, &types[1..]) {
        (Effect::Signal { .. }, Target::Pads(pads), [numbers, ..])
            if numbers.element() == ElementType::S64 =>
        {
            let numbers: Vec<_> =
                inputs[1].as_chunks().0.iter().map(|&number| i64::from_ne_bytes(number)).collect();
            Signal::new(effect, pads, &numbers)?.finish(run)?;
            access.pass_through(2)
        }
        (Effect::Store { .. }, Target::Slot(slot), [_]) => {
            access.store(1, slot, run.place).and_then(|()| access.pass_through(1))
        }
        (Effect::Load { .. }, Target::Slot(slot), _) if access.result_count() == 1 => {
            access.load(slot, run.place)
        }
        _ => refuse!("the custom call cannot do {:?} with these operands", effect.name()),
    }
}

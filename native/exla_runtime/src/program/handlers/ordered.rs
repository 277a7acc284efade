//! How each engine hands over an effect.

use std::sync::Arc;

use exla_cuda::Stream;
use exla_graph::{CHECKED_ATTRIBUTE, Effect, QUEUED_ATTRIBUTE, TensorType};
use exla_pjrt::handler::{Handler, Invocation, Operand};

use super::access::Access;
use super::effects::{act, id, inputs_read};
use crate::error::{Error, Result, refuse};
use crate::program::callback::Run;
use crate::program::xla::refuse_fault;

/// XLA's code passes the run's id first, and must get it back first.
pub struct Ordered<const ON_GPU: bool>;

impl<const ON_GPU: bool> Handler for Ordered<ON_GPU> {
    fn call(call: Invocation<'_>) -> Result<(), String> {
        let start = || -> Result<_> {
            // SAFETY: XLA keeps the stream and the operands until the handler returns, and a result
            // overlaps nothing.
            let all = unsafe {
                let stream = if ON_GPU { Some(Stream::borrow(call.stream()?)?) } else { None };
                Access::new(&call.arguments, &call.results, stream)
            };
            let effect = Effect::parse(|name| call.string_attribute(name)).map_err(|name| {
                Error::Argument(format!("the custom call needs a valid attribute {name}"))
            });
            let count = effect.as_ref().map_or(0, |&effect| inputs_read(effect));
            let leading = 1 + usize::from(call.string_attribute(CHECKED_ATTRIBUTE).is_some());
            if let (Ok(effect), Some(_)) = (&effect, call.string_attribute(QUEUED_ATTRIBUTE))
                && all.queue(*effect, leading)?
            {
                let access = all.after(leading)?;
                if !matches!(effect, Effect::Load { .. }) {
                    access.pass_through(count)?;
                }
                return Ok(None);
            }
            let inputs = all.read(count.saturating_add(leading))?;
            let Some(run) = Run::find(id(all.argument_types().next(), inputs.first())?) else {
                refuse!("the custom call is not part of a run that can call back");
            };
            Ok(Some((effect?, inputs, leading, all.after(leading)?, run)))
        };
        let started = start().map_err(|error| error.to_string())?;
        let Some((effect, inputs, leading, access, run)) = started else { return Ok(()) };
        let checked = inputs[1..leading].iter().try_for_each(|fault| refuse_fault(fault));
        checked.and_then(|()| act(effect, &inputs[leading..], &access, &run)).map_err(|error| {
            let message = error.to_string();
            *run.failure.lock() = Some(error);
            message
        })
    }
}

pub fn effect_in_plan(
    run: &Arc<Run>,
    effect: Effect,
    call: &exla_host::ExternalCall,
    inputs: &[&[u8]],
    outputs: &mut [&mut [u8]],
) -> Result<()> {
    let operand = |ty: &TensorType, address, size| {
        assert_eq!(ty.byte_size(), size);
        Operand { ty: ty.clone(), address }
    };
    let arguments = (call.operands.iter().zip(inputs))
        .map(|(ty, bytes)| operand(ty, bytes.as_ptr().cast_mut(), bytes.len()));
    let results = (call.results.iter().zip(outputs))
        .map(|(ty, bytes)| operand(ty, bytes.as_mut_ptr(), bytes.len()));
    let (arguments, results): (Vec<_>, Vec<_>) = (arguments.collect(), results.collect());
    // SAFETY: the operands are the slices, which are borrowed until this returns.
    let access = unsafe { Access::new(&arguments, &results, None) };
    act(effect, &access.read(inputs_read(effect))?, &access, run)
}

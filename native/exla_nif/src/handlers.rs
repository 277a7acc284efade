//! The custom calls that compiled programs make. StableHLO text may name them too, so each checks
//! what it is given.

use std::time::{Duration, Instant};

use exla_graph::{ElementType, LINALG_TARGET, Linalg, Op, TensorType};
use exla_ipc::protocol::{Change, Condition};
use exla_kernels::{Input, Output, copy_bytes};
use exla_pjrt::Plugin;
use exla_pjrt::handler::{Call, Handler, Operand};
use rustler::ResourceArc;

use crate::callback::{self, Caller};
use crate::error::{Error, Result, refuse};
use crate::state::{self, State, Target};
use crate::tensor::{HostBytes, Tensor};

pub fn register(plugin: &Plugin) -> Result<()> {
    // They read their operands as host memory.
    if plugin.is_for_gpus() {
        return Ok(());
    }
    match plugin
        .register::<Ordered>("exla_ordered")
        .and_then(|()| plugin.register::<Decompose>(LINALG_TARGET))
    {
        // Such a plugin still runs every program that makes no custom call.
        Err(exla_pjrt::Error::Unsupported(_)) => Ok(()),
        outcome => Ok(outcome?),
    }
}

/// The way to a call's operands, wherever they are.
struct Access<'a> {
    call: &'a Call<'a>,
}

impl<'a> Access<'a> {
    fn new(call: &'a Call<'a>) -> Result<Self> {
        Ok(Self { call })
    }

    fn read(&self, operand: &Operand) -> Result<HostBytes<'a>> {
        // SAFETY: XLA keeps an operand of this size until the handler returns.
        Ok(HostBytes::Borrowed(unsafe { host_slice(operand) }))
    }

    fn write(&self, result: &Operand, ty: &TensorType, bytes: &[u8]) -> Result<()> {
        if result.ty != *ty {
            return Err(Error::WrongType {
                what: "the callback's result".into(),
                expected: result.ty.clone().into(),
                actual: ty.clone().into(),
            });
        }
        // SAFETY: as in `read`, and a result overlaps nothing else.
        copy_bytes(bytes, unsafe { host_slice_mut(result) });
        Ok(())
    }

    fn id(&self, position: usize) -> Result<u64> {
        match self
            .call
            .arguments
            .get(position)
            .filter(|operand| operand.ty == TensorType::scalar(ElementType::U64))
        {
            Some(operand) => Ok(u64::from_ne_bytes(
                self.read(operand)?[..].try_into().expect("it has eight bytes"),
            )),
            None => refuse!("argument {position} of the custom call must be a u64"),
        }
    }

    /// Copies the arguments from `first` on to the results after the run's id.
    fn pass_through(&self, first: usize) -> Result<()> {
        let (arguments, results) = (&self.call.arguments[first..], &self.call.results[1..]);
        if arguments.len() != results.len() {
            refuse!("the custom call must return what it is given");
        }
        arguments.iter().zip(results).try_for_each(|(argument, result)| {
            self.write(result, &argument.ty, &self.read(argument)?)
        })
    }

    fn text(&self, name: &str) -> Result<&'a str> {
        let found =
            self.call.string_attribute(name).and_then(|bytes| std::str::from_utf8(bytes).ok());
        found.ok_or_else(|| Error::Argument(format!("the custom call needs the attribute {name}")))
    }

    /// An attribute in decimal, or `None` if it is empty.
    fn number<T: std::str::FromStr>(&self, name: &str) -> Result<Option<T>> {
        let text = self.text(name)?;
        (!text.is_empty())
            .then(|| text.parse().map_err(|_| Error::Argument(format!("invalid attribute {name}"))))
            .transpose()
    }
}

unsafe fn host_slice<'a>(operand: &Operand) -> &'a [u8] {
    let size = operand.ty.byte_size();
    // SAFETY: the caller vouches for the operand.
    if size == 0 { &[] } else { unsafe { std::slice::from_raw_parts(operand.address, size) } }
}

unsafe fn host_slice_mut<'a>(operand: &Operand) -> &'a mut [u8] {
    let size = operand.ty.byte_size();
    if size == 0 {
        &mut []
    } else {
        // SAFETY: the caller vouches for the operand.
        unsafe { std::slice::from_raw_parts_mut(operand.address, size) }
    }
}

/// Every call with an effect. Its `action` attribute says which.
struct Ordered;

impl Handler for Ordered {
    fn call(call: Call<'_>) -> Result<(), String> {
        let start = || -> Result<_> {
            let access = Access::new(&call)?;
            let id = access.id(0)?;
            let (Some(caller), Some(first)) = (callback::find(id), call.results.first()) else {
                refuse!("the custom call is not part of a run that can call back");
            };
            access.write(first, &call.arguments[0].ty, &id.to_ne_bytes())?;
            Ok((access, caller))
        };
        let (access, caller) = start().map_err(|error| error.to_string())?;
        act(&access, &caller).map_err(|error| {
            let message = error.to_string();
            *caller.failure.lock() = Some(error);
            message
        })
    }
}

fn act(access: &Access<'_>, caller: &ResourceArc<Caller>) -> Result<()> {
    let (arguments, results) = (&access.call.arguments, &access.call.results[1..]);
    if caller.is_abandoned() {
        refuse!("the calling process has exited");
    }
    let action = access.text("action")?;
    if let "call" | "observe" = action {
        let copy = |operand: &Operand| {
            Tensor::from_bytes(operand.ty.clone(), &access.read(operand)?, caller.place, None)
        };
        let (index, inputs) = (
            access.number("index")?.unwrap_or(0),
            arguments[1..].iter().map(copy).collect::<Result<_>>()?,
        );
        let Some(answer) = callback::ask(caller, index, inputs) else {
            refuse!("the callback failed")
        };
        if action == "observe" {
            return access.pass_through(1);
        }
        if answer.len() != results.len() {
            refuse!("the callback must give {} tensors, got {}", results.len(), answer.len());
        }
        return answer.iter().zip(results).try_for_each(|(tensor, result)| {
            access.write(result, &tensor.ty, &tensor.all_bytes()?)
        });
    }

    let Some(state) = State::find(access.id(1)?) else {
        refuse!("the signal pad or slot does not exist on this node")
    };
    match (action, &state.target, &arguments[2..], results) {
        ("signal", Target::Pads(pads), ..) => {
            signal(access, pads, caller).and_then(|()| access.pass_through(3))
        }
        ("store", Target::Slot(slot), [value], _) => {
            state::write_slot(slot, &value.ty, &access.read(value)?)
                .and_then(|()| access.pass_through(2))
        }
        ("load", Target::Slot(slot), _, [result]) => {
            access.write(result, &slot.ty, &slot.all_bytes()?)
        }
        _ => refuse!("the custom call cannot do {action:?} with these operands"),
    }
}

/// Argument 2 holds the index, then the awaited value and the value to store or add, as `s64`.
fn signal(access: &Access<'_>, pads: &[exla_ipc::Pad], caller: &Caller) -> Result<()> {
    let operand =
        access.call.arguments.get(2).filter(|operand| operand.ty.element() == ElementType::S64);
    let bytes =
        access.read(operand.ok_or_else(|| Error::Argument("a signal needs its index".into()))?)?;
    let numbers: Vec<_> =
        bytes.as_chunks().0.iter().map(|&number| i64::from_ne_bytes(number)).collect();
    let &[ref index @ .., awaited, value] = &numbers[..] else {
        refuse!("a signal needs its values")
    };
    let condition = match access.text("condition")? {
        "equal" => Condition::Equal(awaited as u32),
        "at_least" => Condition::AtLeast(awaited as u32),
        _ => Condition::Always,
    };
    let change = match access.text("change")? {
        "set" => Change::Set(value as u32),
        "add" => Change::Add(value as u32),
        _ => Change::None,
    };
    let (start, timeout) = (Instant::now(), access.number("timeout")?.map(Duration::from_millis));

    for pad in pads {
        let slot = state::slot_of(pad, index)?;
        while !state::spin(|| pad.attempt(slot, condition, change).is_some()) {
            if caller.is_abandoned() {
                refuse!("the calling process has exited");
            }
            let left =
                timeout.map_or(Duration::MAX, |timeout| timeout.saturating_sub(start.elapsed()));
            if left.is_zero() {
                return Err(Error::Timeout { index: index.into(), waited: start.elapsed() });
            }
            pad.sleep(slot, condition, left.min(Duration::from_millis(100)));
        }
    }
    Ok(())
}

/// Dense linear algebra, on the host.
struct Decompose;

impl Handler for Decompose {
    fn call(call: Call<'_>) -> Result<(), String> {
        let run = || -> Result<()> {
            let Some(op) = Linalg::from_name(Access::new(&call)?.text("op")?) else {
                refuse!("unknown linear algebra op")
            };
            let types: Vec<_> = call.arguments.iter().map(|operand| &operand.ty).collect();
            if !exla_graph::infer(&Op::Linalg(op), &types, None)?
                .iter()
                .eq(call.results.iter().map(|result| &result.ty))
            {
                refuse!("the results do not suit {}", op.name());
            }
            // SAFETY: XLA keeps the operands until the handler returns, and results overlap nothing.
            let (inputs, mut outputs): (Vec<_>, Vec<_>) = unsafe {
                (
                    call.arguments
                        .iter()
                        .map(|operand| Input { ty: &operand.ty, bytes: host_slice(operand) })
                        .collect(),
                    call.results
                        .iter()
                        .map(|result| Output { ty: &result.ty, bytes: host_slice_mut(result) })
                        .collect(),
                )
            };
            Ok(exla_kernels::run_linalg(op, &inputs, &mut outputs).map(drop)?)
        };
        run().map_err(|error| error.to_string())
    }
}

//! A group's call from inside a program.

use std::time::Duration;

use exla_graph::collective::{Collective, Operation, Phase};
use exla_ipc::Label;

use super::access::Access;
use crate::error::{Error, Result, refuse};
use crate::memory::{HostBytes, Memory, Storage, Tensor};
use crate::program::callback::Run;
use crate::sharing::group::{Membership, Patience, Request};

/// The group's name comes before the tensors.
const FIRST_TENSOR: usize = 1;

pub fn act(call: Collective, name: &[u8], access: &Access<'_>, run: &Run) -> Result<()> {
    let group = Label::new(name)?;
    let membership = Membership::find(group.clone(), call.rank)?;
    if membership.size != call.size {
        refuse!(
            "the group {group} has {} ranks, but the program is for {}",
            membership.size,
            call.size
        );
    }
    let timeout = call.timeout_ms.map(Duration::from_millis);
    let patience = Patience { timeout, check: &|| run.check() };
    let on_host = |tensors| {
        let request = Request { operation: call.operation, structure: call.structure, tensors };
        membership.call_on_host(request, patience)
    };
    if call.operation == Operation::Barrier {
        return on_host(Vec::new()).and_then(|_| access.pass_through(FIRST_TENSOR));
    }
    if let Some(results) = run.reduced.lock().take_if(|_| call.phase == Phase::Gather) {
        return access.write_all(&results);
    }
    // A GPU only copies here, so it cannot do an all-reduce that no pass has split.
    let is_copying =
        call.phase != Phase::Whole || !matches!(call.operation, Operation::AllReduce(_));
    if is_copying
        && let Some(on_gpu) = access.gpu_call(call, FIRST_TENSOR, run.place)?
        && membership.call_on_gpu(&on_gpu, patience)?
    {
        return Ok(());
    }
    if call.phase == Phase::Gather {
        membership.give_up();
        return Err(Error::OutOfStep(group));
    }

    let (inputs, place) = (access.read(usize::MAX)?, run.place);
    let view = |(ty, bytes): (&exla_graph::TensorType, &HostBytes<'_>)| {
        let storage = Storage::Foreign(Box::new(()));
        // SAFETY: the call drops its request before it returns, while `inputs` still lives.
        let memory = unsafe { Memory::new(storage, bytes.as_ptr(), bytes.len(), None) };
        Tensor::committed(ty.clone(), place, memory)
    };
    let tensors = access.argument_types().zip(&inputs).skip(FIRST_TENSOR).map(view);
    let results = on_host(tensors.collect())?;
    match call.phase {
        // The host has reduced the whole, so what the program makes of the rows goes unused.
        Phase::Scatter => *run.reduced.lock() = Some(results),
        _ => access.write_all(&results)?,
    }
    Ok(())
}

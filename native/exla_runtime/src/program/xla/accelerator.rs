//! Runs XLA's code on an accelerator, which queues its work.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use exla_graph::ElementType::U64;
use exla_graph::{Target, TensorType};
use exla_pjrt::{Buffer, Device, Launch};

use super::{XlaProgram, is_unshared, result};
use crate::device::{Claim, Place, TUNING, Ticket};
use crate::error::{Error, Result};
use crate::memory::{Dependencies, Memory, Tensor, upload};
use crate::program::callback::{Run, Token};
use crate::program::source::Aliasing;
use crate::program::temporaries::Temporaries;
use crate::queues::reap;
use crate::sharing::state::State;

pub fn run(
    program: &XlaProgram,
    place: Place,
    arguments: &mut Vec<Tensor>,
    aliasing: Aliasing,
    run: Option<&Arc<Run>>,
) -> Result<Vec<Tensor>> {
    let Some(run) = run else { return execute(program, place, arguments, aliasing, None) };
    let [scratch, results] = program.allocations();
    let _counted = Temporaries::of_xla(place, run, scratch, results);
    run.conclude(execute(program, place, arguments, aliasing, Some(run)))
}

fn execute(
    program: &XlaProgram,
    place: Place,
    arguments: &mut Vec<Tensor>,
    aliasing: Aliasing,
    run: Option<&Arc<Run>>,
) -> Result<Vec<Tensor>> {
    let (xla, ordered) = (program.client.xla()?, run.filter(|_| program.source.ordered));
    let queues_effects =
        ordered.map_or(Ok(false), |run| prepare_effects(program, place, arguments, run))?;
    let calls_back = program.source.ordered && !queues_effects;
    let is_awaited =
        program.source.needs.awaited || ordered.is_some_and(|run| run.is_awaited.load(Relaxed));
    let returns_early = !calls_back
        && !is_awaited
        && aliasing == Aliasing::Donate
        && may_return_early(program, arguments);
    let is_in_order =
        |x: &Tensor| returns_early && x.place == place && !program.source.needs.valid_arguments;
    arguments.iter().filter(|x| !is_in_order(x)).try_for_each(|x| x.memory.settle())?;
    let inherited = arguments.iter().flat_map(|x| x.memory.outcomes());
    let dependencies = Dependencies::of(inherited.chain(ordered.map(|run| &run.outcome)));
    dependencies.check()?;

    let is_abandoned = || run.is_some_and(|run| run.is_abandoned());
    let _seat = xla.lanes.seat(Claim::Accelerator { calls_back }, is_abandoned)?;
    let device = xla.main.device(place.device)?;
    run.inspect(|run| run.note_start());

    // XLA must not own a slot's memory, so its result is copied there afterwards.
    let donated = program.donated(arguments, |tensor| {
        let is_here = tensor.place == place && tensor.memory.device_buffer().is_some();
        aliasing == Aliasing::Donate && is_here && !tensor.is_device_view() && is_unshared(tensor)
    });
    if !donated.is_empty() {
        check_room(program, place, &device)?;
    }
    let as_buffer = |tensor: &Tensor| tensor.memory.as_buffer(&tensor.ty, &device, false);
    let mut buffers = arguments.iter().map(as_buffer).collect::<Result<Vec<_>>>()?;
    let token = ordered.map(Token::new);
    if let Some(token) = &token {
        buffers.push(upload(&token.id.to_ne_bytes(), &TensorType::scalar(U64), &device)?);
    }
    let borrowed: Vec<_> = buffers.iter().map(|buffer| &**buffer).collect();
    let _ban = (calls_back && program.client.target() == Target::Cuda).then(|| TUNING.ban());
    let ticket = returns_early.then(|| place.queue().join());
    // Either of those may have waited.
    run.map_or(Ok(()), |run| run.check())?;
    let arguments = &std::mem::take(arguments);
    if let Some(run) = ordered.filter(|_| returns_early) {
        run.dependencies.get_or_init(|| dependencies.clone());
    }
    // SAFETY: nothing else refers to a donated argument, and views are held until the run's end.
    let launch = unsafe { program.executable.enqueue(&device, &borrowed, &donated) };
    // Effects may have been queued before the failure, and they use the token and the slots.
    if let (Err(_), Some(run), Some(gpu)) =
        (&launch, ordered.filter(|_| queues_effects), place.gpu())
    {
        run.outcome.fail(Error::Abandoned);
        let _ = gpu.synchronize();
    }
    let outputs = match ticket {
        Some(ticket) => leave_running(program, launch?, arguments, (token, ticket))?,
        None => launch?.finish()?,
    };

    if !returns_early {
        dependencies.check()?;
    } else if !dependencies.outcomes().is_empty() {
        let dependent = |output: Buffer| {
            let ty = output.tensor_type().clone();
            Tensor::committed(ty, place, Memory::dependent(output, place, dependencies.clone()))
        };
        return Ok(outputs.into_iter().map(dependent).collect());
    }
    let slots = if aliasing == Aliasing::Fill { program.aliased(arguments) } else { Vec::new() };
    let each = program.accept(outputs, place)?.into_iter().enumerate();
    each.map(|(index, output)| result(output, place, slots.get(index).copied().flatten())).collect()
}

/// Holds the pads and slots, gives the GPU access, and says whether all effects will be queued.
fn prepare_effects(
    program: &XlaProgram,
    place: Place,
    arguments: &[Tensor],
    run: &Run,
) -> Result<bool> {
    let Some(gpu) = place.gpu() else { return Ok(false) };
    for state in arguments.iter().filter_map(State::of) {
        run.held_state(state.id);
        state.allocation().map(|allocation| allocation.allow(gpu)).transpose()?;
    }
    Ok(program.source.needs.queued_effects && gpu.takes_requests())
}

/// The plugin takes a donated buffer before it allocates, and does not give it back if that fails.
fn check_room(program: &XlaProgram, place: Place, device: &Device) -> Result<()> {
    let needed: usize = program.allocations().iter().sum();
    let lacks = || device.free_memory().filter(|&free| free < needed);
    if lacks().is_some() {
        place.queue().drain();
    }
    lacks().map_or(Ok(()), |free| Err(exla_pjrt::Error::DeviceFull { needed, free }.into()))
}

/// Whether the call may return before the device finishes. It may not if someone has the address of
/// an argument, and could write or free that as soon as the call is over.
fn may_return_early(program: &XlaProgram, arguments: &[Tensor]) -> bool {
    let stays = |memory: &Memory| memory.device_buffer().is_none() || memory.is_immutable();
    !program.source.checked
        && !program.result_types().is_empty()
        && arguments.iter().all(|tensor| stays(&tensor.memory))
}

/// Gives the results of a run without waiting for it, and keeps `held` until its end.
fn leave_running(
    program: &XlaProgram,
    launch: Launch,
    arguments: &[Tensor],
    held: (Option<Token>, Ticket),
) -> Result<Vec<Buffer>> {
    let views: Vec<_> = arguments.iter().filter(|x| x.is_device_view()).cloned().collect();
    // A GPU allocates while it is given the work. The caller can retry if it hears of that now.
    if launch.end.has_happened().unwrap_or(true) {
        return Ok(launch.finish()?);
    }
    let (Launch { results, end }, executable) = (launch, program.executable.clone());
    end.then(move || {
        // Freeing either may wait for the thread that this is on.
        let executable = Arc::into_inner(executable);
        if executable.is_some() || !views.is_empty() {
            reap((executable, views));
        }
        drop(held);
    });
    Ok(results)
}

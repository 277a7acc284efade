//! Runs XLA's code on the host, on views of our own memory.

use std::sync::Arc;

use exla_kernels::Reservation;
use exla_pjrt::Executable;

use super::{XlaProgram, is_unshared, result};
use crate::device::{Claim, Place};
use crate::error::Result;
use crate::memory::{Tensor, require_headroom};
use crate::program::callback::{self, Run};
use crate::program::source::{Aliasing, Stage};
use crate::program::temporaries::Temporaries;

pub fn is_short(program: &XlaProgram, arguments: &[Tensor]) -> bool {
    let viewable =
        |tensor: &Tensor| tensor.memory.bytes().is_some() && !tensor.ty.element().is_packed();
    program.source.short && arguments.iter().all(viewable)
}

pub fn run(
    program: &XlaProgram,
    place: Place,
    arguments: &mut Vec<Tensor>,
    aliasing: Aliasing,
    run: Option<&Run>,
) -> Result<Vec<Tensor>> {
    // XLA allocates for itself, so our limits are applied before it starts.
    let [scratch, results] = if run.is_some() { program.allocations() } else { [0; 2] };
    let _reserved = run.map(|_| Reservation::new(scratch + results)).transpose()?;
    require_headroom(scratch + results)?;

    let mut arguments = std::mem::take(arguments);
    if program.source.stoppable && program.client.xla()?.main.plugin().takes_handlers() {
        let table = run.map_or_else(|| callback::open_table(place), |run| run.watched_table(place));
        arguments.push(table?);
    }
    let Some(run) = run else { return execute(program, place, &arguments, aliasing, None) };
    let _counted = Temporaries::of_xla(place, run, scratch, results);
    run.conclude(execute(program, place, &arguments, aliasing, Some(run)))
}

fn execute(
    program: &XlaProgram,
    place: Place,
    arguments: &[Tensor],
    aliasing: Aliasing,
    run: Option<&Run>,
) -> Result<Vec<Tensor>> {
    let (xla, source) = (program.client.xla()?, &program.source);
    let claim = match source.ordered {
        true => Some(Claim::Lane),
        false => (!source.short).then_some(Claim::HostDevice(place.device)),
    };
    let is_abandoned = || run.is_some_and(Run::is_abandoned);
    let seat = claim.map(|claim| xla.lanes.seat(claim, is_abandoned)).transpose()?;
    let lane = seat.as_ref().and_then(|seat| seat.lane.as_ref());
    let copy = lane.map(|lane| loaded_on(program, lane)).transpose()?;
    let executable = copy.as_ref().unwrap_or(&program.executable);
    let on_main = *executable.client() == xla.main;
    let device = executable.client().device(if on_main { place.device } else { 0 })?;
    run.inspect(|run| run.note_start());

    let donated = program.donated(arguments, |tensor| {
        aliasing == Aliasing::Fill
            || (tensor.memory.device_buffer().is_none() && is_unshared(tensor))
    });
    let mut lends = vec![false; if donated.is_empty() { 0 } else { arguments.len() }];
    donated.iter().for_each(|&index| lends[index] = true);
    let mut buffers = Vec::with_capacity(arguments.len() + 1);
    for (index, Tensor { ty, memory, .. }) in arguments.iter().enumerate() {
        buffers.push(match lends.get(index) {
            // SAFETY: the memory is writable, and a result that takes its place holds it below.
            Some(true) => unsafe { device.lend(memory.host_address(), ty) }?.into(),
            _ => memory.settle().and_then(|()| memory.as_buffer(ty, &device, true))?,
        });
    }
    if let Some(run) = run.filter(|_| source.ordered) {
        buffers.push(device.buffer_from_slice(&[run.id], &[])?.into());
    }
    let borrowed: Vec<_> = buffers.iter().map(|buffer| &**buffer).collect();
    run.map_or(Ok(()), Run::check)?;
    // SAFETY: nothing else refers to a donated argument.
    let outputs = unsafe { executable.run_donating(&device, &borrowed, &donated) }?;

    let aliased = program.aliased(arguments);
    let each =
        program.accept(outputs, place)?.into_iter().enumerate().map(
            |(index, output)| match aliased.get(index).copied().flatten() {
                Some(argument) if output.address()? == argument.memory.host_address() => Ok(
                    Tensor::committed(output.tensor_type().clone(), place, argument.memory.clone()),
                ),
                argument => result(output, place, argument.filter(|_| aliasing == Aliasing::Fill)),
            },
        );
    each.collect()
}

fn loaded_on(program: &XlaProgram, lane: &exla_pjrt::Client) -> Result<Arc<Executable>> {
    if program.executable.client() == lane {
        return Ok(program.executable.clone());
    }
    let pool = &program.client.xla()?.lanes.pool;
    let mut copies = program.copies.get_or_init(|| pool.new_copies()).lock();
    if let Some(copy) = copies.iter().find(|copy| copy.client() == lane) {
        return Ok(copy.clone());
    }
    program.source.check_room(Stage::Compiling)?;
    // SAFETY: the code comes straight from the same plugin.
    copies.push(unsafe { lane.deserialize(&program.serialize()?) }?.into());
    Ok(copies[copies.len() - 1].clone())
}

//! Running a compiled program on tensors.

use std::sync::Arc;

use exla_graph::TensorType;
use smallvec::SmallVec;

use crate::client::Place;
use crate::error::{Error, Result, refuse};
use crate::memory::{Memory, Storage};
use crate::program::Program;
use crate::state;
use crate::tensor::Tensor;

/// What a program may do to the memory of the parameters that it aliases to results.
#[derive(Clone, Copy, PartialEq)]
pub enum Aliasing {
    /// Reuse it, if nothing else refers to it.
    Donate,
    /// They are slots, and the results must end up in them.
    Fill,
}

impl Program {
    pub fn check_arguments(&self, arguments: &[Tensor], place: Place) -> Result<()> {
        let expected = &self.source.parameters;
        if arguments.len() != expected.len() {
            refuse!("the program takes {} arguments, got {}", expected.len(), arguments.len());
        }
        for (index, (argument, expected)) in arguments.iter().zip(expected).enumerate() {
            if argument.ty != *expected {
                return Err(Error::wrong_type(format!("argument {index}"), expected, &argument.ty));
            }
            argument.check_usable_on(place)?;
        }
        Ok(())
    }

    /// Whether a run on these is known to be short.
    pub fn is_short(&self, arguments: &[Tensor]) -> bool {
        let viewable =
            |tensor: &Tensor| tensor.memory.bytes().is_some() && !tensor.ty.element().is_packed();
        self.source.short && self.client.is_host() && arguments.iter().all(viewable)
    }

    /// Runs on checked arguments. An ordered program needs the id of a registered run.
    pub fn run(
        &self,
        place: Place,
        mut arguments: Vec<Tensor>,
        aliasing: Aliasing,
        run_id: Option<u64>,
    ) -> Result<Vec<Tensor>> {
        let (on_host, aliases) = (self.client.is_host(), &self.source.aliases);
        if let Some(sequence) =
            self.source.on_host.sequence.as_ref().filter(|_| self.is_short(&arguments))
        {
            let inputs: SmallVec<[_; 8]> = arguments.iter().filter_map(Tensor::input).collect();
            return sequence.run(&inputs, |result| {
                Tensor::from_bytes(result.ty.clone(), result.bytes, place, None)
            });
        }
        let lane =
            (on_host && self.source.ordered).then(|| self.client.lanes.take()).transpose()?;
        let copy = lane.as_ref().map(|lane| self.loaded_on(&lane.client)).transpose()?;
        let executable = copy.as_ref().unwrap_or(&self.executable);
        let on_main = *executable.client() == self.client.main;
        let device = executable.client().device(if on_main { place.device } else { 0 })?;
        // A callback may itself run a program on this client.
        let _turn = on_main.then(|| self.client.turn.read_recursive());
        if aliasing == Aliasing::Fill {
            self.separate_slots(&mut arguments)?;
        }

        let may_overwrite = |tensor: &Tensor| match tensor.memory.storage() {
            _ if tensor.ty.element().is_packed() || tensor.ty.count() == 0 => false,
            _ if aliasing == Aliasing::Fill => on_host,
            storage => {
                let here = on_host != matches!(storage, Storage::Device(..))
                    && (on_host || tensor.place == place);
                here && tensor.memory.is_private() && Arc::strong_count(&tensor.memory) == 1
            }
        };
        let donated: Vec<_> = aliases
            .iter()
            .map(|alias| alias.0)
            .filter(|&index| may_overwrite(&arguments[index]))
            .collect();
        let mut lends =
            vec![false; if on_host && !donated.is_empty() { arguments.len() } else { 0 }];
        donated.iter().filter(|_| on_host).for_each(|&index| lends[index] = true);

        let mut buffers = Vec::with_capacity(arguments.len() + 1);
        for (index, Tensor { ty, memory, .. }) in arguments.iter().enumerate() {
            buffers.push(match lends.get(index) {
                // SAFETY: the memory is writable, and a result that takes its place holds it below.
                Some(true) => unsafe { device.lend(memory.host_address(), ty) }?.into(),
                _ => memory.as_buffer(ty, &device, on_host)?,
            });
        }
        if let Some(id) = run_id {
            buffers.push(device.buffer_from_slice(&[id], &[])?.into());
        }
        let borrowed: Vec<_> = buffers.iter().map(|buffer| &**buffer).collect();
        // SAFETY: nothing else refers to a donated argument.
        let outputs = unsafe { executable.run_donating(&device, &borrowed, &donated) }?;

        let mut sources = vec![None; if aliases.is_empty() { 0 } else { outputs.len() }];
        aliases
            .iter()
            .for_each(|&(parameter, result)| sources[result] = Some(&arguments[parameter]));
        let each = outputs.into_iter().enumerate().map(|(index, output)| {
            let (ty, source) =
                (output.tensor_type().clone(), sources.get(index).copied().flatten());
            match source {
                Some(source) if on_host && output.address()? == source.memory.host_address() => {
                    Ok(Tensor::committed(ty, place, source.memory.clone()))
                }
                Some(slot) if aliasing == Aliasing::Fill => {
                    state::write_slot(slot, &ty, &result(output, &ty, place)?.all_bytes()?)
                        .map(|()| slot.clone())
                }
                _ => result(output, &ty, place),
            }
        });
        each.collect()
    }

    /// Checks the slots, and copies any argument that the program would read while writing it.
    fn separate_slots(&self, arguments: &mut [Tensor]) -> Result<()> {
        let is_slot = |index: usize| self.source.aliases.iter().any(|alias| alias.0 == index);
        for &(slot, _) in &self.source.aliases {
            state::check_slot(&arguments[slot], &self.source.parameters[slot])?;
            let segment = arguments[slot].memory.segment().expect("it is a slot").clone();
            for (index, other) in
                arguments.iter_mut().enumerate().filter(|(index, _)| *index != slot)
            {
                if other.memory.segment().is_some_and(|other| other.is_same_memory(&segment)) {
                    if is_slot(index) {
                        refuse!("two results cannot go into one slot");
                    }
                    *other = other.copy_to(other.place, None)?;
                }
            }
        }
        Ok(())
    }

    /// Runs a partitioned program on checked arguments, a list for each device.
    pub fn run_sharded(&self, arguments: &[Vec<Tensor>]) -> Result<Vec<Vec<Tensor>>> {
        let places =
            (0..arguments.len()).map(|id| self.client.place(id)).collect::<Result<Vec<_>>>()?;
        let on_device = |(shard, place): (&Vec<Tensor>, &Place)| -> Result<Vec<_>> {
            let device = place.pjrt()?;
            shard
                .iter()
                .map(|tensor| tensor.memory.as_buffer(&tensor.ty, &device, self.client.is_host()))
                .collect()
        };
        let buffers = arguments.iter().zip(&places).map(on_device).collect::<Result<Vec<_>>>()?;
        let borrowed: Vec<Vec<_>> =
            buffers.iter().map(|shard| shard.iter().map(|buffer| &**buffer).collect()).collect();
        let _turn = self.client.turn.write();
        // If one part failed to allocate, the others would wait for it until XLA ends the process.
        if self.client.is_host() {
            exla_kernels::check_room(
                self.executable.memory_needed()?.saturating_mul(places.len()),
            )?;
        }
        let outputs =
            self.executable.run_sharded(&borrowed.iter().map(Vec::as_slice).collect::<Vec<_>>())?;
        let types = self.executable.result_types();
        let each = outputs.into_iter().zip(places);
        each.map(|(shard, place)| {
            shard.into_iter().zip(types).map(|(output, ty)| result(output, ty, place)).collect()
        })
        .collect()
    }
}

fn result(output: exla_pjrt::Buffer, ty: &TensorType, place: Place) -> Result<Tensor> {
    Ok(Tensor::committed(ty.clone(), place, Memory::plugin(output, place)?))
}

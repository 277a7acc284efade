//! Runs a program that XLA has split over several devices.

use super::{XlaProgram, result};
use crate::device::{Claim, Place};
use crate::error::Result;
use crate::memory::Tensor;
use crate::program::callback::Run;

impl XlaProgram {
    /// Runs on checked arguments, a list for each device.
    pub fn run_sharded(&self, arguments: &[Vec<Tensor>], run: &Run) -> Result<Vec<Vec<Tensor>>> {
        let places =
            (0..arguments.len()).map(|id| self.client.place(id)).collect::<Result<Vec<_>>>()?;
        let host_memory = self.client.has_host_memory();
        let on_device = |(shard, place): (&Vec<Tensor>, &Place)| -> Result<Vec<_>> {
            let device = place.pjrt()?;
            shard.iter().map(|x| x.memory.as_buffer(&x.ty, &device, host_memory)).collect()
        };
        arguments.iter().flatten().try_for_each(|x| x.memory.settle())?;
        let buffers = arguments.iter().zip(&places).map(on_device).collect::<Result<Vec<_>>>()?;
        let borrowed: Vec<Vec<_>> =
            buffers.iter().map(|shard| shard.iter().map(|buffer| &**buffer).collect()).collect();
        let _seat = self.client.xla()?.lanes.seat(Claim::AllDevices, || run.is_abandoned())?;
        places.iter().for_each(|place| place.queue().drain());
        run.note_start();
        // If one part failed to allocate, the others would wait for it until XLA ends the process.
        if host_memory {
            exla_kernels::check_room(
                self.executable.memory_needed()?.saturating_mul(places.len()),
            )?;
        }
        let outputs =
            self.executable.run_sharded(&borrowed.iter().map(Vec::as_slice).collect::<Vec<_>>())?;
        let results = |(shard, place)| {
            self.accept(shard, place)?.into_iter().map(|x| result(x, place, None)).collect()
        };
        outputs.into_iter().zip(places).map(results).collect()
    }
}

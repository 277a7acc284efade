//! The way to an effect's operands, on the host or on a GPU.

use exla_cuda::{Address, Stream};
use exla_graph::collective::Collective;
use exla_graph::{Effect, TensorType};
use exla_kernels::{Block, copy_bytes};
use exla_pjrt::handler::Operand;

use super::relay;
use crate::device::Place;
use crate::error::{Error, Result, refuse};
use crate::memory::{HostBytes, Tensor};
use crate::sharing::group::GpuCall;
use crate::sharing::state;

pub struct Access<'a> {
    arguments: &'a [Operand],
    results: &'a [Operand],
    /// On a GPU, copies go through the program's stream, and so follow what it has queued.
    stream: Option<Stream>,
}

impl<'a> Access<'a> {
    /// # Safety
    /// Each operand must have memory of its size for `'a`: on the stream's GPU, or with no stream on
    /// the host. A result may overlap nothing else.
    pub unsafe fn new(
        arguments: &'a [Operand],
        results: &'a [Operand],
        stream: Option<Stream>,
    ) -> Self {
        Self { arguments, results, stream }
    }

    pub fn argument_types(&self) -> impl ExactSizeIterator<Item = &'a TensorType> {
        self.arguments.iter().map(|operand| &operand.ty)
    }

    /// Has the effect done in the order of the stream, and says whether that was possible.
    pub fn queue(&self, effect: Effect, leading: usize) -> Result<bool> {
        let Some(stream) = &self.stream else { return Ok(false) };
        // SAFETY: the promise of `new`. XLA uses a GPU's memory in the order of the stream.
        unsafe { relay::queue(stream, effect, leading, self.arguments, self.results) }
    }

    pub fn result_count(&self) -> usize {
        self.results.len()
    }

    /// The first `count` arguments, or all if there are fewer. On a GPU it waits for the stream once.
    pub fn read(&self, count: usize) -> Result<Vec<HostBytes<'a>>> {
        self.fetch(&self.arguments[..count.min(self.arguments.len())])
    }

    fn fetch(&self, wanted: &[Operand]) -> Result<Vec<HostBytes<'a>>> {
        let Some(stream) = &self.stream else {
            // SAFETY: the promise of `new`.
            return Ok(wanted
                .iter()
                .map(|x| HostBytes::Borrowed(unsafe { host_slice(x) }))
                .collect());
        };
        let blocks = wanted.iter().map(|operand| Block::new(operand.ty.byte_size()));
        let mut blocks = blocks.collect::<Result<Vec<_>, _>>()?;
        stream
            .read_all(wanted.iter().map(gpu_address).zip(blocks.iter_mut().map(|x| &mut x[..])))?;
        Ok(blocks.into_iter().map(HostBytes::Fetched).collect())
    }

    /// Passes the first argument on as the first result, and gives the way to the other results and
    /// to the arguments after the first `count`.
    pub fn after(self, count: usize) -> Result<Self> {
        let (Some(([argument, ..], arguments)), Some((result, results))) =
            (self.arguments.split_at_checked(count), self.results.split_first())
        else {
            refuse!("the custom call must return the id that it is given")
        };
        self.copy(argument, result).map(|()| Self { arguments, results, ..self })
    }

    pub fn write_all(&self, tensors: &[Tensor]) -> Result<()> {
        let expected = self.results.len();
        if tensors.len() != expected {
            refuse!("the callback must give {expected} tensors, got {}", tensors.len());
        }
        tensors.iter().enumerate().try_for_each(|(at, x)| self.write(at, &x.ty, &x.all_bytes()?))
    }

    /// Copies an argument into a slot. Between GPUs it only queues the copy.
    pub fn store(&self, position: usize, slot: &Tensor, place: Place) -> Result<()> {
        let argument = &self.arguments[position];
        state::check_slot(slot, &argument.ty)?;
        let Some((stream, target)) = self.way_to(slot, place)? else {
            let bytes = self.fetch(std::slice::from_ref(argument))?;
            return state::write_slot_bytes(slot, &argument.ty, &bytes[0]);
        };
        // SAFETY: the slot is writable and of this size, and the run holds it until the stream is done.
        Ok(unsafe { stream.queue_copy(gpu_address(argument), target, slot.ty.byte_size()) }?)
    }

    /// Copies a slot into the first result. Between GPUs it only queues the copy.
    pub fn load(&self, slot: &Tensor, place: Place) -> Result<()> {
        let Some((stream, source)) = self.way_to(slot, place)? else {
            return self.write(0, &slot.ty, &slot.all_bytes()?);
        };
        let result = &self.results[0];
        check_type(result, &slot.ty)?;
        // SAFETY: the promise of `new`, and the run holds the slot until the stream is done.
        Ok(unsafe { stream.queue_copy(source, gpu_address(result), slot.ty.byte_size()) }?)
    }

    /// The program's stream and a slot's address, if both are on GPUs.
    fn way_to(&self, slot: &Tensor, place: Place) -> Result<Option<(&Stream, Address)>> {
        let (Some(stream), Some(gpu), Some(allocation)) =
            (&self.stream, place.gpu(), slot.memory.allocation())
        else {
            return Ok(None);
        };
        allocation.allow(gpu)?;
        Ok(Some((stream, allocation.address)))
    }

    /// A collective on the arguments from `first` on, if they are on a GPU.
    pub fn gpu_call(
        &self,
        call: Collective,
        first: usize,
        place: Place,
    ) -> Result<Option<GpuCall<'_>>> {
        let Some(way) = place.gpu().zip(self.stream.as_ref()) else { return Ok(None) };
        let list = |operands: &'a [Operand]| -> Vec<_> {
            operands.iter().map(|operand| (gpu_address(operand), &operand.ty)).collect()
        };
        let arguments = list(self.arguments.get(first..).unwrap_or_default());
        // SAFETY: the promise of `new`.
        unsafe { GpuCall::new(call, way, &arguments, &list(self.results)) }.map(Some)
    }

    fn write(&self, position: usize, ty: &TensorType, bytes: &[u8]) -> Result<()> {
        let result = &self.results[position];
        check_type(result, ty)?;
        assert_eq!(bytes.len(), ty.byte_size());
        // SAFETY: the promise of `new`.
        unsafe {
            match &self.stream {
                Some(stream) => stream.write(bytes, gpu_address(result))?,
                None => copy_bytes(bytes, host_slice_mut(result)),
            }
        }
        Ok(())
    }

    /// Copies the arguments from `first` on to the results. On a GPU it only queues the copies.
    pub fn pass_through(&self, first: usize) -> Result<()> {
        let (arguments, results) = (self.arguments.get(first..).unwrap_or_default(), self.results);
        if arguments.len() != results.len() {
            refuse!("the custom call must return what it is given");
        }
        arguments.iter().zip(results).try_for_each(|(argument, result)| self.copy(argument, result))
    }

    fn copy(&self, argument: &Operand, result: &Operand) -> Result<()> {
        check_type(result, &argument.ty)?;
        let size = result.ty.byte_size();
        // SAFETY: the promise of `new`. XLA uses a GPU's memory in the order of the stream.
        unsafe {
            match &self.stream {
                Some(stream) => {
                    stream.queue_copy(gpu_address(argument), gpu_address(result), size)?
                }
                None => copy_bytes(host_slice(argument), host_slice_mut(result)),
            }
        }
        Ok(())
    }
}

fn check_type(result: &Operand, ty: &TensorType) -> Result<()> {
    (result.ty == *ty)
        .then_some(())
        .ok_or_else(|| Error::wrong_type("the callback's result", &result.ty, ty))
}

pub fn gpu_address(operand: &Operand) -> Address {
    operand.address.expose_provenance() as Address
}

/// # Safety
/// The operand must be in host memory that lasts for `'a`.
pub unsafe fn host_slice<'a>(operand: &Operand) -> &'a [u8] {
    let size = operand.ty.byte_size();
    // SAFETY: the caller vouches for the operand.
    if size == 0 { &[] } else { unsafe { std::slice::from_raw_parts(operand.address, size) } }
}

/// # Safety
/// As for [`host_slice`], and nothing else may use the memory.
pub unsafe fn host_slice_mut<'a>(operand: &Operand) -> &'a mut [u8] {
    let size = operand.ty.byte_size();
    if size == 0 {
        &mut []
    } else {
        // SAFETY: the caller vouches for the operand.
        unsafe { std::slice::from_raw_parts_mut(operand.address, size) }
    }
}

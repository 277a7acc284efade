//! Tensors to and from other libraries of this process, through DLPack.

use std::collections::HashSet;
use std::ptr::NonNull;
use std::sync::LazyLock;

use exla_cuda::{Address, Gpu, Stream};
use exla_dlpack::sys::Versioned;
use exla_dlpack::{Array, Device, Imported};
use exla_ipc::format::ALIGNMENT;
use exla_kernels::Block;
use parking_lot::Mutex;

use super::import;
use crate::device::{Destination, Place};
use crate::error::{Result, refuse};
use crate::memory::{Memory, Tensor, can_view};

/// A `CUstream`, or DLPack's number for a default one.
pub type StreamHandle = isize;

/// Gives the address of a `DLManagedTensorVersioned`. With a stream, that is made to wait for the
/// data, and this call does not.
pub fn export(mut tensor: Tensor, stream: Option<StreamHandle>) -> Result<usize> {
    tensor.write_out()?;
    tensor.memory.settle()?;
    let (address, device) = match (tensor.memory.device_buffer(), tensor.place.gpu()) {
        (None, _) => (tensor.memory.host_address(), Device::Host),
        (Some(buffer), Some(gpu)) if can_view(&tensor.ty) => {
            // SAFETY: the manual makes a valid stream the caller's duty.
            let address = stream
                .map_or_else(|| buffer.address(), |stream| unsafe { buffer.address_on(stream) });
            (address?, Device::Cuda(gpu.ordinal))
        }
        _ => refuse!(
            "{} on device {} has no form in DLPack. Copy it to the host",
            tensor.ty,
            tensor.place
        ),
    };
    let array = Array::dense(
        address.expose_provenance(),
        device,
        tensor.ty.clone(),
        !tensor.memory.is_slot(),
    );
    Ok(exla_dlpack::export(array, tensor).as_ptr().expose_provenance())
}

/// The stream on which a producer should make a tensor ready for [`import`].
pub fn stream(place: Place) -> Result<StreamHandle> {
    if place.gpu().is_none() {
        refuse!("device {place} has no streams");
    }
    Ok(place.pjrt()?.stream_for_imports()?)
}

/// The structures that have been imported and not yet deleted.
static TAKEN: LazyLock<Mutex<HashSet<usize>>> = LazyLock::new(Mutex::default);

struct Taken(usize);

impl Drop for Taken {
    fn drop(&mut self) {
        TAKEN.lock().remove(&self.0);
    }
}

/// A view on a producer's tensor, or a copy if that is strided or misaligned. A tensor on a GPU goes
/// to `gpus`, and is ready on `stream`, which [`stream`] gave.
///
/// # Safety
/// If a structure is readable at `address`, it must be a valid one that the caller may give away.
pub unsafe fn import(
    address: usize,
    host: Place,
    gpus: Destination,
    stream: Option<StreamHandle>,
) -> Result<Tensor> {
    let raw = NonNull::new(std::ptr::with_exposed_provenance_mut::<Versioned>(address));
    let is_there = |raw: &NonNull<_>| {
        raw.is_aligned() && exla_ipc::is_readable(address, size_of::<Versioned>())
    };
    let Some(raw) = raw.filter(is_there) else {
        refuse!("there is no DLPack tensor at address {address:#x}")
    };
    if !TAKEN.lock().insert(address) {
        refuse!("the DLPack tensor at address {address:#x} has been imported already");
    }
    let taken = Taken(address);
    // SAFETY: the caller's promise.
    let (array, owner) = unsafe { Imported::versioned(raw) }?;
    // The mark goes first, since the producer may use the address again once it is deleted.
    let (owner, ty, span) = (Box::new((taken, owner)), array.stored_type(), array.span());

    let Device::Cuda(ordinal) = array.device else {
        if array.is_dense() {
            // SAFETY: the owner keeps the memory.
            return unsafe {
                import::foreign(
                    array.address,
                    ty,
                    Destination { place: host, follow: false },
                    owner,
                )
            };
        }
        if !exla_ipc::is_readable(span.start, span.len()) {
            refuse!("the elements of the DLPack tensor are not all mapped and readable");
        }
        // SAFETY: the range is readable, and the owner keeps it so.
        return gathered(
            &array,
            unsafe {
                std::slice::from_raw_parts(
                    std::ptr::with_exposed_provenance(span.start),
                    span.len(),
                )
            },
            host,
        );
    };
    let gpu = Gpu::holding(span.start as Address, span.len())?;
    let place = gpus.for_memory_on(gpu);
    if place.gpu() != Some(gpu) || gpu.ordinal != ordinal {
        refuse!(
            "the DLPack tensor is on {gpu}, which device {place} is not. Pass a :client of `platform: :cuda`"
        );
    }
    if array.is_dense() && can_view(&ty) && array.address.is_multiple_of(ALIGNMENT) {
        let start = std::ptr::with_exposed_provenance(array.address);
        // SAFETY: the range is aligned memory of this GPU, which the owner keeps.
        let memory = Memory::device_view(
            unsafe { place.pjrt()?.view_after(stream, start, &ty, owner) }?,
            None,
        );
        memory.mark_lent();
        return Ok(Tensor::committed(ty, place, memory));
    }
    let mut bytes = Block::new(span.len())?;
    let queue = match stream {
        // SAFETY: the manual makes a valid stream the caller's duty.
        Some(stream) => unsafe {
            Stream::borrow(std::ptr::with_exposed_provenance_mut(stream as usize))
        },
        None => Stream::new(gpu),
    };
    queue?.read(span.start as Address, &mut bytes)?;
    gathered(&array, &bytes, place)
}

fn gathered(array: &Array, span: &[u8], place: Place) -> Result<Tensor> {
    let mut block = Block::new(array.ty.byte_size())?;
    array.gather(span, &mut block);
    Tensor::from_block(array.stored_type(), block, place)
}

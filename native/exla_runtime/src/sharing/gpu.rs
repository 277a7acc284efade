//! Tensors in GPU memory that other processes or libraries use too. That is never XLA's own pool,
//! where a handle would expose every other tensor.

use std::sync::Arc;

use exla_cuda::{Address, Allocation, Format, Gpu, Purpose, Stream};
use exla_graph::TensorType;
use exla_ipc::Segment;
use exla_ipc::format::{ALIGNMENT, CudaHandle, Key, Kind, Layout, Placement};
use exla_kernels::Block;

use crate::device::{Destination, Place};
use crate::error::{Result, refuse};
use crate::memory::{Memory, Owner, Tensor, can_view};

fn gpu_of(place: Place) -> Result<&'static Gpu> {
    match place.gpu() {
        Some(gpu) => Ok(gpu),
        None => refuse!("device {place} cannot share its memory: only :host and :cuda clients can"),
    }
}

/// The format of a pointer. CUDA's handle does not keep its memory alive, so it must be asked for.
pub fn pointer_format(place: Place, cuda_ipc: bool) -> Result<Format> {
    if !cuda_ipc && !gpu_of(place)?.has_descriptors {
        refuse!(
            "device {place} cannot pass its memory as a descriptor. Copy the tensor to the host, or pass `format: :cuda_ipc` and keep the tensor alive for as long as others use it"
        );
    }
    format_for(place, cuda_ipc.then_some(Format::CudaIpc))
}

/// The format that was asked for, or else the best that the GPU has.
fn format_for(place: Place, asked: Option<Format>) -> Result<Format> {
    let best = if gpu_of(place)?.has_descriptors { Format::Descriptor } else { Format::CudaIpc };
    Ok(asked.unwrap_or(best))
}

pub fn allocate(place: Place, size: usize, format: Option<Format>) -> Result<Arc<Allocation>> {
    Ok(Allocation::new(gpu_of(place)?, size, format_for(place, format)?)?)
}

/// The tensor in an allocation of its own at `place`. It is copied there, unless it is in one.
pub fn dedicated(
    tensor: &Tensor,
    place: Place,
    format: Option<Format>,
) -> Result<(Tensor, Arc<Allocation>)> {
    let (size, format) = (tensor.ty.byte_size(), format_for(place, format)?);
    if let (Some(allocation), Some(address)) =
        (tensor.memory.allocation(), address_on(tensor, gpu_of(place)?)?)
        && allocation.is_made_for(address, size, format)
        && !tensor.memory.is_slot()
    {
        return Ok((tensor.clone(), allocation.clone()));
    }
    let allocation = allocate(place, size, Some(format))?;
    // SAFETY: nobody else has the allocation yet, and it is of the tensor's size.
    unsafe { write(tensor, &allocation, 0) }?;
    Ok((view(&allocation, 0, tensor.ty.clone(), place, ())?, allocation))
}

/// Makes a slot of zeros.
pub fn new_slot(ty: TensorType, place: Place) -> Result<Tensor> {
    if !gpu_of(place)?.has_descriptors {
        refuse!(
            "device {place} cannot pass its memory as a descriptor, so it cannot hold a slot. Make the slot with `client: :host`"
        );
    }
    let allocation = allocate(place, ty.byte_size(), Some(Format::Descriptor))?;
    let gpu = Some(allocation.placement());
    let layout = Layout { gpu, ..Layout::new(Kind::Tensor, [ty], Vec::new()) };
    slot_view(allocation, Segment::create(layout, 0o600)?.into(), place)
}

fn slot_view(allocation: Arc<Allocation>, segment: Arc<Segment>, place: Place) -> Result<Tensor> {
    let [(0, ty)] = &segment.layout.tensors[..] else {
        refuse!("a slot must be one tensor, at the start of its memory")
    };
    if !can_view(ty) {
        refuse!("a slot on a GPU cannot hold {ty}. Use a type of at least 8 bits");
    }
    let address = std::ptr::with_exposed_provenance(allocation.address as usize);
    // SAFETY: a layout is checked against its allocation's size, and the memory holds the allocation.
    let view = unsafe { place.pjrt()?.view(address, ty, ()) }?;
    Ok(Tensor::committed(ty.clone(), place, Memory::device_slot(view, allocation, segment)))
}

/// Where the tensor's data is, if that is on `gpu`. It waits until the data is there.
fn address_on(tensor: &Tensor, gpu: &Gpu) -> Result<Option<Address>> {
    tensor.memory.settle()?;
    match tensor.memory.device_buffer() {
        Some(buffer) if tensor.place.gpu() == Some(gpu) && can_view(&tensor.ty) => {
            Ok(Some(buffer.address()?.expose_provenance() as Address))
        }
        _ => Ok(None),
    }
}

/// Copies a tensor from anywhere into an allocation.
///
/// # Safety
/// The tensor must fit at `offset`, and nothing may be using that range.
pub unsafe fn write(tensor: &Tensor, allocation: &Allocation, offset: usize) -> Result<()> {
    let (stream, target) = (Stream::new(allocation.gpu)?, allocation.address + offset as Address);
    // SAFETY: the caller's promise.
    unsafe {
        match address_on(tensor, allocation.gpu)? {
            Some(source) if source == target => Ok(()),
            Some(source) => Ok(stream.copy(source, target, tensor.ty.byte_size())?),
            None => Ok(stream.write(&tensor.all_bytes()?, target)?),
        }
    }
}

fn view(
    allocation: &Arc<Allocation>,
    offset: usize,
    ty: TensorType,
    place: Place,
    owner: impl Send + 'static,
) -> Result<Tensor> {
    assert!(offset.saturating_add(ty.byte_size()) <= allocation.placement().size);
    let address = allocation.address + offset as Address;
    // SAFETY: the range is within the allocation.
    unsafe { view_or_copy(address, ty, place, Some(allocation.clone()), owner) }
}

/// # Safety
/// The range must be memory of the GPU at `place`, which `allocation` or `owner` keeps.
unsafe fn view_or_copy(
    address: Address,
    ty: TensorType,
    place: Place,
    allocation: Option<Arc<Allocation>>,
    owner: impl Send + 'static,
) -> Result<Tensor> {
    if !can_view(&ty) || !address.is_multiple_of(ALIGNMENT as Address) {
        let mut bytes = Block::new(ty.byte_size())?;
        Stream::new(gpu_of(place)?)?.read(address, &mut bytes)?;
        return Tensor::from_bytes(ty, &bytes, place);
    }
    // SAFETY: the address is aligned, and the caller promises that the memory outlives the view.
    let view = unsafe {
        place.pjrt()?.view(std::ptr::with_exposed_provenance(address as usize), &ty, owner)
    }?;
    Ok(Tensor::committed(ty, place, Memory::device_view(view, allocation)))
}

/// Views on the tensors that a segment describes. Each holds the segment, and so its name.
pub fn open_segment(
    segment: &Arc<Segment>,
    placement: Placement,
    to: Destination,
) -> Result<Vec<Tensor>> {
    if to.place.gpu().is_none() {
        refuse!("the shared data is on a GPU. Open it with a client of `platform: :cuda`");
    }
    let place = to.for_memory_on(Gpu::by_uuid(placement.uuid)?);
    let purpose = match segment.layout.kind {
        Kind::Container => Purpose::Publication,
        _ if segment.is_mutable() => Purpose::Slot,
        _ => Purpose::Pointer,
    };
    let allocation = Allocation::open(placement, gpu_of(place)?, purpose)?;
    if purpose == Purpose::Slot {
        return Ok(vec![slot_view(allocation, segment.clone(), place)?]);
    }
    let each = segment.layout.tensors.iter();
    each.map(|(offset, ty)| view(&allocation, *offset, ty.clone(), place, segment.clone()))
        .collect()
}

/// # Safety
/// The handle's maker must not free the memory while the tensor lives.
pub unsafe fn open_handle(handle: CudaHandle, ty: TensorType, to: Destination) -> Result<Tensor> {
    if to.place.gpu().is_none() {
        refuse!(
            "the handle is not a name, so it can only be CUDA's. Import it with a client of `platform: :cuda`"
        );
    }
    let owner = Allocation::owner(handle)?;
    let placement = Placement { uuid: owner.uuid, size: ty.byte_size(), key: Key::Cuda(handle) };
    let place = to.for_memory_on(owner);
    view(&Allocation::open(placement, gpu_of(place)?, Purpose::Pointer)?, 0, ty, place, ())
}

/// A view on another library's memory, or a copy if it is misaligned.
///
/// # Safety
/// If the range is allocated now, it must stay so until `keeper` is dropped.
pub unsafe fn open_address(
    address: Address,
    ty: TensorType,
    to: Destination,
    keeper: Owner,
) -> Result<Tensor> {
    let owner = Gpu::holding(address, ty.byte_size())?;
    let place = to.for_memory_on(owner);
    let user = gpu_of(place)?;
    if user != owner {
        refuse!("the address is on {owner}, but device {place} is {user}");
    }
    // SAFETY: the range was checked, and the rest is the caller's promise.
    unsafe { view_or_copy(address, ty, place, None, keeper) }.inspect(|tensor| {
        if tensor.is_device_view() {
            tensor.memory.mark_lent();
        }
    })
}

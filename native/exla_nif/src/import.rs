//! Tensors made from pointers.

use exla_graph::TensorType;
use exla_ipc::Segment;
use exla_kernels::ALIGNMENT;

use crate::client::Place;
use crate::error::{Result, refuse};
use crate::export::{Export, Flavor};
use crate::memory::{Memory, Storage};
use crate::schedule::Kept;
use crate::tensor::Tensor;

/// A view on the memory behind one of our own local pointers.
pub fn issued(handle: &str, address: usize, ty: TensorType, place: Place) -> Result<Tensor> {
    let export = Export::find(handle)?;
    if export.flavor != (Flavor::Local { address }) {
        refuse!("the pointer's address does not belong to its handle");
    }
    let source = export.tensor()?;
    if source.ty.byte_size() != ty.byte_size() {
        refuse!(
            "the pointer is to {}, {} bytes, but {ty} takes {}",
            source.ty,
            source.ty.byte_size(),
            ty.byte_size()
        );
    }
    if source.place != place && !(source.place.client.is_host() && place.client.is_host()) {
        refuse!(
            "the pointer is to memory of device {:?}:{}",
            source.place.client.config.name,
            source.place.device
        );
    }
    let Storage::Device(buffer) = source.memory.storage() else {
        return Ok(Tensor::committed(ty, place, source.memory));
    };
    // SAFETY: the size is equal, and the view holds the source.
    let view = unsafe { place.pjrt()?.view(buffer.address()?, &ty, source.memory.clone()) }?;
    Ok(Tensor::committed(ty, place, device_view(view)))
}

/// Memory behind a view, which is not ours to count or to donate.
pub fn device_view(view: exla_pjrt::Buffer) -> std::sync::Arc<Memory> {
    let size = view.tensor_type().byte_size();
    // SAFETY: there is no host address.
    unsafe { Memory::new(Storage::Device(view.into()), std::ptr::null(), size, None) }
}

/// A view on another library's memory, or a copy if it is misaligned. Keeping it mapped from here
/// on is up to `owner` and the caller.
pub fn foreign(address: usize, ty: TensorType, place: Place, owner: Kept) -> Result<Tensor> {
    if !place.client.is_host() {
        refuse!("an address on this client's device cannot be checked, so it cannot be imported");
    }
    let size = ty.byte_size();
    if address == 0 || !exla_ipc::is_readable(address, size) {
        refuse!("the {size} bytes at address {address:#x} are not all mapped and readable");
    }
    let start = std::ptr::with_exposed_provenance(address);
    // SAFETY: the range is readable now, and the caller promises that it stays so.
    let memory = unsafe { Memory::new(Storage::Foreign(owner.into()), start, size, None) };
    let tensor = Tensor::committed(ty, place, memory);
    if address.is_multiple_of(ALIGNMENT) { Ok(tensor) } else { tensor.copy_to(place, None) }
}

pub fn shared(name: &str, ty: TensorType, place: Place) -> Result<Tensor> {
    if !place.client.is_host() {
        refuse!(
            "{name:?} names host memory. Import it with `client: :host`, and then copy it to the device"
        );
    }
    let segment = Segment::open_tensor(name, &ty)?;
    Ok(Tensor::committed(ty, place, Memory::shared(segment.into(), 0)))
}

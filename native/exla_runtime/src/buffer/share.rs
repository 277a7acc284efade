//! Putting tensors in shared memory, and making pointers to buffers.

use std::sync::Arc;

use exla_cuda::Format;
use exla_graph::TensorType;
use exla_ipc::Segment;
use exla_ipc::format::{Key, Kind, Layout};

use super::Buffer;
use crate::device::Place;
use crate::error::{Result, refuse};
use crate::memory::{Memory, Tensor, copy_of};
use crate::queues::Reaped;
use crate::sharing::export::{Export, Exports, Flavor, Held};
use crate::sharing::gpu;

/// Copies data into shared memory at `place`. On the host, `mode` has the segment's permissions.
pub fn from_bytes(ty: TensorType, bytes: &[u8], place: Place, mode: u32) -> Result<Tensor> {
    ty.check_size(bytes.len())?;
    if !place.client.has_host_memory() {
        return copy(
            &Tensor::committed(ty, place, Memory::uncharged(copy_of(bytes)?)),
            place,
            mode,
        );
    }
    let layout = Layout::new(Kind::Tensor, [ty.clone()], Vec::new());
    let segment = Segment::create_with(layout, mode, bytes)?;
    Ok(Tensor::committed(ty, place, Memory::shared(segment.into(), 0)))
}

/// The tensor in shared memory at `place`. It is copied unless it is there, and cannot change.
pub fn copy(tensor: &Tensor, place: Place, mode: u32) -> Result<Tensor> {
    match place.client.has_host_memory() {
        _ if tensor.copies_as_view(place) => Ok(tensor.clone()),
        true => from_bytes(tensor.ty.clone(), &tensor.all_bytes()?, place, mode),
        false => gpu::dedicated(tensor, place, None).map(|(tensor, _)| tensor),
    }
}

/// A pointer to the buffer's own memory.
pub fn local(buffer: &Buffer) -> Result<Arc<Export>> {
    let mut tensor = buffer.tensor()?;
    if tensor.memory.encoded().is_some() {
        // Two callers may decode it at once, and must then get the same address.
        tensor.write_out()?;
        tensor.memory = buffer.with_live(|memory, _| {
            if memory.encoded().is_some() {
                *memory = tensor.memory;
            }
            memory.clone()
        })?;
    }
    tensor.write_out()?;
    if !tensor.place.client.has_host_memory() && tensor.memory.bytes().is_some() {
        tensor = tensor.copy_to(tensor.place)?;
        buffer.with_live(|memory, _| *memory = tensor.memory.clone())?;
    }
    tensor.memory.settle()?;
    tensor.memory.mark_lent();
    let address = match tensor.memory.device_buffer() {
        Some(on_device) => {
            // Whoever gets the address may write there, under queued runs that still read it.
            tensor.place.queue().drain();
            on_device.address()?
        }
        None => tensor.memory.host_address(),
    };
    let address = address.expose_provenance();
    buffer.with_live(|_, exports| {
        exports
            .find(Flavor::Local { address })
            .unwrap_or_else(|| exports.add(Export::local(address, tensor)))
    })
}

/// A name for the buffer's data in shared memory. The buffer moves there, unless it already is.
pub fn on_host(buffer: &Buffer, mode: u32) -> Result<Arc<Export>> {
    let (tensor, flavor) = (buffer.tensor()?, Flavor::Shared { mode });
    let own = tensor.whole_segment().filter(|segment| segment.mode == mode);
    if let Some(Ok(name)) = own.map(|segment| segment.link()) {
        return buffer.with_live(|_, exports| {
            exports.add(Export::named(flavor, name, Held::Tensor(tensor)))
        });
    }
    let copy = from_bytes(tensor.ty.clone(), &tensor.all_bytes()?, tensor.place, mode)?;
    let name = copy.memory.segment().expect("it was made shared").link()?;
    adopt(buffer, Export::named(flavor, name, Held::Tensor(copy.clone())), copy)
}

/// Like [`on_host`], with an allocation on the buffer's GPU.
pub fn on_gpu(buffer: &Buffer, format: Format) -> Result<Arc<Export>> {
    let tensor = buffer.tensor()?;
    if let Some(segment) = tensor.memory.slot_segment() {
        if format == Format::CudaIpc {
            refuse!(
                "a slot cannot be shared as `format: :cuda_ipc`. Use DLPack or the Python package"
            );
        }
        let export = Export::named(Flavor::Gpu(format), segment.link()?, Held::Tensor(tensor));
        return buffer.with_live(|_, exports| exports.add(export));
    }
    let (copy, allocation) = gpu::dedicated(&tensor, buffer.place, Some(format))?;
    let (placement, held) = (allocation.placement(), Held::Allocation(Reaped::new(allocation)));
    let export = match placement.key {
        Key::Cuda(handle) => Export::cuda_ipc(handle, held),
        Key::Descriptor(_) => {
            let layout = Layout {
                gpu: Some(placement),
                ..Layout::new(Kind::Tensor, [copy.ty.clone()], Vec::new())
            };
            Export::named(Flavor::Gpu(format), Segment::create(layout, 0o400)?.link()?, held)
        }
    };
    adopt(buffer, export, copy)
}

/// Gives the buffer an export, and moves it to the copy that is exported.
fn adopt(buffer: &Buffer, export: Arc<Export>, copy: Tensor) -> Result<Arc<Export>> {
    buffer.with_live(|memory, exports| {
        let kept = exports.add(export.clone());
        // A tensor that follows someone's writes, or is shared already, must stay where it is.
        if Arc::ptr_eq(&kept, &export) && memory.is_private() && memory.is_immutable() {
            *memory = copy.memory;
        }
        kept
    })
}

/// A pad's or a barrier's segment under a name, which `exports` keeps.
pub fn segment(segment: &Segment, exports: &mut Exports) -> Result<Arc<Export>> {
    let flavor = Flavor::Shared { mode: segment.mode };
    match exports.find(flavor) {
        Some(export) => Ok(export),
        None => Ok(exports.add(Export::named(flavor, segment.link()?, Held::Nothing))),
    }
}

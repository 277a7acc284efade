use std::sync::Arc;
use std::time::Duration;

use exla_graph::TensorType;
use exla_ipc::Segment;
use exla_runtime::buffer::Buffer;
use exla_runtime::buffer::share;
use exla_runtime::device::{Destination, Place};
use exla_runtime::error::{Error, Result, refuse};
use exla_runtime::memory::Tensor;
use exla_runtime::queues::{COMPUTE, RUN};
use exla_runtime::sharing::export::{Export, Flavor};
use exla_runtime::sharing::state::{self, State, Target};
use exla_runtime::sharing::{dlpack, gpu, import};
use rustler::{Binary, Term};

use super::buffers::copy_or_wait;
use crate::reply::{Kept, Reply};
use crate::resource::Handle;
use crate::terms::{Bytes, IntoTerm, Operand, Plain, Typed};

/// Starts the lease, in milliseconds or `None` for ever, and gives `{address, handle}`.
pub fn issue(export: &Arc<Export>, lease: Option<u64>) -> Result<impl IntoTerm + use<>> {
    export.lease(lease.map(Duration::from_millis))?;
    let address = if let Flavor::Local { address } = export.flavor { Some(address) } else { None };
    Ok((Plain(address), Bytes(export.handle.clone())))
}

nifs! {
    fn export_local<'a>(reply: Reply<'a>, buffer: Handle<Buffer>, lease: Option<u64>) {
        let size = buffer.with_live(|memory, _| if memory.bytes().is_some() { 0 } else { usize::MAX })?;
        copy_or_wait(reply, buffer.place.client.has_host_memory().then_some(size), move || issue(&share::local(&buffer)?, lease))
    }

    /// A `mode` of `nil` keeps a slot writable, and makes anything else read-only.
    fn export_shared<'a>(reply: Reply<'a>, buffer: Handle<Buffer>, mode: Option<u32>, cuda_ipc: bool, lease: Option<u64>) {
        let place = buffer.place;
        let format = match (place.client.has_host_memory(), mode) {
            (true, _) if cuda_ipc => refuse!("`format: :cuda_ipc` needs a tensor on a GPU, but this one is on {place}"),
            (true, _) => None,
            (false, Some(_)) => refuse!(":permissions applies only to host memory, but the tensor is on {place}"),
            (false, None) => Some(gpu::pointer_format(place, cuda_ipc)?),
        };
        let (mode, known) = buffer.with_live(|memory, exports| {
            let mode = mode.or(memory.segment().filter(|_| memory.is_slot()).map(|segment| segment.mode)).unwrap_or(0o400);
            (mode, exports.find(format.map_or(Flavor::Shared { mode }, Flavor::Gpu)))
        })?;
        match (known, format) {
            (Some(export), _) => reply.now(0, issue(&export, lease)?),
            (None, Some(format)) => reply.later(&RUN, move || issue(&share::on_gpu(&buffer, format)?, lease)),
            (None, None) => reply.later(&COMPUTE, move || issue(&share::on_host(&buffer, mode)?, lease)),
        }
    }

    /// Says whether the pointer was still valid.
    fn export_release<'a>(handle: Binary<'a>) {
        match Export::find(&handle) {
            Err(Error::StalePointer) => Plain(false),
            found => Plain(found.map(|export| export.release()).map(|()| true)?),
        }
    }

    fn import_issued<'a>(reply: Reply<'a>, handle: Binary<'a>, address: usize, ty: TensorType, to: Destination) {
        if to.place.client.has_host_memory() {
            reply.now(0, import::issued(&handle, address, ty, to)?)
        } else {
            let handle = handle.to_vec();
            reply.later(&RUN, move || import::issued(&handle, address, ty, to))
        }
    }

    fn import_foreign<'a>(reply: Reply<'a>, address: usize, ty: TensorType, to: Destination, owner: Term<'a>) {
        let (owner, work) = (Box::new(Kept::new(owner)), to.place.client.has_host_memory().then(|| ty.byte_size()));
        // SAFETY: the manual makes it the duty of whoever imports another library's memory.
        copy_or_wait(reply, work, move || unsafe { import::foreign(address, ty, to, owner) })
    }

    fn import_shared<'a>(reply: Reply<'a>, handle: Binary<'a>, ty: TensorType, to: Destination) {
        // Ours are opened in constant time. Another program's may have holes to fill first.
        let ours = matches!(exla_ipc::Handle::parse(&handle)?, exla_ipc::Handle::Name(name) if Segment::is_ours(name));
        let (handle, work) = (handle.to_vec(), if ours { 0 } else { ty.byte_size() });
        // SAFETY: we never shorten a segment. The manual makes the rest the duty of the pointer's maker.
        let import = move || unsafe { import::shared(&handle, ty, to) };
        if to.place.client.has_host_memory() { reply.copying(work, import) } else { reply.later(&RUN, import) }
    }

    fn dlpack_export<'a>(reply: Reply<'a>, tensor: Operand<'a>, stream: Option<i64>, host: Place) {
        let tensor = tensor.tensor(host)?;
        let size = tensor.memory.bytes().map(|_| 0);
        copy_or_wait(reply, size, move || dlpack::export(tensor, stream.map(|stream| stream as isize)).map(Plain))
    }

    /// It is never done on a scheduler, since a producer's deleter may wait for a lock of its own.
    fn dlpack_import<'a>(reply: Reply<'a>, address: usize, host: Place, gpus: Destination, stream: Option<i64>) {
        // SAFETY: the manual makes a valid address the caller's duty.
        reply.later(&RUN, move || unsafe { dlpack::import(address, host, gpus, stream.map(|stream| stream as isize)) }.map(Typed))
    }

    fn dlpack_stream<'a>(reply: Reply<'a>, place: Place) {
        reply.later(&RUN, move || dlpack::stream(place).map(Plain))
    }

    fn slot_new<'a>(reply: Reply<'a>, ty: TensorType, place: Place, mode: u32) {
        let pool = if place.client.has_host_memory() { &COMPUTE } else { &RUN };
        reply.later(pool, move || state::new_slot(ty, place, mode))
    }

    fn slot_write<'a>(reply: Reply<'a>, slot: Tensor, value: Operand<'a>) {
        let value = value.tensor(slot.place)?;
        let size = slot.memory.bytes().and(value.memory.bytes()).map(<[u8]>::len);
        copy_or_wait(reply, size, move || state::write_slot(&slot, &value))
    }

    fn slot_handle<'a>(slot: Tensor) {
        let place = slot.place;
        State::handle(Target::Slot(slot), place)?
    }
}

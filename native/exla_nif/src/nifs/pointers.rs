use std::sync::Arc;
use std::time::Duration;

use exla_graph::TensorType;
use exla_ipc::Segment;
use exla_ipc::format::{Kind, Layout};
use rustler::{Binary, LocalPid, ResourceArc, Term};

use crate::buffer::Buffer;
use crate::client::Place;
use crate::error::{Error, Result, refuse};
use crate::export::{self, Export, Flavor};
use crate::import;
use crate::memory::Memory;
use crate::publication::{self, Publication};
use crate::resource::Handle;
use crate::schedule::{COMPUTE, Kept, Reply};
use crate::state::{self, State, Target};
use crate::tensor::Tensor;
use crate::terms::{Bytes, IntoTerm, Operand, Plain, Typed};

/// Starts the lease, in milliseconds or `None` for ever, and gives `{address, handle}`.
pub fn issue(export: &Arc<Export>, lease: Option<u64>) -> Result<impl IntoTerm + use<>> {
    export.lease(lease.map(Duration::from_millis))?;
    let address = if let Flavor::Local { address } = export.flavor { Some(address) } else { None };
    Ok(Plain((address, export.handle.clone())))
}

fn opened(segment: Segment, place: Place) -> Result<impl IntoTerm> {
    let (structure, tensors) = publication::tensors_of(segment, place)?;
    Ok((Bytes(structure), tensors.into_iter().map(Typed).collect::<Vec<_>>()))
}

nifs! {
    fn export_local<'a>(reply: Reply<'a>, buffer: Handle<Buffer>, lease: Option<u64>) {
        reply.copying(if buffer.place.client.is_host() { 0 } else { usize::MAX }, move || issue(&export::local(&buffer)?, lease))
    }

    /// A `mode` of `nil` keeps a slot writable, and makes anything else read-only.
    fn export_shared<'a>(reply: Reply<'a>, buffer: Handle<Buffer>, mode: Option<u32>, lease: Option<u64>) {
        let (mode, known) = buffer.with_live(|memory, exports| {
            let mode = mode.or(memory.segment().filter(|_| memory.is_slot()).map(|segment| segment.mode)).unwrap_or(0o400);
            (mode, exports.find(Flavor::Shared { mode }))
        })?;
        match known {
            Some(export) => reply.now(0, issue(&export, lease)?),
            None => reply.later(&COMPUTE, move || issue(&export::shared(&buffer, mode)?, lease)),
        }
    }

    /// Says whether the pointer was still valid.
    fn export_release<'a>(handle: String) {
        match Export::find(&handle) {
            Err(Error::StalePointer) => Plain(false),
            found => Plain(found.map(|export| export.release()).map(|()| true)?),
        }
    }

    fn import_issued<'a>(handle: String, address: usize, ty: TensorType, place: Place) {
        import::issued(&handle, address, ty, place)?
    }

    fn import_foreign<'a>(reply: Reply<'a>, address: usize, ty: TensorType, place: Place, owner: Term<'a>) {
        let owner = Kept::new(owner);
        reply.copying(ty.byte_size(), move || import::foreign(address, ty, place, owner))
    }

    fn import_shared<'a>(reply: Reply<'a>, name: String, ty: TensorType, place: Place) {
        // Ours are opened in constant time. Another program's may have holes to fill first.
        let work = if Segment::is_ours(&name) { 0 } else { ty.byte_size() };
        reply.copying(work, move || import::shared(&name, ty, place))
    }

    fn slot_new<'a>(reply: Reply<'a>, ty: TensorType, place: Place, mode: u32) {
        if !place.client.is_host() {
            refuse!("slots live in host memory, so they need a host client");
        }
        reply.later(&COMPUTE, move || {
            let segment = Segment::create(Layout::new(Kind::Tensor, [ty.clone()], Vec::new()), mode)?;
            Ok(Tensor::committed(ty, place, Memory::shared(segment.into(), 0)))
        })
    }

    fn slot_write<'a>(reply: Reply<'a>, slot: Tensor, value: Operand<'a>) {
        let value = value.tensor(slot.place)?;
        let size = value.memory.bytes().map_or(usize::MAX, <[u8]>::len);
        reply.copying(size, move || state::write_slot(&slot, &value.ty, &value.all_bytes()?))
    }

    fn slot_handle<'a>(slot: Tensor) {
        let place = slot.place;
        State::handle(Target::Slot(slot), place)?
    }

    fn container_create<'a>(reply: Reply<'a>, types: Vec<TensorType>, structure: Binary<'a>, mode: u32) {
        let structure = structure.to_vec();
        reply.later(&COMPUTE, move || Publication::create(types, structure, mode).map(|new| Plain(ResourceArc::new(new))))
    }

    fn container_write<'a>(reply: Reply<'a>, container: ResourceArc<Publication>, index: usize, tensor: Operand<'a>, host: Place) {
        let tensor = tensor.tensor(host)?;
        reply.later(&COMPUTE, move || container.write(index, &tensor))
    }

    fn container_seal<'a>(reply: Reply<'a>, container: ResourceArc<Publication>, alias: Option<Binary<'a>>, owner: LocalPid) {
        let alias = alias.map(|alias| alias.to_vec());
        reply.later(&COMPUTE, move || Publication::seal(&container, alias.as_deref(), owner).map(Plain))
    }

    fn container_release<'a>(reply: Reply<'a>, handle: String) {
        reply.later(&COMPUTE, move || Ok(Plain(Publication::release(&handle))))
    }

    /// Gives `{structure, tensors}`.
    fn container_open<'a>(reply: Reply<'a>, handle: String, place: Place) {
        reply.later(&COMPUTE, move || opened(Segment::open(&handle, Kind::Container)?, place))
    }

    fn container_open_named<'a>(reply: Reply<'a>, alias: Binary<'a>, place: Place) {
        let alias = alias.to_vec();
        reply.later(&COMPUTE, move || opened(Segment::open_named(&alias)?, place))
    }
}

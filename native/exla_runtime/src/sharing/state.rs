//! Mutable things that compiled programs work on: signal pads and slots.
//!
//! A program gets a scalar tensor with an id, so other state of the same shape needs no new
//! compilation. A made-up id finds nothing.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Weak};

use exla_cuda::{Allocation, Stream};
use exla_graph::{ElementType, TensorType};
use exla_ipc::format::{Kind, Layout};
use exla_ipc::{Pad, Segment};
use parking_lot::Mutex;

use super::gpu;
use crate::device::Place;
use crate::error::{Error, Result, refuse};
use crate::memory::{Memory, Storage, Tensor, copy_of};

pub enum Target {
    Pads(Vec<Pad>),
    Slot(Tensor),
}

pub struct State {
    pub id: u64,
    pub target: Target,
}

static STATES: LazyLock<Mutex<HashMap<u64, Weak<State>>>> = LazyLock::new(Mutex::default);

impl State {
    /// Makes the tensor that stands for `target`, and keeps it alive.
    pub fn handle(target: Target, place: Place) -> Result<Tensor> {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        // An id that strays to another node must not mean something there.
        let base = exla_ipc::process_id();
        let state =
            Arc::new(Self { id: base.wrapping_add(NEXT.fetch_add(1, Ordering::Relaxed)), target });
        STATES.lock().insert(state.id, Arc::downgrade(&state));
        let block = copy_of(&state.id.to_ne_bytes())?;
        let address = block.as_ptr();
        // SAFETY: the storage holds the block.
        let memory =
            unsafe { Memory::new(Storage::Handle(Box::new((block, state))), address, 8, None) };
        Ok(Tensor { ty: TensorType::scalar(ElementType::U64), place, committed: false, memory })
    }

    /// What a tensor from [`Self::handle`] stands for.
    pub fn of(tensor: &Tensor) -> Option<Arc<Self>> {
        let Storage::Handle(_) = tensor.memory.storage() else { return None };
        Self::find(u64::from_ne_bytes(tensor.memory.bytes()?.try_into().ok()?))
    }

    /// The memory of a slot on a GPU.
    pub fn allocation(&self) -> Option<&Arc<Allocation>> {
        if let Target::Slot(slot) = &self.target { slot.memory.allocation() } else { None }
    }

    pub fn find(id: u64) -> Option<Arc<Self>> {
        let found = STATES.lock().get(&id).cloned();
        found?.upgrade()
    }
}

impl Drop for State {
    fn drop(&mut self) {
        STATES.lock().remove(&self.id);
    }
}

/// Makes a slot of zeros. `mode` has its permissions.
pub fn new_slot(ty: TensorType, place: Place, mode: u32) -> Result<Tensor> {
    if !place.client.has_host_memory() {
        if mode != 0o600 {
            refuse!(":permissions applies only to host memory, but the slot is on {place}");
        }
        return gpu::new_slot(ty, place);
    }
    let segment = Segment::create(Layout::new(Kind::Tensor, [ty.clone()], Vec::new()), mode)?;
    Ok(Tensor::committed(ty, place, Memory::shared(segment.into(), 0)))
}

/// Checks that `slot` is shared memory that this process may write a value of type `ty` to.
pub fn check_slot(slot: &Tensor, ty: &TensorType) -> Result<()> {
    if !slot.memory.is_slot() {
        refuse!("the tensor is not a writable slot. Make one with EXLA.Shared.slot/2");
    }
    (slot.ty == *ty)
        .then_some(())
        .ok_or_else(|| Error::wrong_type("the slot's value", &slot.ty, ty))
}

/// Copies a tensor from anywhere into a slot. Within a GPU, it stays off the host.
pub fn write_slot(slot: &Tensor, value: &Tensor) -> Result<()> {
    check_slot(slot, &value.ty)?;
    match slot.memory.allocation() {
        // SAFETY: the slot is writable and of this size. Ordering its users is the caller's job.
        Some(allocation) => unsafe { gpu::write(value, allocation, 0) },
        None => write_slot_bytes(slot, &value.ty, &value.all_bytes()?),
    }
}

pub fn write_slot_bytes(slot: &Tensor, ty: &TensorType, bytes: &[u8]) -> Result<()> {
    check_slot(slot, ty)?;
    assert_eq!(bytes.len(), ty.byte_size());
    if let Some(allocation) = slot.memory.allocation() {
        // SAFETY: as in `write_slot`.
        unsafe { Stream::new(allocation.gpu)?.write(bytes, allocation.address) }?;
    } else if bytes.as_ptr() != slot.memory.host_address() {
        // SAFETY: the mapping is writable and of this size.
        unsafe { exla_kernels::copy_to_shared(bytes, slot.memory.host_address()) }?;
    }
    Ok(())
}

/// The row-major position of `index` in a pad.
pub fn slot_of(pad: &Pad, index: &[i64]) -> Result<usize> {
    let dims = pad.slots().dims();
    let Some(slot) = pad.position(index) else {
        refuse!("index {index:?} is out of range for a signal pad of shape {dims:?}");
    };
    Ok(slot)
}

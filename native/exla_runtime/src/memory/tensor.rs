//! A typed hold on memory, which stays valid whatever happens to the buffer that it came from.

use std::sync::Arc;

use exla_graph::{TensorType, packing};
use exla_ipc::Segment;
use exla_ipc::format::Kind;
use exla_kernels::{Block, Input, copy_bytes};

use super::encoded::Encoded;
use super::storage::Memory;
use crate::device::Place;
use crate::error::{Result, refuse};

#[derive(Clone)]
pub struct Tensor {
    pub ty: TensorType,
    pub place: Place,
    /// A literal is not committed. It stays in host memory and follows the other operands.
    pub committed: bool,
    pub memory: Arc<Memory>,
}

/// Host data: borrowed, or else fetched from a device or decoded.
pub enum HostBytes<'a> {
    Borrowed(&'a [u8]),
    Fetched(Block),
}

impl std::ops::Deref for HostBytes<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Borrowed(bytes) => bytes,
            Self::Fetched(block) => block,
        }
    }
}

impl HostBytes<'_> {
    pub fn into_block(self) -> Result<Block> {
        match self {
            Self::Borrowed(bytes) => copy_of(bytes),
            Self::Fetched(block) => Ok(block),
        }
    }
}

/// Goes before allocations that would abort if they failed.
pub fn require_headroom(bytes: usize) -> Result<()> {
    Ok(exla_kernels::has_headroom(bytes)
        .then_some(())
        .ok_or(exla_kernels::Error::OutOfMemory(bytes))?)
}

pub fn copy_of(bytes: &[u8]) -> Result<Block> {
    let mut block = Block::new(bytes.len())?;
    copy_bytes(bytes, &mut block);
    Ok(block)
}

impl Tensor {
    /// A literal from data as Erlang lays it out.
    pub fn literal(ty: TensorType, bytes: &[u8], place: Place) -> Result<Self> {
        ty.check_size(bytes.len())?;
        let mut block = copy_of(bytes)?;
        if ty.element().is_packed() {
            packing::flip_order(ty.element(), &mut block);
        }
        Ok(Self { ty, place, committed: false, memory: Memory::heap(block, place) })
    }

    pub fn committed(ty: TensorType, place: Place, memory: Arc<Memory>) -> Self {
        Self { ty, place, committed: true, memory }
    }

    /// Copies data to `place`.
    pub fn from_bytes(ty: TensorType, bytes: &[u8], place: Place) -> Result<Self> {
        ty.check_size(bytes.len())?;
        let memory = match place.client.has_host_memory() {
            true => Memory::heap(copy_of(bytes)?, place),
            false => Memory::plugin(place.pjrt()?.buffer_from_bytes(bytes, &ty)?, place)?,
        };
        Ok(Self::committed(ty, place, memory))
    }

    /// Like [`Self::from_bytes`], with no copy on the host.
    pub fn from_block(ty: TensorType, block: Block, place: Place) -> Result<Self> {
        ty.check_size(block.len())?;
        match place.client.has_host_memory() {
            true => Ok(Self::committed(ty, place, Memory::heap(block, place))),
            false => Self::from_bytes(ty, &block, place),
        }
    }

    /// The tensor for a kernel, unless it is on a device.
    #[inline]
    pub fn input(&self) -> Option<Input<'_>> {
        Some(Input { ty: &self.ty, bytes: self.memory.bytes()? })
    }

    /// Moves it to the whole of its memory, if that is repeated or encoded. It may take long.
    #[inline]
    pub fn write_out(&mut self) -> Result<()> {
        if let Some(whole) = self.memory.write_out()? {
            self.memory = whole.clone();
        } else if self.memory.encoded().is_some() {
            *self = Self::from_block(self.ty.clone(), self.all_bytes()?.into_block()?, self.place)?;
        }
        Ok(())
    }

    pub fn host_bytes(&self, range: std::ops::Range<usize>) -> Result<HostBytes<'_>> {
        if let Some(encoded) = self.memory.encoded() {
            let start = encoded.decode(range.end)?;
            let is_exact = range.len() == start.len();
            return Ok(HostBytes::Fetched(if is_exact { start } else { copy_of(&start[range])? }));
        }
        let Some(buffer) = self.memory.device_buffer() else {
            let memory = self.memory.write_out()?.unwrap_or(&self.memory);
            return Ok(HostBytes::Borrowed(&memory.bytes().expect("it is host memory")[range]));
        };
        self.memory.settle()?;
        let mut block = Block::new(range.len())?;
        buffer.copy_to_bytes(range.start, &mut block)?;
        Ok(HostBytes::Fetched(block))
    }

    pub fn all_bytes(&self) -> Result<HostBytes<'_>> {
        self.host_bytes(0..self.ty.byte_size())
    }

    /// The type that the data has to its device, from before any reshape or bitcast.
    #[inline]
    pub fn stored_type(&self) -> &TensorType {
        self.memory.device_buffer().map_or(&self.ty, exla_pjrt::Buffer::tensor_type)
    }

    /// Whether it is in an accelerator's memory that the plugin does not know to keep for a run.
    pub fn is_device_view(&self) -> bool {
        let own = self.memory.is_private() && *self.stored_type() == self.ty;
        self.memory.device_buffer().is_some() && !own
    }

    /// Its segment, if others who open that get exactly this tensor.
    pub fn whole_segment(&self) -> Option<&Arc<Segment>> {
        self.memory.segment().or_else(|| self.memory.slot_segment()).filter(|segment| {
            segment.layout.kind == Kind::Tensor && segment.layout.tensors[0].1 == self.ty
        })
    }

    /// The tensor, or a copy if it is in host memory that is not aligned for its element type.
    pub fn aligned(self) -> Result<Self> {
        let width = self.ty.element().bits().div_ceil(8);
        if self.memory.host_address().addr().is_multiple_of(width) {
            Ok(self)
        } else {
            Self::from_bytes(self.ty.clone(), &self.all_bytes()?, self.place)
        }
    }

    /// Whether a copy to `place` may share the memory.
    pub fn copies_as_view(&self, place: Place) -> bool {
        let shared = self.memory.segment().is_some() || self.memory.allocation().is_some();
        self.place == place && shared && self.memory.is_immutable()
    }

    /// Quantized blocks stay blocks.
    pub fn copy_to(&self, place: Place) -> Result<Self> {
        if let Some(Encoded { stored, encoding }) = self.memory.encoded()
            && (encoding.format().is_some() || stored.copies_as_view(place))
        {
            return Ok(stored.copy_to(place)?.decoded_by(encoding.clone()));
        }
        match self.memory.device_buffer() {
            _ if self.copies_as_view(place) => Ok(self.clone()),
            Some(buffer) if !place.client.has_host_memory() => {
                self.memory.settle()?;
                let copy = buffer.copy_to(&place.pjrt()?)?;
                // The source may change as soon as this returns, so the copy must have been made.
                if !self.memory.is_immutable() {
                    copy.address()?;
                }
                Ok(Self::committed(self.ty.clone(), place, Memory::plugin(copy, place)?))
            }
            _ => Self::from_bytes(self.ty.clone(), &self.all_bytes()?, place),
        }
    }

    /// Refuses to be used on `place` if that takes a transfer which its client does not allow.
    #[inline]
    pub fn check_usable_on(&self, place: Place) -> Result<()> {
        if self.committed && self.place != place && !self.place.client.config.automatic_transfers {
            let from = self.place;
            refuse!(
                "a tensor on device {from} is needed on {place}. Move it with Nx.backend_transfer/2, \
                 or give its client `automatic_transfers: true`"
            );
        }
        Ok(())
    }
}

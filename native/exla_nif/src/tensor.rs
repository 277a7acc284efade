//! A typed hold on memory, which stays valid whatever happens to the buffer that it came from.

use std::sync::Arc;

use exla_graph::{TensorType, packing};
use exla_ipc::Segment;
use exla_ipc::format::{Kind, Layout};
use exla_kernels::{Block, Input, copy_bytes};

use crate::client::Place;
use crate::error::{Result, refuse};
use crate::gpu;
use crate::memory::{Memory, Storage};

#[derive(Clone)]
pub struct Tensor {
    pub ty: TensorType,
    pub place: Place,
    /// A literal is not committed. It stays in host memory and follows the other operands.
    pub committed: bool,
    pub memory: Arc<Memory>,
}

/// Host data, borrowed or fetched from a device.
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

pub fn copy_of(bytes: &[u8]) -> Result<Block> {
    let mut block = Block::new(bytes.len())?;
    copy_bytes(bytes, &mut block);
    Ok(block)
}

pub fn check_size(ty: &TensorType, actual: usize) -> Result<()> {
    (actual == ty.byte_size())
        .then_some(())
        .ok_or_else(|| exla_graph::Error::ByteSize { ty: ty.clone(), actual }.into())
}

impl Tensor {
    /// A literal from data as Erlang lays it out.
    pub fn literal(ty: TensorType, bytes: &[u8], place: Place) -> Result<Self> {
        check_size(&ty, bytes.len())?;
        let mut block = copy_of(bytes)?;
        if ty.element().is_packed() {
            packing::flip_order(ty.element(), &mut block);
        }
        Ok(Self { ty, place, committed: false, memory: Memory::heap(block, place) })
    }

    pub fn committed(ty: TensorType, place: Place, memory: Arc<Memory>) -> Self {
        Self { ty, place, committed: true, memory }
    }

    /// Copies data to `place`, into shared memory of the given mode if there is one.
    pub fn from_bytes(
        ty: TensorType,
        bytes: &[u8],
        place: Place,
        shared: Option<u32>,
    ) -> Result<Self> {
        check_size(&ty, bytes.len())?;
        let memory = match shared {
            Some(_) if !place.client.is_host() => {
                let source = Self::committed(ty, place, Memory::uncharged(copy_of(bytes)?));
                return gpu::dedicated(&source, place, None).map(|(tensor, _)| tensor);
            }
            Some(mode) => {
                let layout = Layout::new(Kind::Tensor, [ty.clone()], Vec::new());
                Memory::shared(Segment::create_with(layout, mode, bytes)?.into(), 0)
            }
            None if place.client.is_host() => Memory::heap(copy_of(bytes)?, place),
            None => Memory::plugin(place.pjrt()?.buffer_from_bytes(bytes, &ty)?, place)?,
        };
        Ok(Self::committed(ty, place, memory))
    }

    /// The tensor for a kernel, unless it is on a device.
    #[inline]
    pub fn input(&self) -> Option<Input<'_>> {
        Some(Input { ty: &self.ty, bytes: self.memory.bytes()? })
    }

    pub fn host_bytes(&self, range: std::ops::Range<usize>) -> Result<HostBytes<'_>> {
        let Storage::Device(buffer, _) = self.memory.storage() else {
            return Ok(HostBytes::Borrowed(
                &self.memory.bytes().expect("it is host memory")[range],
            ));
        };
        let mut block = Block::new(range.len())?;
        buffer.copy_to_bytes(range.start, &mut block)?;
        Ok(HostBytes::Fetched(block))
    }

    pub fn all_bytes(&self) -> Result<HostBytes<'_>> {
        self.host_bytes(0..self.ty.byte_size())
    }

    /// Whether a copy to `place` may share the memory.
    pub fn copies_as_view(&self, place: Place) -> bool {
        let shared = self.memory.segment().is_some() || self.memory.allocation().is_some();
        self.place == place && shared && self.memory.is_immutable()
    }

    pub fn copy_to(&self, place: Place, shared: Option<u32>) -> Result<Self> {
        match self.memory.storage() {
            _ if self.copies_as_view(place) => Ok(self.clone()),
            _ if !place.client.is_host() && shared.is_some() => {
                gpu::dedicated(self, place, None).map(|(tensor, _)| tensor)
            }
            Storage::Device(buffer, _) if !place.client.is_host() => Ok(Self::committed(
                self.ty.clone(),
                place,
                Memory::plugin(buffer.copy_to(&place.pjrt()?)?, place)?,
            )),
            _ => Self::from_bytes(self.ty.clone(), &self.all_bytes()?, place, shared),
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

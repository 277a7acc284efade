//! Memory that only an accelerator can address.

use std::sync::{Arc, LazyLock};

use exla_cuda::Allocation;
use exla_graph::{ElementType, TensorType};
use exla_ipc::Segment;
use exla_pjrt::{Buffer, Device};
use parking_lot::Mutex;
use quick_cache::sync::Cache;

use super::outcome::Dependencies;
use crate::error::Result;

const CACHED_SCALARS: usize = 1024;

pub struct OnDevice {
    /// The latest view under another type. It is dropped before the buffer.
    retyped: Mutex<Option<Arc<Buffer>>>,
    /// A reshaped or bitcast tensor shares this, and so may have another type.
    pub buffer: Arc<Buffer>,
    /// The shared allocation that the buffer is a view on.
    pub allocation: Option<Arc<Allocation>>,
    /// If that allocation is a slot, the segment that describes it to other processes.
    pub slot: Option<Arc<Segment>>,
    pub dependencies: Dependencies,
}

/// PJRT takes a view to have a byte for each sub-byte integer.
pub fn can_view(ty: &TensorType) -> bool {
    !ty.element().is_packed() && ty.count() > 0
}

impl OnDevice {
    pub fn new(buffer: Buffer, allocation: Option<Arc<Allocation>>) -> Box<Self> {
        let (retyped, slot, dependencies) = Default::default();
        Box::new(Self { retyped, buffer: buffer.into(), allocation, slot, dependencies })
    }

    /// The data as a buffer of type `ty`. The caller must hold `self` while that is in use.
    ///
    /// PJRT does not know what a view depends on, so making one waits until the data is there.
    pub fn typed(&self, ty: &TensorType) -> Result<Arc<Buffer>> {
        let stored = self.buffer.tensor_type();
        if stored == ty {
            return Ok(self.buffer.clone());
        }
        if let Some(view) = self.retyped.lock().as_ref().filter(|view| view.tensor_type() == ty) {
            return Ok(view.clone());
        }
        assert!(can_view(ty) && ty.byte_size() == stored.byte_size());
        // SAFETY: the size is equal, and the caller holds the memory while the view is used.
        let view = Arc::new(unsafe { self.buffer.device().view(self.buffer.address()?, ty, ()) }?);
        *self.retyped.lock() = Some(view.clone());
        Ok(view)
    }
}

/// Host data as a buffer of an accelerator, which must not be donated. Programs mostly meet the same
/// few scalars, so those are uploaded once.
pub fn upload(bytes: &[u8], ty: &TensorType, device: &Device) -> Result<Arc<Buffer>> {
    type Key = (Device, ElementType, [u8; 16]);
    static SCALARS: LazyLock<Cache<Key, Arc<Buffer>>> =
        LazyLock::new(|| Cache::new(CACHED_SCALARS));

    let copy = |bytes: &[u8]| Ok(device.buffer_from_bytes(bytes, ty)?.into());
    if ty.rank() > 0 {
        return copy(bytes);
    }
    // The bytes are read once, since those of a slot may change meanwhile.
    let mut value = [0; 16];
    value[..bytes.len()].copy_from_slice(bytes);
    SCALARS
        .get_or_insert_with(&(device.clone(), ty.element(), value), || copy(&value[..bytes.len()]))
}

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Weak};

use exla_ipc::format::{CudaHandle, Key, Placement, Ticket};
use exla_ipc::handover;
use parking_lot::Mutex;

use crate::ipc_memory::IpcMemory;
use crate::virtual_memory::VirtualMemory;
use crate::{Address, Error, Gpu, Result, Stream};

/// How memory is to pass between processes.
#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Descriptor,
    CudaIpc,
}

/// Why another process's memory is opened.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// It is writable, and only its maker offers it.
    Pointer,
    /// It is read-only, and whoever has it offers it, so it outlasts its maker.
    Publication,
    /// Like a publication, but writable.
    Slot,
    /// It is read-only, and only its maker offers it.
    Collective,
}

/// GPU memory that is allocated for sharing, and holds nothing else.
pub struct Allocation {
    pub gpu: &'static Gpu,
    pub address: Address,
    size: usize,
    pub key: Key,
    origin: Origin,
    memory: Memory,
    /// The ordinals of the other GPUs that have been given access.
    peers: Mutex<Vec<i32>>,
}

enum Origin {
    /// This process made it, for this many bytes.
    Own(usize),
    /// It is another's. If this process offers it in turn, here is the descriptor that it came as.
    Imported(Option<OwnedFd>),
}

enum Memory {
    Virtual(VirtualMemory),
    Ipc(IpcMemory),
}

/// What this process has made or offers.
static KNOWN: LazyLock<Mutex<HashMap<Key, Weak<Allocation>>>> = LazyLock::new(Mutex::default);
static TOTAL: AtomicUsize = AtomicUsize::new(0);

impl Allocation {
    /// Allocates `size` bytes of zeros.
    pub fn new(gpu: &'static Gpu, size: usize, format: Format) -> Result<Arc<Self>> {
        let (key, memory) = match format {
            Format::Descriptor => {
                handover::serve(Self::descriptor_of)?;
                (
                    Key::Descriptor(handover::new_ticket()),
                    Memory::Virtual(VirtualMemory::new(gpu, size)?),
                )
            }
            Format::CudaIpc => {
                let memory = IpcMemory::new(gpu, size)?;
                (Key::Cuda(memory.handle), Memory::Ipc(memory))
            }
        };
        let allocation = Self::wrap(key, Origin::Own(size), memory);
        // SAFETY: the memory is new. It is cleared, since it may hold what this process freed.
        unsafe { Stream::new(gpu)?.clear(allocation.address, allocation.size) }?;
        Ok(allocation)
    }

    fn wrap(key: Key, origin: Origin, memory: Memory) -> Arc<Self> {
        let (gpu, address, size) = match &memory {
            Memory::Virtual(memory) => (memory.gpu, memory.address, memory.size),
            Memory::Ipc(memory) => (memory.gpu, memory.address, memory.size),
        };
        TOTAL.fetch_add(size, Relaxed);
        let allocation =
            Arc::new(Self { gpu, address, size, key, origin, memory, peers: Mutex::default() });
        if matches!(allocation.origin, Origin::Imported(None)) {
            return allocation;
        }
        // If two threads have opened it at once, both get the first's, and the second's is dropped.
        let mut known = KNOWN.lock();
        let first = known.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| allocation.clone());
        known.insert(key, Arc::downgrade(&first));
        drop(known);
        first
    }

    /// The allocation, if this process has made it or offers it.
    pub fn find(key: Key) -> Option<Arc<Self>> {
        KNOWN.lock().get(&key)?.upgrade()
    }

    /// Which GPU the memory behind a handle is on.
    pub fn owner(handle: CudaHandle) -> Result<&'static Gpu> {
        Self::find(Key::Cuda(handle)).map_or_else(|| IpcMemory::owner(handle), |own| Ok(own.gpu))
    }

    /// Makes at least `placement.size` bytes usable from `user`.
    pub fn open(placement: Placement, user: &'static Gpu, purpose: Purpose) -> Result<Arc<Self>> {
        let is_offered = matches!(purpose, Purpose::Publication | Purpose::Slot);
        let is_read_only = matches!(purpose, Purpose::Publication | Purpose::Collective);
        let (Placement { key, size, .. }, owner) = (placement, Gpu::by_uuid(placement.uuid)?);
        user.check_reaches(owner)?;
        let allocation = match (Self::find(key), key) {
            (Some(known), _) => known,
            (None, Key::Cuda(handle)) => {
                Self::wrap(key, Origin::Imported(None), Memory::Ipc(IpcMemory::open(handle, user)?))
            }
            (None, Key::Descriptor(ticket)) => {
                let descriptor = handover::fetch(ticket, is_offered)?.ok_or(Error::Gone)?;
                let memory = VirtualMemory::import(owner, descriptor.as_fd(), size, is_read_only)?;
                is_offered.then(|| handover::serve(Self::descriptor_of)).transpose()?;
                Self::wrap(
                    key,
                    Origin::Imported(is_offered.then_some(descriptor)),
                    Memory::Virtual(memory),
                )
            }
        };
        if allocation.size < size {
            return Err(Error::Short { needed: size, actual: allocation.size });
        }
        allocation.allow(user).map(|()| allocation)
    }

    /// Lets a GPU use the memory, by peer access if it is on another.
    pub fn allow(&self, user: &Gpu) -> Result<()> {
        if self.is_allowed(user) {
            return Ok(());
        }
        user.check_reaches(self.gpu)?;
        match (&self.memory, &self.origin) {
            (Memory::Virtual(memory), _) => memory.allow(user),
            (Memory::Ipc(memory), Origin::Own(_)) => memory.allow(user),
            // Opening it has given access.
            (Memory::Ipc(_), Origin::Imported(_)) => Ok(()),
        }?;
        self.peers.lock().push(user.ordinal);
        Ok(())
    }

    /// It does not call the driver.
    pub fn is_allowed(&self, user: &Gpu) -> bool {
        user == self.gpu || self.peers.lock().contains(&user.ordinal)
    }

    fn descriptor_of(ticket: Ticket) -> Option<OwnedFd> {
        Self::find(Key::Descriptor(ticket))?.descriptor().ok()
    }

    /// A descriptor that keeps the memory alive, in any process.
    pub fn descriptor(&self) -> Result<OwnedFd> {
        match (&self.memory, &self.origin) {
            (Memory::Virtual(memory), Origin::Own(_)) => memory.export(),
            (_, Origin::Imported(Some(descriptor))) => Ok(descriptor.try_clone()?),
            _ => Err(Error::Gone),
        }
    }

    pub fn placement(&self) -> Placement {
        Placement { uuid: self.gpu.uuid, size: self.size, key: self.key }
    }

    /// Whether this process made it in `format`, for exactly the `size` bytes at `address`.
    pub fn is_made_for(&self, address: Address, size: usize, format: Format) -> bool {
        matches!(self.origin, Origin::Own(asked) if asked == size)
            && address == self.address
            && (format == Format::CudaIpc) == matches!(self.key, Key::Cuda(_))
    }

    /// The bytes of all allocations that this process has made or opened.
    pub fn total_size() -> usize {
        TOTAL.load(Relaxed)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        TOTAL.fetch_sub(self.size, Relaxed);
        let mut known = KNOWN.lock();
        if known.get(&self.key).is_some_and(|entry| entry.strong_count() == 0) {
            known.remove(&self.key);
        }
    }
}

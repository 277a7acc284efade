use std::fs::File;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};

use rustix::mm::{self, MapFlags, ProtFlags};

use crate::Result;
use crate::error::failed_to;

/// A shared mapping of a file. It needs no descriptor, and outlives the file's names.
pub struct Mapping {
    address: NonNull<u8>,
    size: usize,
    writable: bool,
}

// SAFETY: a mapping is only an address range.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

static MAPPED: AtomicUsize = AtomicUsize::new(0);

impl Mapping {
    pub(crate) fn new(file: &File, size: usize, writable: bool) -> Result<Self> {
        let access = if writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
        // SAFETY: the kernel chooses a free address.
        let address =
            unsafe { mm::mmap(std::ptr::null_mut(), size, access, MapFlags::SHARED, file, 0) };
        let address = NonNull::new(address.map_err(failed_to("map"))?.cast())
            .expect("a mapping is not at zero");
        MAPPED.fetch_add(size, Ordering::Relaxed);
        Ok(Self { address, size, writable })
    }

    /// The bytes of shared memory that this process has mapped.
    pub fn total_size() -> usize {
        MAPPED.load(Ordering::Relaxed)
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.address.as_ptr()
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn is_writable(&self) -> bool {
        self.writable
    }

    pub(crate) fn words(&self, offset: usize, count: usize) -> &[AtomicU32] {
        assert!(self.writable && offset.is_multiple_of(4) && offset + 4 * count <= self.size);
        // SAFETY: the range was checked, and atomics may be changed by other processes.
        unsafe { std::slice::from_raw_parts(self.as_ptr().add(offset).cast(), count) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: we own the range, and nothing borrows it any more.
        let _ = unsafe { mm::munmap(self.as_ptr().cast(), self.size) };
        MAPPED.fetch_sub(self.size, Ordering::Relaxed);
    }
}

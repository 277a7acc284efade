//! The ranges of GPU memory that this process has.

use std::ffi::{CString, c_void};
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::{Mutex, MutexGuard};

use crate::control::*;
use crate::devices::{Gpu, PEERS, current, ordinal};

/// A host address with [`TAG`] set, which no processor can follow.
pub type Address = usize;
pub const TAG: usize = 1 << 62;
/// Likewise, for host memory as a GPU sees it.
pub const PINNED: usize = 1 << 61;
pub const GRANULARITY: usize = 2 << 20;
const CAPACITY: usize = 1 << 30;

pub struct Region {
    pub start: Address,
    pub size: usize,
    pub gpu: Gpu,
    pub kind: Kind,
}

pub enum Kind {
    /// Part of XLA's pool, and the PJRT buffer that has it.
    Pool(usize),
    Allocated(File),
    Opened {
        inode: u64,
        user: Gpu,
        count: usize,
    },
    Mapped {
        access: [bool; 2],
    },
}

pub fn regions() -> MutexGuard<'static, Vec<Region>> {
    static REGIONS: Mutex<Vec<Region>> = Mutex::new(Vec::new());
    REGIONS.lock().unwrap()
}

impl Region {
    pub fn has(&self, address: Address, size: usize) -> bool {
        address >= self.start && address + size <= self.start + self.size
    }

    pub fn is_usable_from(&self, user: Gpu) -> bool {
        match self.kind {
            Kind::Pool(_) => user == self.gpu,
            Kind::Allocated(_) => PEERS.lock().unwrap()[user][self.gpu],
            Kind::Opened { user: opener, .. } => user == opener,
            Kind::Mapped { access } => access[user],
        }
    }
}

/// The host address of a range that `user` has access to.
pub fn resolve(address: Address, size: usize, user: Gpu) -> Result<*mut u8> {
    let usable =
        regions().iter().any(|region| region.has(address, size) && region.is_usable_from(user));
    ensure(usable, INVALID_VALUE).map(|()| (address ^ TAG) as *mut u8)
}

/// New memory, whose name says which GPU it is on. It starts out dirty.
pub unsafe fn create(gpu: Gpu, size: usize) -> Result<File> {
    ensure(size <= CAPACITY, OUT_OF_MEMORY)?;
    let name = CString::new(format!("gpu{gpu}")).unwrap();
    let descriptor = libc::memfd_create(name.as_ptr(), libc::MFD_CLOEXEC);
    ensure(descriptor >= 0, OUT_OF_MEMORY)?;
    let mut file = File::from_raw_fd(descriptor);
    std::io::Write::write_all(&mut file, &vec![0xCD; size]).map_err(|_| OUT_OF_MEMORY)?;
    Ok(file)
}

pub fn gpu_of(file: &File) -> Result<Gpu> {
    let name = std::fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).unwrap();
    let gpu = (0..2).find(|gpu| name.to_string_lossy().starts_with(&format!("/memfd:gpu{gpu}")));
    gpu.ok_or(INVALID_VALUE)
}

/// Maps `file`, or else inaccessible pages, at `at` or anywhere.
pub unsafe fn map(file: Option<&File>, at: Option<Address>, size: usize) -> Address {
    let (access, kind, descriptor) = match file {
        Some(file) => (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED, file.as_raw_fd()),
        None => (libc::PROT_NONE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1),
    };
    let (start, fixed) = at.map_or((0, 0), |at| (at ^ TAG, libc::MAP_FIXED));
    let mapped = libc::mmap(start as *mut c_void, size, access, kind | fixed, descriptor, 0);
    assert_ne!(mapped, libc::MAP_FAILED);
    mapped as usize | TAG
}

pub unsafe fn unmap(start: Address, size: usize) {
    libc::munmap((start ^ TAG) as *mut c_void, size);
}

driver! {
    fn cuMemHostAlloc(start: *mut *mut c_void, size: usize, flags: u32) {
        current().and(ensure(flags < 8, INVALID_VALUE))?;
        *start = libc::aligned_alloc(4096, size);
        (*start).write_bytes(0xCD, size);
        Ok(())
    }

    fn cuMemHostGetDevicePointer_v2(address: *mut Address, start: *mut c_void, flags: u32) {
        current().and(ensure(flags == 0, INVALID_VALUE)).map(|()| *address = start as usize | PINNED)
    }

    fn cuMemGetAddressRange_v2(base: *mut Address, size: *mut usize, address: Address) {
        current()?;
        let regions = regions();
        let region = regions.iter().find(|region| region.has(address, 1)).ok_or(NOT_FOUND)?;
        (*base, *size) = (region.start, region.size);
        Ok(())
    }

    fn cuPointerGetAttributes(count: u32, attributes: *const u32, outputs: *const *mut i32, address: Address) {
        let gpu = regions().iter().find(|region| region.has(address, 1)).map(|region| region.gpu);
        for index in 0..count as usize {
            **outputs.add(index) = match (*attributes.add(index), gpu) {
                // The memory type, and the device's ordinal.
                (2, gpu) => gpu.map_or(0, |_| 2),
                (9, gpu) => gpu.map_or(Ok(-2), ordinal)?,
                _ => return Err(INVALID_VALUE),
            };
        }
        Ok(())
    }
}

use std::fmt;

use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::sys::CUpointer_attribute::*;
use cudarc::driver::sys::{CUcontext, CUdevice, CUmemorytype, CUresult, CUuuid};
use once_cell::sync::OnceCell;

use crate::request::Kernels;
use crate::{Address, Error, Result};

/// One of the GPUs that this process can see.
#[derive(Debug)]
pub struct Gpu {
    /// Its number here. Another process may number it differently, so it is known by its UUID.
    pub ordinal: i32,
    pub uuid: [u8; 16],
    /// Whether its memory can be passed as a file descriptor.
    pub has_descriptors: bool,
    device: CUdevice,
    /// The primary context, which XLA uses too. It takes memory, so it is made when first needed.
    context: OnceCell<usize>,
    kernels: OnceCell<Option<Kernels>>,
}

/// Keeps a context current on this thread, and then puts back the one before.
pub(crate) struct Current(std::marker::PhantomData<CUcontext>);

impl Gpu {
    /// Starts the driver if need be. The GPUs are in the order of their ordinals.
    pub fn all() -> Result<&'static [Self]> {
        static ALL: OnceCell<Vec<Gpu>> = OnceCell::new();
        let list = || {
            // SAFETY: the arguments are plain values and outputs.
            match unsafe { cuda!(cuInit(0)).and_then(|()| cuda_get!(cuDeviceGetCount())) } {
                Ok(0) => Err(Error::NoGpu),
                Err(error) if error.is(CUresult::CUDA_ERROR_NO_DEVICE) => Err(Error::NoGpu),
                count => (0..count?).map(Self::new).collect(),
            }
        };
        ALL.get_or_try_init(list).map(Vec::as_slice)
    }

    fn new(ordinal: i32) -> Result<Self> {
        // SAFETY: the arguments are plain values and outputs.
        unsafe {
            let device = cuda_get!(cuDeviceGet(ordinal))?;
            let uuid: CUuuid = cuda_get!(cuDeviceGetUuid_v2(device))?;
            let has = |feature| {
                cuda_get!(cuDeviceGetAttribute(feature, device)).is_ok_and(|flag: i32| flag != 0)
            };
            let has_descriptors = has(CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED)
                && has(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED);
            let uuid = uuid.bytes.map(|byte| byte.to_ne_bytes()[0]);
            let (context, kernels) = Default::default();
            Ok(Self { ordinal, uuid, has_descriptors, device, context, kernels })
        }
    }

    pub fn by_ordinal(ordinal: i32) -> Result<&'static Self> {
        let found = Self::all()?.iter().find(|gpu| gpu.ordinal == ordinal);
        found.ok_or_else(|| Error::UnknownGpu(format!("GPU {ordinal}")))
    }

    pub fn by_uuid(uuid: [u8; 16]) -> Result<&'static Self> {
        let found = Self::all()?.iter().find(|gpu| gpu.uuid == uuid);
        found.ok_or_else(|| Error::UnknownGpu(uuid_text(uuid)))
    }

    /// Asks the driver which GPU has all of the `size` bytes at `address`.
    pub fn holding(address: Address, size: usize) -> Result<&'static Self> {
        let outside = || Error::NotOnGpu { address, size };
        let end = address.checked_add(size.max(1) as u64).ok_or_else(outside)?;
        let gpu = Self::at(address)?.ok_or_else(outside)?;
        let (_current, mut next) = (gpu.enter()?, address);
        // A pool that grows is several mappings, end to end.
        while next < end {
            let here = Self::at(next)? == Some(gpu);
            next = end_of_allocation(next)
                .ok()
                .filter(|&end| here && end > next)
                .ok_or_else(outside)?;
        }
        Ok(gpu)
    }

    /// The GPU whose memory is at `address`.
    pub(crate) fn at(address: Address) -> Result<Option<&'static Self>> {
        Self::all()?;
        let (mut kind, mut ordinal) = (0u32, -1i32);
        let mut wanted = [CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL];
        let mut outputs = [(&raw mut kind).cast(), (&raw mut ordinal).cast()];
        // SAFETY: each output has its attribute's type. An unknown address gives zeros.
        unsafe {
            cuda!(cuPointerGetAttributes(2, wanted.as_mut_ptr(), outputs.as_mut_ptr(), address))
        }?;
        (kind == CUmemorytype::CU_MEMORYTYPE_DEVICE as u32)
            .then(|| Self::by_ordinal(ordinal))
            .transpose()
    }

    /// Fails unless this GPU is `owner`, or can be given access to its memory.
    pub(crate) fn check_reaches(&self, owner: &Self) -> Result<()> {
        // SAFETY: the arguments are plain values and outputs.
        let reaches = self == owner
            || unsafe { cuda_get!(cuDeviceCanAccessPeer(self.device, owner.device)) }? != 0;
        reaches
            .then_some(())
            .ok_or_else(|| Error::NoPeerAccess { owner: owner.to_string(), user: self.to_string() })
    }

    /// Waits for all work that this process has queued on the GPU.
    pub fn synchronize(&self) -> Result<()> {
        let _current = self.enter()?;
        // SAFETY: it has no arguments.
        unsafe { cuda!(cuCtxSynchronize()) }
    }

    /// Whether its streams can [ask](crate::Stream::ask) the host. The first call finds out, and may
    /// wait for all work on the GPU.
    pub fn takes_requests(&self) -> bool {
        self.kernels.get_or_init(|| Kernels::load(self).ok().flatten()).is_some()
    }

    pub(crate) fn kernels(&self) -> Option<Kernels> {
        *self.kernels.get()?
    }

    pub(crate) fn has_context(&self, context: CUcontext) -> bool {
        self.context.get() == Some(&context.addr())
    }

    pub(crate) fn context(&self) -> Result<CUcontext> {
        let retain = || {
            // SAFETY: the arguments are plain values and outputs. The context is never released.
            unsafe { cuda_get!(cuDevicePrimaryCtxRetain(self.device)) }
                .map(CUcontext::expose_provenance)
        };
        self.context
            .get_or_try_init(retain)
            .map(|&context| std::ptr::with_exposed_provenance_mut(context))
    }

    pub(crate) fn enter(&self) -> Result<Current> {
        // SAFETY: the context lives as long as the process.
        unsafe { Current::push(self.context()?) }
    }
}

/// Where the allocation that has `address` ends. Its context must be current.
pub(crate) fn end_of_allocation(address: Address) -> Result<Address> {
    let mut size = 0;
    // SAFETY: the arguments are plain values and outputs.
    let base: Address = unsafe { cuda_get!(cuMemGetAddressRange_v2(&raw mut size, address)) }?;
    Ok(base.saturating_add(size as u64))
}

impl Current {
    /// # Safety
    /// `context` must outlive the result.
    pub unsafe fn push(context: CUcontext) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { cuda!(cuCtxPushCurrent_v2(context)) }.map(|()| Self(std::marker::PhantomData))
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: this undoes `push`, on the same thread.
        let _ = unsafe { cuda_get!(cuCtxPopCurrent_v2()) };
    }
}

impl PartialEq for Gpu {
    fn eq(&self, other: &Self) -> bool {
        self.ordinal == other.ordinal
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GPU {} ({})", self.ordinal, uuid_text(self.uuid))
    }
}

/// As `nvidia-smi -L` prints it.
fn uuid_text(uuid: [u8; 16]) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(uuid));
    format!("GPU-{}", [0..8, 8..12, 12..16, 16..20, 20..32].map(|group| &hex[group]).join("-"))
}

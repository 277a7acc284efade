//! The memory behind tensors. Several tensors, pointers and binaries may share one.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use exla_cuda::Allocation;
use exla_graph::TensorType;
use exla_ipc::Segment;
use exla_ipc::format::Key;
use exla_kernels::Block;
use exla_pjrt::Device;
use once_cell::sync::OnceCell;
use parking_lot::Mutex;

use super::encoded::Encoded;
use super::on_device::{OnDevice, upload};
use super::outcome::{Dependencies, Outcome};
use super::repeated;
use crate::device::Place;
use crate::error::Result;
use crate::queues::reap;

/// Whatever keeps some memory alive.
pub type Owner = Box<dyn Send + Sync>;

pub enum Storage {
    Heap(Block),
    /// A result of the CPU plugin.
    Computed(Arc<exla_pjrt::Buffer>),
    Shared(Arc<Segment>),
    /// Another library's memory, and what owns it.
    Foreign(Owner),
    /// The id by which a program finds a slot or pads, and a hold on those.
    Handle(Owner),
    Device(Box<OnDevice>),
    /// Some bytes [over and over](repeated), and the whole once that has been written out.
    Repeated(Box<Repeated>),
    Encoded(Box<Encoded>),
}

pub struct Repeated {
    unit: Block,
    whole: OnceCell<Arc<Memory>>,
    place: Place,
}

pub struct Memory {
    /// The latest PJRT view on host memory. It is dropped before the storage.
    view: Mutex<Option<Arc<exla_pjrt::Buffer>>>,
    storage: Option<Storage>,
    /// The host address, or zero for a device's, repeated or encoded memory. It is 64-byte aligned, except in a mapped
    /// safetensors file, where it is aligned for the element type.
    address: usize,
    size: usize,
    charged_to: Option<Place>,
    /// Whether code outside this library has the address.
    lent: AtomicBool,
}

impl Memory {
    /// # Safety
    /// `storage` must keep `size` bytes readable at `address`, unless that is null.
    #[inline]
    pub unsafe fn new(
        storage: Storage,
        address: *const u8,
        size: usize,
        charged_to: Option<Place>,
    ) -> Arc<Self> {
        charged_to.inspect(|place| place.charge(size));
        if let Storage::Computed(_) = storage {
            exla_kernels::count_memory(size as isize);
        }
        let address = address.expose_provenance();
        Arc::new(Self {
            view: Mutex::new(None),
            storage: Some(storage),
            address,
            size,
            charged_to,
            lent: false.into(),
        })
    }

    #[inline]
    pub fn heap(block: Block, place: Place) -> Arc<Self> {
        Self::of_block(block, place.client.has_host_memory().then_some(place))
    }

    /// Memory that belongs to no device.
    pub fn uncharged(block: Block) -> Arc<Self> {
        Self::of_block(block, None)
    }

    #[inline]
    fn of_block(block: Block, charged_to: Option<Place>) -> Arc<Self> {
        let (address, size) = (block.as_ptr(), block.len());
        // SAFETY: moving a block does not move its bytes.
        unsafe { Self::new(Storage::Heap(block), address, size, charged_to) }
    }

    /// Tensor number `index` of a segment.
    pub fn shared(segment: Arc<Segment>, index: usize) -> Arc<Self> {
        assert!(segment.layout.gpu.is_none(), "the data is on a GPU");
        let (offset, ty) = &segment.layout.tensors[index];
        let (address, size) = (segment.mapping.as_ptr().wrapping_add(*offset), ty.byte_size());
        // SAFETY: a segment's layout is checked against its size.
        unsafe { Self::new(Storage::Shared(segment), address, size, None) }
    }

    /// A buffer that the plugin allocated for `place`.
    pub fn plugin(buffer: exla_pjrt::Buffer, place: Place) -> Result<Arc<Self>> {
        let size = buffer.tensor_type().byte_size();
        let (address, storage) = match place.client.has_host_memory() {
            true if size == 0 => return Ok(Self::heap(Block::new(0)?, place)),
            true => (buffer.address()?, Storage::Computed(buffer.into())),
            false => (std::ptr::null_mut(), Storage::Device(OnDevice::new(buffer, None))),
        };
        // SAFETY: the CPU plugin's addresses are the host's, and this buffer is never donated.
        Ok(unsafe { Self::new(storage, address, size, Some(place)) })
    }

    /// A result on an accelerator, which is void if any of `dependencies` fails.
    pub fn dependent(
        buffer: exla_pjrt::Buffer,
        place: Place,
        dependencies: Dependencies,
    ) -> Arc<Self> {
        let size = buffer.tensor_type().byte_size();
        let mut data = OnDevice::new(buffer, None);
        data.dependencies = dependencies;
        // SAFETY: there is no host address.
        unsafe { Self::new(Storage::Device(data), std::ptr::null(), size, Some(place)) }
    }

    /// A device's memory behind a view, which is not ours to count or to donate.
    pub fn device_view(view: exla_pjrt::Buffer, allocation: Option<Arc<Allocation>>) -> Arc<Self> {
        let size = view.tensor_type().byte_size();
        // SAFETY: there is no host address.
        unsafe {
            Self::new(
                Storage::Device(OnDevice::new(view, allocation)),
                std::ptr::null(),
                size,
                None,
            )
        }
    }

    /// Like [`Self::device_view`], on the allocation of a slot.
    pub fn device_slot(
        view: exla_pjrt::Buffer,
        allocation: Arc<Allocation>,
        segment: Arc<Segment>,
    ) -> Arc<Self> {
        let size = view.tensor_type().byte_size();
        let mut data = OnDevice::new(view, Some(allocation));
        data.slot = Some(segment);
        // SAFETY: there is no host address.
        unsafe { Self::new(Storage::Device(data), std::ptr::null(), size, None) }
    }

    /// `size` bytes that repeat `unit`.
    pub fn repeating(unit: Block, size: usize, place: Place) -> Arc<Self> {
        let storage = Storage::Repeated(Repeated { unit, whole: OnceCell::new(), place }.into());
        // SAFETY: there is no host address.
        unsafe { Self::new(storage, std::ptr::null(), size, None) }
    }

    pub(super) fn of_encoded(encoded: Encoded) -> Arc<Self> {
        let size = encoded.encoding.value().byte_size();
        // SAFETY: there is no host address.
        unsafe { Self::new(Storage::Encoded(encoded.into()), std::ptr::null(), size, None) }
    }

    #[inline]
    pub fn encoded(&self) -> Option<&Encoded> {
        if let Storage::Encoded(encoded) = self.storage() { Some(encoded) } else { None }
    }

    /// What it repeats, if it is repeated memory.
    #[inline]
    pub fn unit(&self) -> Option<&[u8]> {
        if let Storage::Repeated(data) = self.storage() { Some(&data.unit) } else { None }
    }

    /// Writes out repeated memory, once, and gives the whole. Any other has none.
    #[inline]
    pub fn write_out(&self) -> Result<Option<&Arc<Self>>> {
        let Storage::Repeated(data) = self.storage() else { return Ok(None) };
        let Repeated { unit, whole, place } = &**data;
        let write = || Ok(Self::heap(repeated::write_out(unit, self.size)?, *place));
        whole.get_or_try_init(write).map(Some)
    }

    /// The whole of repeated memory, if that has been written out.
    #[inline]
    pub fn written_out(&self) -> Option<&Arc<Self>> {
        if let Storage::Repeated(data) = self.storage() { data.whole.get() } else { None }
    }

    #[inline]
    pub fn storage(&self) -> &Storage {
        self.storage.as_ref().expect("only `drop` takes it")
    }

    /// The data, unless it is on a device, repeated or encoded.
    #[inline]
    pub fn bytes(&self) -> Option<&[u8]> {
        // SAFETY: the promise made to `new`. Other processes may change mutable memory meanwhile,
        // so its bytes are only ever used as data, behind bounds checks.
        (self.address != 0)
            .then(|| unsafe { std::slice::from_raw_parts(self.host_address(), self.size) })
    }

    #[inline]
    pub fn host_address(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address)
    }

    pub fn segment(&self) -> Option<&Arc<Segment>> {
        if let Storage::Shared(segment) = self.storage() { Some(segment) } else { None }
    }

    /// The plugin's buffer, if the data is on an accelerator. Its type may not be the tensor's.
    #[inline]
    pub fn device_buffer(&self) -> Option<&exla_pjrt::Buffer> {
        if let Storage::Device(data) = self.storage() { Some(&data.buffer) } else { None }
    }

    /// The runs with queued effects that the data comes from.
    pub fn outcomes(&self) -> &[Arc<Outcome>] {
        if let Storage::Device(data) = self.storage() { data.dependencies.outcomes() } else { &[] }
    }

    /// Waits for those runs, and fails if one has. It must come before any use of the data, other than
    /// by a run whose results depend on them in turn.
    pub fn settle(&self) -> Result<()> {
        match self.storage() {
            Storage::Device(data) if !self.outcomes().is_empty() => {
                data.buffer.wait()?;
                data.dependencies.check()
            }
            _ => Ok(()),
        }
    }

    pub fn allocation(&self) -> Option<&Arc<Allocation>> {
        if let Storage::Device(data) = self.storage() { data.allocation.as_ref() } else { None }
    }

    /// Whether it is shared memory that this process may write.
    pub fn is_slot(&self) -> bool {
        self.slot_segment().is_some()
    }

    /// The segment that holds a writable slot, or describes one on a GPU.
    pub fn slot_segment(&self) -> Option<&Arc<Segment>> {
        match self.storage() {
            Storage::Shared(segment) if segment.is_mutable() && segment.mapping.is_writable() => {
                Some(segment)
            }
            Storage::Device(data) => data.slot.as_ref(),
            _ => None,
        }
    }

    pub fn mark_lent(&self) {
        self.lent.store(true, Relaxed);
    }

    /// Whether the data can never change, so that sharing it is as good as copying it.
    pub fn is_immutable(&self) -> bool {
        match self.storage() {
            Storage::Foreign(_) => false,
            Storage::Shared(segment) => !segment.is_mutable(),
            Storage::Device(data) if data.slot.is_some() => false,
            // Other libraries may write what they have a CUDA handle to.
            _ if self.allocation().is_some_and(|shared| matches!(shared.key, Key::Cuda(_))) => {
                false
            }
            _ => !self.lent.load(Relaxed),
        }
    }

    /// Whether we allocated it for this process alone.
    pub fn is_private(&self) -> bool {
        self.charged_to.is_some()
    }

    /// The data as a buffer of `device`: a view if `on_host`, or else a copy unless it is there.
    /// The caller must hold `self` while the buffer is in use.
    pub fn as_buffer(
        &self,
        ty: &TensorType,
        device: &Device,
        on_host: bool,
    ) -> Result<Arc<exla_pjrt::Buffer>> {
        if let Some(whole) = self.write_out()? {
            return whole.as_buffer(ty, device, on_host);
        }
        if let Some(encoded) = self.encoded() {
            return Ok(device.buffer_from_bytes(&encoded.decode(self.size)?, ty)?.into());
        }
        let fits =
            |buffer: &exla_pjrt::Buffer| buffer.device() == device && buffer.tensor_type() == ty;
        let bytes = match (self.storage(), self.bytes()) {
            (Storage::Computed(buffer), _) if fits(buffer) => return Ok(buffer.clone()),
            (Storage::Device(data), _) => {
                let buffer = data.typed(ty)?;
                return Ok(if fits(&buffer) { buffer } else { buffer.copy_to(device)?.into() });
            }
            (_, bytes) => bytes.expect("it is host memory"),
        };
        if !on_host {
            return upload(bytes, ty, device);
        }
        let aligned = self.address.is_multiple_of(exla_kernels::ALIGNMENT);
        if !aligned || ty.element().is_packed() || bytes.is_empty() {
            return Ok(device.buffer_from_bytes(bytes, ty)?.into());
        }
        let mut view = self.view.lock();
        if let Some(view) = view.as_ref().filter(|view| fits(view)) {
            return Ok(view.clone());
        }
        assert_eq!(ty.byte_size(), self.size);
        // SAFETY: the memory is aligned, and the caller holds it while the view is used.
        Ok(view.insert(unsafe { device.view(bytes.as_ptr(), ty, ()) }?.into()).clone())
    }
}

impl Drop for Memory {
    #[inline]
    fn drop(&mut self) {
        self.charged_to.inspect(|place| place.refund(self.size));
        self.view.get_mut().take();
        if let Some(Storage::Computed(_)) = self.storage {
            exla_kernels::count_memory(-(self.size as isize));
        }
        match self.storage.take() {
            Some(quick @ (Storage::Heap(_) | Storage::Repeated(_) | Storage::Encoded(_))) => {
                drop(quick)
            }
            Some(Storage::Computed(buffer)) if self.size < 1 << 20 => drop(buffer),
            slow => reap(slow),
        }
    }
}

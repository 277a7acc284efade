use cudarc::driver::sys::{CUcontext, CUstream, CUstream_flags};

use crate::gpu::Current;
use crate::{Address, Gpu, Result, pinned};

/// A queue of work on a GPU. Each copy follows what is queued, and all but [`Self::queue_copy`] are
/// done when they return.
pub struct Stream {
    pub(crate) raw: CUstream,
    context: CUcontext,
    owned: bool,
    _current: Current,
}

impl Stream {
    /// A stream that waits for no other. The default one would wait for a running program, which
    /// may be waiting in a callback for this very copy.
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let _current = gpu.enter()?;
        // SAFETY: the arguments are plain values and outputs.
        let raw =
            unsafe { cuda_get!(cuStreamCreate(CUstream_flags::CU_STREAM_NON_BLOCKING as u32)) }?;
        Ok(Self { raw, context: gpu.context()?, owned: true, _current })
    }

    /// # Safety
    /// `raw` must be a `CUstream` that outlives the result.
    pub unsafe fn borrow(raw: *mut std::ffi::c_void) -> Result<Self> {
        let (raw, mut context) = (raw.cast(), std::ptr::null_mut());
        // SAFETY: the caller's promise. A stream's context outlives it.
        unsafe {
            cuda!(cuStreamGetCtx(raw, &raw mut context))?;
            Ok(Self { raw, context, owned: false, _current: Current::push(context)? })
        }
    }

    /// Its GPU, unless it belongs to a context that is not the primary one.
    pub fn gpu(&self) -> Option<&'static Gpu> {
        Gpu::all().ok()?.iter().find(|gpu| gpu.has_context(self.context))
    }

    /// Copies from the GPU. The driver checks the range.
    pub fn read(&self, source: Address, target: &mut [u8]) -> Result<()> {
        self.read_all([(source, target)])
    }

    /// Makes several copies from the GPU, and waits for the stream once.
    pub fn read_all<'a>(
        &self,
        copies: impl IntoIterator<Item = (Address, &'a mut [u8])>,
    ) -> Result<()> {
        let mut copies = copies.into_iter().filter(|(_, target)| !target.is_empty());
        let queued = copies.try_for_each(|(source, target)| {
            let (start, size) = (target.as_mut_ptr().cast(), target.len());
            // SAFETY: `target` is borrowed until the wait below, which follows an error too.
            unsafe { cuda!(cuMemcpyDtoHAsync_v2(start, source, size, self.raw)) }
        });
        queued.and(self.wait())
    }

    /// # Safety
    /// The caller must have the right to overwrite the range at `target`.
    pub unsafe fn write(&self, source: &[u8], target: Address) -> Result<()> {
        // SAFETY: the caller's promise. Each source stays as it is until the next wait.
        let queue = |source: &[u8], target| unsafe {
            cuda!(cuMemcpyHtoDAsync_v2(target, source.as_ptr().cast(), source.len(), self.raw))
        };
        if source.len() <= pinned::BUFFER_SIZE {
            return self.run(source.len(), || queue(source, target));
        }
        // One buffer is filled while the GPU reads the other.
        pinned::with_buffers(|mut buffers| {
            let mut chunks = source.chunks(pinned::BUFFER_SIZE).enumerate();
            let queued = chunks.try_for_each(|(index, chunk)| {
                let buffer = &mut buffers[index % 2][..chunk.len()];
                buffer.copy_from_slice(chunk);
                self.wait()?;
                queue(buffer, target + (index * pinned::BUFFER_SIZE) as Address)
            });
            queued.and(self.wait())
        })
    }

    /// # Safety
    /// As for [`Self::write`].
    pub unsafe fn copy(&self, source: Address, target: Address, size: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.queue_copy(source, target, size) }.and_then(|()| self.wait())
    }

    /// # Safety
    /// As for [`Self::write`], until the stream has made the copy.
    pub unsafe fn queue_copy(&self, source: Address, target: Address, size: usize) -> Result<()> {
        if size == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { cuda!(cuMemcpyDtoDAsync_v2(target, source, size, self.raw)) }
    }

    /// # Safety
    /// As for [`Self::write`].
    pub(crate) unsafe fn clear(&self, target: Address, size: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.run(size, || unsafe { cuda!(cuMemsetD8Async(target, 0, size, self.raw)) })
    }

    fn run(&self, size: usize, enqueue: impl FnOnce() -> Result<()>) -> Result<()> {
        if size > 0 {
            enqueue()?;
        }
        self.wait()
    }

    /// Blocks until all that is queued is done.
    pub fn wait(&self) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { cuda!(cuStreamSynchronize(self.raw)) }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: we made the stream.
            let _ = unsafe { cuda!(cuStreamDestroy_v2(self.raw)) };
        }
    }
}

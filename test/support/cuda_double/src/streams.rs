//! Streams, and the copies on them. There is no default stream.

use crate::control::*;
use crate::devices::{Context, Gpu, current};
use crate::memory::{Address, resolve};

pub struct Stream {
    pub gpu: Gpu,
    pub queued: Vec<Box<dyn FnOnce()>>,
    /// Whether a queued copy reads or writes host memory.
    pub uses_host: bool,
}

impl Stream {
    pub fn new(gpu: Gpu) -> Self {
        Self { gpu, queued: Vec::new(), uses_host: false }
    }

    pub fn finish(&mut self) {
        self.queued.drain(..).for_each(|work| work());
        self.uses_host = false;
    }
}

pub unsafe fn enqueue<W: FnOnce() + 'static>(
    stream: *mut Stream,
    work: impl FnOnce(Gpu) -> Result<W>,
) -> Result {
    let stream = stream.as_mut().ok_or(INVALID_VALUE)?;
    ensure(current()? == stream.gpu, INVALID_CONTEXT)?;
    stream.queued.push(Box::new(work(stream.gpu)?));
    Ok(())
}

unsafe fn copy(source: *const u8, target: *mut u8, size: usize) -> impl FnOnce() {
    move || target.copy_from(source, size)
}

driver! {
    fn cuStreamCreate(stream: *mut *mut Stream, _flags: u32) {
        current().map(|gpu| *stream = Box::into_raw(Box::new(Stream::new(gpu))))
    }

    fn cuStreamDestroy_v2(stream: *mut Stream) {
        current().map(|_| drop(Box::from_raw(stream)))
    }

    fn cuStreamGetCtx(stream: *mut Stream, context: *mut Context) {
        stream.as_ref().map(|stream| *context = stream.gpu + 1).ok_or(INVALID_VALUE)
    }

    fn cuCtxSynchronize() {
        current().map(drop)
    }

    fn cuStreamSynchronize(stream: *mut Stream) {
        stream.as_mut().map(Stream::finish).ok_or(INVALID_VALUE)
    }

    fn cuMemcpyHtoDAsync_v2(target: Address, source: *const u8, size: usize, stream: *mut Stream) {
        log("host_copy", size);
        enqueue(stream, |gpu| Ok(copy(source, resolve(target, size, gpu)?, size))).map(|()| (*stream).uses_host = true)
    }

    fn cuMemcpyDtoHAsync_v2(target: *mut u8, source: Address, size: usize, stream: *mut Stream) {
        log("host_copy", size);
        enqueue(stream, |gpu| Ok(copy(resolve(source, size, gpu)?, target, size))).map(|()| (*stream).uses_host = true)
    }

    fn cuMemcpyDtoDAsync_v2(target: Address, source: Address, size: usize, stream: *mut Stream) {
        enqueue(stream, |gpu| Ok(copy(resolve(source, size, gpu)?, resolve(target, size, gpu)?, size)))
    }

    fn cuMemsetD8Async(target: Address, value: u8, size: usize, stream: *mut Stream) {
        enqueue(stream, |gpu| resolve(target, size, gpu).map(|target| move || target.write_bytes(value, size)))
    }
}

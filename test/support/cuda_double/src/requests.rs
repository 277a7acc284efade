//! Stream memory operations, and what the two kernels of exla_cuda's request.ptx do.

use std::ffi::{CStr, c_char, c_void};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use crate::control::*;
use crate::devices::current;
use crate::memory::{Address, PINNED, resolve};
use crate::streams::{Stream, enqueue};

const POST: usize = 1;
const COPY: usize = 2;

fn pinned<T>(address: Address) -> Result<*mut T> {
    ensure(address & PINNED != 0 && address.is_multiple_of(align_of::<T>()), INVALID_VALUE)?;
    Ok((address ^ PINNED) as *mut T)
}

unsafe fn post(arguments: *const *const c_void, stream: *mut Stream) -> Result {
    let mailbox = pinned::<u64>(*(*arguments).cast())?;
    let ticket: u32 = *(*arguments.add(1)).cast();
    let lists: [[usize; 2]; 4] = *(*arguments.add(2)).cast();
    enqueue(stream, |gpu| {
        Ok(move || {
            let mut next = mailbox.add(16);
            for [address, count] in lists.into_iter().filter(|list| list[1] > 0) {
                next.copy_from(resolve(address, 8 * count, gpu).unwrap().cast(), count);
                next = next.add(count);
            }
            AtomicU32::from_ptr(mailbox.cast()).store(ticket, SeqCst);
        })
    })
}

unsafe fn copy(arguments: *const *const c_void, stream: *mut Stream) -> Result {
    let mailbox = pinned::<[Address; 2]>(*(*arguments).cast())?;
    let size: usize = *(*arguments.add(1)).cast();
    enqueue(stream, |gpu| {
        Ok(move || {
            let [source, target] = mailbox.add(5).read_volatile();
            if target != 0 {
                let at = |address| resolve(address, size, gpu).expect("an illegal address");
                at(target).copy_from(at(source), size);
            }
        })
    })
}

driver! {
    fn cuModuleLoadData(module: *mut usize, ptx: *const c_char) {
        ensure(CStr::from_ptr(ptx).to_string_lossy().contains("exla_post"), NOT_SUPPORTED)?;
        current().map(|gpu| *module = 4 * gpu + 4)
    }

    fn cuModuleGetFunction(function: *mut usize, module: usize, name: *const c_char) {
        *function = module + match CStr::from_ptr(name).to_bytes() {
            b"exla_post" => POST,
            b"exla_copy" => COPY,
            _ => return Err(NOT_FOUND),
        };
        Ok(())
    }

    fn cuLaunchKernel(
        function: usize, blocks: u32, _y: u32, _z: u32, threads: u32, _ty: u32, _tz: u32, _shared: u32,
        stream: *mut Stream, arguments: *const *const c_void, _extra: usize
    ) {
        ensure(function / 4 == current()? + 1, INVALID_CONTEXT)?;
        ensure(blocks > 0 && (1..=1024).contains(&threads), INVALID_VALUE)?;
        if function % 4 == POST { post(arguments, stream) } else { copy(arguments, stream) }
    }

    fn cuStreamWaitValue32_v2(stream: *mut Stream, address: Address, value: u32, flags: u32) {
        ensure(has("stream_waits") && flags == 0, NOT_SUPPORTED)?;
        let word = AtomicU32::from_ptr(pinned(address)?);
        enqueue(stream, |_| Ok(move || {
            while (word.load(SeqCst).wrapping_sub(value) as i32) < 0 {
                std::thread::sleep(std::time::Duration::from_micros(50));
            }
        }))
    }

    fn cuStreamWriteValue32_v2(stream: *mut Stream, address: Address, value: u32, _flags: u32) {
        let word = AtomicU32::from_ptr(pinned(address)?);
        enqueue(stream, |_| Ok(move || word.store(value, SeqCst)))
    }
}

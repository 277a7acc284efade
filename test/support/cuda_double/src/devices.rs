//! Devices and contexts. A `Gpu` is a card, and an ordinal is what this process calls one.

use std::cell::RefCell;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;

use crate::control::*;

pub type Gpu = usize;
/// One more than its card.
pub type Context = usize;

thread_local!(static STACK: RefCell<Vec<Context>> = const { RefCell::new(Vec::new()) });

/// Whether the first card's context may use what the second's got from `cuMemAlloc`.
pub static PEERS: Mutex<[[bool; 2]; 2]> = Mutex::new([[true, false], [false, true]]);

pub fn visible() -> Vec<Gpu> {
    let list = std::env::var("CUDA_VISIBLE_DEVICES").unwrap_or("0,1".into());
    list.split(',').map_while(|gpu| gpu.parse().ok().filter(|&gpu| gpu < 2)).collect()
}

pub fn gpu(ordinal: i32) -> Result<Gpu> {
    visible().get(ordinal as usize).copied().ok_or(INVALID_DEVICE)
}

pub fn ordinal(gpu: Gpu) -> Result<i32> {
    visible().iter().position(|&each| each == gpu).map(|at| at as i32).ok_or(INVALID_DEVICE)
}

pub fn current() -> Result<Gpu> {
    STACK.with_borrow(|stack| stack.last().map(|context| context - 1)).ok_or(INVALID_CONTEXT)
}

pub fn can_reach(user: Gpu, owner: Gpu) -> bool {
    user == owner || has("peer_access")
}

driver! {
    fn cuInit(flags: u32) {
        ensure(flags == 0, INVALID_VALUE)?;
        ensure(!visible().is_empty(), NO_DEVICE).map(|()| INITIALIZED.store(true, Relaxed))
    }

    fn cuDriverGetVersion(version: *mut i32) {
        *version = if has("cuda13") { 13_000 } else { 12_040 };
        Ok(())
    }

    fn cuDeviceGetCount(count: *mut i32) {
        *count = visible().len() as i32;
        Ok(())
    }

    fn cuDeviceGet(device: *mut i32, ordinal: i32) {
        gpu(ordinal).map(|_| *device = ordinal)
    }

    fn cuDeviceGetUuid_v2(uuid: *mut [u8; 16], device: i32) {
        gpu(device).map(|gpu| *uuid = [0xAA + 0x11 * gpu as u8; 16])
    }

    fn cuDeviceGetAttribute(value: *mut i32, attribute: u32, device: i32) {
        gpu(device)?;
        // Virtual memory management, and POSIX descriptors as handles.
        ensure(matches!(attribute, 102 | 103), INVALID_VALUE).map(|()| *value = has("descriptors").into())
    }

    fn cuDeviceCanAccessPeer(answer: *mut i32, device: i32, peer: i32) {
        *answer = (device != peer && can_reach(gpu(device)?, gpu(peer)?)).into();
        Ok(())
    }

    fn cuDevicePrimaryCtxRetain(context: *mut Context, device: i32) {
        gpu(device).map(|gpu| *context = gpu + 1)
    }

    fn cuCtxPushCurrent_v2(context: Context) {
        ensure(matches!(context, 1 | 2), INVALID_CONTEXT).map(|()| STACK.with_borrow_mut(|stack| stack.push(context)))
    }

    fn cuCtxPopCurrent_v2(context: *mut Context) {
        STACK.with_borrow_mut(Vec::pop).map(|top| *context = top).ok_or(INVALID_CONTEXT)
    }

    fn cuCtxEnablePeerAccess(peer: Context, flags: u32) {
        let user = current()?;
        ensure(flags == 0 && matches!(peer, 1 | 2) && peer - 1 != user, INVALID_VALUE)?;
        ensure(can_reach(user, peer - 1), PEER_ACCESS_UNSUPPORTED)?;
        ensure(!std::mem::replace(&mut PEERS.lock().unwrap()[user][peer - 1], true), PEER_ACCESS_ALREADY_ENABLED)
    }
}

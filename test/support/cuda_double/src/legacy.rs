//! `cuMemAlloc`, and its 64-byte handles.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

use crate::control::*;
use crate::devices::{can_reach, current, ordinal};
use crate::memory::*;

#[repr(C)]
pub struct Handle {
    process: u64,
    descriptor: u64,
    inode: u64,
    unused: [u64; 5],
}

driver! {
    fn cuMemAlloc_v2(address: *mut Address, size: usize) {
        let gpu = current()?;
        ensure(size > 0, INVALID_VALUE)?;
        let file = create(gpu, size)?;
        *address = map(Some(&file), None, size);
        regions().push(Region { start: *address, size, gpu, kind: Kind::Allocated(file) });
        Ok(())
    }

    fn cuMemFree_v2(address: Address) {
        current()?;
        let mut regions = regions();
        let found = regions.iter().position(|region| region.start == address && matches!(region.kind, Kind::Allocated(_)));
        let Region { size, .. } = regions.remove(found.ok_or(INVALID_VALUE)?);
        // What an importer then reads is undefined.
        ((address ^ TAG) as *mut u8).write_bytes(0xDD, size);
        unmap(address, size);
        Ok(())
    }

    fn cuIpcGetMemHandle(handle: *mut Handle, address: Address) {
        current()?;
        let regions = regions();
        let Some(Kind::Allocated(file)) = regions.iter().find(|region| region.start == address).map(|region| &region.kind) else {
            return Err(INVALID_VALUE);
        };
        let (process, inode) = (std::process::id().into(), file.metadata().unwrap().ino());
        *handle = Handle { process, descriptor: file.as_raw_fd() as u64, inode, unused: [0; 5] };
        Ok(())
    }

    fn cuIpcOpenMemHandle_v2(address: *mut Address, handle: Handle, flags: u32) {
        let user = current()?;
        ensure(flags == 1, INVALID_VALUE)?;
        ensure(handle.process != u64::from(std::process::id()), INVALID_CONTEXT)?;
        let path = format!("/proc/{}/fd/{}", handle.process, handle.descriptor);
        let meta = std::fs::metadata(&path).ok().filter(|meta| meta.ino() == handle.inode).ok_or(INVALID_VALUE)?;
        let file = File::options().read(true).write(true).open(path).map_err(|_| INVALID_VALUE)?;
        let gpu = gpu_of(&file)?;
        ordinal(gpu)?;
        ensure(can_reach(user, gpu), PEER_ACCESS_UNSUPPORTED)?;

        let mut regions = regions();
        for region in regions.iter_mut() {
            if let Kind::Opened { inode, user: opener, count } = &mut region.kind && (*inode, *opener) == (handle.inode, user) {
                (*count, *address) = (*count + 1, region.start);
                return Ok(());
            }
        }
        let (size, kind) = (meta.len() as usize, Kind::Opened { inode: handle.inode, user, count: 1 });
        *address = map(Some(&file), None, size);
        regions.push(Region { start: *address, size, gpu, kind });
        Ok(())
    }

    fn cuIpcCloseMemHandle(address: Address) {
        let mut regions = regions();
        let index = regions.iter().position(|region| region.start == address).ok_or(INVALID_VALUE)?;
        let Kind::Opened { user, count, .. } = &mut regions[index].kind else { return Err(INVALID_VALUE) };
        ensure(current()? == *user, INVALID_CONTEXT)?;
        *count -= 1;
        if *count == 0 {
            unmap(address, regions.remove(index).size);
        }
        Ok(())
    }
}

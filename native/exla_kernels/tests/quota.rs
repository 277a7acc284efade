//! The default count of threads under a CPU quota. It is found once for the process, so this file
//! has one test. The cgroup is a test double: plain files, which nothing enforces.

#![cfg(all(target_os = "linux", target_env = "gnu"))]

use std::ffi::{CStr, CString, c_char, c_int};
use std::sync::OnceLock;

static MEMBERSHIP: OnceLock<CString> = OnceLock::new();

/// Takes the place of the C library's in this executable, to say which cgroup the process is in.
#[unsafe(no_mangle)]
unsafe extern "C" fn open64(path: *const c_char, flags: c_int, mode: libc::mode_t) -> c_int {
    // SAFETY: the caller passes a C string.
    let path = unsafe { CStr::from_ptr(path) };
    let double = MEMBERSHIP.get().filter(|_| path == c"/proc/self/cgroup");
    // SAFETY: these are the arguments that `open64` would pass on.
    unsafe {
        libc::openat(libc::AT_FDCWD, double.map_or(path, |double| double).as_ptr(), flags, mode)
    }
}

#[test]
fn a_quota_of_one_core_gives_one_thread() {
    let group = format!("{}/quota", env!("CARGO_TARGET_TMPDIR"));
    std::fs::create_dir_all(&group).unwrap();
    // A group's name is a path below /sys/fs/cgroup.
    let membership = format!("0::/../../..{group}\n");
    for (name, text) in
        [("cgroup.controllers", "cpu"), ("cpu.max", "100000 100000"), ("self", &membership)]
    {
        std::fs::write(format!("{group}/{name}"), text).unwrap();
    }
    MEMBERSHIP.set(CString::new(format!("{group}/self")).unwrap()).unwrap();
    assert_eq!(exla_kernels::thread_count(), 1);
}

//! Settings of the whole process.

#[cfg(target_env = "gnu")]
use std::ffi::OsString;
use std::ffi::c_void;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Keeps this library mapped for good, and has an orderly exit remove our segments.
pub fn prepare() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        extern "C" fn remove_segments() {
            let _ = std::panic::catch_unwind(exla_ipc::remove_own);
        }
        // SAFETY: `dladdr` fills the struct, and the handler's code stays mapped.
        unsafe {
            // Our threads outlive a purge of the module, so the code must stay mapped.
            let mut library = std::mem::zeroed::<libc::Dl_info>();
            if libc::dladdr(prepare as *const c_void, &raw mut library) != 0 {
                libc::dlopen(library.dli_fname, libc::RTLD_NOW | libc::RTLD_NODELETE);
            }
            libc::atexit(remove_segments);
        }
    });
}

/// XLA runs `ptxas` as a child. The BEAM ignores `SIGCHLD`, so no exit status would come back, and a
/// failure would pass for success. A handler that the application has set is left alone.
pub fn stop_ignoring_children() {
    // SAFETY: the first call only reads, and the default for this signal is to do nothing.
    unsafe {
        let mut current = std::mem::zeroed::<libc::sigaction>();
        libc::sigaction(libc::SIGCHLD, std::ptr::null(), &raw mut current);
        if current.sa_sigaction == libc::SIG_IGN {
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        }
    }
}

/// Returns to the system what `malloc` has kept since a burst of work.
pub fn trim_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: this only releases free pages.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Runs `body`, and returns to the system what it has freed. [`trim_memory`] alone would leave the end
/// of each thread's arena, which only `free` gives back, and only past a threshold.
pub fn with_trimming<T>(body: impl FnOnce() -> T) -> T {
    set_trim_threshold(128 << 10);
    let value = body();
    set_trim_threshold(TRIM_THRESHOLD);
    trim_memory();
    value
}

const TRIM_THRESHOLD: i32 = 64 << 20;
/// Whether `malloc`'s thresholds are ours to set.
static TUNES_MALLOC: AtomicBool = AtomicBool::new(false);

fn set_trim_threshold(_bytes: i32) {
    if TUNES_MALLOC.load(Relaxed) {
        #[cfg(target_env = "gnu")]
        // SAFETY: this only tunes the allocator.
        unsafe {
            libc::mallopt(libc::M_TRIM_THRESHOLD, _bytes)
        };
    }
}

/// XLA and faer take results and scratch space from `malloc`. By itself, glibc learns to reuse such
/// blocks, but the BEAM turns that off, so each would be mapped and faulted in afresh. These are the
/// values that glibc would reach.
pub fn keep_freed_memory() {
    #[cfg(target_env = "gnu")]
    if !is_malloc_tuned(std::env::vars_os()) {
        TUNES_MALLOC.store(true, Relaxed);
        set_trim_threshold(TRIM_THRESHOLD);
        // SAFETY: this only tunes the allocator.
        unsafe { libc::mallopt(libc::M_MMAP_THRESHOLD, 32 << 20) };
    }
}

/// Whether the user has said when `malloc` should map or trim memory.
#[cfg(target_env = "gnu")]
fn is_malloc_tuned(mut variables: impl Iterator<Item = (OsString, OsString)>) -> bool {
    let settings = ["mmap_threshold", "mmap_max", "trim_threshold", "top_pad"];
    variables.any(|(name, value)| {
        settings.iter().any(|setting| match name.to_str() {
            Some("GLIBC_TUNABLES") => {
                value.to_string_lossy().contains(&format!("malloc.{setting}"))
            }
            name => name == Some(&format!("MALLOC_{}_", setting.to_uppercase())),
        })
    })
}

#[cfg(target_env = "gnu")]
#[test]
fn only_settings_for_mapping_and_trimming_count_as_the_users_own() {
    let is_tuned =
        |name: &str, value: &str| is_malloc_tuned([(name.into(), value.into())].into_iter());
    assert!(is_tuned("MALLOC_TRIM_THRESHOLD_", "1") && is_tuned("MALLOC_MMAP_THRESHOLD_", "1"));
    assert!(is_tuned("GLIBC_TUNABLES", "glibc.malloc.arena_max=2:glibc.malloc.mmap_threshold=1"));
    assert!(
        !is_tuned("MALLOC_ARENA_MAX", "2")
            && !is_tuned("GLIBC_TUNABLES", "glibc.malloc.arena_max=2")
    );
}

//! What holds for the whole node: its threads and its memory.

use crate::pressure;
use crate::terms::Plain;

/// The BEAM keeps the last ten large blocks that each of its threads has freed resident, for ten
/// seconds. It has no call to release them, so ten blocks that are never touched take their places.
fn evict_freed_heaps() {
    const JUST_LARGE: usize = 513 << 10;
    // SAFETY: each block is freed once, and none is used.
    unsafe {
        let blocks = [(); 10].map(|()| rustler::sys::enif_alloc(JUST_LARGE));
        let allocated = blocks.into_iter().filter(|block| !block.is_null());
        allocated.for_each(|block| rustler::sys::enif_free(block));
    }
}

nifs! {
    fn memory_trim_scheduler<'a>() {
        evict_freed_heaps()
    }

    /// The dirty schedulers, which collect large heaps, share one allocator.
    dirty "DirtyCpu" fn memory_trim_dirty<'a>() {
        evict_freed_heaps()
    }

    /// Takes the budget of threads, or `nil` for all that the process may use, and gives the count.
    fn node_configure<'a>(threads: Option<usize>, tune_malloc: bool) {
        exla_kernels::set_thread_count(threads.unwrap_or(usize::MAX));
        if tune_malloc {
            exla_runtime::os::process::keep_freed_memory();
        }
        Plain(exla_kernels::thread_count())
    }

    fn memory_limit<'a>(bytes: usize) {
        exla_kernels::limit_memory(bytes)
    }

    /// The bytes of the large tensors that terms refer to, whether those terms are live or garbage.
    fn memory_held<'a>() {
        Plain(pressure::held())
    }

    fn memory_collection_due<'a>() {
        Plain(pressure::take_turn_to_collect())
    }
}

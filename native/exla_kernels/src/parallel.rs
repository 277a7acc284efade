//! Splitting work over threads without ever waiting for a busy one.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use parking_lot::Mutex;

/// The work, as `exla_graph::work` counts it, in one share. Waking a thread costs about as much.
const SHARE: usize = 1 << 16;

/// Starts a task on another thread, sooner or later.
type Spawn<'a> = dyn Fn(Box<dyn FnOnce() + Send>) + 'a;

thread_local!(static SPAWN: Cell<Option<*const Spawn<'static>>> = const { Cell::new(None) });

/// Has the kernels that `body` runs get their help from `spawn`, instead of from our own threads.
/// Two pools would take the cores from each other.
pub fn with_helpers<T>(spawn: &Spawn<'_>, body: impl FnOnce() -> T) -> T {
    struct Restore(Option<*const Spawn<'static>>);
    impl Drop for Restore {
        fn drop(&mut self) {
            SPAWN.set(self.0);
        }
    }
    // SAFETY: only the lifetime changes, and the pointer is gone before that ends.
    let spawn = unsafe { std::mem::transmute::<&Spawn<'_>, *const Spawn<'static>>(spawn) };
    let _restore = Restore(SPAWN.replace(Some(spawn)));
    body()
}

pub fn thread_count() -> usize {
    rayon::current_num_threads()
}

/// Calls `task(start, chunk)` on chunks of `out` whose lengths are multiples of `unit`, in parallel
/// if that pays. `cost` is the work for one element.
#[inline]
pub fn for_chunks<T: Send>(
    out: &mut [T],
    unit: usize,
    cost: usize,
    task: impl Fn(usize, &mut [T]) + Sync,
) {
    let work = out.len().saturating_mul(cost);
    if work < 4 * SHARE || out.len() <= unit {
        return task(0, out);
    }
    let length = out.len().div_ceil((work / SHARE).min(8 * thread_count())).next_multiple_of(unit);
    let chunks: Vec<_> = out.chunks_mut(length).map(Mutex::new).collect();
    for_each(chunks.len(), &|index| task(index * length, &mut chunks[index].lock()));
}

pub fn copy_bytes(source: &[u8], target: &mut [u8]) {
    assert_eq!(source.len(), target.len());
    if target.len() < 32 * SHARE {
        return target.copy_from_slice(source);
    }
    for_chunks(target, 4096, 1, |start, chunk| {
        chunk.copy_from_slice(&source[start..][..chunk.len()])
    });
}

struct Job {
    task: *const (dyn Fn(usize) + Sync),
    count: usize,
    claimed: AtomicUsize,
    finished: AtomicUsize,
    panicked: AtomicBool,
}

// SAFETY: the task is `Sync`, and is only called while `for_each` still borrows it.
unsafe impl Send for Job {}
// SAFETY: as above.
unsafe impl Sync for Job {}

impl Job {
    fn help(&self) {
        loop {
            let index = self.claimed.fetch_add(1, Ordering::Relaxed);
            if index >= self.count {
                return;
            }
            // SAFETY: `for_each` does not return until this index is counted as finished.
            if catch_unwind(AssertUnwindSafe(|| unsafe { (*self.task)(index) })).is_err() {
                self.panicked.store(true, Ordering::Relaxed);
            }
            self.finished.fetch_add(1, Ordering::Release);
        }
    }
}

/// The caller works too, and waits only for indices that another thread has begun. A rayon scope
/// would wait for the pool to start its tasks, perhaps behind a long factorization.
pub fn for_each(count: usize, task: &(dyn Fn(usize) + Sync)) {
    // SAFETY: only the lifetime changes, and `Job::help` keeps to it.
    let task = unsafe {
        std::mem::transmute::<&(dyn Fn(usize) + Sync), *const (dyn Fn(usize) + Sync)>(task)
    };
    let job = Arc::new(Job {
        task,
        count,
        claimed: 0.into(),
        finished: 0.into(),
        panicked: false.into(),
    });
    for _ in 1..count.min(thread_count()) {
        let job = job.clone();
        match SPAWN.get() {
            // SAFETY: it is set only while `with_helpers` borrows it.
            Some(spawn) => unsafe { (*spawn)(Box::new(move || job.help())) },
            None => rayon::spawn(move || job.help()),
        }
    }
    job.help();
    while job.finished.load(Ordering::Acquire) < count {
        std::thread::yield_now();
    }
    assert!(!job.panicked.load(Ordering::Relaxed), "a kernel panicked");
}

//! Splitting work over threads without ever waiting for a busy one.
//!
//! The caller posts a job and works on it. Idle workers join in. Between jobs they sleep after a
//! moment, or a little later if a program has asked them to [stay awake](keep_awake).

use std::cell::Cell;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::affinity::{Whereabouts, elsewhere};
use super::cores;
pub use super::cores::thread_count;
use crate::Result;

/// The work, as `exla_graph::work` counts it, in one share. Waking a thread costs about as much.
const SHARE: usize = 1 << 16;
/// The same for a thread that is awake.
const SHARE_AWAKE: usize = 1 << 13;
/// How long a worker waits awake for a program's next job, which may be behind a callback.
const PATIENCE: Duration = Duration::from_millis(1);

/// The same for the next eager op, which in a loop comes sooner than a thread could be woken.
const LINGER: Duration = Duration::from_micros(100);

static AWAKE: AtomicUsize = AtomicUsize::new(0);
static WORKERS: AtomicUsize = AtomicUsize::new(0);
static JOBS: Mutex<Vec<Arc<Job>>> = Mutex::new(Vec::new());
static POSTED: AtomicUsize = AtomicUsize::new(0);
static WAKE: Condvar = Condvar::new();
/// The programs that want the workers awake.
static PROGRAMS: AtomicUsize = AtomicUsize::new(0);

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

/// Waits for one of the budget's cores, and runs `body` on it.
pub fn with_core<T>(body: impl FnOnce() -> T) -> T {
    holding_core(true, body)
}

/// Lets others have this thread's core while `body` waits for something.
pub fn without_core<T>(body: impl FnOnce() -> T) -> T {
    holding_core(false, body)
}

fn holding_core<T>(wanted: bool, body: impl FnOnce() -> T) -> T {
    fn hold(wanted: bool) -> bool {
        let held = cores::hold(wanted);
        // A job that found no core for a helper may have this one.
        if held && !wanted && !JOBS.lock().is_empty() {
            WAKE.notify_one();
        }
        held
    }
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            hold(self.0);
        }
    }
    let _restore = Restore(hold(wanted));
    body()
}

/// Keeps the workers from sleeping between jobs, until the result is dropped.
pub fn keep_awake() -> impl Sized {
    struct Awake;
    impl Drop for Awake {
        fn drop(&mut self) {
            PROGRAMS.fetch_sub(1, Relaxed);
        }
    }
    PROGRAMS.fetch_add(1, Relaxed);
    Awake
}

/// How many tasks to make of some work. It must not change a result, since it varies with the load.
#[inline]
fn task_count(work: usize) -> usize {
    if work < 4 * SHARE_AWAKE {
        return 1;
    }
    let share = if PROGRAMS.load(Relaxed) + AWAKE.load(Relaxed) > 0 { SHARE_AWAKE } else { SHARE };
    if work < 4 * share { 1 } else { (work / share).min(8 * thread_count()) }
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
    let tasks = task_count(out.len().saturating_mul(cost));
    if tasks == 1 || out.len() <= unit {
        return task(0, out);
    }
    let length = out.len().div_ceil(tasks).next_multiple_of(unit);
    let chunks: Vec<_> = out.chunks_mut(length).map(Mutex::new).collect();
    for_each(chunks.len(), &|index| task(index * length, &mut chunks[index].lock()));
}

/// Like [`for_chunks`], on the numbers below `count`.
#[inline]
pub fn for_each_range(count: usize, cost: usize, task: &(dyn Fn(Range<usize>) + Sync)) {
    match task_count(count.saturating_mul(cost)).min(count) {
        ..=1 => task(0..count),
        tasks => for_each(tasks, &|index| task(index * count / tasks..(index + 1) * count / tasks)),
    }
}

/// The same for tasks that may fail.
#[inline]
pub fn for_ranges(
    count: usize,
    cost: usize,
    task: &(dyn Fn(Range<usize>) -> Result<()> + Sync),
) -> Result<()> {
    let outcome = Mutex::new(Ok(()));
    for_each_range(count, cost, &|range| {
        if let Err(error) = task(range) {
            *outcome.lock() = Err(error);
        }
    });
    outcome.into_inner()
}

pub fn copy_bytes(source: &[u8], target: &mut [u8]) {
    assert_eq!(source.len(), target.len());
    if target.len() < 4 * SHARE {
        return target.copy_from_slice(source);
    }
    let (lines, rest) = target.as_chunks_mut::<64>();
    rest.copy_from_slice(&source[size_of_val(lines)..]);
    for_chunks(lines, 64, 16, |start, chunk| {
        chunk.copy_from_slice(&source.as_chunks().0[start..][..chunk.len()])
    });
}

/// Copies into memory that others may be using, and that no `&mut` may therefore cover.
///
/// # Safety
/// `target` must be writable for as many bytes as `source` has.
pub unsafe fn copy_to_shared(source: &[u8], target: *mut u8) -> Result<()> {
    const PAGE: usize = 4096;
    let (target, cost) = (&Shared::new(target), if source.len() < 32 * SHARE { 0 } else { PAGE });
    for_ranges(source.len().div_ceil(PAGE), cost, &|pages| {
        let part = &source[pages.start * PAGE..source.len().min(pages.end * PAGE)];
        // SAFETY: the caller's promise.
        unsafe {
            std::ptr::copy(part.as_ptr(), target.at((pages.start * PAGE) as isize), part.len())
        };
        Ok(())
    })
}

/// An address that the tasks of one job use, each for a part of its own if it writes.
pub struct Shared<T>(*mut T);

// SAFETY: it is only an address. Whoever uses it answers for that.
unsafe impl<T> Send for Shared<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Shared<T> {}

impl<T> Shared<T> {
    pub fn new(address: *mut T) -> Self {
        Self(address)
    }

    #[inline(always)]
    pub fn at(&self, offset: isize) -> *mut T {
        self.0.wrapping_offset(offset)
    }
}

struct Job {
    task: *const (dyn Fn(usize) + Sync),
    count: usize,
    /// How many tasks have been claimed in all, from the front, and from the back.
    claimed: AtomicUsize,
    from_back: AtomicUsize,
    finished: AtomicUsize,
    panicked: AtomicBool,
}

// SAFETY: the task is `Sync`, and is only called while `for_each` still borrows it.
unsafe impl Send for Job {}
// SAFETY: as above.
unsafe impl Sync for Job {}

impl Job {
    /// The caller works from the front and its helpers from the back. So from one op to the next,
    /// a thread tends to get the same part of a tensor, which is still in its cache. The second
    /// half of the tasks is reversed, so that helpers too go through memory as it is prefetched.
    fn work(&self, goes_on: impl Fn() -> bool, mut next: impl FnMut() -> usize) {
        while goes_on() && self.claimed.fetch_add(1, Relaxed) < self.count {
            let (turn, half) = (next(), self.count / 2);
            let index = if turn < half { turn } else { half + self.count - 1 - turn };
            // SAFETY: `for_each` does not return until this index is counted as finished.
            if catch_unwind(AssertUnwindSafe(|| unsafe { (*self.task)(index) })).is_err() {
                self.panicked.store(true, Relaxed);
            }
            self.finished.fetch_add(1, Release);
        }
    }

    fn help(&self, goes_on: impl Fn() -> bool) {
        self.work(goes_on, || self.count - 1 - self.from_back.fetch_add(1, Relaxed));
    }
}

/// Spins until `done`, and lets other threads have the core if that takes long.
fn spin_until(mut done: impl FnMut() -> bool) {
    loop {
        for _ in 0..128 {
            if done() {
                return;
            }
            std::hint::spin_loop();
        }
        std::thread::yield_now();
    }
}

fn serve() {
    let whereabouts = Whereabouts::of_new_worker();
    let open =
        |jobs: &[Arc<Job>]| jobs.iter().find(|job| job.claimed.load(Relaxed) < job.count).cloned();
    loop {
        let mut jobs = JOBS.lock();
        let Some(job) = open(&jobs).filter(|_| cores::take_spare()) else {
            WAKE.wait(&mut jobs);
            continue;
        };
        drop(jobs);
        AWAKE.fetch_add(1, Relaxed);
        let mut next = Some(job);
        let (mut seen, mut since) = (POSTED.load(SeqCst), Instant::now());
        loop {
            whereabouts.note_awake(true);
            if let Some(job) = next {
                job.help(|| !cores::is_wanted());
                since = Instant::now();
            }
            let wanted =
                || since.elapsed() < if PROGRAMS.load(Relaxed) > 0 { PATIENCE } else { LINGER };
            spin_until(|| POSTED.load(Relaxed) != seen || cores::is_wanted() || !wanted());
            if cores::is_wanted() || std::mem::replace(&mut seen, POSTED.load(SeqCst)) == seen {
                break;
            }
            next = open(&JOBS.lock());
        }
        whereabouts.note_awake(false);
        AWAKE.fetch_sub(1, Relaxed);
        cores::give();
    }
}

fn start_workers() {
    let wanted = thread_count() - 1;
    if WORKERS.load(Relaxed) < wanted {
        for _ in WORKERS.fetch_max(wanted, Relaxed)..wanted {
            // With fewer workers, callers do more themselves.
            let _ = std::thread::Builder::new().name("exla_worker".into()).spawn(serve);
        }
    }
}

/// The caller works too, and waits only for tasks that another thread has begun.
pub fn for_each(count: usize, task: &(dyn Fn(usize) + Sync)) {
    mark!(if count > 1 { "several tasks" } else { "one task" });
    let helpers = count.min(thread_count()).saturating_sub(1);
    if helpers == 0 {
        return (0..count).for_each(|index| {
            cores::share_core_briefly();
            task(index);
        });
    }
    // SAFETY: only the lifetime changes, and `Job::work` keeps to it.
    let task = unsafe {
        std::mem::transmute::<&(dyn Fn(usize) + Sync), *const (dyn Fn(usize) + Sync)>(task)
    };
    let (claimed, from_back, finished) = Default::default();
    let job = Arc::new(Job { task, count, claimed, from_back, finished, panicked: false.into() });
    let spawn = SPAWN.get();
    if let Some(spawn) = spawn {
        for job in std::iter::repeat_n(job.clone(), helpers) {
            // SAFETY: it is set only while `with_helpers` borrows it.
            unsafe { (*spawn)(Box::new(move || job.help(|| true))) };
        }
    } else {
        start_workers();
        JOBS.lock().push(job.clone());
        POSTED.fetch_add(1, SeqCst);
        elsewhere(thread_count() - 1, || {
            (0..helpers).take_while(|_| WAKE.notify_one()).for_each(drop)
        });
    }

    let mut front = 0..;
    let in_turn = || {
        cores::share_core_briefly();
        true
    };
    job.work(in_turn, || front.next().expect("it has no end"));
    if spawn.is_none() {
        JOBS.lock().retain(|other| !Arc::ptr_eq(other, &job));
    }
    spin_until(|| job.finished.load(Acquire) == count);
    assert!(!job.panicked.load(Relaxed), "a kernel panicked");
}

#[test]
fn a_worker_stays_awake_after_its_job() {
    for _ in 0..20 * usize::from(thread_count() > 1) {
        let (caller, ended) = (std::thread::current().id(), Mutex::new(None));
        for_each(2, &|_| match std::thread::current().id() == caller {
            true => spin_until(|| ended.lock().is_some()),
            false => *ended.lock() = Some(Instant::now()),
        });
        spin_until(|| AWAKE.load(Relaxed) == 0);
        assert!(ended.into_inner().is_some_and(|ended| ended.elapsed() >= LINGER));
    }
}

//! Where work runs. What is known to be short runs on the caller's scheduler. Everything else runs
//! on our own threads while the calling process waits for a message.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::error::{Error, Result};

/// The most [work](exla_graph::work) to do on a scheduler: about half a millisecond.
pub const SHORT_WORK: u64 = 1 << 20;
/// The most bytes to copy on a scheduler.
pub const SHORT_COPY: usize = 512 << 10;

/// XLA recurses once for each level of nesting. Only the pages that are touched cost anything.
const STACK: usize = 64 << 20;
/// When the address space is short. It is enough for the deepest nesting that a graph may have.
const LEAST_STACK: usize = 16 << 20;
const IDLE: Duration = Duration::from_secs(5);
/// How long a thread stays awake for the next job. In a loop, that comes sooner than it could be woken.
const LINGER: Duration = Duration::from_micros(100);
const UNLIMITED: usize = usize::MAX;

/// Kernels and copies. Each job waits for a core, and shares it with the others.
pub static COMPUTE: Pool =
    Pool::new("exla_compute", |threads| 2 * threads + 2).computing().lingering();
/// Compilation, which takes much memory.
pub static COMPILE: Pool = Pool::new("exla_compile", |threads| threads.max(2));
/// Threads that mostly wait for a device.
pub static RUN: Pool = Pool::new("exla_run", |threads| 16 + 2 * threads);
/// Programs that have been [admitted](crate::admission), and wait for nothing but a core or a device.
pub static PROGRAMS: Pool = Pool::new("exla_program", |threads| 64 + 4 * threads).lingering();
/// Admitted programs that call back. They may wait for each other, so each gets a thread at once.
pub static CALLING: Pool = Pool::new("exla_calling", |_| UNLIMITED);
/// Serving the effects that are queued on GPUs.
pub static RELAY: Pool = Pool::new("exla_relay", |_| 1);
/// Freeing what is slow to free.
pub static REAP: Pool = Pool::new("exla_reap", |_| 1);

type Job = Box<dyn FnOnce() + Send>;

/// Threads that start on demand, up to a limit, and end when idle.
pub struct Pool {
    name: &'static str,
    /// The most threads, given the budget of those that compute.
    limit: fn(usize) -> usize,
    computes: bool,
    lingers: bool,
    /// How many jobs have been added, for a look that takes no lock.
    added: AtomicUsize,
    state: Mutex<PoolState>,
    work_added: Condvar,
}

struct PoolState {
    queue: VecDeque<Job>,
    threads: usize,
    idle: usize,
    /// Whether one of the idle threads is awake.
    is_lingering: bool,
}

impl Pool {
    const fn new(name: &'static str, limit: fn(usize) -> usize) -> Self {
        let state = Mutex::new(PoolState {
            queue: VecDeque::new(),
            threads: 0,
            idle: 0,
            is_lingering: false,
        });
        Self {
            name,
            limit,
            computes: false,
            lingers: false,
            added: AtomicUsize::new(0),
            state,
            work_added: Condvar::new(),
        }
    }

    const fn computing(mut self) -> Self {
        self.computes = true;
        self
    }

    const fn lingering(mut self) -> Self {
        self.lingers = true;
        self
    }

    pub fn spawn(&'static self, job: impl FnOnce() + Send + 'static) -> Result<()> {
        let (limit, mut state) = ((self.limit)(exla_kernels::thread_count()), self.state.lock());
        if state.queue.len() >= state.idle && state.threads < limit {
            // A stack counts against a limit on the address space, so it is not taken lightly.
            let needed = state.threads == 0 || limit == UNLIMITED;
            let has_room = exla_kernels::has_headroom(STACK);
            if needed || has_room {
                let stack = if has_room { STACK } else { LEAST_STACK };
                let thread = std::thread::Builder::new().name(self.name.into()).stack_size(stack);
                match thread.spawn(|| self.serve()) {
                    Ok(_) => state.threads += 1,
                    Err(error) if needed => {
                        return Err(Error::Limit(format!("cannot start a thread: {error}")));
                    }
                    Err(_) => {}
                }
            }
        }
        state.queue.push_back(Box::new(job));
        self.added.fetch_add(1, Relaxed);
        let needs_waking = state.queue.len() > usize::from(state.is_lingering);
        drop(state);
        if needs_waking {
            self.work_added.notify_one();
        }
        Ok(())
    }

    /// Whether a job is waiting for a thread.
    pub fn is_crowded(&self) -> bool {
        let state = self.state.lock();
        state.queue.len() > state.idle
    }

    fn serve(&self) {
        exla_kernels::unbind_thread();
        let mut state = self.state.lock();
        loop {
            if let Some(job) = state.queue.pop_front() {
                let work = || if self.computes { exla_kernels::with_core(job) } else { job() };
                let _ = MutexGuard::unlocked(&mut state, || {
                    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work))
                });
                if self.lingers && state.queue.is_empty() && !state.is_lingering {
                    self.linger(&mut state);
                }
                continue;
            }
            state.idle += 1;
            let timed_out = self.work_added.wait_for(&mut state, IDLE).timed_out();
            state.idle -= 1;
            if timed_out && state.queue.is_empty() {
                state.threads -= 1;
                let last = state.threads == 0;
                drop(state);
                if last {
                    crate::os::process::trim_memory();
                }
                return;
            }
        }
    }

    fn linger(&self, state: &mut MutexGuard<'_, PoolState>) {
        let (seen, since) = (self.added.load(Relaxed), Instant::now());
        (state.idle, state.is_lingering) = (state.idle + 1, true);
        MutexGuard::unlocked(state, || {
            while self.added.load(Relaxed) == seen && since.elapsed() < LINGER {
                std::thread::yield_now();
            }
        });
        (state.idle, state.is_lingering) = (state.idle - 1, false);
    }

    /// Blocks until a single-threaded pool has done all that it was given so far.
    pub fn drain(&'static self) -> Result<()> {
        let (done, waiting) = std::sync::mpsc::channel::<()>();
        self.spawn(move || drop(done))?;
        let _ = exla_kernels::without_core(|| waiting.recv());
        Ok(())
    }
}

/// Drops `value` off the schedulers.
pub fn reap(value: impl Send + 'static) {
    let _ = REAP.spawn(move || drop(value));
}

/// A value that is dropped off the schedulers.
pub struct Reaped<T: Send + 'static>(Option<T>);

impl<T: Send> Reaped<T> {
    pub fn new(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: Send> std::ops::Deref for Reaped<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only `drop` takes it")
    }
}

impl<T: Send> Drop for Reaped<T> {
    fn drop(&mut self) {
        reap(self.0.take());
    }
}

#[test]
fn a_job_starts_at_once_whether_a_thread_lingers_sleeps_or_is_busy() {
    static POOL: Pool = Pool::new("exla_test", |_| 2).lingering();
    for round in 0..400 {
        // Each of two jobs waits for the other, so a missed wake-up would leave both waiting.
        let both = std::sync::Arc::new(std::sync::Barrier::new(2));
        let (done, ended) = std::sync::mpsc::channel();
        for (both, done) in [(both.clone(), done.clone()), (both, done)] {
            POOL.spawn(move || _ = done.send(both.wait())).unwrap();
        }
        (0..2).for_each(|_| _ = ended.recv_timeout(IDLE / 2).expect("a job never started"));
        std::thread::sleep(LINGER * (round % 8) / 4);
    }
}

#[test]
fn a_thread_lingers_after_its_job() {
    static POOL: Pool = Pool::new("exla_test", |_| 1).lingering();
    for _ in 0..20 {
        let (done, ended) = std::sync::mpsc::channel();
        POOL.spawn(move || _ = done.send(Instant::now())).unwrap();
        let ended = ended.recv().unwrap();
        let is_asleep = |state: MutexGuard<'_, PoolState>| state.idle == 1 && !state.is_lingering;
        while !is_asleep(POOL.state.lock()) {
            std::hint::spin_loop();
        }
        assert!(ended.elapsed() >= LINGER);
    }
}

//! Where work runs. What is known to be short runs on the caller's scheduler. Everything else runs
//! on our own threads while the calling process waits for a message.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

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
const UNLIMITED: usize = usize::MAX;

/// Kernels and copies. Each job waits for a core, and shares it with the others.
pub static COMPUTE: Pool = Pool::new("exla_compute", |threads| 2 * threads + 2).computing();
/// Compilation, which takes much memory.
pub static COMPILE: Pool = Pool::new("exla_compile", |threads| threads.max(2));
/// Threads that mostly wait for a device.
pub static RUN: Pool = Pool::new("exla_run", |threads| 16 + 2 * threads);
/// Programs that have been [admitted](crate::admission), and wait for nothing but a core or a device.
pub static PROGRAMS: Pool = Pool::new("exla_program", |threads| 64 + 4 * threads);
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
    state: Mutex<PoolState>,
    work_added: Condvar,
}

struct PoolState {
    queue: VecDeque<Job>,
    threads: usize,
    idle: usize,
}

impl Pool {
    const fn new(name: &'static str, limit: fn(usize) -> usize) -> Self {
        let state = Mutex::new(PoolState { queue: VecDeque::new(), threads: 0, idle: 0 });
        Self { name, limit, computes: false, state, work_added: Condvar::new() }
    }

    const fn computing(mut self) -> Self {
        self.computes = true;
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
        drop(state);
        self.work_added.notify_one();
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
                let _ = parking_lot::MutexGuard::unlocked(&mut state, || {
                    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work))
                });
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

//! The budget of threads that may compute at once, which runs take in turns.
//!
//! A thread takes a core before it computes. While others wait, it passes the core on at the first
//! chance after a short turn, and queues again. Helpers use only the cores that nobody waits for.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::affinity::unbind_thread;

const TURN: Duration = Duration::from_millis(2);
/// A thread that gave way inside an op may hold a lock that the others need. So after this long, it
/// goes on without waiting for them.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

struct Cores {
    busy: usize,
    queue: VecDeque<Arc<Condvar>>,
}

static CORES: Mutex<Cores> = Mutex::new(Cores { busy: 0, queue: VecDeque::new() });
/// The length of the queue, for a look that takes no lock.
static WAITING: AtomicUsize = AtomicUsize::new(0);
static BUDGET: AtomicUsize = AtomicUsize::new(usize::MAX);

thread_local!(static HELD_SINCE: Cell<Option<Instant>> = const { Cell::new(None) });

/// The most threads that compute at once: the budget, within what the process's affinity mask and
/// its container's quota allow.
pub fn thread_count() -> usize {
    static AVAILABLE: LazyLock<usize> = LazyLock::new(|| {
        let count = || std::thread::available_parallelism().map_or(1, usize::from);
        // The caller may be a scheduler that is bound to one core.
        let unbound = std::thread::Builder::new().spawn(move || {
            unbind_thread();
            count()
        });
        unbound.ok().and_then(|thread| thread.join().ok()).unwrap_or_else(count)
    });
    #[cfg(test)]
    if crate::marks::recording::is_on() {
        return 2;
    }
    BUDGET.load(Relaxed).min(*AVAILABLE)
}

pub fn set_thread_count(count: usize) {
    BUDGET.store(count.max(1), Relaxed);
}

/// Whether some thread is waiting for a core.
#[inline]
pub(super) fn is_wanted() -> bool {
    WAITING.load(Relaxed) > 0
}

/// Takes a core for a helper, if one is free. It must be [given back](give).
pub(super) fn take_spare() -> bool {
    let mut cores = CORES.lock();
    let free = cores.busy < thread_count() && cores.queue.is_empty();
    cores.busy += usize::from(free);
    free
}

fn take(patience: Option<Duration>) {
    let mut cores = CORES.lock();
    if cores.busy < thread_count() && cores.queue.is_empty() {
        cores.busy += 1;
        return;
    }
    let turn = Arc::new(Condvar::new());
    cores.queue.push_back(turn.clone());
    WAITING.store(cores.queue.len(), Relaxed);
    let Some(patience) = patience else { return turn.wait(&mut cores) };
    if turn.wait_for(&mut cores, patience).timed_out()
        && let Some(position) = cores.queue.iter().position(|other| Arc::ptr_eq(other, &turn))
    {
        cores.queue.remove(position);
        WAITING.store(cores.queue.len(), Relaxed);
        cores.busy += 1;
    }
}

/// Hands a core to the thread that has waited longest, or else frees it.
pub(super) fn give() {
    let mut cores = CORES.lock();
    let within_budget = cores.busy <= thread_count();
    match cores.queue.pop_front_if(|_| within_budget) {
        Some(next) => drop(next.notify_one()),
        None => cores.busy -= 1,
    }
    WAITING.store(cores.queue.len(), Relaxed);
}

/// Has this thread hold a core, or hold none. Says whether it held one before.
pub(super) fn hold(wanted: bool) -> bool {
    let held = HELD_SINCE.get().is_some();
    if wanted != held {
        if wanted {
            take(None)
        } else {
            give()
        }
        HELD_SINCE.set(wanted.then(Instant::now));
    }
    held
}

/// Lets those who wait have this thread's core first, if it has had its turn.
#[inline]
pub fn share_core() {
    if is_wanted() {
        give_way(None);
    }
}

/// The same, from inside an op.
#[inline]
pub(super) fn share_core_briefly() {
    if is_wanted() {
        give_way(Some(LONGEST_PAUSE));
    }
}

#[cold]
fn give_way(patience: Option<Duration>) {
    if HELD_SINCE.get().is_some_and(|since| since.elapsed() >= TURN) {
        give();
        take(patience);
        HELD_SINCE.set(Some(Instant::now()));
    }
}

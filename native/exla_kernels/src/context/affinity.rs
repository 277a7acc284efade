//! Which cores our threads run on.
//!
//! While the BEAM's schedulers spin on the other cores, Linux often wakes a worker on its waker's own.
//! It then leaves the two there for longer than an op takes. So on a small machine, we move the worker.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicUsize};

use smallvec::SmallVec;

/// With more workers, the system finds idle cores by itself, and each matters less.
const FEW_WORKERS: usize = 3;
const ASLEEP: i32 = -1;

/// The system's id of a worker, which is zero until it starts, and the core that it last worked on.
pub struct Whereabouts {
    thread: AtomicI32,
    core: AtomicI32,
}

/// The last stands for all workers after the first few.
static WORKERS: [Whereabouts; FEW_WORKERS + 1] =
    [const { Whereabouts { thread: AtomicI32::new(0), core: AtomicI32::new(ASLEEP) } }; _];

impl Whereabouts {
    /// Those of this thread, which must never end.
    pub fn of_new_worker() -> &'static Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        unbind_thread();
        let own = &WORKERS[COUNT.fetch_add(1, Relaxed).min(FEW_WORKERS)];
        own.thread.store(system::thread(), Relaxed);
        own
    }

    pub fn note_awake(&self, is_awake: bool) {
        let core = if is_awake { system::core() } else { ASLEEP };
        if self.core.load(Relaxed) != core {
            self.core.store(core, Relaxed);
        }
    }
}

/// Lets a new thread run wherever the process may, even if the thread that started it is bound.
pub fn unbind_thread() {
    system::allow(&[0], None);
}

/// Runs `wake` while the workers that might land on this thread's core are barred from it.
#[inline]
pub fn elsewhere(workers: usize, wake: impl FnOnce()) {
    bar(if workers <= FEW_WORKERS { &WORKERS[..workers] } else { &[] }, wake)
}

#[inline]
fn bar(workers: &[Whereabouts], wake: impl FnOnce()) {
    let (here, mut near) = (system::core(), SmallVec::<[_; FEW_WORKERS]>::new());
    for Whereabouts { thread, core } in workers {
        let is_near = [ASLEEP, here].contains(&core.load(Relaxed));
        near.extend(Some(thread.load(Relaxed)).filter(|&thread| is_near && thread != 0));
    }
    if near.is_empty() {
        return wake();
    }
    system::allow(&near, usize::try_from(here).ok());
    wake();
    system::allow(&near, None);
}

#[cfg(target_os = "linux")]
mod system {
    pub fn thread() -> i32 {
        // SAFETY: it only asks.
        unsafe { libc::syscall(libc::SYS_gettid) as i32 }
    }

    pub fn core() -> i32 {
        // SAFETY: it only asks.
        unsafe { libc::sched_getcpu() }
    }

    /// Gives threads the cores of the process, except one. The system refuses to leave them none.
    pub fn allow(threads: &[i32], except: Option<usize>) {
        // SAFETY: the mask is plain data, of the size that the calls are told, and has that core.
        unsafe {
            let (mut mask, size) = (std::mem::zeroed(), size_of::<libc::cpu_set_t>());
            if libc::sched_getaffinity(libc::getpid(), size, &raw mut mask) == 0 {
                except
                    .filter(|&core| core < 8 * size)
                    .inspect(|&core| libc::CPU_CLR(core, &mut mask));
                threads
                    .iter()
                    .for_each(|&id| _ = libc::sched_setaffinity(id, size, &raw const mask));
            }
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    pub fn thread() -> i32 {
        0
    }

    pub fn core() -> i32 {
        0
    }

    pub fn allow(_: &[i32], _: Option<usize>) {}
}

#[cfg(target_os = "linux")]
#[test]
fn a_sleeping_worker_is_barred_from_one_core_only_while_it_is_woken() {
    let cores = |thread: i32| {
        // SAFETY: the mask is plain data, of the size that the call is told.
        unsafe {
            let mut mask = std::mem::zeroed();
            assert_eq!(libc::sched_getaffinity(thread, size_of_val(&mask), &raw mut mask), 0);
            libc::CPU_COUNT(&mask)
        }
    };
    let (all, own) = (cores(0), system::thread());
    let workers = [Whereabouts { thread: own.into(), core: ASLEEP.into() }];
    let mut meanwhile = 0;
    bar(&workers, || meanwhile = cores(own));
    assert_eq!([meanwhile, cores(own)], [(all - 1).max(1), all]);
}

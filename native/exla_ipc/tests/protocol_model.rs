//! Runs the signalling protocol under every interleaving and reordering that loom models.
//! A lost wake-up shows as a deadlock, and a stale read as a data race.

use std::sync::atomic::Ordering::{self, Acquire, Relaxed};

use exla_ipc::protocol::{self, Bell, Change, Condition, Word};
use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU32;
use loom::sync::{Arc, Condvar, Mutex};

/// A futex as the kernel keeps it: the comparison and the sleep happen under one lock.
#[derive(Default)]
struct Futex {
    value: AtomicU32,
    queue: Mutex<()>,
    woken: Condvar,
}

impl Word for Futex {
    fn load(&self, order: Ordering) -> u32 {
        self.value.load(order)
    }

    fn store(&self, value: u32, order: Ordering) {
        self.value.store(value, order);
    }

    fn update(&self, order: Ordering, change: impl FnMut(u32) -> Option<u32>) -> Option<u32> {
        self.value.fetch_update(order, Acquire, change).ok()
    }

    fn wake_all(&self) {
        let _queue = self.queue.lock().unwrap();
        self.woken.notify_all();
    }

    fn fence(order: Ordering) {
        loom::sync::atomic::fence(order);
    }
}

#[derive(Default)]
struct Shared {
    bell: Futex,
    slots: [Futex; 3],
    /// What each party wrote in each round.
    payloads: [[UnsafeCell<u32>; 2]; 3],
}

// SAFETY: loom checks every access to the cells.
unsafe impl Sync for Shared {}

impl Shared {
    fn wait_until(&self, ready: impl Fn() -> bool) {
        loop {
            let armed = Bell(&self.bell).arm();
            if ready() {
                return;
            }
            let queue = self.bell.queue.lock().unwrap();
            if self.bell.value.load(Relaxed) == armed {
                drop(self.bell.woken.wait(queue));
            }
        }
    }

    fn write(&self, party: usize, round: usize) {
        // SAFETY: loom fails the test if this races.
        self.payloads[party][round].with_mut(|payload| unsafe { *payload = 7 });
    }

    fn read(&self, party: usize, round: usize) -> u32 {
        // SAFETY: as above.
        self.payloads[party][round].with(|payload| unsafe { *payload })
    }
}

fn check(
    parties: usize,
    preemptions: usize,
    party: impl Fn(&Shared, usize) + Copy + Send + Sync + 'static,
) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(move || {
        let shared = Arc::new(Shared::default());
        let spawn = |rank| {
            let shared = shared.clone();
            loom::thread::spawn(move || party(&shared, rank))
        };
        let others: Vec<_> = (1..parties).map(spawn).collect();
        party(&shared, 0);
        others.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

fn barrier(shared: &Shared, rank: usize, parties: usize, rounds: usize) {
    for round in 0..rounds {
        shared.write(rank, round);
        protocol::arrive(&shared.slots[rank], &Bell(&shared.bell), round as u32 + 1);
        shared
            .wait_until(|| protocol::all_arrived(shared.slots[..parties].iter(), round as u32 + 1));
        (0..parties).for_each(|other| assert_eq!(shared.read(other, round), 7));
    }
}

#[test]
fn a_barrier_of_two_can_be_reused() {
    check(2, 3, |shared, rank| barrier(shared, rank, 2, 2));
}

#[test]
fn a_barrier_of_three_releases_everyone() {
    check(3, 1, |shared, rank| barrier(shared, rank, 3, 1));
}

#[test]
fn a_signal_wakes_its_waiter_and_publishes_the_payload() {
    check(2, 5, |shared, rank| {
        let attempt = |condition, change| {
            protocol::attempt(&shared.slots[0], &Bell(&shared.bell), condition, change)
        };
        if rank == 0 {
            shared.write(0, 0);
            attempt(Condition::Always, Change::Set(1));
        } else {
            shared.wait_until(|| attempt(Condition::Equal(1), Change::Set(0)).is_some());
            assert_eq!(shared.read(0, 0), 7);
        }
    });
}

//! How processes signal and wait through shared words. It is generic over the word so that the
//! tests can run it under a model checker.

use std::sync::atomic::Ordering::{self, AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{self, AtomicU32};

/// An atomic `u32` that threads can sleep on.
pub trait Word {
    fn load(&self, order: Ordering) -> u32;
    fn store(&self, value: u32, order: Ordering);
    /// Replaces the value with `change(value)` unless that is `None`. Gives the old value if so.
    fn update(&self, order: Ordering, change: impl FnMut(u32) -> Option<u32>) -> Option<u32>;
    fn wake_all(&self);
    fn fence(order: Ordering);
}

impl Word for AtomicU32 {
    fn load(&self, order: Ordering) -> u32 {
        self.load(order)
    }

    fn store(&self, value: u32, order: Ordering) {
        self.store(value, order);
    }

    fn update(&self, order: Ordering, change: impl FnMut(u32) -> Option<u32>) -> Option<u32> {
        self.fetch_update(order, Acquire, change).ok()
    }

    fn wake_all(&self) {
        crate::platform::wake_all(self);
    }

    fn fence(order: Ordering) {
        atomic::fence(order);
    }
}

/// A word that is odd while someone may be asleep on it. While nobody is, a signal costs no
/// system call.
pub struct Bell<'a, W>(pub &'a W);

impl<W: Word> Bell<'_, W> {
    /// Call this, then look at the slots, and only then sleep while the bell has the value returned.
    pub fn arm(&self) -> u32 {
        let before = self.0.update(Relaxed, |value| Some(value | 1));
        // With the fence in `ring`: either the sleeper sees the change, or the ringer sees the bit.
        W::fence(SeqCst);
        before.unwrap_or(0) | 1
    }

    /// Call this after changing a slot.
    pub fn ring(&self) {
        W::fence(SeqCst);
        if self.0.update(Relaxed, |value| (value & 1 == 1).then(|| value.wrapping_add(1))).is_some()
        {
            self.0.wake_all();
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Condition {
    Always,
    Equal(u32),
    /// Counts modulo 2^32, so a counter may wrap: the slot is ahead by less than 2^31.
    AtLeast(u32),
}

impl Condition {
    pub fn holds(self, value: u32) -> bool {
        match self {
            Self::Always => true,
            Self::Equal(wanted) => value == wanted,
            Self::AtLeast(wanted) => value.wrapping_sub(wanted) as i32 >= 0,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    None,
    Set(u32),
    Add(u32),
}

/// Makes the change if the condition holds, atomically. Gives the value found if it did.
pub fn attempt<W: Word>(
    slot: &W,
    bell: &Bell<'_, W>,
    condition: Condition,
    change: Change,
) -> Option<u32> {
    let changed = |value: u32| match change {
        Change::Set(new) => new,
        Change::Add(amount) => value.wrapping_add(amount),
        Change::None => value,
    };
    if change == Change::None {
        return Some(slot.load(Acquire)).filter(|&value| condition.holds(value));
    }
    let old = slot.update(AcqRel, |value| condition.holds(value).then(|| changed(value)))?;
    bell.ring();
    Some(old)
}

/// In a barrier each party counts its own arrivals, in a slot that only it writes.
pub fn arrive<W: Word>(own: &W, bell: &Bell<'_, W>, round: u32) {
    own.store(round, Release);
    bell.ring();
}

/// A fast party may already have arrived at the next round.
pub fn all_arrived<'a, W: Word + 'a>(
    mut arrivals: impl Iterator<Item = &'a W>,
    round: u32,
) -> bool {
    arrivals.all(|slot| Condition::AtLeast(round).holds(slot.load(Acquire)))
}

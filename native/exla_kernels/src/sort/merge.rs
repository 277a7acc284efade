//! Merges two sorted runs of keys, a vector at a time (Inoue and others, AA-Sort, 2007).

use std::hint::select_unpredictable;

use rten_simd::Isa;

use super::network::{Word, against, ordered};
use crate::simd::{Vector, for_each_isa, from_lanes, lane, lanes, load, store};

for_each_isa! {
    /// `out` must be as long as the runs together.
    pub fn merge<K: Word>(_isa: I, first: &'a [K], second: &'a [K], out: &'a mut [K]) {
        let (lanes, mut near, mut far) = (lanes::<K, I>(), first, second);
        // Once a run is down to keys that equal the filler, it makes no difference which is read.
        let head = |run: &[K]| *run.first().unwrap_or(&K::LAST);
        // The largest keys of those that have been read.
        let mut held = take::<K, I>(&mut near);
        for chunk in out.chunks_mut(lanes) {
            let swaps = head(far) < head(near);
            (near, far) = (select_unpredictable(swaps, far, near), select_unpredictable(swaps, near, far));
            let next = take::<K, I>(&mut near);
            let [low, high] = ordered::<K, I>(held, from_lanes::<K, I>(|i| lane::<K, I>(&next, lanes - 1 - i)));
            let low = sorted::<K, I>(low);
            held = sorted::<K, I>(high);
            if chunk.len() == lanes {
                // SAFETY: the chunk is a whole vector.
                unsafe { store::<K, I>(low, chunk.as_mut_ptr()) };
            } else {
                chunk.iter_mut().enumerate().for_each(|(i, key)| *key = lane::<K, I>(&low, i));
            }
        }
    }
}

/// The next vector of a run, filled up with the largest key.
#[inline(always)]
fn take<K: Word, I: Isa>(run: &mut &[K]) -> Vector<I> {
    match run.split_off(..lanes::<K, I>()) {
        // SAFETY: it is a whole vector.
        Some(keys) => unsafe { load::<K, I>(keys.as_ptr()) },
        None => {
            let rest = std::mem::take(run);
            from_lanes::<K, I>(|i| rest.get(i).copied().unwrap_or(K::LAST))
        }
    }
}

/// Sorts a vector whose keys rise and then fall, or fall and then rise.
#[inline(always)]
fn sorted<K: Word, I: Isa>(mut keys: Vector<I>) -> Vector<I> {
    macro_rules! steps {
        ($($distance:literal),*) => {$(
            if lanes::<K, I>() > $distance {
                keys = against::<K, I>([keys; 2], $distance, $distance);
            }
        )*};
    }
    steps!(8, 4, 2, 1);
    keys
}

//! A bitonic sorting network for keys of 32 or 64 bits. It has no branch that depends on them, and compares a
//! vector at a time.
//!
//! The number of a key's lane is taken as the high bits of its position. The network seldom compares
//! along those, so nearly every step is between the same lanes of two vectors.

use rten_simd::Isa;

use crate::number::Plain;
use crate::simd::{Vector, for_each_isa, from_lanes, lane, lanes};

/// The vectors that go through three steps together, in registers.
const GROUP: usize = 8;
const MOST_LANES: usize = 16;

pub trait Word: Plain + Ord + Into<u64> {
    /// It fills the places that have no key.
    const LAST: Self;
}

impl Word for u32 {
    const LAST: Self = Self::MAX;
}

impl Word for u64 {
    const LAST: Self = Self::MAX;
}

/// How many keys the network for `length` of them has.
pub fn size(length: usize) -> usize {
    length.next_power_of_two().max(GROUP * MOST_LANES)
}

/// `spare` must have room for the network's [`size`], and be aligned for vectors.
pub fn sort<K: Word>(keys: &mut [K], spare: &mut [K]) {
    let (all, mut lanes) = (&mut spare[..size(keys.len())], 0);
    all[..keys.len()].copy_from_slice(keys);
    all[keys.len()..].fill(K::LAST);
    // SAFETY: any bits are a valid vector, and valid keys.
    unsafe { sort_by_lanes(all, &mut lanes) };
    let count = all.len() / lanes;
    let (whole, rest) = keys.split_at_mut(keys.len() / count * count);
    let last = all.iter().skip(whole.len() / count).step_by(lanes);
    rest.iter_mut().zip(last).for_each(|(key, &sorted)| *key = sorted);
    exla_linalg::transpose(whole.chunks_exact_mut(count), |at| &all[at * lanes..]);
}

for_each_isa! {
    /// Leaves the smallest keys in the first lane of the vectors, and so on, and says how many lanes
    /// those have.
    unsafe fn sort_by_lanes<K: Word>(_isa: I, all: &'a mut [K], lane_count: &'a mut usize) {
        let ([], vectors, []) = all.align_to_mut::<Vector<I>>() else {
            unreachable!("the memory is aligned")
        };
        sort_vectors::<K, I>(vectors);
        *lane_count = lanes::<K, I>();
    }
}

#[inline(always)]
fn sort_vectors<K: Word, I: Isa>(vectors: &mut [Vector<I>]) {
    for dst in vectors.as_chunks_mut::<GROUP>().0 {
        let mut group = *dst;
        macro_rules! compare {
            ($($low:literal $high:literal),*) => {
                $([group[$low], group[$high]] = ordered::<K, I>(group[$low], group[$high]);)*
            };
        }
        // The shortest network for eight.
        compare!(0 2, 1 3, 4 6, 5 7, 0 4, 1 5, 2 6, 3 7, 0 1, 2 3, 4 5, 6 7);
        compare!(2 4, 3 5, 1 4, 3 6, 1 2, 3 4, 5 6);
        *dst = group;
    }
    // Each round merges pairs of sorted runs: first within each lane, and then of whole lanes.
    let (count, mut length) = (vectors.len(), GROUP);
    while length < count * lanes::<K, I>() {
        match length / count {
            0 => {
                for run in vectors.chunks_exact_mut(2 * length) {
                    let (low, high) = run.split_at_mut(length);
                    for (a, b) in low.iter_mut().zip(high.iter_mut().rev()) {
                        [*a, *b] = ordered::<K, I>(*a, *b);
                    }
                }
            }
            1 => merge_lanes::<K, I, 1>(vectors),
            2 => merge_lanes::<K, I, 2>(vectors),
            4 => merge_lanes::<K, I, 4>(vectors),
            _ => merge_lanes::<K, I, 8>(vectors),
        }
        let mut unsorted = length.min(count);
        while unsorted > 1 {
            unsorted /= match unsorted.ilog2() % 3 {
                0 => split::<K, I, 8>(vectors, unsorted),
                1 => split::<K, I, 2>(vectors, unsorted),
                _ => split::<K, I, 4>(vectors, unsorted),
            };
        }
        length *= 2;
    }
}

#[inline(always)]
pub fn ordered<K: Word, I: Isa>(a: Vector<I>, b: Vector<I>) -> [Vector<I>; 2] {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a vector of each size exists only where its instructions do.
    unsafe {
        use std::arch::x86_64::*;
        use std::mem::transmute_copy as cast;
        macro_rules! both {
            ($($op:ident),*) => { [$(cast(&$op(cast(&a), cast(&b)))),*] };
        }
        match [size_of::<K>(), size_of::<Vector<I>>()] {
            [4, 32] => return both!(_mm256_min_epu32, _mm256_max_epu32),
            [4, 64] => return both!(_mm512_min_epu32, _mm512_max_epu32),
            [8, 64] => return both!(_mm512_min_epu64, _mm512_max_epu64),
            _ => {}
        }
    }
    let at = lane::<K, I>;
    [
        from_lanes::<K, I>(|i| at(&a, i).min(at(&b, i))),
        from_lanes::<K, I>(|i| at(&a, i).max(at(&b, i))),
    ]
}

/// In each run of `length` vectors, the keys of a lane rise and then fall. This cuts it into `N` such
/// runs, none of which has a key above one of the next, and gives `N`.
#[inline(always)]
fn split<K: Word, I: Isa, const N: usize>(vectors: &mut [Vector<I>], length: usize) -> usize {
    let part = length / N;
    for run in vectors.chunks_exact_mut(N * part) {
        for first in 0..part {
            let mut group = [run[first]; N];
            for i in 0..N {
                group[i] = run[first + i * part];
            }
            for distance in [4, 2, 1] {
                for i in 0..N {
                    if i & distance == 0 && i + distance < N {
                        [group[i], group[i + distance]] =
                            ordered::<K, I>(group[i], group[i + distance]);
                    }
                }
            }
            for i in 0..N {
                run[first + i * part] = group[i];
            }
        }
    }
    N
}

/// The steps across lanes that merge sorted runs of `WIDTH` lanes into runs of twice as many.
#[inline(always)]
fn merge_lanes<K: Word, I: Isa, const WIDTH: usize>(vectors: &mut [Vector<I>]) {
    let (low, high) = vectors.split_at_mut(vectors.len() / 2);
    for (a, b) in low.iter_mut().zip(high.iter_mut().rev()) {
        let mut pair = [
            against::<K, I>([*a, *b], 2 * WIDTH - 1, WIDTH),
            against::<K, I>([*b, *a], 2 * WIDTH - 1, WIDTH),
        ];
        for vector in &mut pair {
            if WIDTH > 4 {
                *vector = against::<K, I>([*vector; 2], 4, 4);
            }
            if WIDTH > 2 {
                *vector = against::<K, I>([*vector; 2], 2, 2);
            }
            if WIDTH > 1 {
                *vector = against::<K, I>([*vector; 2], 1, 1);
            }
        }
        [*a, *b] = pair;
    }
}

/// Each lane meets the one of `other` whose number differs in the bits of `flip`. It keeps the larger
/// key if its own number has the bit `upper`.
#[inline(always)]
pub fn against<K: Word, I: Isa>(
    [own, other]: [Vector<I>; 2],
    flip: usize,
    upper: usize,
) -> Vector<I> {
    let turned = from_lanes::<K, I>(|i| lane::<K, I>(&other, (i ^ flip) % lanes::<K, I>()));
    let both = ordered::<K, I>(own, turned);
    from_lanes::<K, I>(|i| lane::<K, I>(&both[usize::from(i & upper != 0)], i))
}

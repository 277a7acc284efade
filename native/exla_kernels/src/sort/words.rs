//! Sorts keys of 32 or 64 bits. A row that suits no network is merged from pieces that do. A long one of 32 bits is
//! dealt into parts that follow each other in order, and which threads then sort in the cache.

use super::merge::merge;
use super::network::{self, Word};
use super::radix;
use crate::context::threads::{Shared, for_each};
use crate::matmul::lanes_here;

/// The fewest keys that are worth a network, and the most that one takes.
const NETWORK_FROM: usize = 40;
const NETWORK_UP_TO: usize = 8192;
/// Between these lengths, merging beats both a network that is a quarter padding and dealing.
const MERGED_FROM: usize = 1024;
const MERGED_UP_TO: usize = 1 << 16;
/// The keys in a part, unless they are too much alike to be told apart by their buckets.
const PART: usize = 2048;
const BUCKET_BITS: u32 = 13;

/// Whether [`sort_short`] pays for so many keys of 64 bits. Only AVX-512 orders those in one instruction.
pub fn suits_long_keys(length: usize) -> bool {
    (NETWORK_FROM..=MERGED_UP_TO).contains(&length) && lanes_here::<u64>() >= 8
}

/// How many keys `spare` must have room for.
pub fn spare_length(length: usize) -> usize {
    if length <= NETWORK_UP_TO { network::size(length) } else { length }
}

/// `spare` must be aligned for vectors.
pub fn sort(keys: &mut [u32], spare: &mut [u32]) {
    match keys.len() {
        length if length <= MERGED_UP_TO => sort_short(keys, spare),
        length if length > u32::MAX as usize => keys.sort_unstable(),
        length => sort_in_parts(keys, &mut spare[..length]),
    }
}

/// `spare` must be aligned for vectors.
pub fn sort_short<K: Word>(keys: &mut [K], spare: &mut [K]) {
    let (length, size) = (keys.len(), keys.len().next_power_of_two());
    if length < NETWORK_FROM {
        keys.sort_unstable();
    } else if length > NETWORK_UP_TO || (MERGED_FROM..=size / 4 * 3).contains(&length) {
        mark!("merge");
        keys.chunks_mut(size / 2).for_each(|piece| sort_short(piece, spare));
        spare[..length].copy_from_slice(keys);
        merge(&spare[..size / 2], &spare[size / 2..length], keys);
    } else {
        mark!("bitonic network");
        network::sort(keys, spare);
    }
}

fn sort_in_parts(keys: &mut [u32], spare: &mut [u32]) {
    #[repr(align(64))]
    struct Aligned([u32; NETWORK_UP_TO]);
    const PARTS_IN_TASK: usize = 8;

    let starts = deal(keys, spare);
    let [keys, dealt] = [keys, spare].map(|all| Shared::new(all.as_mut_ptr()));
    for_each((starts.len() - 1).div_ceil(PARTS_IN_TASK), &|task| {
        let mut room = Aligned([0; NETWORK_UP_TO]);
        for bounds in starts[task * PARTS_IN_TASK..].windows(2).take(PARTS_IN_TASK) {
            // SAFETY: the part is inside both slices, and goes to one task.
            let [keys, dealt] = [&keys, &dealt].map(|all| unsafe {
                std::slice::from_raw_parts_mut(all.at(bounds[0] as isize), bounds[1] - bounds[0])
            });
            keys.copy_from_slice(dealt);
            match keys.len() <= NETWORK_UP_TO {
                true => sort(keys, &mut room.0),
                false => radix::sort(keys, dealt, 32, u64::from),
            }
        }
    });
}

/// Gives the start of each part in `out`, and then the end of the last.
fn deal(keys: &[u32], out: &mut [u32]) -> Vec<usize> {
    const BUCKETS: usize = 1 << BUCKET_BITS;
    let widen = |(low, high): (u32, u32), &key: &u32| (low.min(key), high.max(key));
    let (low, high) = vectorized!(keys.iter().fold((u32::MAX, 0), widen));
    let shift = (u32::BITS - (high - low).leading_zeros()).saturating_sub(BUCKET_BITS);
    let bucket = |key: u32| ((key - low) >> shift) as usize % BUCKETS;

    // It has the size of each bucket, and then the number of its part.
    let mut table = [0u32; BUCKETS];
    keys.iter().for_each(|&key| table[bucket(key)] += 1);
    let (mut starts, mut end) = (vec![0], 0);
    for entry in &mut table {
        let (count, start) = (*entry as usize, starts[starts.len() - 1]);
        if count > 0 && end > start && end + count - start > PART {
            starts.push(end);
        }
        (*entry, end) = (starts.len() as u32 - 1, end + count);
    }
    let mut next = starts.clone();
    for &key in keys {
        let place = &mut next[table[bucket(key)] as usize];
        out[*place] = key;
        *place += 1;
    }
    starts.push(end);
    starts
}

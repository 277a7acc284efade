//! Sorts the rows of a matrix. Equal elements keep their order, and NaN is above infinity.

use bytemuck::{bytes_of, cast_slice_mut};

use super::lanewise::{LANES, Network};
use super::{radix, words};
use crate::Result;
use crate::context::threads::{Shared, for_ranges};
use crate::context::workspace::{Workspace, with_workspace};
use crate::number::{Number, Plain};

/// From this length on, sorting by digits beats comparing, for each 32 bits of the key.
const RADIX_FROM: usize = 256;
/// Up to this length, a network beats digits on keys with their positions.
const PAIRS_IN_VECTORS_UP_TO: usize = 8192;

/// A key above a position, which breaks ties and so makes an unstable sort stable.
trait Pair: Plain + Ord {
    fn new(key: u64, position: usize) -> Self;
    fn key(self) -> u64;
    fn position(self) -> i64;
}

macro_rules! pairs {
    ($($Pair:ty: $Half:ty),*) => {$(
        impl Pair for $Pair {
            #[inline(always)]
            fn new(key: u64, position: usize) -> Self { (key as Self) << <$Half>::BITS | position as Self }
            #[inline(always)]
            fn key(self) -> u64 { (self >> <$Half>::BITS) as u64 }
            #[inline(always)]
            fn position(self) -> i64 { self as $Half as i64 }
        }
    )*};
}

pairs!(u64: u32, u128: u64);

fn by_digits(length: usize, bits: usize) -> bool {
    (RADIX_FROM * bits.div_ceil(32).pow(2)..1 << 32).contains(&length)
}

type RowTask<'a, T> = dyn Fn(usize, &mut [T], &mut [u8]) + Sync + 'a;

/// Calls `task(index, row, workspace)` on each row of `out`. All but the last have `length` elements.
fn for_rows<T: Plain>(
    out: &mut [T],
    length: usize,
    cost: usize,
    bytes: usize,
    task: &RowTask<'_, T>,
) -> Result<()> {
    let (count, start) = (out.len(), Shared::new(out.as_mut_ptr()));
    for_ranges(count.div_ceil(length), cost, &|rows| {
        with_workspace(Workspace::size_of::<u8>(bytes), |mut space| {
            let space = space.take(bytes);
            for index in rows {
                let (first, length) = (index * length, length.min(count - index * length));
                // SAFETY: each row is inside `out`, and goes to one task.
                let row =
                    unsafe { std::slice::from_raw_parts_mut(start.at(first as isize), length) };
                task(index, row, space);
            }
        })
    })
}

/// Sorts the keys themselves, which is sound if each stands for one value. That is not so for NaN
/// and -0.0, and then it does nothing and says so.
pub fn sort<T: Number>(x: &[T], length: usize, descending: bool, out: &mut [T]) -> Result<bool> {
    let keeps_bits = |value: &T| bytes_of(&T::of_sort_key(value.sort_key())) == bytes_of(value);
    if !vectorized!(x.iter().fold(true, |all, value| all & keeps_bits(value))) {
        return Ok(false);
    }
    match size_of::<T>() {
        1 => sort_keys::<T, u8>(x, length, descending, cast_slice_mut(out), |key| key as u8),
        2 => sort_keys::<T, u16>(x, length, descending, cast_slice_mut(out), |key| key as u16),
        4 => sort_keys::<T, u32>(x, length, descending, cast_slice_mut(out), |key| key as u32),
        _ => sort_keys::<T, u64>(x, length, descending, cast_slice_mut(out), |key| key),
    }?;
    Ok(true)
}

/// `Key` is as wide as `T`.
fn sort_keys<T: Number, Key: Plain + Ord + Into<u64>>(
    x: &[T],
    length: usize,
    descending: bool,
    out: &mut [Key],
    narrow: impl Fn(u64) -> Key + Sync,
) -> Result<()> {
    let flip = if descending { u64::MAX >> (64 - 8 * size_of::<T>()) } else { 0 };
    let network = (size_of::<T>() == 4).then(|| Network::new(x.len() / length, length)).flatten();
    let (length, spare) = match network {
        Some(_) => (LANES * length, LANES * length),
        None if size_of::<T>() >= 4 => (length, words::spare_length(length)),
        None => (length, length),
    };
    for_rows(out, length, 16 * length, spare * size_of::<T>(), &|index, row, spare| {
        let pairs = row.iter_mut().zip(&x[index * length..]);
        vectorized!(widest if size_of::<T>() == 4, pairs.for_each(|(key, value)| *key = narrow(value.sort_key() ^ flip)));
        match &network {
            Some(network) => network.sort(cast_slice_mut(row), cast_slice_mut(spare)),
            None => sort_plain(row, cast_slice_mut(spare)),
        }
        vectorized!(for key in row.iter_mut() {
            *key = bytemuck::cast(T::of_sort_key((*key).into() ^ flip));
        });
    })
}

fn sort_plain<Key: Plain + Ord + Into<u64>>(keys: &mut [Key], spare: &mut [Key]) {
    match by_digits(keys.len(), 8 * size_of::<Key>()) {
        _ if size_of::<Key>() == 4 => words::sort(cast_slice_mut(keys), cast_slice_mut(spare)),
        _ if size_of::<Key>() == 8 && words::suits_long_keys(keys.len()) => {
            words::sort_short::<u64>(cast_slice_mut(keys), cast_slice_mut(spare))
        }
        true => radix::sort(keys, &mut spare[..keys.len()], 8 * size_of::<Key>(), Into::into),
        false => keys.sort_unstable(),
    }
}

/// Gives the positions of each row's first elements in order, as many as `out` has room for.
pub fn order<T: Number>(x: &[T], length: usize, descending: bool, out: &mut [i64]) -> Result<()> {
    let (bits, flip) =
        (8 * size_of::<T>(), if descending { u64::MAX >> (64 - 8 * size_of::<T>()) } else { 0 });
    let keys = |start: usize, keys: &mut [u64]| {
        vectorized!(
            keys.iter_mut()
                .zip(&x[start..])
                .for_each(|(key, value)| *key = value.sort_key() ^ flip)
        )
    };
    match bits <= 32 && length < 1 << 32 {
        true => order_by::<u64>(&keys, [x.len() / length, length], bits, out),
        false => order_by::<u128>(&keys, [x.len() / length, length], bits, out),
    }
}

/// `keys` fills a slice with the keys of the elements from some position on.
fn order_by<P: Pair>(
    keys: &(dyn Fn(usize, &mut [u64]) + Sync),
    [rows, length]: [usize; 2],
    bits: usize,
    out: &mut [i64],
) -> Result<()> {
    const BATCH: usize = 256;
    let kept = out.len() / rows;
    // For a few of many, only the candidates so far are kept, and thinned out when there are enough.
    let room = length.min(4 * kept + 2 * BATCH);
    let is_short = size_of::<P>() == 8 && length <= PAIRS_IN_VECTORS_UP_TO;
    let in_vectors = is_short && kept == length && words::suits_long_keys(length);
    let radix = by_digits(kept, bits) && kept == length;
    let spare = if in_vectors { words::spare_length(length) } else { room * usize::from(radix) };
    let cost = 2 * length + 32 * kept;
    for_rows(out, kept, cost, (spare + room) * size_of::<P>(), &|index, order, space| {
        let (spare, pairs) = cast_slice_mut::<_, P>(space).split_at_mut(spare);
        let (mut count, mut limit, mut batch) = (0, None, [0; BATCH]);
        for first in (0..length).step_by(BATCH) {
            let batch = &mut batch[..BATCH.min(length - first)];
            keys(index * length + first, batch);
            if count + batch.len() > room {
                (limit, count) = (Some(pairs[..count].select_nth_unstable(kept - 1).1.key()), kept);
            }
            let is_candidate = |key: u64| limit.is_none_or(|limit| key < limit);
            vectorized!(for (group, first) in batch.chunks(16).zip((first..).step_by(16)) {
                // After the first few, most groups have none.
                if group.iter().fold(false, |any, &key| any | is_candidate(key)) {
                    mark!("group with a candidate");
                    for (&key, position) in
                        group.iter().zip(first..).filter(|(key, _)| is_candidate(**key))
                    {
                        pairs[count] = P::new(key, position);
                        count += 1;
                    }
                }
            })
        }
        if in_vectors {
            words::sort_short::<u64>(cast_slice_mut(pairs), cast_slice_mut(spare));
        } else if radix {
            radix::sort(pairs, spare, bits, P::key);
        } else {
            if kept < count {
                pairs[..count].select_nth_unstable(kept);
            }
            pairs[..kept].sort_unstable();
        }
        order.iter_mut().zip(pairs).for_each(|(dst, pair)| *dst = pair.position());
    })
}

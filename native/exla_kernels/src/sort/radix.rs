//! A stable sort by the digits of an integer key, least significant first.

use crate::number::Plain;

const MOST_BITS: usize = 11;
/// From this length on, fewer passes are worth their larger tables.
const WIDE_DIGITS_FROM: usize = 8192;

/// Sorts `items` by the low `bits` of their keys. `spare` must be as long, and shorter than 2^32.
#[inline(always)]
pub fn sort<'a, T: Plain>(
    items: &'a mut [T],
    spare: &'a mut [T],
    bits: usize,
    key: impl Fn(T) -> u64,
) {
    let width = if items.len() < WIDE_DIGITS_FROM { 8 } else { MOST_BITS };
    let mask = ((1 << width) - 1) % (1 << MOST_BITS);
    let digit = |item: T, shift: usize| key(item).wrapping_shr(shift as u32) as usize & mask;
    let mut tables = [[0u32; 1 << MOST_BITS]; 2];
    let [mut next, mut counts] = tables.each_mut();
    items.iter().for_each(|&item| counts[digit(item, 0)] += 1);
    let (mut from, mut to, mut moved) = (items, spare, false);
    for shift in (0..bits).step_by(width) {
        std::mem::swap(&mut next, &mut counts);
        counts[..=mask].fill(0);
        if next[digit(from[0], shift)] as usize == from.len() {
            from.iter().for_each(|&item| counts[digit(item, shift + width)] += 1);
            continue;
        }
        next[..=mask].iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        let is_last = shift + width >= bits;
        // Each pass counts the digits of the next.
        for &item in from.iter() {
            let dst = &mut next[digit(item, shift)];
            to[*dst as usize] = item;
            *dst += 1;
            if !is_last {
                counts[digit(item, shift + width)] += 1;
            }
        }
        (from, to, moved) = (to, from, !moved);
    }
    if moved {
        to.copy_from_slice(from);
    }
}

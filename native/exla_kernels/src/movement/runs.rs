//! Copies runs of bytes. For short runs, a loop over vectors beats calling the C library.

use crate::simd::{for_each_isa, lanes, load, prefetch, store};

const LINE: usize = 64;
/// From this length on, the library need not read the lines that it overwrites. That wins, unless
/// the source is one run that stays in the first-level cache.
const LONG: usize = 2 << 10;
const CACHED: usize = 32 << 10;
/// How much of the next run to ask for. The processor finds the rest by itself.
const AHEAD: usize = 16 * LINE;

/// Copies `length` bytes from each of `starts` to places in `out` that are `apart`.
pub fn copy_runs(source: &[u8], starts: &[usize], length: usize, out: &mut [u8], apart: usize) {
    let repeats = matches!(starts, [first, .., last] if first == last);
    if (LINE..if repeats { CACHED } else { LONG }).contains(&length) {
        mark!("runs in vectors");
        // SAFETY: no vector is longer than a line.
        return unsafe { in_vectors(source, starts, length, out, apart) };
    }
    for (index, &start) in starts.iter().enumerate() {
        out[index * apart..][..length].copy_from_slice(&source[start..][..length]);
    }
}

for_each_isa! {
    /// A run must be at least as long as a vector.
    unsafe fn in_vectors<>(isa: I, source: &'a [u8], starts: &'a [usize], length: usize, out: &'a mut [u8], apart: usize) {
        let width = lanes::<u8, I>();
        for (index, &start) in starts.iter().enumerate() {
            let (from, to) = (source[start..][..length].as_ptr(), out[index * apart..][..length].as_mut_ptr());
            let next = source.as_ptr().wrapping_add(*starts.get(index + 1).unwrap_or(&start));
            prefetch(isa, next);
            // The first and the last vector overlap the others, whose stores are aligned.
            store::<u8, I>(load::<u8, I>(from), to);
            let mut at = width - to.addr() % width;
            while at + width < length {
                if at < AHEAD {
                    prefetch(isa, next.wrapping_add(at));
                }
                store::<u8, I>(load::<u8, I>(from.add(at)), to.add(at));
                at += width;
            }
            store::<u8, I>(load::<u8, I>(from.add(length - width)), to.add(length - width));
        }
    }
}

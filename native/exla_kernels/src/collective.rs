//! The loops of collectives, on memory that ranks on other cores use too.
//!
//! Each makes one pass, so that memory is read and written at once. A `result` that bypasses the
//! cache must start at a multiple of [`ALIGNMENT`].

use std::ops::{Add, Div};

use exla_graph::ElementType;
use rten_simd::Isa;

use crate::ALIGNMENT;
use crate::simd::{
    Vector, finish_uncached, for_each_isa, from_lanes, lane, lanes, load, store, store_uncached,
};

/// A shorter copy is not worth the wait for its stores to reach memory.
const UNCACHED_COPY_FROM: usize = 1024;

/// How a target is written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Writing {
    Cached,
    /// Straight to memory, where the processor can. An ordinary store first fetches its cache line.
    Uncached,
}

impl Writing {
    fn check(self, target: &[u8], length: usize) {
        assert_eq!(target.len(), length);
        assert!(self == Self::Cached || target.as_ptr().addr().is_multiple_of(ALIGNMENT));
    }

    /// # Safety
    /// A vector must be writable at `address`, a whole number of vectors into a checked target.
    #[inline(always)]
    unsafe fn store<T, I: Isa>(self, vector: Vector<I>, address: *mut T) {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Cached => store::<T, I>(vector, address),
                Self::Uncached => store_uncached::<T, I>(vector, address),
            }
        }
    }

    fn finish(self) {
        if self == Self::Uncached {
            finish_uncached();
        }
    }
}

/// The target may start anywhere.
pub fn copy(source: &[u8], target: &mut [u8], writing: Writing) {
    if writing == Writing::Cached || source.len() < UNCACHED_COPY_FROM {
        return target.copy_from_slice(source);
    }
    let (head, rest) = target.split_at_mut(target.as_ptr().addr().wrapping_neg() % ALIGNMENT);
    let (first, source) = source.split_at(head.len());
    head.copy_from_slice(first);
    writing.check(rest, source.len());
    // SAFETY: the target has been checked.
    unsafe { copy_uncached(source, rest) };
    writing.finish();
}

/// Moves what `shared` holds to `result`, and puts `next` in its place.
pub fn replace(shared: &mut [u8], next: &[u8], result: &mut [u8], writing: Writing) {
    assert_eq!(shared.len(), next.len());
    writing.check(result, shared.len());
    // SAFETY: the lengths and the result have been checked.
    unsafe { replace_vectors(shared, next, result, writing) };
    writing.finish();
}

/// The same elements from each rank of a group.
pub struct Terms<'a, 'b> {
    pub rank: usize,
    pub own: &'a [u8],
    /// Those of the other ranks, in their order.
    pub others: &'a mut [&'b mut [u8]],
}

/// Adds the terms in the order of the ranks, and divides by their number if `mean`. The total goes to
/// `result`, and over each of the others' terms. For a type with no such loop, it only gives `false`.
#[must_use]
pub fn sum_in_place(
    element: ElementType,
    terms: &mut Terms<'_, '_>,
    mean: bool,
    result: &mut [u8],
    writing: Writing,
) -> bool {
    writing.check(result, terms.own.len());
    assert!(terms.others.iter().all(|other| other.len() == result.len()));
    assert!(result.len().is_multiple_of(element.bits().div_ceil(8)));
    let targets: Vec<_> = terms.others.iter_mut().map(|other| other.as_mut_ptr()).collect();
    let mut sources: Vec<_> = targets.iter().map(|target| target.cast_const()).collect();
    sources.insert(terms.rank, terms.own.as_ptr());
    // SAFETY: every term is as long as the result, which has been checked.
    unsafe {
        match element.component() {
            ElementType::F32 => sum_vectors::<f32>(&sources, &targets, mean, result, writing),
            ElementType::F64 => sum_vectors::<f64>(&sources, &targets, mean, result, writing),
            _ => return false,
        }
    }
    writing.finish();
    true
}

trait Float: Copy + From<f32> + Add<Output = Self> + Div<Output = Self> {}

impl Float for f32 {}

impl Float for f64 {}

for_each_isa! {
    unsafe fn copy_uncached<>(_isa: I, source: &'a [u8], target: &'a mut [u8]) {
        let whole = source.len() - source.len() % lanes::<u8, I>();
        for at in (0..whole).step_by(lanes::<u8, I>()) {
            store_uncached::<u8, I>(load::<u8, I>(source.as_ptr().add(at)), target.as_mut_ptr().add(at));
        }
        target[whole..].copy_from_slice(&source[whole..]);
    }
}

for_each_isa! {
    unsafe fn replace_vectors<>(
        _isa: I,
        shared: &'a mut [u8],
        next: &'a [u8],
        result: &'a mut [u8],
        writing: Writing,
    ) {
        let whole = shared.len() - shared.len() % lanes::<u8, I>();
        for at in (0..whole).step_by(lanes::<u8, I>()) {
            let place = shared.as_mut_ptr().add(at);
            writing.store::<u8, I>(load::<u8, I>(place), result.as_mut_ptr().add(at));
            store::<u8, I>(load::<u8, I>(next.as_ptr().add(at)), place);
        }
        result[whole..].copy_from_slice(&shared[whole..]);
        shared[whole..].copy_from_slice(&next[whole..]);
    }
}

for_each_isa! {
    unsafe fn sum_vectors<T: Float>(
        _isa: I,
        sources: &'a [*const u8],
        targets: &'a [*mut u8],
        mean: bool,
        result: &'a mut [u8],
        writing: Writing,
    ) {
        /// The vectors that are added at a time, which shares out the cost of going through the ranks.
        const RUN: usize = 2;
        let (width, ranks) = (lanes::<u8, I>(), T::from(sources.len() as f32));
        let whole = result.len() - result.len() % (RUN * width);
        for start in (0..whole).step_by(RUN * width) {
            let places: [_; RUN] = std::array::from_fn(|index| start + index * width);
            let mut totals = places.map(|at| load::<u8, I>(sources[0].add(at)));
            for source in &sources[1..] {
                for (total, at) in totals.iter_mut().zip(places) {
                    let term = load::<u8, I>(source.add(at));
                    *total = from_lanes::<T, I>(|i| lane::<T, I>(total, i) + lane::<T, I>(&term, i));
                }
            }
            for (total, at) in totals.iter_mut().zip(places) {
                if mean {
                    *total = from_lanes::<T, I>(|i| lane::<T, I>(total, i) / ranks);
                }
                writing.store::<u8, I>(*total, result.as_mut_ptr().add(at));
            }
            for target in targets {
                for (total, at) in totals.into_iter().zip(places) {
                    store::<u8, I>(total, target.add(at));
                }
            }
        }
        for at in (whole..result.len()).step_by(size_of::<T>()) {
            let term = |source: &*const u8| source.add(at).cast::<T>().read_unaligned();
            let sum = sources[1..].iter().map(term).fold(term(&sources[0]), T::add);
            let total = if mean { sum / ranks } else { sum };
            for target in targets.iter().chain([&result.as_mut_ptr()]) {
                target.add(at).cast::<T>().write_unaligned(total);
            }
        }
    }
}

//! Reductions of rows of `f32`. Four rows share the work of combining a vector's lanes, which for
//! short rows is most of the work. A row's result does not depend on the others.

#![expect(
    clippy::needless_range_loop,
    reason = "loops of fixed length over registers unroll best so"
)]

use rten_simd::Isa;
use rten_simd::ops::{BitOps, MaskOps, NumOps};

use crate::simd::{Vector, first_lanes, for_each_isa, from_lanes, lane, lanes, load, load_masked};

const TOGETHER: usize = 4;

/// Gives the result for a row that needs more than plain comparisons.
pub type Exactly<'a, T> = &'a dyn Fn(&[f32]) -> T;

pub trait Combine: 'static {
    const IDENTITY: f32;

    fn combine<I: Isa>(isa: I, a: Vector<I>, b: Vector<I>) -> Vector<I>;
}

macro_rules! combiners {
    ($($name:ident: $op:ident, $identity:expr;)*) => {$(
        pub struct $name;

        impl Combine for $name {
            const IDENTITY: f32 = $identity;

            #[inline(always)]
            fn combine<I: Isa>(isa: I, a: Vector<I>, b: Vector<I>) -> Vector<I> {
                isa.f32().$op(a, b)
            }
        }
    )*};
}

combiners! {
    Add: add, 0.0;
    Largest: max, f32::NEG_INFINITY;
    Smallest: min, f32::INFINITY;
}

for_each_isa! {
    /// Cuts `x` into as many rows as there are results.
    pub fn sums<>(isa: I, x: &'a [f32], out: &'a mut [f32]) {
        let length = x.len() / out.len();
        for (rows, out) in x.chunks(TOGETHER * length).zip(out.chunks_mut(TOGETHER)) {
            let mut totals = [isa.f32().zero(); TOGETHER];
            for r in 0..TOGETHER {
                if r < out.len() {
                    [totals[r], _] = fold::<Add, I>(isa, &rows[r * length..][..length], |x, _| x);
                }
            }
            write(across_lanes::<Add, I>(isa, totals), out);
        }
    }
}

for_each_isa! {
    /// Like [`sums`]. A comparison knows neither NaN nor the sign of zero, so those are left to `exactly`.
    pub fn extremes<C: Combine>(isa: I, x: &'a [f32], out: &'a mut [f32], exactly: Exactly<'a, f32>) {
        let length = x.len() / out.len();
        for (rows, out) in x.chunks(TOGETHER * length).zip(out.chunks_mut(TOGETHER)) {
            let found = best::<C, I>(isa, rows, length).unwrap_or_default();
            write(found, out);
            if found.iter().fold(false, |any, &value| any | (value == 0.0)) {
                let unsure = out.iter_mut().zip(rows.chunks(length)).filter(|pair| *pair.0 == 0.0);
                unsure.for_each(|(dst, row)| *dst = exactly(row));
            }
        }
    }
}

for_each_isa! {
    /// The position of each row's extreme, and of several the one that `Tie` prefers. Rows must be shorter
    /// than 2^24. Those that may have a NaN are left to `exactly`.
    pub fn positions<C: Combine, Tie: Combine>(isa: I, x: &'a [f32], out: &'a mut [i64], exactly: Exactly<'a, i64>) {
        let (ops, length) = (isa.f32(), x.len() / out.len());
        let (counting, none) = (from_lanes::<f32, I>(|i| i as f32), ops.splat(Tie::IDENTITY));
        for (rows, out) in x.chunks(TOGETHER * length).zip(out.chunks_mut(TOGETHER)) {
            let Some(found) = best::<C, I>(isa, rows, length) else {
                out.iter_mut().zip(rows.chunks(length)).for_each(|(dst, row)| *dst = exactly(row));
                continue;
            };
            let mut places = [none; TOGETHER];
            for r in 0..TOGETHER {
                if r < out.len() {
                    [places[r], _] = fold::<Tie, I>(isa, &rows[r * length..][..length], #[inline(always)] |x, first| {
                        let numbers = ops.add(counting, ops.splat(first as i32 as f32));
                        ops.select(numbers, none, ops.eq(x, ops.splat(found[r])))
                    });
                }
            }
            // Another process may have changed shared memory meanwhile, so that none is found.
            let last = (length - 1) as f32;
            write(across_lanes::<Tie, I>(isa, places).map(|at| i64::from(at.clamp(0.0, last) as i32)), out);
        }
    }
}

#[inline(always)]
fn write<T: Copy>(results: [T; TOGETHER], out: &mut [T]) {
    for r in 0..TOGETHER {
        if r < out.len() {
            out[r] = results[r];
        }
    }
}

/// The extremes of up to four rows, unless their sum is NaN.
#[inline(always)]
fn best<C: Combine, I: Isa>(isa: I, rows: &[f32], length: usize) -> Option<[f32; TOGETHER]> {
    let ops = isa.f32();
    let (mut found, mut all) = ([ops.splat(C::IDENTITY); TOGETHER], ops.zero());
    for r in 0..TOGETHER {
        if let Some(row) = rows.get(r * length..(r + 1) * length) {
            let [extremes, sums] = fold::<C, I>(isa, row, |x, _| x);
            (found[r], all) = (extremes, ops.add(all, sums));
        }
    }
    if isa.m32().all(ops.eq(all, all)) { Some(across_lanes::<C, I>(isa, found)) } else { None }
}

/// Combines what `term` makes of each vector of a row and its first position. It also adds them up.
#[inline(always)]
fn fold<C: Combine, I: Isa>(
    isa: I,
    row: &[f32],
    term: impl Fn(Vector<I>, usize) -> Vector<I>,
) -> [Vector<I>; 2] {
    let (ops, lanes, mut at) = (isa.f32(), lanes::<f32, I>(), 0);
    let empty = [ops.splat(C::IDENTITY), ops.zero()];
    macro_rules! join {
        ($a:expr, $b:expr) => {{
            let (a, b): ([Vector<I>; 2], [Vector<I>; 2]) = ($a, $b);
            [C::combine(isa, a[0], b[0]), ops.add(a[1], b[1])]
        }};
    }
    let mut total = empty;
    // SAFETY: every load is inside the row, or masked to it.
    unsafe {
        if row.len() >= 4 * lanes {
            let mut parts = [empty; 4];
            while at + 4 * lanes <= row.len() {
                for part in &mut parts {
                    *part = join!(*part, [term(load::<f32, I>(row.as_ptr().add(at)), at); 2]);
                    at += lanes;
                }
            }
            total = join!(join!(parts[0], parts[1]), join!(parts[2], parts[3]));
        }
        while at + lanes <= row.len() {
            total = join!(total, [term(load::<f32, I>(row.as_ptr().add(at)), at); 2]);
            at += lanes;
        }
        if at < row.len() {
            let mask = first_lanes::<f32, I>(isa, row.len() - at);
            let last = term(load_masked(isa, row.as_ptr().add(at), mask), at);
            total = join!(total, [ops.select(last, empty[0], mask), last]);
        }
    }
    total
}

/// Combines the lanes of each vector.
#[inline(always)]
fn across_lanes<C: Combine, I: Isa>(
    isa: I,
    [a, b, c, d]: [Vector<I>; TOGETHER],
) -> [f32; TOGETHER] {
    mark!("four rows");
    // In each four lanes, the pairs of one vector and then those of the other.
    macro_rules! pairs {
        ($low:expr, $high:expr) => {{
            let both = [$low, $high];
            let (even, odd) = (
                from_lanes::<f32, I>(|i| lane::<f32, I>(&both[i / 2 % 2], i / 4 * 4 + i % 2 * 2)),
                from_lanes::<f32, I>(|i| {
                    lane::<f32, I>(&both[i / 2 % 2], i / 4 * 4 + i % 2 * 2 + 1)
                }),
            );
            C::combine(isa, even, odd)
        }};
    }
    let mut all = pairs!(pairs!(a, b), pairs!(c, d));
    macro_rules! halve {
        ($half:literal) => {
            if lanes::<f32, I>() > $half {
                all =
                    C::combine(isa, all, from_lanes::<f32, I>(|i| lane::<f32, I>(&all, i ^ $half)));
            }
        };
    }
    halve!(8);
    halve!(4);
    [
        lane::<f32, I>(&all, 0),
        lane::<f32, I>(&all, 1),
        lane::<f32, I>(&all, 2),
        lane::<f32, I>(&all, 3),
    ]
}

#[test]
fn only_rows_with_nan_or_a_best_of_zero_are_read_again() {
    let (mut x, mut values, mut places) = ([2.0; 5 * 9], [0.0; 5], [0; 5]);
    x[9..18].fill(0.0);
    x[40] = f32::NAN;
    extremes::<Largest>(&x, &mut values, &|_| -1.0);
    positions::<Largest, Largest>(&x, &mut places, &|_| -1);
    assert_eq!((values, places), ([2.0, -1.0, 2.0, 2.0, -1.0], [8, 8, 8, 8, -1]));
}

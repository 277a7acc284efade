//! The three transforms of F(2×2, 3×3). Each lane of a vector has a channel of its own.
//!
//! A transformed tile has 16 points, and each point goes to a plane of its own.

use rten_simd::ops::{BitOps, FloatOps, MaskOps, NumOps};

use crate::simd::{Vector, for_each_isa, lanes, load, store};

pub const POINTS: usize = 16;

/// Memory with a matrix for each point.
#[derive(Clone, Copy)]
pub struct Planes {
    pub start: *mut f32,
    pub apart: usize,
}

impl Planes {
    /// The extra cache line keeps the planes out of each other's cache sets.
    pub const fn stride(count: usize) -> usize {
        count.next_multiple_of(32) + 16
    }

    #[inline(always)]
    pub fn at(self, point: usize, offset: usize) -> *mut f32 {
        self.start.wrapping_add(point * self.apart + offset)
    }
}

/// Some channels of some filters.
pub struct Filters {
    pub start: *const f32,
    /// How far apart the rows of taps, their columns and the channels are.
    pub strides: [isize; 3],
    pub channels: usize,
    pub count: usize,
}

/// How many channels of a filter have zeros among their taps, and how many have nothing else.
#[derive(Clone, Copy, Default)]
pub struct Zeros {
    some: u8,
    all: u8,
}

impl Zeros {
    /// Whether zeros are the filter's design, as in a mask or an identity, and no accident of rounding.
    /// The direct method then ignores the pixels under them exactly, and the transforms would not.
    pub fn are_many(self, channels: usize) -> bool {
        8 * usize::from(self.some - self.all) > channels - usize::from(self.all)
    }
}

/// Counts the zeros of one channel of some filters.
#[cold]
unsafe fn count_zeros(taps: *const f32, [down, across]: [isize; 2], filters: &mut [Zeros]) {
    for (filter, zeros) in filters.iter_mut().enumerate() {
        // SAFETY: the caller's promise.
        let tap = |at: isize| unsafe { *taps.offset(at / 3 * down + at % 3 * across).add(filter) };
        let count = (0..9).filter(|&at| tap(at) == 0.0).count();
        (zeros.some, zeros.all) =
            (zeros.some + u8::from(count > 0), zeros.all + u8::from(count == 9));
    }
}

for_each_isa! {
    /// Leaves each plane as the matmul's panels, which are `width` filters wide.
    pub unsafe fn filters<>(isa: I, filters: &'a Filters, width: usize, out: Planes, zeros: &'a mut [Zeros]) {
        let (ops, &Filters { start, strides: [down, across, step], channels, count }) = (isa.f32(), filters);
        let half = ops.splat(0.5);
        macro_rules! spread {
            ($a:expr, $b:expr, $c:expr) => {{
                let (a, b, c) = ($a, ops.mul($b, half), $c);
                let ends = ops.add(a, c);
                [a, ops.mul_add(ends, half, b), ops.mul_add(ends, half, ops.neg(b)), c]
            }};
        }
        for channel in 0..channels {
            for first in (0..count).step_by(width) {
                for at in (0..width.min(count - first)).step_by(lanes::<f32, I>()) {
                    let taps = start.offset(channel as isize * step).add(first + at);
                    let (mut columns, mut least) = ([[ops.zero(); 4]; 3], half);
                    for j in 0..3 {
                        let top = taps.offset(j as isize * across);
                        let [a, b, c] = [load::<f32, I>(top), load::<f32, I>(top.offset(down)), load::<f32, I>(top.offset(2 * down))];
                        least = ops.min(ops.min(least, ops.abs(a)), ops.min(ops.abs(b), ops.abs(c)));
                        columns[j] = spread!(a, b, c);
                    }
                    for i in 0..4 {
                        let row = spread!(columns[0][i], columns[1][i], columns[2][i]);
                        for j in 0..4 {
                            store::<f32, I>(row[j], out.at(4 * i + j, first * channels + channel * width + at));
                        }
                    }
                    if isa.m32().any(ops.eq(least, ops.zero())) {
                        count_zeros(taps, [down, across], &mut zeros[first + at..][..lanes::<f32, I>()]);
                    }
                }
            }
        }
    }
}

for_each_isa! {
    /// Transforms `count` channels of a tile's 4×4 pixels.
    pub unsafe fn input<>(isa: I, pixels: &'a [*const f32; POINTS], count: usize, out: Planes) {
        let ops = isa.f32();
        macro_rules! mix {
            ($d:expr) => {{
                let [a, b, c, d]: [Vector<I>; 4] = $d;
                [ops.sub(a, c), ops.add(b, c), ops.sub(c, b), ops.sub(b, d)]
            }};
        }
        for at in (0..count).step_by(lanes::<f32, I>()) {
            let mut rows = [[ops.zero(); 4]; 4];
            for i in 0..4 {
                for j in 0..4 {
                    rows[i][j] = load::<f32, I>(pixels[4 * i + j].add(at));
                }
                rows[i] = mix!(rows[i]);
            }
            for j in 0..4 {
                let column = mix!([rows[0][j], rows[1][j], rows[2][j], rows[3][j]]);
                for i in 0..4 {
                    store::<f32, I>(column[i], out.at(4 * i + j, at));
                }
            }
        }
    }
}

for_each_isa! {
    /// Gives `count` channels of a tile's 2×2 results, and clears `is_finite` unless they all are.
    pub unsafe fn output<>(isa: I, sums: Planes, count: usize, pixels: [*mut f32; 4], is_finite: &'a mut bool) {
        let ops = isa.f32();
        macro_rules! gather {
            ($m:expr) => {{
                let [a, b, c, d]: [Vector<I>; 4] = $m;
                [ops.add(a, ops.add(b, c)), ops.sub(ops.sub(b, c), d)]
            }};
        }
        // Zero times a number is NaN only if that is not finite.
        let mut zeros = [ops.zero(); 2];
        for at in (0..count).step_by(lanes::<f32, I>()) {
            let mut rows = [[ops.zero(); 2]; 4];
            for i in 0..4 {
                let mut row = [ops.zero(); 4];
                for j in 0..4 {
                    row[j] = load::<f32, I>(sums.at(4 * i + j, at));
                }
                rows[i] = gather!(row);
            }
            for j in 0..2 {
                let column = gather!([rows[0][j], rows[1][j], rows[2][j], rows[3][j]]);
                for i in 0..2 {
                    zeros[i] = ops.mul(zeros[i], column[i]);
                    store::<f32, I>(column[i], pixels[2 * i + j].add(at));
                }
            }
        }
        *is_finite &= ops.sum(ops.add(zeros[0], zeros[1])) == 0.0;
    }
}

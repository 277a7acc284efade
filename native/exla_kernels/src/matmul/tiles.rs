//! The innermost loop of the packed kernel, which sums tiles of the result in registers.

use std::ops::Range;

use rten_simd::Isa;
use rten_simd::ops::BitOps;

use super::sum::{Sum, tile_width};
use crate::simd::{
    Mask, Vector, first_lanes, for_each_isa, has_many_registers, lanes, load, load_masked,
    prefetch, prefetch_far, store,
};

pub const ROWS: usize = 6;

/// Up to six rows of the left factor and of the result, and the panels to multiply them with.
pub struct Sliver<'a, T> {
    pub count: usize,
    pub left: [*const T; ROWS],
    pub depth: &'a [isize],
    pub panels: *const T,
    pub out: [*mut T; ROWS],
    pub columns: usize,
    /// Whether the result has the sums of earlier blocks.
    pub adds: bool,
    /// Offsets from `next` into the next block, of which each tile asks for `quota` pairs.
    pub ahead: &'a [[isize; 2]],
    pub next: *const u8,
    pub quota: usize,
}

/// The instruction that adds products to a vector of sums.
pub trait Step<T> {
    /// # Safety
    /// The processor must have it.
    unsafe fn step<I: Isa>(isa: I, a: Vector<I>, b: Vector<I>, sums: Vector<I>) -> Vector<I>;
}

struct MulAdd;

impl<T: Sum> Step<T> for MulAdd {
    #[inline(always)]
    unsafe fn step<I: Isa>(isa: I, a: Vector<I>, b: Vector<I>, sums: Vector<I>) -> Vector<I> {
        T::mul_add(isa, a, b, sums)
    }
}

for_each_isa! {
    pub unsafe fn sweep<T: Sum>(isa: I, sliver: &'a Sliver<'a, T>) {
        sweep_with::<T, MulAdd, I>(isa, sliver)
    }
}

/// # Safety
/// The sliver must describe readable rows, whole panels and writable results, and the processor must
/// have the step.
#[inline(always)]
pub unsafe fn sweep_with<T: Sum, S: Step<T>, I: Isa>(isa: I, sliver: &Sliver<'_, T>) {
    // SAFETY: the caller's promise.
    unsafe {
        match const { has_many_registers::<I>() } {
            true => sweep_panels::<T, S, I, 4, 2>(isa, sliver),
            false => sweep_panels::<T, S, I, 2, 1>(isa, sliver),
        }
    }
}

/// A panel is `V` vectors wide. If the last one is mostly padding, its tile has `HALF` of them, or one.
#[inline(always)]
unsafe fn sweep_panels<T: Sum, S: Step<T>, I: Isa, const V: usize, const HALF: usize>(
    isa: I,
    sliver: &Sliver<'_, T>,
) {
    let lanes = lanes::<T, I>();
    let rest = sliver.columns % (V * lanes);
    let rest = if T::IS_FLOAT && rest <= HALF * lanes { rest } else { 0 };
    let whole = sliver.columns - rest;
    // SAFETY: the caller's promise.
    unsafe {
        match sliver.count.div_ceil(2) {
            _ if whole == 0 => {}
            1 => tiles::<T, S, I, 2, V>(isa, sliver, 0..whole),
            2 => tiles::<T, S, I, 4, V>(isa, sliver, 0..whole),
            _ => tiles::<T, S, I, ROWS, V>(isa, sliver, 0..whole),
        }
        if T::IS_FLOAT && rest > 0 {
            match HALF > 1 && rest > lanes {
                true => tiles::<T, S, I, ROWS, HALF>(isa, sliver, whole..sliver.columns),
                false => tiles::<T, S, I, ROWS, 1>(isa, sliver, whole..sliver.columns),
            }
        }
    }
}

/// Each tile is `R` rows of `V` vectors, and is summed in registers.
#[inline(always)]
unsafe fn tiles<T: Sum, S: Step<T>, I: Isa, const R: usize, const V: usize>(
    isa: I,
    sliver: &Sliver<'_, T>,
    columns: Range<usize>,
) {
    let (lanes, width) = (lanes::<T, I>(), V * lanes::<T, I>());
    let mut panel = sliver.panels.wrapping_add(columns.start * sliver.depth.len());
    let left: [*const T; R] = std::array::from_fn(|r| sliver.left[r]);
    let asked = columns.start / tile_width::<T, I>() * sliver.quota;
    let (mut ahead, next) = (&sliver.ahead[asked.min(sliver.ahead.len())..], sliver.next);
    let (fours, rest) = sliver.depth.as_chunks::<4>();
    let at_once = if sliver.quota > fours.len() { 3 } else { 1 };
    // SAFETY: the sliver describes readable rows, whole panels and writable results.
    unsafe {
        for tile in 0..columns.len().div_ceil(width) {
            let column = columns.start + tile * width;
            let mut sums = [[T::splat(isa, T::ZERO); V]; R];
            (0..R).for_each(|r| prefetch(isa, sliver.out[r].wrapping_add(column + width - 1)));
            macro_rules! step {
                ($place:expr) => {{
                    let mut right = [T::splat(isa, T::ZERO); V];
                    for v in 0..V {
                        right[v] = load::<T, I>(panel.add(v * lanes));
                    }
                    for r in 0..R {
                        let factor = T::splat(isa, left[r].offset($place).read_unaligned());
                        for v in 0..V {
                            sums[r][v] = S::step(isa, factor, right[v], sums[r][v]);
                        }
                    }
                    panel = panel.add(tile_width::<T, I>());
                }};
            }
            let wanted;
            (wanted, ahead) = ahead.split_at(sliver.quota.min(ahead.len()));
            let mut wanted = wanted.chunks(at_once);
            for &[a, b, c, d] in fours {
                // Without a branch around the prefetches, the compiler spills AVX-512's registers.
                for &[first, second] in wanted.next().unwrap_or_default() {
                    prefetch_far(isa, next.wrapping_offset(first));
                    prefetch_far(isa, next.wrapping_offset(second));
                }
                step!(a);
                step!(b);
                step!(c);
                step!(d);
            }
            for &place in rest {
                step!(place);
            }

            let count = sliver.columns - column;
            if count < width && V == 1 {
                let mask = first_lanes::<T, I>(isa, count);
                for r in 0..R {
                    if r < sliver.count {
                        let out = sliver.out[r].add(column);
                        store_part::<T, I>(isa, sums[r][0], out, mask, sliver.adds);
                    }
                }
                return;
            }
            if count < width {
                // A copy, since the sums would leave their registers if a loop indexed them.
                let copy = sums;
                for (v, at) in (0..count).step_by(lanes).enumerate() {
                    let mask = first_lanes::<T, I>(isa, lanes.min(count - at));
                    let rows = std::hint::black_box(&copy).iter().zip(&sliver.out[..sliver.count]);
                    for (row, out) in rows {
                        store_part::<T, I>(isa, row[v], out.add(column + at), mask, sliver.adds);
                    }
                }
                return;
            }
            for r in 0..R {
                if r >= sliver.count {
                    break;
                }
                for v in 0..V {
                    let at = sliver.out[r].add(column + v * lanes);
                    let sum = if sliver.adds {
                        T::add(isa, load::<T, I>(at), sums[r][v])
                    } else {
                        sums[r][v]
                    };
                    store::<T, I>(sum, at);
                }
            }
        }
    }
}

/// Stores the lanes of the mask.
#[inline(always)]
unsafe fn store_part<T: Sum, I: Isa>(
    isa: I,
    sums: Vector<I>,
    out: *mut T,
    mask: Mask<I>,
    adds: bool,
) {
    let (ops, out) = (isa.f32(), out.cast::<f32>());
    // SAFETY: the mask keeps both accesses to the results.
    unsafe {
        let sums = if adds { T::add(isa, load_masked(isa, out, mask), sums) } else { sums };
        ops.store_ptr_mask(sums, out, mask);
    }
}

#[test]
fn a_last_tile_that_is_mostly_padding_has_fewer_vectors() {
    thread_local!(static STEPS: std::cell::Cell<usize> = const { std::cell::Cell::new(0) });
    struct Counting;
    impl Step<f32> for Counting {
        unsafe fn step<I: Isa>(_: I, _: Vector<I>, _: Vector<I>, sums: Vector<I>) -> Vector<I> {
            STEPS.set(STEPS.get() + 1);
            sums
        }
    }
    for_each_isa! {
        unsafe fn count<>(isa: I, sliver: &'a Sliver<'a, f32>) {
            sweep_with::<f32, Counting, I>(isa, sliver)
        }
    }
    let width = super::sum::tile_width_here::<f32>();
    let steps = |columns: usize| {
        let (zeros, mut out) = (vec![0.0; 2 * width], vec![0.0; 2 * width]);
        let sliver = Sliver {
            count: ROWS,
            left: [zeros.as_ptr(); ROWS],
            depth: &[0],
            panels: zeros.as_ptr(),
            out: [out.as_mut_ptr(); ROWS],
            columns,
            adds: false,
            ahead: &[],
            next: std::ptr::null(),
            quota: 1,
        };
        // SAFETY: there is room for two tiles, of one step each.
        unsafe { count(&sliver) };
        STEPS.take()
    };
    assert_eq!([steps(1), steps(width + 1)], [ROWS, steps(width) + ROWS]);
    assert_eq!(steps(width / 2), steps(width) / 2);
}

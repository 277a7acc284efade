//! Matmuls of two `bf16` factors on AVX-512's instruction for them, which adds two products to each
//! `f32` sum. A pair of neighbours along the depth stands where the packed kernel has one number.
//!
//! The instruction flushes subnormal numbers to zero, so a block that could meet one is left to the
//! ordinary kernel.

use super::contraction::{Axis, Contraction};
use super::panels::{Block, DEPTH_BYTES, WIDEST, is_run};
use super::sum::Sum;
use super::tiles::Sliver;

/// The bits of 2⁻⁵⁶. Products of numbers from there on are multiples of the smallest normal `f32`, and
/// so are all of their sums.
const SMALLEST: u16 = (127 - 56) << 7;

/// Whether this processor is faster so, and the packed kernel could take the factors in pairs.
pub fn suit(shape: &Contraction) -> bool {
    let in_rows = matches!(shape.columns[..], [Axis { right: 1, .. }]);
    let has_pairs = |depth: &Axis| depth.left == 1 && depth.size.is_multiple_of(2);
    matches!(&shape.depth[..], [depth] if has_pairs(depth) && (depth.right == 1 || in_rows))
        && are_faster()
}

/// Intel's processors have the instruction too, but take as long for it as for two of `f32`.
#[cfg(target_arch = "x86_64")]
fn are_faster() -> bool {
    let is_amd = is_x86_feature_detected!("sse4a");
    is_amd && is_x86_feature_detected!("avx512bf16") && rten_simd::isa::Avx512Isa::new().is_some()
}

#[cfg(not(target_arch = "x86_64"))]
fn are_faster() -> bool {
    false
}

/// One less than the magnitude, so that zero is the largest.
#[inline(always)]
fn rank(bits: u16) -> u16 {
    (bits & 0x7fff).wrapping_sub(1)
}

/// Whether none of the numbers is too small.
///
/// # Safety
/// They must be readable.
pub unsafe fn are_safe(first: *const u16, count: usize) -> bool {
    // SAFETY: the caller's promise.
    let numbers = unsafe { std::slice::from_raw_parts(first, count) };
    let least = vectorized!(numbers.iter().fold(u16::MAX, |least, &bits| least.min(rank(bits))));
    least >= rank(SMALLEST)
}

/// Packs the block in pairs, unless it has a number that is too small.
///
/// # Safety
/// The block must be readable and of an even depth, and there must be room for its panels.
pub unsafe fn pack(block: &Block<'_>, panels: *mut [u16; 2]) -> bool {
    let count = block.depth.len() / 2 * block.columns.len().next_multiple_of(WIDEST);
    // SAFETY: the caller's promise.
    unsafe {
        let panels = std::slice::from_raw_parts_mut(panels.cast::<u32>(), count);
        match is_run(block.columns) {
            true => vectorized!(widest if true, interleave_rows(block, panels)),
            false => transpose_columns(block, panels),
        }
    }
}

#[inline(always)]
unsafe fn interleave_rows(block: &Block<'_>, panels: &mut [u32]) -> bool {
    let (first, height) = (block.start + block.columns[0], block.depth.len() / 2);
    let mut least = [u16::MAX; WIDEST];
    for (p, places) in block.depth.as_chunks::<2>().0.iter().enumerate() {
        // SAFETY: the caller's promise.
        let [upper, lower] = places.map(|place| unsafe {
            let row = block.base.cast::<u16>().offset(first + place);
            std::slice::from_raw_parts(row, block.columns.len()).as_chunks::<WIDEST>()
        });
        let place = |panel: usize| (panel * height + p) * WIDEST;
        for (panel, (a, b)) in upper.0.iter().zip(lower.0).enumerate() {
            interleave(a, b, &mut panels[place(panel)..], &mut least);
        }
        if !upper.1.is_empty() {
            let padded = |rest: &[u16]| std::array::from_fn(|j| rest.get(j).copied().unwrap_or(0));
            let out = &mut panels[place(upper.0.len())..];
            interleave(&padded(upper.1), &padded(lower.1), out, &mut least);
        }
    }
    least.into_iter().fold(u16::MAX, u16::min) >= rank(SMALLEST)
}

#[inline(always)]
fn interleave(a: &[u16; WIDEST], b: &[u16; WIDEST], out: &mut [u32], least: &mut [u16; WIDEST]) {
    let (a, b, out) = (*a, *b, &mut out[..WIDEST]);
    for j in 0..WIDEST {
        least[j] = least[j].min(rank(a[j])).min(rank(b[j]));
    }
    for j in 0..WIDEST {
        out[j] = u32::from(a[j]) | u32::from(b[j]) << 16;
    }
}

unsafe fn transpose_columns(block: &Block<'_>, panels: &mut [u32]) -> bool {
    let Block { base, start, depth, columns } = *block;
    let (height, zeros) = (depth.len() / 2, [0.0f32; DEPTH_BYTES / 8]);
    let mut copies = vec![0.0f32; WIDEST * height];
    for (part, panel) in columns.chunks(WIDEST).zip(panels.chunks_exact_mut(WIDEST * height)) {
        for (copy, column) in copies.chunks_exact_mut(height).zip(part) {
            // SAFETY: the caller's promise.
            unsafe {
                let from = base.cast::<u16>().offset(start + column + depth[0]);
                from.copy_to_nonoverlapping(copy.as_mut_ptr().cast(), depth.len());
            }
        }
        // SAFETY: they have just been written.
        if !unsafe { are_safe(copies.as_ptr().cast(), part.len() * depth.len()) } {
            return false;
        }
        let source = |j: usize| if j < part.len() { &copies[j * height..] } else { &zeros[..] };
        exla_linalg::transpose(bytemuck::cast_slice_mut(panel).chunks_exact_mut(WIDEST), source);
    }
    true
}

/// # Safety
/// As for the ordinary sweep, and the matmul must [suit](suit).
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512vl,avx512bw,avx512dq,avx512bf16")]
pub unsafe fn sweep<T: Sum>(sliver: &Sliver<'_, T>) {
    use std::mem::transmute_copy as cast;

    use rten_simd::Isa;

    use super::tiles::{Step, sweep_with};
    use crate::simd::Vector;

    struct Dot;
    impl<T> Step<T> for Dot {
        #[inline(always)]
        unsafe fn step<I: Isa>(_: I, a: Vector<I>, b: Vector<I>, sums: Vector<I>) -> Vector<I> {
            // SAFETY: the caller's promise, and these are AVX-512's vectors.
            unsafe { cast(&std::arch::x86_64::_mm512_dpbf16_ps(cast(&sums), cast(&a), cast(&b))) }
        }
    }
    let isa = rten_simd::isa::Avx512Isa::new().expect("the matmul suits");
    // SAFETY: the caller's promise.
    unsafe { sweep_with::<T, Dot, _>(isa, sliver) }
}

#[cfg(not(target_arch = "x86_64"))]
pub unsafe fn sweep<T: Sum>(_: &Sliver<'_, T>) {
    unreachable!("no matmul suits")
}

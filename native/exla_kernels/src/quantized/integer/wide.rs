//! A row times a block of eight chunks on AVX-512, which takes two chunks at a time. Unpacking such
//! blocks is most of a token's arithmetic.

use std::arch::x86_64::*;

use super::activations::Activations;
use super::weights::Weights;

/// The products of the block with the activations from chunk `at` on, as eight sums.
///
/// # Safety
/// The block and the activations must be readable, and the processor must have AVX-512 with VNNI.
#[inline(always)]
pub unsafe fn products<const F: usize>(
    block: *const u8,
    x: &Activations,
    at: usize,
    scales: [__m256i; 2],
) -> __m256 {
    let groups = Weights::<F>::GROUPS;
    // SAFETY: the caller's promise.
    unsafe {
        let (scales, mut sum) = (_mm512_castsi512_ps(both(scales)), _mm512_setzero_ps());
        macro_rules! each_pair {
            ($($chunk:literal)*) => {$(
                let start = match Weights::<F>::ZERO {
                    0 => _mm512_setzero_si512(),
                    _ => _mm512_loadu_si512(x.starts.at(8 * (at + $chunk) as isize).cast()),
                };
                let rounded = _mm512_loadu_si512(x.codes.at((at + $chunk) as isize).cast());
                let products = _mm512_dpbusd_epi32(start, codes::<F>(block, $chunk), rounded);
                let places: [u32; 16] =
                    std::array::from_fn(|word| ($chunk * groups + word * groups / 8) as u32);
                let scale = _mm512_permutexvar_ps(std::mem::transmute::<[u32; 16], __m512i>(places), scales);
                sum = _mm512_fmadd_ps(_mm512_cvtepi32_ps(products), scale, sum);
            )*};
        }
        each_pair!(0 2 4 6);
        let upper = _mm256_castpd_ps(_mm512_extractf64x4_pd::<1>(_mm512_castps_pd(sum)));
        _mm256_add_ps(_mm512_castps512_ps256(sum), upper)
    }
}

/// The codes of a chunk and of the next.
#[inline(always)]
unsafe fn codes<const F: usize>(block: *const u8, chunk: usize) -> __m512i {
    // SAFETY: the promise made to `products`.
    unsafe {
        let mut parts = [_mm512_setzero_si512(); 2];
        for i in 0..Weights::<F>::FIELDS.len() {
            let (first, next) =
                (Weights::<F>::locate(i, chunk), Weights::<F>::locate(i, chunk + 1));
            // Two chunks are in the same bytes, or in those that follow.
            let bytes = match next.0 == first.0 {
                true => _mm512_broadcast_i64x4(_mm256_loadu_si256(block.add(first.0).cast())),
                false => _mm512_loadu_si512(block.add(first.0).cast()),
            };
            let shifts =
                both([_mm256_set1_epi32(first.1 as i32), _mm256_set1_epi32(next.1 as i32)]);
            let mask = _mm512_set1_epi8(Weights::<F>::FIELDS[i].mask() as i8);
            parts[i] = _mm512_and_si512(_mm512_srlv_epi32(bytes, shifts), mask);
        }
        _mm512_or_si512(parts[0], _mm512_slli_epi32::<4>(parts[1]))
    }
}

#[inline(always)]
unsafe fn both([low, high]: [__m256i; 2]) -> __m512i {
    // SAFETY: the promise made to `products`.
    unsafe { _mm512_inserti64x4::<1>(_mm512_castsi256_si512(low), high) }
}

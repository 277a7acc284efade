//! The integer kernels on AVX2, and on the VNNI instructions of AVX and AVX-512.

use std::arch::x86_64::*;

use exla_graph::BlockFormat;

use super::activations::Activations;
use super::dots::{Dots, instructions};
use super::{Kernels, kernels_for, wide};

const AVX2: u8 = 0;
const AVX_VNNI: u8 = 1;
const AVX512_VNNI: u8 = 2;

struct X86<const LEVEL: u8>;

kernels_for!(avx2, X86<AVX2>, "avx2,fma,f16c");
kernels_for!(avx_vnni, X86<AVX_VNNI>, "avx2,fma,f16c,avxvnni");
kernels_for!(avx512_vnni, X86<AVX512_VNNI>, "avx2,fma,f16c,avx512vnni,avx512vl,avx512bw");

/// The kernels that this processor can run, from the fastest down.
pub fn candidates(format: BlockFormat) -> [Option<Kernels>; 3] {
    macro_rules! has {
        ($($feature:tt)*) => { true $(&& is_x86_feature_detected!($feature))* };
    }
    [
        avx512_vnni(format)
            .filter(|_| has!("avx2" "fma" "f16c" "avx512vnni" "avx512vl" "avx512bw")),
        avx_vnni(format).filter(|_| has!("avx2" "fma" "f16c" "avxvnni")),
        avx2(format).filter(|_| has!("avx2" "fma" "f16c")),
    ]
}

type V = __m256i;

#[inline]
#[target_feature(enable = "avx2")]
fn pinned(mut vector: V) -> V {
    // SAFETY: it is no instruction.
    unsafe {
        std::arch::asm!("/* {0} */", inout(ymm_reg) vector, options(pure, nomem, nostack, preserves_flags))
    };
    vector
}

#[inline(always)]
fn ps(vector: V) -> __m256 {
    bytemuck::cast(vector)
}

#[inline(always)]
fn si(vector: __m256) -> V {
    bytemuck::cast(vector)
}

impl<const LEVEL: u8> Dots for X86<LEVEL> {
    type V = V;
    const IS_NARROW: bool = LEVEL == AVX2;
    const BYTE_ZERO: u8 = 128;

    #[inline(always)]
    unsafe fn add_wide<const F: usize>(
        block: *const u8,
        (x, at): (&Activations, usize),
        scales: [V; 2],
        sum: V,
    ) -> Option<V> {
        if LEVEL != AVX512_VNNI {
            return None;
        }
        // SAFETY: the caller's promise.
        unsafe { Some(si(_mm256_add_ps(ps(sum), wide::products::<F>(block, x, at, scales)))) }
    }

    instructions! {
        fn load(address: *const u8) -> V { _mm256_loadu_si256(address.cast()) }
        fn store(vector: V, address: *mut u8) { _mm256_storeu_si256(address.cast(), vector) }
        fn splat(word: u32) -> V { _mm256_set1_epi32(word as i32) }
        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }

        fn nibbles(address: *const u8) -> V {
            let twice = _mm256_broadcastsi128_si256(_mm_loadu_si128(address.cast()));
            let shifted = _mm256_srlv_epi32(twice, _mm256_setr_epi32(0, 0, 0, 0, 4, 4, 4, 4));
            _mm256_and_si256(shifted, _mm256_set1_epi8(15))
        }
        fn bits(bytes: V, shift: usize, mask: u8) -> V {
            let shifted = _mm256_srl_epi16(bytes, _mm_cvtsi32_si128(shift as i32));
            _mm256_and_si256(shifted, _mm256_set1_epi8(mask as i8))
        }
        fn join(low: V, high: V) -> V { _mm256_or_si256(low, _mm256_slli_epi16::<4>(high)) }
        fn xor(left: V, right: V) -> V { _mm256_xor_si256(left, right) }
        fn sixteens(word: u32) -> V {
            const ONES: i64 = 0x0101_0101_0101_0101;
            let order = _mm256_setr_epi64x(0, ONES, 2 * ONES, 3 * ONES);
            let bytes = _mm256_shuffle_epi8(Self::splat(word), order);
            let own = _mm256_and_si256(bytes, _mm256_set1_epi64x(0x8040_2010_0804_0201u64 as i64));
            let is_clear = _mm256_cmpeq_epi8(own, _mm256_setzero_si256());
            _mm256_andnot_si256(is_clear, _mm256_set1_epi8(16))
        }
        fn transpose(rows: [V; 8]) -> [V; 8] {
            let (mut pairs, mut fours, mut columns) = (rows, rows, rows);
            for i in 0..4 {
                pairs[2 * i] = _mm256_unpacklo_epi32(rows[2 * i], rows[2 * i + 1]);
                pairs[2 * i + 1] = _mm256_unpackhi_epi32(rows[2 * i], rows[2 * i + 1]);
            }
            for i in 0..4 {
                let first = i / 2 * 4 + i % 2;
                fours[2 * i] = _mm256_unpacklo_epi64(pairs[first], pairs[first + 2]);
                fours[2 * i + 1] = _mm256_unpackhi_epi64(pairs[first], pairs[first + 2]);
            }
            for i in 0..4 {
                columns[i] = _mm256_permute2x128_si256::<0x20>(fours[i], fours[i + 4]);
                columns[i + 4] = _mm256_permute2x128_si256::<0x31>(fours[i], fours[i + 4]);
            }
            columns
        }

        fn dot(partial: V, codes: V, x: V) -> V {
            match LEVEL {
                AVX2 => _mm256_add_epi16(partial, _mm256_maddubs_epi16(codes, x)),
                AVX_VNNI => _mm256_dpbusd_avx_epi32(partial, codes, x),
                _ => _mm256_dpbusd_epi32(partial, codes, x),
            }
        }
        fn finish(partial: V) -> V {
            let wide = if Self::IS_NARROW { _mm256_madd_epi16(partial, _mm256_set1_epi16(1)) } else { partial };
            si(_mm256_cvtepi32_ps(wide))
        }
        fn dot_signed(codes: V, x: V) -> V {
            Self::finish(Self::dot(Self::splat(0), _mm256_abs_epi8(codes), _mm256_sign_epi8(x, codes)))
        }
        fn pin(vector: V) -> V { if Self::IS_NARROW { pinned(vector) } else { vector } }

        fn mul(left: V, right: V) -> V { si(_mm256_mul_ps(ps(left), ps(right))) }
        fn mul_add(left: V, right: V, term: V) -> V { si(_mm256_fmadd_ps(ps(left), ps(right), ps(term))) }
        fn sum(floats: V) -> f32 {
            let four = _mm_add_ps(_mm256_castps256_ps128(ps(floats)), _mm256_extractf128_ps::<1>(ps(floats)));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
        fn half(address: *const u8) -> V {
            si(_mm256_cvtph_ps(_mm_set1_epi16(address.cast::<i16>().read_unaligned())))
        }
        fn floats(bytes: u64) -> V { si(_mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(bytes as i64)))) }
        fn blend(low: V, high: V) -> V { _mm256_blend_epi32::<0xF0>(low, high) }
        fn largest(address: *const f32) -> u32 {
            let mut all = Self::splat(0);
            for i in 0..4 {
                let sizes = _mm256_and_si256(Self::load(address.add(8 * i).cast()), Self::splat(u32::MAX >> 1));
                all = _mm256_max_epu32(all, sizes);
            }
            Self::words::<u32>(all).into_iter().fold(0, u32::max)
        }
        fn round(address: *const f32, factor: f32) -> V {
            let mut words = [Self::splat(0); 4];
            for i in 0..4 {
                words[i] = _mm256_cvtps_epi32(ps(Self::mul(Self::load(address.add(8 * i).cast()), Self::float(factor))));
            }
            let bytes = _mm256_packs_epi16(_mm256_packs_epi32(words[0], words[1]), _mm256_packs_epi32(words[2], words[3]));
            _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7))
        }
    }
}

//! Conversion between `f16` and `f32`. The `half` crate makes a call for every eight elements, which
//! on x86 takes longer than the conversion, so there it only gets what is left over.

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;
use half::slice::HalfFloatSliceExt;

pub fn widen([x]: [&[u8]; 1], out: &mut [u8]) {
    let done = eights::widen(x, out);
    cast_slice::<_, f16>(&x[16 * done..])
        .convert_to_f32_slice(cast_slice_mut(&mut out[32 * done..]));
}

pub fn narrow([x]: [&[u8]; 1], out: &mut [u8]) {
    let done = eights::narrow(x, out);
    cast_slice_mut::<_, f16>(&mut out[16 * done..])
        .convert_from_f32_slice(cast_slice(&x[32 * done..]));
}

/// Each function says how many groups of eight it has converted.
#[cfg(target_arch = "x86_64")]
mod eights {
    use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph};

    use bytemuck::cast;

    macro_rules! with_f16c {
        ($name:ident, $from:literal, $to:literal, $convert:expr) => {
            pub fn $name(x: &[u8], out: &mut [u8]) -> usize {
                #[target_feature(enable = "avx,f16c")]
                fn run(x: &[[u8; $from]], out: &mut [[u8; $to]]) -> usize {
                    for (dst, &group) in out.iter_mut().zip(x) {
                        *dst = cast($convert(cast(group)));
                    }
                    x.len()
                }
                if !(is_x86_feature_detected!("avx") && is_x86_feature_detected!("f16c")) {
                    return 0;
                }
                // SAFETY: the processor has the instructions.
                unsafe { run(x.as_chunks().0, out.as_chunks_mut().0) }
            }
        };
    }

    with_f16c!(widen, 16, 32, _mm256_cvtph_ps);
    with_f16c!(narrow, 32, 16, _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>);
}

#[cfg(not(target_arch = "x86_64"))]
mod eights {
    pub use self::none as widen;
    pub use self::none as narrow;

    pub fn none(_: &[u8], _: &mut [u8]) -> usize {
        0
    }
}

//! Conversion between `f16` and `f32`. The `half` crate makes a call for every eight elements, which
//! on x86 takes longer than the conversion, so there it only gets what is left over.

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::simd::for_each_isa;

pub fn widen([x]: [&[u8]; 1], out: &mut [u8]) {
    let (x, out, mut done): (&[f16], &mut [f32], _) = (cast_slice(x), cast_slice_mut(out), 0);
    widen_vectors(x, out, &mut done);
    x[done..].convert_to_f32_slice(&mut out[done..]);
}

pub fn narrow([x]: [&[u8]; 1], out: &mut [u8]) {
    let (x, out, mut done): (&[f32], &mut [f16], _) = (cast_slice(x), cast_slice_mut(out), 0);
    narrow_vectors(x, out, &mut done);
    out[done..].convert_from_f32_slice(&x[done..]);
}

/// Defines a function that converts whole vectors, and says how many elements those had.
macro_rules! in_vectors {
    ($name:ident, $From:ty, $To:ty, $($lanes:literal => $convert:expr),*) => {
        for_each_isa! {
            #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
            fn $name<>(_isa: I, x: &'a [$From], out: &'a mut [$To], done: &'a mut usize) {
                #[cfg(target_arch = "x86_64")]
                match crate::simd::lanes::<f32, I>() {
                    $($lanes => {
                        use std::arch::x86_64::*;
                        use std::mem::transmute_copy as cast;
                        for (dst, &group) in out.as_chunks_mut::<$lanes>().0.iter_mut().zip(x.as_chunks::<$lanes>().0) {
                            // SAFETY: a vector of each size exists only where its instructions do.
                            *dst = unsafe { cast(&$convert(cast(&group))) };
                        }
                        *done = x.len() - x.len() % $lanes;
                    })*
                    _ => {}
                }
            }
        }
    };
}

in_vectors!(widen_vectors, f16, f32, 8 => _mm256_cvtph_ps, 16 => _mm512_cvtph_ps);
in_vectors!(
    narrow_vectors, f32, f16,
    8 => _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>,
    16 => _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>
);

#[cfg(target_arch = "x86_64")]
#[test]
fn only_the_last_few_elements_are_left_to_the_library() {
    let (mut halves, mut singles, mut done) = ([f16::ONE; 35], [0.0; 35], [0; 2]);
    widen_vectors(&halves, &mut singles, &mut done[0]);
    narrow_vectors(&singles, &mut halves, &mut done[1]);
    assert_eq!(done, [if is_x86_feature_detected!("avx2") { 32 } else { 0 }; 2]);
}

//! Conversion between any two element types. Integers wrap, and floats saturate into integers.

use exla_graph::ElementType::{self, *};
use exla_graph::{Class, packing};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::number::{Number, Plain};
use crate::parallel::{copy_bytes, for_chunks};
use crate::tensor::Scratch;
use crate::{Input, Output, Result};

pub fn convert(x: Input<'_>, out: &mut Output<'_>) -> Result<()> {
    let (from, to) = (x.ty.element(), out.ty.element());
    match (from, to) {
        _ if from == to => copy_bytes(x.bytes, out.bytes),
        (C64, C128) => map(x, out, |[re, im]: [f32; 2]| [f64::from(re), f64::from(im)]),
        (C128, C64) => map(x, out, |[re, im]: [f64; 2]| [re as f32, im as f32]),
        (C64 | C128, Pred) => {
            with_float!(from.component(), T => map(x, out, |z: [T; 2]| u8::from(z != [0.0; 2])))
        }
        (C64, F32) => map(x, out, |[re, _]: [f32; 2]| re),
        (C128, F64) => map(x, out, |[re, _]: [f64; 2]| re),
        (F32, C64) => map(x, out, |re: f32| [re, 0.0]),
        (F64, C128) => map(x, out, |re: f64| [re, 0.0]),

        (S2 | S4, S8) | (U2 | U4, U8) => packing::unpack(from, x.bytes, out.bytes),
        (Pred, U8) => map(x, out, |flag: u8| u8::from(flag != 0)),
        (F16, F32) => for_chunks(out.values(), 64, 1, |start, chunk| {
            x.values::<f16>()[start..][..chunk.len()].convert_to_f32_slice(chunk);
        }),
        (F32, F16) => for_chunks(out.values::<f16>(), 64, 1, |start, chunk| {
            chunk.convert_from_f32_slice(&x.values()[start..][..chunk.len()]);
        }),
        (BF16, F32) => map(x, out, |bits: u16| u32::from(bits) << 16),
        (F32, BF16) => map(x, out, bf16::from_f32),
        (F8E5M2, F32) => map(x, out, |bits: u8| f16::from_bits(u16::from(bits) << 8).to_f32()),
        (F8E4M3FN, F32) => map(x, out, from_e4m3),
        (F32, F8E5M2) => map(x, out, |value: f32| to_small_float(value, 2, -14, 0x7C)),
        (F32, F8E4M3FN) => map(x, out, |value: f32| to_small_float(value, 3, -6, 0x7E)),

        _ if native(from) != from => convert(x.to(native(from))?.input(), out)?,
        (_, Pred) => with_number!(from, T => map(x, out, |value: T| u8::from(value != T::ZERO))),
        (_, S2 | S4 | U2 | U4) if from.class() == Class::Float => {
            let ((min, max), whole) = (to.integer_range(), x.to(S8)?);
            let clamped = Scratch::build(x.ty.with_element(S8), |out| {
                map(whole.input(), out, |value: i8| value.clamp(min as i8, max as i8));
                Ok(())
            })?;
            packing::pack(to, clamped.input().bytes, out.bytes);
        }
        (_, S2 | S4 | U2 | U4) => packing::pack(to, x.to(to.unpacked())?.input().bytes, out.bytes),
        _ if native(to) != to => convert(x.to(native(to))?.input(), out)?,
        #[allow(clippy::unnecessary_cast)]
        _ => with_number!(from, A => with_number!(to, B => map(x, out, |value: A| value as B))),
    }
    Ok(())
}

/// The native type through which `element` is converted.
fn native(element: ElementType) -> ElementType {
    if element == Pred { U8 } else { element.component().working() }
}

#[inline(always)]
pub fn map<A: Plain, B: Plain>(
    x: Input<'_>,
    out: &mut Output<'_>,
    function: impl Fn(A) -> B + Sync,
) {
    map_costing(1, x, out, function);
}

#[inline(always)]
pub fn map_costing<A: Plain, B: Plain>(
    cost: usize,
    x: Input<'_>,
    out: &mut Output<'_>,
    function: impl Fn(A) -> B + Sync,
) {
    let values = x.values::<A>();
    for_chunks(out.values::<B>(), 64, cost, |start, chunk| {
        vectorized!(for (slot, &value) in chunk.iter_mut().zip(&values[start..]) {
            *slot = function(value);
        })
    });
}

fn from_e4m3(bits: u8) -> f32 {
    let (exponent, fraction) = (i32::from(bits >> 3 & 15), f32::from(bits & 7));
    let magnitude = match exponent {
        15 if fraction == 7.0 => f32::NAN,
        0 => fraction / 512.0,
        _ => (8.0 + fraction) * 2f32.powi(exponent - 10),
    };
    if bits & 0x80 == 0 { magnitude } else { -magnitude }
}

/// Rounds to the nearest 8-bit float, ties to even. `overflow` encodes anything too large.
fn to_small_float(value: f32, fraction_bits: i32, min_exponent: i32, overflow: u8) -> u8 {
    let sign = (value.to_bits() >> 24) as u8 & 0x80;
    if value.is_nan() {
        return sign | 0x7F;
    }
    let exponent = ((value.abs().to_bits() >> 23) as i32 - 127).clamp(min_exponent, 32);
    let steps =
        (value.abs() * 2f32.powi(fraction_bits - exponent)).round_ties_even().min(256.0) as i32;
    sign | (((exponent - min_exponent) << fraction_bits) + steps).min(overflow.into()) as u8
}

//! Conversion between any two element types. Integers wrap, and floats saturate into integers.

use exla_graph::ElementType::{self, *};
use exla_graph::{Class, packing};

use super::function::{Run, each};
use super::halves;
use crate::Result;
use crate::context::threads::{copy_bytes, for_chunks};
use crate::number::{Number, from_e4m3, from_half};
use crate::tensor::{Input, Operand, Output, Scratch};

pub enum Conversion {
    Direct(Run<1>),
    Through(ElementType),
}

/// The first step between two different types, neither of them packed.
pub fn conversion(from: ElementType, to: ElementType) -> Conversion {
    Conversion::Direct(match (from, to) {
        (C64, C128) => each!(|[re, im]: [f32; 2]| [f64::from(re), f64::from(im)]),
        (C128, C64) => each!(|[re, im]: [f64; 2]| [re as f32, im as f32]),
        (C64 | C128, Pred) => {
            with_float!(from.component(), T => each!(|z: [T; 2]| u8::from(z != [0.0; 2])))
        }
        (C64, F32) => each!(|[re, _]: [f32; 2]| re),
        (C128, F64) => each!(|[re, _]: [f64; 2]| re),
        (F32, C64) => each!(|re: f32| [re, 0.0]),
        (F64, C128) => each!(|re: f64| [re, 0.0]),

        (Pred, U8) => each!(|flag: u8| u8::from(flag != 0)),
        (F16, F32) => halves::widen,
        (F32, F16) => halves::narrow,
        (BF16, F32) => each!(|bits: u16| u32::from(bits) << 16),
        (F32, BF16) => each!(to_bf16),
        (F8E5M2, F32) => each!(|bits: u8| from_half(u16::from(bits) << 8)),
        (F8E4M3FN, F32) => each!(from_e4m3),
        (F32, F8E5M2) => each!(|value: f32| to_small_float(value, 2, -14, 0x7C)),
        (F32, F8E4M3FN) => each!(|value: f32| to_small_float(value, 3, -6, 0x7E)),
        (F32, S32) => each!(to_word),

        _ if native(from) != from => return Conversion::Through(native(from)),
        (_, Pred) => with_number!(from, T => each!(|value: T| u8::from(value != T::ZERO))),
        _ if native(to) != to => return Conversion::Through(native(to)),
        _ => with_number!(from, A => with_number!(to, B => each!(|value: A| value as B))),
    })
}

pub fn convert(x: Input<'_>, out: &mut Output<'_>) -> Result<()> {
    let (from, to) = (x.ty.element(), out.ty.element());
    match (from, to) {
        _ if from == to => copy_bytes(x.bytes, out.bytes),
        (S2 | S4, S8) | (U2 | U4, U8) => packing::unpack(from, x.bytes, out.bytes),
        (S2 | S4 | U2 | U4, _) => convert(x.to(from.unpacked())?.input(), out)?,
        (_, S2 | S4 | U2 | U4) if from.class() >= Class::Float => {
            let ((min, max), mut whole) = (to.integer_range(), x.copy_as(S8)?);
            let mut whole = whole.output();
            whole
                .values::<i8>()
                .iter_mut()
                .for_each(|value| *value = (*value).clamp(min as i8, max as i8));
            packing::pack(to, whole.bytes, out.bytes);
        }
        (_, S2 | S4 | U2 | U4) => packing::pack(to, x.to(to.unpacked())?.input().bytes, out.bytes),
        _ => match conversion(from, to) {
            Conversion::Direct(run) => for_elements(x, out, 1, run),
            Conversion::Through(middle) => convert(x.to(middle)?.input(), out)?,
        },
    }
    Ok(())
}

/// The native type through which `element` is converted.
fn native(element: ElementType) -> ElementType {
    if element == Pred { U8 } else { element.component().working() }
}

/// Applies a function to a whole tensor, in parallel if that pays.
#[inline]
pub fn for_elements(x: Input<'_>, out: &mut Output<'_>, cost: usize, run: Run<1>) {
    let (from, to) = (x.width(), out.ty.element().bits() / 8);
    if out.bytes.len() <= 4096 {
        return run([x.bytes], out.bytes);
    }
    for_chunks(out.bytes, 64 * to, cost, |start, chunk| {
        run([&x.bytes[start / to * from..][..chunk.len() / to * from]], chunk)
    });
}

impl<'a> Input<'a> {
    pub(crate) fn copy_as(self, element: ElementType) -> Result<Scratch> {
        Scratch::build(self.ty.with_element(element), |out| convert(self, out))
    }

    #[inline]
    pub(crate) fn to(self, element: ElementType) -> Result<Operand<'a>> {
        if self.ty.element() == element {
            return Ok(Operand::Borrowed(self));
        }
        self.copy_as(element).map(Operand::Owned)
    }

    /// Converts as if to `element`, but leaves sub-byte integers one to a byte.
    pub(crate) fn to_unpacked(self, element: ElementType) -> Result<Operand<'a>> {
        if !element.is_packed() {
            return self.to(element);
        }
        let packed = self.to(element)?;
        Scratch::build(self.ty.with_element(element.unpacked()), |out| convert(packed.input(), out))
            .map(Operand::Owned)
    }
}

impl Output<'_> {
    /// Has `fill` write elements of another type, and converts them.
    #[inline]
    pub(crate) fn via(
        &mut self,
        element: ElementType,
        fill: impl FnOnce(&mut Output<'_>) -> Result<()>,
    ) -> Result<()> {
        if self.ty.element() == element {
            return fill(self);
        }
        convert(Scratch::build(self.ty.with_element(element), fill)?.input(), self)
    }
}

/// Rust's own saturating cast is not vectorized.
#[inline(always)]
fn to_word(value: f32) -> i32 {
    let inside = if value.is_nan() { 0.0 } else { value.clamp(i32::MIN as f32, 2_147_483_520.0) };
    // SAFETY: it is within the range.
    if value >= 2_147_483_648.0 { i32::MAX } else { unsafe { inside.to_int_unchecked() } }
}

/// Rounds to the nearest, ties to even.
#[inline(always)]
fn to_bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7FFF + (bits >> 16 & 1));
    ((if value.is_nan() { bits | 0x40_0000 } else { rounded }) >> 16) as u16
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

//! Elementwise ops on one tensor.

use std::mem::MaybeUninit;

use exla_graph::ElementType::F32;
use exla_graph::{TensorType, Unary, Unary::*};
use rten_simd::SimdUnaryOp;

use crate::convert::{map, map_costing};
use crate::number::Number;
use crate::parallel::for_chunks;
use crate::{Input, Output, Result};

/// From this size on, XLA's vector code repays its compilation over a few calls.
pub const SCALAR_MATH_LIMIT: usize = 1 << 20;

pub fn supports(op: Unary, out: &TensorType) -> bool {
    match op {
        ErfInv | Real | Imag => false,
        CountLeadingZeros | PopulationCount => !out.element().is_packed(),
        Exp | Sigmoid | Tanh | Log | Log1p if out.element().working() == F32 => true,
        Exp | Sigmoid | Tanh | Log | Log1p | Expm1 | Erf | Erfc => out.count() < SCALAR_MATH_LIMIT,
        _ => true,
    }
}

pub fn run(op: Unary, x: Input<'_>, out: &mut Output<'_>) -> Result<()> {
    if let IsNan | IsInfinity = op {
        let element = x.ty.element().to_floating().working();
        let x = x.to(element)?;
        with_float!(element, T => match op {
            IsNan => map(x.input(), out, |value: T| u8::from(value.is_nan())),
            _ => map(x.input(), out, |value: T| u8::from(value.is_infinite())),
        });
        return Ok(());
    }

    let element = out.ty.element().working();
    let x = x.to(element)?;
    let x = x.input();
    out.via(element, |out| {
        match op {
            Abs => with_number!(element, T => map(x, out, T::magnitude)),
            Negate => with_number!(element, T => map(x, out, T::negated)),
            Sign => with_number!(element, T => map(x, out, sign::<T>)),
            BitwiseNot => with_integer!(element, T => map(x, out, |value: T| !value)),
            CountLeadingZeros => with_integer!(element, T => map(x, out, |value: T| value.leading_zeros() as T)),
            PopulationCount => with_integer!(element, T => map(x, out, |value: T| value.count_ones() as T)),
            Ceil | Floor | Round if element.is_integer() => out.bytes.copy_from_slice(x.bytes),
            Ceil => with_float!(element, T => map(x, out, T::ceil)),
            Floor => with_float!(element, T => map(x, out, T::floor)),
            Round => with_float!(element, T => map(x, out, T::round)),
            Sqrt => with_float!(element, T => map(x, out, T::sqrt)),
            Rsqrt => with_float!(element, T => map(x, out, |value: T| (value as f64).sqrt().recip() as T)),
            Exp if element == F32 => simd(x, out, || rten_vecmath::Exp {}),
            Sigmoid if element == F32 => simd(x, out, || rten_vecmath::Sigmoid {}),
            Tanh if element == F32 => {
                simd(x, out, || rten_vecmath::Tanh {});
                copy_signs(x, out);
            }
            Log if element == F32 => simd(x, out, rten_vecmath::Ln::default),
            Log1p if element == F32 => simd(x, out, rten_vecmath::Ln1p::default),
            _ => {
                let function = scalar_function(op);
                with_float!(element, T => map_costing(32, x, out, |value: T| function(value as f64) as T))
            }
        }
        Ok(())
    })
}

#[inline(always)]
fn sign<T: Number>(value: T) -> T {
    let below = if value < T::ZERO { T::ONE.negated() } else { value };
    if value > T::ZERO { T::ONE } else { below }
}

fn simd<O: SimdUnaryOp<f32>>(x: Input<'_>, out: &mut Output<'_>, op: impl Fn() -> O + Sync) {
    for_chunks(out.values::<f32>(), 64, 2, |start, chunk| {
        let values = &x.values()[start..][..chunk.len()];
        // SAFETY: it writes only initialized values.
        op().map(values, unsafe { as_uninit(chunk) });
    });
}

/// # Safety
/// Only initialized values may be written.
pub unsafe fn as_uninit(values: &mut [f32]) -> &mut [MaybeUninit<f32>] {
    // SAFETY: the layouts are equal.
    unsafe { &mut *(std::ptr::from_mut(values) as *mut [MaybeUninit<f32>]) }
}

/// The vector `tanh` makes -0.0 of 0.0.
fn copy_signs(x: Input<'_>, out: &mut Output<'_>) {
    for_chunks(out.values::<f32>(), 64, 1, |start, chunk| {
        let pairs = chunk.iter_mut().zip(&x.values::<f32>()[start..]);
        vectorized!(pairs.for_each(|(result, value)| *result = result.copysign(*value)))
    });
}

fn scalar_function(op: Unary) -> fn(f64) -> f64 {
    match op {
        Exp => f64::exp,
        Expm1 => f64::exp_m1,
        Log => f64::ln,
        Log1p => f64::ln_1p,
        Sigmoid => |x| 1.0 / (1.0 + (-x).exp()),
        Cos => f64::cos,
        Sin => f64::sin,
        Tan => f64::tan,
        Cosh => f64::cosh,
        Sinh => f64::sinh,
        Tanh => f64::tanh,
        Acos => f64::acos,
        Asin => f64::asin,
        Atan => f64::atan,
        // libm gives a number for large negative arguments.
        Acosh => |x| if x < 1.0 { f64::NAN } else { libm::acosh(x) },
        Asinh => libm::asinh,
        Atanh => libm::atanh,
        Cbrt => f64::cbrt,
        Erf => libm::erf,
        Erfc => libm::erfc,
        _ => unreachable!("{} has no scalar kernel", op.name()),
    }
}

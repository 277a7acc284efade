//! The parts of a running softmax that both kernels use.

use bytemuck::{cast_slice, cast_slice_mut};
use exla_graph::ElementType::{self, F32};
use exla_graph::passes::attention::REPLACING_BIAS;
use rten_simd::ops::{BitOps, FloatOps, IntOps, NumOps};
use rten_simd::{Isa, Simd};

use crate::elementwise::convert::{Conversion, conversion};
use crate::elementwise::function::Run;
use crate::simd::Vector;

/// The largest score before any has been seen. It is finite, so that -infinity less it is not NaN.
pub const NO_SCORE: f32 = f32::MIN;

/// `exp` of numbers up to zero. It gives zero where the result would be subnormal, and keeps NaN.
#[inline(always)]
pub fn weight<I: Isa>(isa: I, x: Vector<I>) -> Vector<I> {
    /// ln 2 in two parts. The first has few bits, so that its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let (ops, integers) = (isa.f32(), isa.i32());
    let turns = ops.round_ties_even(ops.mul(x, ops.splat(std::f32::consts::LOG2_E)));
    let rest = ops.mul_add(turns, ops.splat(-LN_2[0]), x);
    let rest = ops.mul_add(turns, ops.splat(-LN_2[1]), rest);
    let mut series = ops.splat(1.0 / 720.0);
    for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = ops.mul_add(series, rest, ops.splat(coefficient));
    }
    let exponent = integers.add(ops.to_int_trunc(turns), integers.splat(127));
    let power: Vector<I> = integers.shift_left::<23>(exponent).reinterpret_cast();
    ops.select(ops.zero(), ops.mul(series, power), ops.lt(x, ops.splat(-86.0)))
}

/// A mask's fill hides even a score that is NaN or infinite.
#[inline(always)]
pub fn biased(score: f32, bias: f32) -> f32 {
    std::hint::select_unpredictable(bias <= REPLACING_BIAS, bias, score + bias)
}

pub fn converter(from: ElementType, to: ElementType) -> Run<1> {
    match conversion(from, to) {
        Conversion::Direct(run) => run,
        Conversion::Through(_) => unreachable!("one of the types is f32"),
    }
}

/// Rounds scores to a 16-bit type, as separate ops would have.
pub fn round(scores: &mut [f32], to: ElementType) {
    let mut narrow = [0u16; 64];
    for part in scores.chunks_mut(narrow.len()) {
        let narrow = &mut narrow[..part.len()];
        converter(F32, to)([cast_slice(part)], cast_slice_mut(narrow));
        converter(to, F32)([cast_slice(narrow)], cast_slice_mut(part));
    }
}

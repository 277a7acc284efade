//! Functions of one real element.

use bytemuck::{cast_slice, cast_slice_mut};
use exla_graph::ElementType::{self, F32};
use exla_graph::{Unary, Unary::*};
use rten_simd::SimdUnaryOp;

use super::function::{Run, each, map};
use super::math;
use crate::number::{Number, as_uninit};

/// Smaller tensors take the C library's functions, which are correctly rounded in `f32`.
pub const VECTOR_MATH_FROM: usize = 64;

/// Gives the function and its cost. `element` is a native type, and `bits` the width of the type that
/// it stands for. `count` is the size of the whole tensor.
pub fn run(op: Unary, element: ElementType, bits: usize, count: usize) -> (Run<1>, usize) {
    let simple: Run<1> = match op {
        IsNan => with_float!(element, T => each!(|value: T| u8::from(value.is_nan()))),
        IsInfinity => with_float!(element, T => each!(|value: T| u8::from(value.is_infinite()))),
        Abs => with_number!(element, T => each!(T::magnitude)),
        Negate => with_number!(element, T => each!(T::negated)),
        Sign => with_number!(element, T => each!(sign::<T>)),
        Imag => |_, out| out.fill(0),
        BitwiseNot => with_integer!(element, T => each!(|value: T| !value)),
        CountLeadingZeros if bits == 2 => each!(|value: u8| (value & 3).leading_zeros() as u8 - 6),
        CountLeadingZeros if bits == 4 => each!(|value: u8| (value & 15).leading_zeros() as u8 - 4),
        PopulationCount if bits == 2 => each!(|value: u8| (value & 3).count_ones() as u8),
        PopulationCount if bits == 4 => each!(|value: u8| (value & 15).count_ones() as u8),
        CountLeadingZeros => {
            with_integer!(element, T => each!(|value: T| value.leading_zeros() as T))
        }
        PopulationCount => with_integer!(element, T => each!(|value: T| value.count_ones() as T)),
        Ceil => with_float!(element, T => each!(T::ceil)),
        Floor => with_float!(element, T => each!(T::floor)),
        Round => with_float!(element, T => each!(T::round)),
        Sqrt => with_float!(element, T => each!(T::sqrt)),
        Rsqrt if element == F32 && count >= VECTOR_MATH_FROM => each!(|x: f32| x.sqrt().recip()),
        Rsqrt => with_float!(element, T => each!(|value: T| (value as f64).sqrt().recip() as T)),
        _ => {
            let vector = of_single(op).filter(|_| element == F32);
            let large = || vector_math(op, element).filter(|_| count >= VECTOR_MATH_FROM);
            return vector
                .or_else(large)
                .map_or_else(|| (library(op, element), 32), |run| (run, 3));
        }
    };
    (simple, 1)
}

#[inline(always)]
fn sign<T: Number>(value: T) -> T {
    let below = if value < T::ZERO { T::ONE.negated() } else { value };
    if value > T::ZERO { T::ONE } else { below }
}

fn of_single(op: Unary) -> Option<Run<1>> {
    fn simd(op: impl SimdUnaryOp<f32>, [x]: [&[u8]; 1], out: &mut [u8]) {
        // SAFETY: it writes only initialized values.
        op.map(cast_slice(x), unsafe { as_uninit(cast_slice_mut(out)) });
    }
    Some(match op {
        Exp => |x, out| simd(rten_vecmath::Exp {}, x, out),
        Sigmoid => |x, out| simd(rten_vecmath::Sigmoid {}, x, out),
        Log => |x, out| simd(rten_vecmath::Ln::default(), x, out),
        Log1p => |x, out| simd(rten_vecmath::Ln1p::default(), x, out),
        Tanh => each!(math::tanh_of_single),
        _ => return None,
    })
}

fn vector_math(op: Unary, element: ElementType) -> Option<Run<1>> {
    #[inline(always)]
    fn periodic<T: Number + Into<f64>>(
        x: [&[u8]; 1],
        out: &mut [u8],
        fast: impl Fn(T) -> T,
        exact: fn(T) -> T,
    ) {
        let angles: &[T] = cast_slice(x[0]);
        let is_large = |x: T| x.magnitude().into() > math::LARGEST_ANGLE;
        map(x, out, fast);
        if vectorized!(widest if true, angles.iter().fold(false, |any, &x| any | is_large(x))) {
            let pairs = cast_slice_mut::<_, T>(out).iter_mut().zip(angles);
            pairs.filter(|(_, x)| is_large(**x)).for_each(|(dst, &x)| *dst = exact(x));
        }
    }
    Some(match (op, element) {
        (Erf, F32) => each!(math::erf),
        (ErfInv, F32) => each!(math::erf_inverse),
        (Sin, F32) => |x, out| periodic(x, out, math::sine, |x| f64::from(x).sin() as f32),
        (Cos, F32) => |x, out| periodic(x, out, math::cosine, |x| f64::from(x).cos() as f32),
        (Tan, F32) => |x, out| periodic(x, out, math::tangent, |x| f64::from(x).tan() as f32),
        (Expm1, F32) => each!(
            #[inline(always)]
            |x: f32| math::exp_m1(x.into()) as f32
        ),
        (Atan, F32) => each!(
            #[inline(always)]
            |x| math::atan2(x, 1.0)
        ),
        (Asin, F32) => each!(
            #[inline(always)]
            |x| math::atan2(x, math::other_side(x))
        ),
        (Acos, F32) => each!(
            #[inline(always)]
            |x| math::atan2(math::other_side(x), x)
        ),
        (Sinh, F32) => each!(math::sinh),
        (Cosh, F32) => each!(math::cosh),
        (Asinh, F32) => each!(math::asinh),
        (Acosh, F32) => each!(math::acosh),
        (Atanh, F32) => each!(math::atanh),
        (Cbrt, F32) => each!(math::cbrt),
        (_, F32) => return None,
        (Sin, _) => |x, out| periodic(x, out, math::sine_of_double, f64::sin),
        (Cos, _) => |x, out| periodic(x, out, math::cosine_of_double, f64::cos),
        (Log1p, _) => each!(math::ln_1p),
        (Exp, _) => each!(math::exp),
        (Expm1, _) => each!(math::exp_m1),
        (Log, _) => each!(math::ln),
        (Tanh, _) => each!(math::tanh),
        (Sigmoid, _) => each!(
            #[inline(always)]
            |x: f64| 1.0 / (1.0 + math::exp(-x))
        ),
        _ => return None,
    })
}

fn library(op: Unary, element: ElementType) -> Run<1> {
    fn apply<T: bytemuck::Pod>([x]: [&[u8]; 1], out: &mut [u8], function: impl Fn(T) -> T) {
        cast_slice_mut(out).iter_mut().zip(cast_slice(x)).for_each(|(dst, &x)| *dst = function(x));
    }
    macro_rules! through {
        ($function:expr) => {
            with_float!(element, T => |x, out| apply(x, out, |x: T| $function(x as f64) as T))
        };
    }
    match op {
        Exp => through!(f64::exp),
        Expm1 => through!(f64::exp_m1),
        Log => through!(f64::ln),
        Log1p => through!(f64::ln_1p),
        Sigmoid => through!(|x: f64| 1.0 / (1.0 + (-x).exp())),
        Cos => through!(f64::cos),
        Sin => through!(f64::sin),
        Tan => through!(f64::tan),
        Cosh => through!(f64::cosh),
        Sinh => through!(f64::sinh),
        Tanh => through!(f64::tanh),
        Acos => through!(f64::acos),
        Asin => through!(f64::asin),
        Atan => through!(f64::atan),
        // libm gives a number for large negative arguments.
        Acosh => through!(|x| if x < 1.0 { f64::NAN } else { libm::acosh(x) }),
        Asinh => through!(libm::asinh),
        Atanh => through!(libm::atanh),
        Cbrt => through!(f64::cbrt),
        Erf => through!(libm::erf),
        Erfc => through!(libm::erfc),
        ErfInv => through!(math::erf_inverse_exactly),
        _ => unreachable!("{} is not in the library", op.name()),
    }
}

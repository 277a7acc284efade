//! Functions with no branch and no table, which the compiler can therefore vectorize.

use std::f64::consts::{FRAC_1_PI, LN_2, LOG2_E, PI};

/// Evaluates a polynomial whose coefficients start with the constant one.
macro_rules! polynomial {
    ($x:expr, $last:expr $(,)?) => { $last };
    ($x:expr, $first:expr, $($rest:expr),+ $(,)?) => { $x.mul_add(polynomial!($x, $($rest),+), $first) };
}

/// Adding this rounds a number to an integer, which then is in the low bits of the sum.
const ROUNDER: f64 = 1.5 * (1u64 << 52) as f64;

/// A minimax quotient of polynomials, within 2e-8 before rounding.
#[inline(always)]
pub fn erf(x: f32) -> f32 {
    let t = x * x;
    let above = polynomial!(
        t,
        std::f32::consts::FRAC_2_SQRT_PI,
        0.19040559,
        0.05274861,
        0.0037655794,
        0.00028488186,
        2.050094e-6
    );
    let below = polynomial!(t, 1.0, 0.5020753, 0.11410875, 0.014969142, 0.0011625263, 3.809174e-5);
    let value = x * above / below;
    if x.abs() >= 3.92 || value.abs() > 1.0 { 1f32.copysign(x) } else { value }
}

/// Least-squares polynomials in `w = -ln(1 - x²)` near the middle, and in its root in the tails.
#[inline(always)]
pub fn erf_inverse(x: f32) -> f32 {
    let w = -ln_of_fraction((-x).mul_add(x, 1.0));
    let (u, v) = (w - 2.5, w.sqrt() - 3.0);
    let middle = polynomial!(
        u,
        1.5014094,
        0.24664074,
        -0.004177679,
        -0.0012537302,
        0.00021857744,
        -4.389513e-6,
        -3.5222442e-6,
        3.430604e-7,
        2.798964e-8
    );
    let tail = polynomial!(
        v,
        2.832977,
        1.0016744,
        0.009434441,
        -0.0076288184,
        0.005769121,
        -0.0036485694,
        0.0012840893,
        7.549085e-5,
        -0.00015323556
    );
    let factor = if w < 5.0 { middle } else { tail };
    let edge = if x.abs() == 1.0 { f32::INFINITY } else { f32::NAN };
    x * if x.abs() < 1.0 { factor } else { edge }
}

/// Like [`ln`], for a normal number up to one.
#[inline(always)]
fn ln_of_fraction(x: f32) -> f32 {
    let k = x.to_bits().wrapping_sub(std::f32::consts::FRAC_1_SQRT_2.to_bits()) as i32 >> 23;
    let m = f32::from_bits(x.to_bits().wrapping_sub((k as u32) << 23));
    let s = (m - 1.0) / (m + 1.0);
    let series = polynomial!(s * s, 2.0, 2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0);
    (k as f32).mul_add(std::f32::consts::LN_2, s * series)
}

/// Exact to rounding, by Halley's method from the estimate above.
pub fn erf_inverse_exactly(x: f64) -> f64 {
    let size = x.abs();
    if size >= 1.0 || size.is_nan() {
        return if size == 1.0 { x * f64::INFINITY } else { f64::NAN };
    }
    let log = (1.0 - size).ln();
    let mut y = match size < 0.999999 {
        true => erf_inverse(size as f32).into(),
        false => (-log - 0.5 * (-PI * log).ln()).sqrt(),
    };
    for _ in 0..3 {
        let error = if size < 0.5 { libm::erf(y) - size } else { (1.0 - size) - libm::erfc(y) };
        let step = error / (std::f64::consts::FRAC_2_SQRT_PI * (-y * y).exp());
        y -= step / (1.0 + y * step);
    }
    y.copysign(x)
}

/// Up to this magnitude, [`sine`], [`cosine`] and [`tangent`] are accurate.
pub const LARGEST_ANGLE: f64 = 1.0e9;

/// What rounding leaves out of `PI`, and then out of that.
const PI_REST: f64 = 1.2246467991473532e-16;
const PI_LAST: f64 = -2.9947698097183397e-33;

/// The sine of `x + shift * π`, from Taylor's series around the nearest zero.
#[inline(always)]
fn shifted_sine(x: f32, shift: f64) -> f32 {
    let rounded = f64::from(x).mul_add(FRAC_1_PI, shift) + ROUNDER;
    let turns = rounded - ROUNDER - shift;
    let r = turns.mul_add(-PI_REST, turns.mul_add(-PI, x.into())) as f32;
    let t = r * r;
    let series = polynomial!(
        t,
        -1.0 / 6.0,
        1.0 / 120.0,
        -1.0 / 5040.0,
        1.0 / 362880.0,
        -1.0 / 39916800.0,
        1.0 / 6227020800.0
    );
    let value = (r * t).mul_add(series, r).clamp(-1.0, 1.0);
    f32::from_bits(value.to_bits() ^ (rounded.to_bits() as u32) << 31)
}

#[inline(always)]
pub fn sine(x: f32) -> f32 {
    if x == 0.0 { x } else { shifted_sine(x, 0.0) }
}

#[inline(always)]
pub fn cosine(x: f32) -> f32 {
    if x == 0.0 { 1.0 } else { shifted_sine(x, 0.5) }
}

/// A Padé approximant around the nearest zero or pole.
#[inline(always)]
pub fn tangent(x: f32) -> f32 {
    let rounded = f64::from(x).mul_add(2.0 * FRAC_1_PI, ROUNDER);
    let turns = rounded - ROUNDER;
    let r = turns.mul_add(-0.5 * PI_REST, turns.mul_add(-0.5 * PI, x.into())) as f32;
    let t = r * r;
    let above = (r * t).mul_add(polynomial!(t, -4.0 / 33.0, 1.0 / 495.0), r);
    let below = polynomial!(t, 1.0, -5.0 / 11.0, 2.0 / 99.0, -1.0 / 10395.0);
    let (above, below) =
        if rounded.to_bits() as u32 & 1 == 0 { (above, below) } else { (-below, above) };
    if x == 0.0 { x } else { above / below }
}

#[inline(always)]
fn shifted_sine_of_double(x: f64, shift: f64) -> f64 {
    let rounded = x.mul_add(FRAC_1_PI, shift) + ROUNDER;
    let turns = rounded - ROUNDER - shift;
    let r = turns.mul_add(-PI_LAST, turns.mul_add(-PI_REST, turns.mul_add(-PI, x)));
    let t = r * r;
    let series = polynomial!(
        t,
        -1.0 / 6.0,
        1.0 / 120.0,
        -1.0 / 5040.0,
        1.0 / 362880.0,
        -1.0 / 39916800.0,
        1.0 / 6227020800.0,
        -1.0 / 1307674368000.0,
        1.0 / 355687428096000.0,
        -1.0 / 121645100408832000.0,
        1.0 / 51090942171709440000.0,
    );
    let value = (r * t).mul_add(series, r).clamp(-1.0, 1.0);
    f64::from_bits(value.to_bits() ^ rounded.to_bits() << 63)
}

#[inline(always)]
pub fn sine_of_double(x: f64) -> f64 {
    if x == 0.0 { x } else { shifted_sine_of_double(x, 0.0) }
}

#[inline(always)]
pub fn cosine_of_double(x: f64) -> f64 {
    if x.abs() < 1e-8 { 1.0 } else { shifted_sine_of_double(x, 0.5) }
}

/// A minimax polynomial gives the angle within the first octant, to 2e-8 before rounding.
#[inline(always)]
pub fn atan2(y: f32, x: f32) -> f32 {
    use std::f32::consts::{FRAC_PI_2, PI};
    let (high, wide) = (y.abs(), x.abs());
    let ratio = if high > wide { wide / high } else { high / wide };
    let diagonal = if high == 0.0 { 0.0 } else { 1.0 };
    let r = if high == wide { diagonal } else { ratio };
    let t = r * r;
    let series = polynomial!(
        t,
        -0.33333153,
        0.19993773,
        -0.14211056,
        0.10666004,
        -0.07552212,
        0.043211825,
        -0.016367905,
        0.002920686
    );
    let octant = (r * t).mul_add(series, r);
    let quadrant = if high > wide { FRAC_PI_2 - octant } else { octant };
    (if x.is_sign_negative() { PI - quadrant } else { quadrant }).copysign(y)
}

/// The cosine of the angle with this sine.
#[inline(always)]
pub fn other_side(x: f32) -> f32 {
    ((1.0 - x) * (1.0 + x)).sqrt()
}

const LN_2_REST: f64 = 2.3190468138462996e-17;

/// `exp(x)` as `2^k * (1 + y)`. It gives `k` in the low bits of a number, and `y`.
#[inline(always)]
fn exp_parts(x: f64) -> (f64, f64) {
    let x = x.clamp(-750.0, 750.0);
    let rounded = x.mul_add(LOG2_E, ROUNDER);
    let k = rounded - ROUNDER;
    (rounded, small_exp_m1(k.mul_add(-LN_2_REST, k.mul_add(-LN_2, x))))
}

/// For a magnitude of up to `ln(2) / 2`.
#[inline(always)]
fn small_exp_m1(r: f64) -> f64 {
    let series = polynomial!(
        r,
        1.0 / 2.0,
        1.0 / 6.0,
        1.0 / 24.0,
        1.0 / 120.0,
        1.0 / 720.0,
        1.0 / 5040.0,
        1.0 / 40320.0,
        1.0 / 362880.0,
        1.0 / 3628800.0,
        1.0 / 39916800.0,
        1.0 / 479001600.0,
        1.0 / 6227020800.0,
    );
    (r * r).mul_add(series, r)
}

#[inline(always)]
fn power_of_two(rounded: f64) -> f64 {
    f64::from_bits(rounded.to_bits().wrapping_add(1023) << 52)
}

#[inline(always)]
pub fn exp(x: f64) -> f64 {
    // Scaling twice lets the result overflow, or be subnormal.
    let (rounded, y) = exp_parts(x);
    let half = (rounded - ROUNDER).mul_add(0.5, ROUNDER);
    (1.0 + y) * power_of_two(half) * power_of_two(rounded - half + ROUNDER)
}

#[inline(always)]
pub fn exp_m1(x: f64) -> f64 {
    let (rounded, y) = exp_parts(x.clamp(-50.0, 50.0));
    let scale = power_of_two(rounded);
    let near = if x == 0.0 { x } else { y.mul_add(scale, scale - 1.0) };
    if x > 50.0 { exp(x) } else { near }
}

#[inline(always)]
pub fn tanh(x: f64) -> f64 {
    let grown = exp_m1((2.0 * x.abs()).clamp(0.0, 50.0));
    (grown / (grown + 2.0)).copysign(x)
}

/// It is `g / (g + 1)`, where `g` is half of `exp(2x) - 1`. That has no cancellation near zero.
#[inline(always)]
pub fn tanh_of_single(x: f32) -> f32 {
    use std::f32::consts::{LN_2, LOG2_E};
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
    let size = x.abs().clamp(0.0, 10.0);
    let rounded = size.mul_add(2.0 * LOG2_E, ROUNDER);
    let r = (rounded - ROUNDER).mul_add(-0.5 * LN_2, size);
    let series = polynomial!(r, 1.0, 2.0 / 3.0, 1.0 / 3.0, 2.0 / 15.0, 2.0 / 45.0, 4.0 / 315.0);
    let scale = f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    let grown = (r * r).mul_add(series, r).mul_add(scale, scale.mul_add(0.5, -0.5));
    (grown / (grown + 1.0)).copysign(x)
}

/// A normal `x` as `2^k * m` with `m` near 1. It gives `k`, and the `s` whose `2 atanh` is `ln(m)`.
#[inline(always)]
fn ln_parts(x: f64) -> (f64, f64) {
    let bits = x.to_bits();
    let shifted =
        bits.wrapping_add(1f64.to_bits() - std::f64::consts::FRAC_1_SQRT_2.to_bits()) >> 52;
    let m = f64::from_bits(bits.wrapping_sub(shifted.wrapping_sub(1023) << 52));
    (f64::from_bits(ROUNDER.to_bits() + shifted) - (ROUNDER + 1023.0), (m - 1.0) / (m + 1.0))
}

#[inline(always)]
pub fn ln(x: f64) -> f64 {
    let tiny = x < f64::MIN_POSITIVE;
    let (k, s) = ln_parts(if tiny { x * (1u64 << 54) as f64 } else { x });
    let k = k - if tiny { 54.0 } else { 0.0 };
    let t = s * s;
    let series = polynomial!(
        t,
        2.0 / 3.0,
        2.0 / 5.0,
        2.0 / 7.0,
        2.0 / 9.0,
        2.0 / 11.0,
        2.0 / 13.0,
        2.0 / 15.0,
        2.0 / 17.0,
        2.0 / 19.0,
        2.0 / 21.0,
    );
    let value = k.mul_add(LN_2, (s * t).mul_add(series, k.mul_add(LN_2_REST, 2.0 * s)));
    let edge = if x == 0.0 {
        f64::NEG_INFINITY
    } else if x > 0.0 {
        x
    } else {
        f64::NAN
    };
    if x > 0.0 && x < f64::INFINITY { value } else { edge }
}

/// For a positive `x`, and both finite. It works in base 2, so that powers of two are exact.
#[inline(always)]
pub fn power(x: f32, y: f32) -> f32 {
    let (k, s) = ln_parts(x.into());
    let series =
        polynomial!(s * s, 2.0, 2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0, 2.0 / 11.0, 2.0 / 13.0);
    let exponent = (f64::from(y) * (s * series).mul_add(LOG2_E, k)).clamp(-200.0, 200.0);
    let rounded = exponent + ROUNDER;
    let r = (exponent - (rounded - ROUNDER)) * LN_2;
    let grown = polynomial!(
        r,
        1.0,
        1.0,
        1.0 / 2.0,
        1.0 / 6.0,
        1.0 / 24.0,
        1.0 / 120.0,
        1.0 / 720.0,
        1.0 / 5040.0,
        1.0 / 40320.0
    );
    (grown * power_of_two(rounded)) as f32
}

/// The second term puts back what the rounding of `1 + x` has lost.
#[inline(always)]
pub fn ln_1p(x: f64) -> f64 {
    let sum = 1.0 + x;
    let lost = if sum > 0.0 && sum < f64::INFINITY { (x - (sum - 1.0)) / sum } else { 0.0 };
    if x == 0.0 { x } else { ln(sum) + lost }
}

// In `f64`, nothing in these can overflow on the way from an `f32`.

#[inline(always)]
pub fn sinh(x: f32) -> f32 {
    let grown = exp_m1(f64::from(x.abs()).clamp(0.0, 100.0));
    ((0.5 * (grown + grown / (grown + 1.0))) as f32).copysign(x)
}

#[inline(always)]
pub fn cosh(x: f32) -> f32 {
    let grown = exp(x.abs().into());
    (0.5 * (grown + 1.0 / grown)) as f32
}

#[inline(always)]
pub fn asinh(x: f32) -> f32 {
    let size = f64::from(x.abs());
    let value = ln(size + size.mul_add(size, 1.0).sqrt()) as f32;
    if size < 1e-4 { x } else { value.copysign(x) }
}

#[inline(always)]
pub fn acosh(x: f32) -> f32 {
    let x = f64::from(x);
    if x < 1.0 { f32::NAN } else { ln(x + x.mul_add(x, -1.0).sqrt()) as f32 }
}

#[inline(always)]
pub fn atanh(x: f32) -> f32 {
    let size = f64::from(x.abs());
    let value = (0.5 * ln((1.0 + size) / (1.0 - size))) as f32;
    if size < 1e-4 { x } else { value.copysign(x) }
}

#[inline(always)]
pub fn cbrt(x: f32) -> f32 {
    (exp(ln(x.abs().into()) * (1.0 / 3.0)) as f32).copysign(x)
}

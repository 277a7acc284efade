//! The native number types, with XLA's answers where Rust would panic.

/// Evaluates `$body` with `$T` naming the Rust type of a native element type.
macro_rules! with_number {
    ($element:expr, $T:ident => $body:expr) => {
        match_types!($element, $T => $body, S8 i8, S16 i16, S32 i32, S64 i64, U8 u8, U16 u16, U32 u32, U64 u64, F32 f32, F64 f64)
    };
}

/// Like `with_number`, with the complex types too.
macro_rules! with_numeric {
    ($element:expr, $T:ident => $body:expr) => {
        match_types!(
            $element, $T => $body, S8 i8, S16 i16, S32 i32, S64 i64, U8 u8, U16 u16, U32 u32, U64 u64, F32 f32, F64 f64,
            C64 $crate::number::Complex<f32>, C128 $crate::number::Complex<f64>
        )
    };
}

macro_rules! with_integer {
    ($element:expr, $T:ident => $body:expr) => {
        match_types!($element, $T => $body, S8 i8, S16 i16, S32 i32, S64 i64, U8 u8, U16 u16, U32 u32, U64 u64)
    };
}

macro_rules! with_float {
    ($element:expr, $T:ident => $body:expr) => { match_types!($element, $T => $body, F32 f32, F64 f64) };
}

macro_rules! match_types {
    ($element:expr, $T:ident => $body:expr, $($name:ident $rust:ty),*) => {
        match $element {
            $(exla_graph::ElementType::$name => { type $T = $rust; $body })*
            other => unreachable!("no kernel for {other}"),
        }
    };
}

/// Evaluates `$body` with `$T` naming a type that is `$bytes` wide.
macro_rules! with_width {
    ($bytes:expr, $T:ident => $body:expr) => {
        match $bytes {
            1 => {
                type $T = u8;
                $body
            }
            2 => {
                type $T = u16;
                $body
            }
            4 => {
                type $T = u32;
                $body
            }
            8 => {
                type $T = [u32; 2];
                $body
            }
            _ => {
                type $T = [u64; 2];
                $body
            }
        }
    };
}

/// Runs `$body` compiled for AVX2, if the processor has that. With `widest if`, and a constant that is
/// true, it may use AVX-512 too. That makes one more copy, so it is for the hottest arithmetic.
macro_rules! vectorized {
    (widest if $condition:expr, $body:expr) => {
        if const { $condition } {
            mark!(file!());
            $crate::number::dispatch_widest(
                #[inline(always)]
                || $body,
            )
        } else {
            vectorized!($body)
        }
    };
    ($body:expr) => {
        $crate::number::dispatch(
            #[inline(always)]
            || $body,
        )
    };
}

/// The bound makes the closure a plain `FnOnce`. Any other kind is called through a shim, which may
/// not be inlined, and then has only the baseline's instructions.
#[inline(always)]
pub fn dispatch<T>(body: impl FnOnce() -> T) -> T {
    pulp::Arch::new().dispatch(body)
}

#[inline(always)]
pub fn dispatch_widest<T>(body: impl FnOnce() -> T) -> T {
    struct Body<F>(F);
    impl<T, F: FnOnce() -> T> rten_simd::SimdOp for Body<F> {
        type Output = T;

        #[inline(always)]
        fn eval<I: rten_simd::Isa>(self, _: I) -> T {
            self.0()
        }
    }
    crate::simd::dispatch(Body(body))
}

pub trait Plain: bytemuck::Pod + Send + Sync {}
impl<T: bytemuck::Pod + Send + Sync> Plain for T {}

pub trait Number: Plain + PartialOrd {
    const ZERO: Self;
    const ONE: Self;
    const LOWEST: Self;
    const HIGHEST: Self;
    const IS_FLOAT: bool = false;

    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn over(self, other: Self) -> Self;
    fn modulo(self, other: Self) -> Self;
    fn power(self, exponent: Self) -> Self;
    /// NaN wins, and 0.0 is above -0.0.
    fn larger(self, other: Self) -> Self;
    fn smaller(self, other: Self) -> Self;
    fn negated(self) -> Self;
    fn magnitude(self) -> Self;
    /// An integer that sorts as the number does, with both zeros equal and NaN last.
    fn sort_key(self) -> u64;
    /// A number that has this key.
    fn of_sort_key(key: u64) -> Self;

    #[inline(always)]
    fn is_unordered(self) -> bool {
        self.partial_cmp(&self).is_none()
    }
}

macro_rules! integers {
    ($($T:ty),*) => {$(
        impl Number for $T {
            const ZERO: Self = 0;
            const ONE: Self = 1;
            const LOWEST: Self = Self::MIN;
            const HIGHEST: Self = Self::MAX;

            #[inline(always)] fn plus(self, other: Self) -> Self { self.wrapping_add(other) }
            #[inline(always)] fn minus(self, other: Self) -> Self { self.wrapping_sub(other) }
            #[inline(always)] fn times(self, other: Self) -> Self { self.wrapping_mul(other) }
            #[inline(always)] fn over(self, other: Self) -> Self { if other == 0 { !0 } else { self.wrapping_div(other) } }
            #[inline(always)] fn modulo(self, other: Self) -> Self { if other == 0 { self } else { self.wrapping_rem(other) } }
            #[inline(always)] fn larger(self, other: Self) -> Self { self.max(other) }
            #[inline(always)] fn smaller(self, other: Self) -> Self { self.min(other) }
            #[inline(always)] fn negated(self) -> Self { self.wrapping_neg() }
            #[inline(always)] fn magnitude(self) -> Self { if self < Self::ZERO { self.wrapping_neg() } else { self } }
            #[inline(always)] fn sort_key(self) -> u64 { (i128::from(self) - i128::from(Self::MIN)) as u64 }
            #[inline(always)] fn of_sort_key(key: u64) -> Self { (key as Self).wrapping_add(Self::MIN) }

            fn power(self, exponent: Self) -> Self {
                if exponent < Self::ZERO && self.magnitude() != 1 {
                    return 0;
                }
                let (mut result, mut square, mut rest): (Self, Self, u64) = (1, self, exponent as u64);
                while rest != 0 {
                    result = if rest & 1 == 1 { result.wrapping_mul(square) } else { result };
                    (square, rest) = (square.wrapping_mul(square), rest >> 1);
                }
                result
            }
        }
    )*};
}

integers!(i8, i16, i32, i64, u8, u16, u32, u64);

macro_rules! floats {
    ($($T:ty: $Bits:ty),*) => {$(
        impl Number for $T {
            const ZERO: Self = 0.0;
            const ONE: Self = 1.0;
            const LOWEST: Self = Self::NEG_INFINITY;
            const HIGHEST: Self = Self::INFINITY;
            const IS_FLOAT: bool = true;

            #[inline(always)] fn plus(self, other: Self) -> Self { self + other }
            #[inline(always)] fn minus(self, other: Self) -> Self { self - other }
            #[inline(always)] fn times(self, other: Self) -> Self { self * other }
            #[inline(always)] fn over(self, other: Self) -> Self { self / other }
            #[inline(always)] fn modulo(self, other: Self) -> Self { self % other }
            #[inline(always)] fn negated(self) -> Self { -self }
            #[inline(always)] fn magnitude(self) -> Self { self.abs() }

            #[inline(always)]
            fn power(self, exponent: Self) -> Self {
                if exponent == 2.0 { self * self } else { self.powf(exponent) }
            }

            #[inline(always)]
            fn larger(self, other: Self) -> Self {
                let tie = Self::from_bits(self.to_bits() & other.to_bits());
                let best = if self > other || self.is_nan() { self } else { other };
                if self == other { tie } else { best }
            }

            #[inline(always)]
            fn smaller(self, other: Self) -> Self {
                -(-self).larger(-other)
            }

            #[inline(always)]
            fn sort_key(self) -> u64 {
                let (bits, sign) = ((self + 0.0).to_bits(), 1 << (<$Bits>::BITS - 1));
                u64::from(if self.is_nan() { <$Bits>::MAX } else if bits & sign == 0 { bits | sign } else { !bits })
            }

            #[inline(always)]
            fn of_sort_key(key: u64) -> Self {
                let (key, sign) = (key as $Bits, 1 << (<$Bits>::BITS - 1));
                Self::from_bits(if key & sign == 0 { !key } else { key ^ sign })
            }
        }
    )*};
}

floats!(f32: u32, f64: u64);

/// A complex number. It has no order, and inference keeps it from the ops that need one.
#[derive(Clone, Copy, PartialEq, PartialOrd, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub struct Complex<T>(pub [T; 2]);

macro_rules! complexes {
    ($($T:ty),*) => {$(
        impl Number for Complex<$T> {
            const ZERO: Self = Self([0.0, 0.0]);
            const ONE: Self = Self([1.0, 0.0]);
            const LOWEST: Self = Self::ZERO;
            const HIGHEST: Self = Self::ZERO;

            #[inline(always)] fn plus(self, Self([c, d]): Self) -> Self { Self([self.0[0] + c, self.0[1] + d]) }
            #[inline(always)] fn minus(self, Self([c, d]): Self) -> Self { Self([self.0[0] - c, self.0[1] - d]) }
            #[inline(always)] fn negated(self) -> Self { Self([-self.0[0], -self.0[1]]) }
            fn modulo(self, _: Self) -> Self { unreachable!() }
            fn power(self, _: Self) -> Self { unreachable!() }
            fn larger(self, _: Self) -> Self { unreachable!() }
            fn smaller(self, _: Self) -> Self { unreachable!() }
            fn magnitude(self) -> Self { unreachable!() }
            fn sort_key(self) -> u64 { unreachable!() }
            fn of_sort_key(_: u64) -> Self { unreachable!() }

            #[inline(always)]
            fn times(self, Self([c, d]): Self) -> Self {
                let [a, b] = self.0;
                Self([a * c - b * d, a * d + b * c])
            }

            /// Smith's method, which does not overflow on the way.
            fn over(self, Self([c, d]): Self) -> Self {
                let [a, b, c, d] = [self.0[0], self.0[1], c, d].map(f64::from);
                let parts = if c == 0.0 && d == 0.0 {
                    [a / c, b / c]
                } else if c.abs() >= d.abs() {
                    let ratio = d / c;
                    [a + b * ratio, b - a * ratio].map(|part| part / (c + d * ratio))
                } else {
                    let ratio = c / d;
                    [a * ratio + b, b * ratio - a].map(|part| part / (c * ratio + d))
                };
                Self(parts.map(|part| part as $T))
            }
        }
    )*};
}

complexes!(f32, f64);

/// Widens an `f16` with no branch, and with no subnormal on the way, which would be slow.
#[inline(always)]
pub fn from_half(bits: u16) -> f32 {
    let (sign, rest) = (u32::from(bits & 0x8000) << 16, u32::from(bits & 0x7FFF));
    let normal = (rest << 13) + if rest >= 0x7C00 { 224 << 23 } else { 112 << 23 };
    let subnormal = (rest as i32 as f32 * (1.0 / 16_777_216.0)).to_bits();
    f32::from_bits(sign | if rest < 0x400 { subnormal } else { normal })
}

#[inline(always)]
pub fn from_e4m3(bits: u8) -> f32 {
    let (sign, rest) = (u32::from(bits & 0x80) << 24, u32::from(bits & 0x7F));
    let normal = if rest == 0x7F { f32::NAN.to_bits() } else { (rest << 20) + (120 << 23) };
    let subnormal = (rest as i32 as f32 * (1.0 / 512.0)).to_bits();
    f32::from_bits(sign | if rest < 8 { subnormal } else { normal })
}

/// # Safety
/// Only initialized values may be written.
pub unsafe fn as_uninit(values: &mut [f32]) -> &mut [std::mem::MaybeUninit<f32>] {
    // SAFETY: the layouts are equal.
    unsafe { &mut *(std::ptr::from_mut(values) as *mut [_]) }
}

/// Evaluates `$body` with the identity and the function of a reducer, for the number type `$T`.
macro_rules! with_reducer {
    ($reducer:expr, $T:ty, |$identity:ident, $combine:ident| $body:expr) => {{
        use exla_graph::Reducer::*;
        match $reducer {
            Sum => {
                let ($identity, $combine) = (<$T>::ZERO, <$T>::plus);
                $body
            }
            Product => {
                let ($identity, $combine) = (<$T>::ONE, <$T>::times);
                $body
            }
            Max | Any => {
                let ($identity, $combine) = (<$T>::LOWEST, <$T>::larger);
                $body
            }
            Min | All => {
                let ($identity, $combine) = (<$T>::HIGHEST, <$T>::smaller);
                $body
            }
        }
    }};
}

//! The types that products are summed in.

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};

use crate::number::Number;
use crate::simd::{Vector, dispatch, from_lanes, has_many_registers, lane, lanes, totals};

/// A type that products are summed in.
pub trait Sum: Number {
    #[inline(always)]
    fn splat<I: Isa>(_: I, value: Self) -> Vector<I> {
        from_lanes::<Self, I>(|_| value)
    }

    #[inline(always)]
    fn add<I: Isa>(_: I, a: Vector<I>, b: Vector<I>) -> Vector<I> {
        from_lanes::<Self, I>(|i| lane::<Self, I>(&a, i).plus(lane::<Self, I>(&b, i)))
    }

    /// `a * b + c`.
    #[inline(always)]
    fn mul_add<I: Isa>(_: I, a: Vector<I>, b: Vector<I>, c: Vector<I>) -> Vector<I> {
        let at = lane::<Self, I>;
        from_lanes::<Self, I>(|i| at(&a, i).times(at(&b, i)).plus(at(&c, i)))
    }

    /// The sum of the lanes, by halves.
    #[inline(always)]
    fn total<I: Isa>(vector: Vector<I>) -> Self {
        let (mut parts, mut count) = ([Self::ZERO; 16], lanes::<Self, I>());
        (0..count).for_each(|i| parts[i] = lane::<Self, I>(&vector, i));
        while count > 1 {
            count /= 2;
            (0..count).for_each(|i| parts[i] = parts[i].plus(parts[i + count]));
        }
        parts[0]
    }

    #[inline(always)]
    fn totals<I: Isa, const N: usize>(_: I, vectors: [Vector<I>; N]) -> [Self; N] {
        let mut totals = [Self::ZERO; N];
        (0..N).for_each(|i| totals[i] = Self::total::<I>(vectors[i]));
        totals
    }
}

impl Sum for i32 {}

impl Sum for i64 {}

impl Sum for f32 {
    #[inline(always)]
    fn splat<I: Isa>(isa: I, value: Self) -> Vector<I> {
        isa.f32().splat(value)
    }

    #[inline(always)]
    fn add<I: Isa>(isa: I, a: Vector<I>, b: Vector<I>) -> Vector<I> {
        isa.f32().add(a, b)
    }

    #[inline(always)]
    fn mul_add<I: Isa>(isa: I, a: Vector<I>, b: Vector<I>, c: Vector<I>) -> Vector<I> {
        isa.f32().mul_add(a, b, c)
    }

    #[inline(always)]
    fn totals<I: Isa, const N: usize>(isa: I, vectors: [Vector<I>; N]) -> [Self; N] {
        if N == 1 {
            return [Self::total::<I>(vectors[0]); N];
        }
        let eight = totals(isa, std::array::from_fn(|i| vectors[i % N]));
        std::array::from_fn(|i| eight[i])
    }
}

impl Sum for f64 {
    #[inline(always)]
    fn mul_add<I: Isa>(_: I, a: Vector<I>, b: Vector<I>, c: Vector<I>) -> Vector<I> {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a vector of each size exists only where its instructions do.
        unsafe {
            use std::arch::x86_64::{_mm256_fmadd_pd, _mm512_fmadd_pd};
            use std::mem::transmute_copy as cast;
            match size_of::<Vector<I>>() {
                32 => return cast(&_mm256_fmadd_pd(cast(&a), cast(&b), cast(&c))),
                64 => return cast(&_mm512_fmadd_pd(cast(&a), cast(&b), cast(&c))),
                _ => {}
            }
        }
        let at = lane::<Self, I>;
        from_lanes::<Self, I>(|i| match cfg!(target_arch = "aarch64") {
            true => at(&a, i).mul_add(at(&b, i), at(&c, i)),
            false => at(&a, i) * at(&b, i) + at(&c, i),
        })
    }
}

/// The elements in a row of the packed kernel's tile, which fills most of the registers.
pub const fn tile_width<T, I: Isa>() -> usize {
    lanes::<T, I>() * if has_many_registers::<I>() { 4 } else { 2 }
}

/// The bytes of a vector and of a tile's row on this processor.
fn widths_here() -> [usize; 2] {
    struct Widths;
    impl SimdOp for Widths {
        type Output = [usize; 2];

        fn eval<I: Isa>(self, _: I) -> [usize; 2] {
            [lanes::<u8, I>(), tile_width::<u8, I>()]
        }
    }
    dispatch(Widths)
}

pub fn lanes_here<T>() -> usize {
    widths_here()[0] / size_of::<T>()
}

pub fn tile_width_here<T>() -> usize {
    widths_here()[1] / size_of::<T>()
}

//! The types that a matmul reads where they lie, and widens in registers.

use rten_simd::Isa;

use super::sum::Sum;
use crate::simd::{Vector, for_each_isa, from_lanes, lanes, load, store};

/// A way of storing numbers that are summed as `T`.
pub trait Source<T: Sum>: 'static {
    const BITS: usize;
    /// Whether the elements are `T` already.
    const IS_PLAIN: bool = false;

    /// # Safety
    /// Element `index` must be readable.
    unsafe fn get(base: *const u8, index: isize) -> T;

    /// # Safety
    /// A vector's worth of elements must be readable from `index` on.
    #[inline(always)]
    unsafe fn load<I: Isa>(base: *const u8, index: isize) -> Vector<I> {
        // SAFETY: the caller's promise.
        unsafe {
            match Self::IS_PLAIN {
                true => load::<T, I>(base.cast::<T>().offset(index)),
                false => from_lanes::<T, I>(|lane| Self::get(base, index + lane as isize)),
            }
        }
    }

    #[inline(always)]
    fn address(base: *const u8, index: isize) -> *const u8 {
        match Self::BITS {
            4 => base.wrapping_offset(index >> 1),
            bits => base.wrapping_offset(index * (bits / 8) as isize),
        }
    }
}

pub struct Same;

impl<T: Sum> Source<T> for Same {
    const BITS: usize = 8 * size_of::<T>();
    const IS_PLAIN: bool = true;

    #[inline(always)]
    unsafe fn get(base: *const u8, index: isize) -> T {
        // SAFETY: the caller's promise.
        unsafe { *base.cast::<T>().offset(index) }
    }
}

macro_rules! sources {
    ($($name:ident: |$stored:ident: $Stored:ty| -> $T:ty $widen:block)*) => {$(
        pub struct $name;

        impl Source<$T> for $name {
            const BITS: usize = 8 * size_of::<$Stored>();

            #[inline(always)]
            unsafe fn get(base: *const u8, index: isize) -> $T {
                // SAFETY: the caller's promise.
                let $stored = unsafe { *base.cast::<$Stored>().offset(index) };
                $widen
            }
        }
    )*};
}

sources! {
    Single: |value: f32| -> f64 { value.into() }
    Bf16: |bits: u16| -> f32 { f32::from_bits(u32::from(bits) << 16) }
    Half: |bits: u16| -> f32 { crate::number::from_half(bits) }
    E5M2: |bits: u8| -> f32 { crate::number::from_half(u16::from(bits) << 8) }
    E4M3: |bits: u8| -> f32 { crate::number::from_e4m3(bits) }
    Byte: |value: i8| -> f32 { value.into() }
}

/// `s4`, with the first of each two in the low bits.
pub struct Nibble;

impl Source<f32> for Nibble {
    const BITS: usize = 4;

    #[inline(always)]
    unsafe fn get(base: *const u8, index: isize) -> f32 {
        // SAFETY: the caller's promise.
        let byte = unsafe { *base.offset(index >> 1) };
        f32::from((byte << (4 - 4 * (index & 1))) as i8 >> 4)
    }

    #[inline(always)]
    unsafe fn load<I: Isa>(base: *const u8, index: isize) -> Vector<I> {
        let (count, mut bytes) = (lanes::<f32, I>() / 2, [0u8; 8]);
        // SAFETY: these are the bytes that hold the elements.
        let word = unsafe {
            let first = base.offset(index >> 1);
            first.copy_to_nonoverlapping(bytes.as_mut_ptr(), count);
            match u64::from_le_bytes(bytes) {
                word if index & 1 == 0 => word,
                word => word >> 4 | u64::from(*first.add(count)) << (8 * count - 4),
            }
        };
        from_lanes::<f32, I>(|lane| {
            let half = (word >> (32 * (lane / 8))) as i32;
            (half << (28 - 4 * (lane % 8)) >> 28) as f32
        })
    }
}

/// Widens the elements at `start` plus each of `places`.
pub type Gather<T> = unsafe fn(base: *const u8, start: isize, places: &[isize], out: &mut [T]);

/// # Safety
/// The elements must be readable.
pub unsafe fn gather<T: Sum, S: Source<T>>(
    base: *const u8,
    start: isize,
    places: &[isize],
    out: &mut [T],
) {
    for (dst, place) in out.iter_mut().zip(places) {
        // SAFETY: the caller's promise.
        *dst = unsafe { S::get(base, start + place) };
    }
}

/// Widens the elements that follow each other from `start` on.
pub type Widen<T> = unsafe fn(base: *const u8, start: isize, out: &mut [T]);

/// # Safety
/// The elements must be readable.
pub unsafe fn widen<T: Sum, S: Source<T>>(base: *const u8, start: isize, out: &mut [T]) {
    // SAFETY: the caller's promise.
    unsafe { widen_in_vectors::<T, S>(base, start, out) }
}

for_each_isa! {
    unsafe fn widen_in_vectors<T: Sum, S: Source<T>>(_isa: I, base: *const u8, start: isize, out: &'a mut [T]) {
        let (lanes, mut at) = (lanes::<T, I>(), 0);
        while at + lanes <= out.len() {
            store::<T, I>(S::load::<I>(base, start + at as isize), out.as_mut_ptr().add(at));
            at += lanes;
        }
        for at in at..out.len() {
            out[at] = S::get(base, start + at as isize);
        }
    }
}

/// The ways to read one factor, whatever its type.
#[derive(Clone, Copy)]
pub struct Reader<T> {
    pub is_plain: bool,
    pub gather: Gather<T>,
    pub widen: Widen<T>,
}

impl<T: Sum> Reader<T> {
    pub fn of<S: Source<T>>() -> Self {
        Self { is_plain: S::IS_PLAIN, gather: gather::<T, S>, widen: widen::<T, S> }
    }

    /// Reads the elements at `start` plus each of `places`, which may be known to follow each other.
    ///
    /// # Safety
    /// The elements must be readable.
    #[inline]
    pub unsafe fn read(
        &self,
        base: *const u8,
        start: isize,
        places: &[isize],
        run: bool,
        out: &mut [T],
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            match run {
                true => (self.widen)(base, start + places[0], out),
                false => (self.gather)(base, start, places, out),
            }
        }
    }
}

//! What the integer kernels need of an instruction set.

use super::activations::Activations;

/// Operations on 32 bytes, which may also be read as eight words of integers or floats.
///
/// Every function needs its instruction set, and those that take an address need it to be valid.
pub trait Dots {
    type V: Copy;
    /// Whether a word of partial sums is two `i16`, which wrap, rather than one `i32`.
    const IS_NARROW: bool;
    /// What to add to a signed byte to make it a code for [`Self::dot`].
    const BYTE_ZERO: u8;

    unsafe fn load(address: *const u8) -> Self::V;
    unsafe fn store(vector: Self::V, address: *mut u8);
    unsafe fn splat(word: u32) -> Self::V;
    unsafe fn prefetch(address: *const u8);

    /// The low halves of 16 bytes, and then their high halves.
    unsafe fn nibbles(address: *const u8) -> Self::V;
    /// `(byte >> shift) & mask` for each byte. The mask may cover only bits that the byte had.
    unsafe fn bits(bytes: Self::V, shift: usize, mask: u8) -> Self::V;
    /// `low | high << 4` for each byte, of which `high` has at most four bits.
    unsafe fn join(low: Self::V, high: Self::V) -> Self::V;
    unsafe fn xor(left: Self::V, right: Self::V) -> Self::V;
    /// For each bit of the word, a byte of 16 or 0.
    unsafe fn sixteens(word: u32) -> Self::V;
    /// Exchanges rows and columns of words.
    unsafe fn transpose(rows: [Self::V; 8]) -> [Self::V; 8];

    /// Adds to each word of partial sums the four products of its codes and its signed bytes of `x`.
    /// With narrow sums, codes must be under 128.
    unsafe fn dot(partial: Self::V, codes: Self::V, x: Self::V) -> Self::V;
    /// The partial sums as floats.
    unsafe fn finish(partial: Self::V) -> Self::V;
    /// The same as a finished dot, for codes that are any signed bytes.
    unsafe fn dot_signed(codes: Self::V, x: Self::V) -> Self::V;
    /// Keeps the compiler from reordering a chain of sums, for which it would lack registers.
    unsafe fn pin(vector: Self::V) -> Self::V;

    unsafe fn mul(left: Self::V, right: Self::V) -> Self::V;
    unsafe fn mul_add(left: Self::V, right: Self::V, term: Self::V) -> Self::V;
    unsafe fn sum(floats: Self::V) -> f32;
    /// An `f16` in every word.
    unsafe fn half(address: *const u8) -> Self::V;
    /// Eight signed bytes as floats.
    unsafe fn floats(bytes: u64) -> Self::V;
    /// The first four words of `low`, and the last four of `high`.
    unsafe fn blend(low: Self::V, high: Self::V) -> Self::V;
    /// The bits of the largest magnitude among 32 floats. NaN is larger than any number.
    unsafe fn largest(address: *const f32) -> u32;
    /// 32 floats times a factor, rounded to signed bytes.
    unsafe fn round(address: *const f32, factor: f32) -> Self::V;

    /// Adds to `sum` the products of a block of eight chunks, if wider vectors can do that.
    #[inline(always)]
    unsafe fn add_wide<const F: usize>(
        _block: *const u8,
        _x: (&Activations, usize),
        _scales: [Self::V; 2],
        _sum: Self::V,
    ) -> Option<Self::V> {
        None
    }

    #[inline(always)]
    unsafe fn float(value: f32) -> Self::V {
        // SAFETY: the caller's promise.
        unsafe { Self::splat(value.to_bits()) }
    }

    #[inline(always)]
    unsafe fn words<T: bytemuck::Pod>(vector: Self::V) -> [T; 8] {
        const { assert!(size_of::<T>() == 4) };
        let mut words = [T::zeroed(); 8];
        // SAFETY: the caller's promise, and the array has 32 bytes.
        unsafe { Self::store(vector, words.as_mut_ptr().cast()) };
        words
    }
}

/// Defines the functions of a [`Dots`], whose bodies need only the caller's promise.
macro_rules! instructions {
    ($(fn $name:ident($($argument:ident: $Argument:ty),*) $(-> $Result:ty)? $body:block)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe, reason = "some need no instruction")]
        unsafe fn $name($($argument: $Argument),*) $(-> $Result)? {
            // SAFETY: the caller's promise.
            unsafe { $body }
        }
    )*};
}
pub(super) use instructions;

//! Vectors of any type of number, on every instruction set of `rten-simd`.

use std::mem::MaybeUninit;

use rten_simd::ops::{BitOps, MaskOps, NumOps};
use rten_simd::{Isa, Simd, SimdOp};

/// A register. `rten-simd` has no 64-bit lanes, so its `f32` vector holds the bits of any type.
pub type Vector<I> = <I as Isa>::F32;

pub const fn lanes<T, I: Isa>() -> usize {
    size_of::<Vector<I>>() / size_of::<T>()
}

/// Whether the instruction set has 32 vector registers, as AVX-512 and NEON do, rather than 16.
pub const fn has_many_registers<I: Isa>() -> bool {
    size_of::<Vector<I>>() == 64 || cfg!(target_arch = "aarch64")
}

#[inline(always)]
pub fn from_lanes<T, I: Isa>(mut lane: impl FnMut(usize) -> T) -> Vector<I> {
    let mut vector = MaybeUninit::<Vector<I>>::uninit();
    // SAFETY: the lanes cover the vector, and any bits are a valid one.
    unsafe {
        for index in 0..lanes::<T, I>() {
            vector.as_mut_ptr().cast::<T>().add(index).write_unaligned(lane(index));
        }
        vector.assume_init()
    }
}

#[inline(always)]
pub fn lane<T, I: Isa>(vector: &Vector<I>, index: usize) -> T {
    assert!(index < lanes::<T, I>());
    // SAFETY: the lane is inside the vector, and only plain numbers are read.
    unsafe { std::ptr::from_ref(vector).cast::<T>().add(index).read_unaligned() }
}

/// # Safety
/// A whole vector must be readable at `address`.
#[inline(always)]
pub unsafe fn load<T, I: Isa>(address: *const T) -> Vector<I> {
    // SAFETY: the caller's promise.
    unsafe { address.cast::<Vector<I>>().read_unaligned() }
}

/// # Safety
/// A whole vector must be writable at `address`.
#[inline(always)]
pub unsafe fn store<T, I: Isa>(vector: Vector<I>, address: *mut T) {
    // SAFETY: the caller's promise.
    unsafe { address.cast::<Vector<I>>().write_unaligned(vector) }
}

pub type Mask<I> = <Vector<I> as Simd>::Mask;

/// The lanes of the first `count` numbers. For AVX-512, `rten-simd` builds that a bit at a time.
#[inline(always)]
pub fn first_lanes<T, I: Isa>(isa: I, count: usize) -> Mask<I> {
    let (ops, words) = (isa.f32(), count * size_of::<T>() / size_of::<f32>());
    ops.lt(from_lanes::<f32, I>(|lane| lane as f32), ops.splat(words as i32 as f32))
}

/// Loads the lanes of `mask`, and zeros for the others.
///
/// # Safety
/// Those lanes must be readable.
#[inline(always)]
pub unsafe fn load_masked<I: Isa>(isa: I, address: *const f32, mask: Mask<I>) -> Vector<I> {
    const PAGE: usize = 4096;
    let (ops, size) = (isa.f32(), size_of::<Vector<I>>());
    // QEMU's AVX2 reads the other lanes too, so those must be in a page that is known to be there.
    let may_fault = size == 32 && (address.addr() % PAGE > PAGE - size || !isa.m32().any(mask));
    // SAFETY: the caller's promise.
    unsafe {
        if !may_fault {
            return ops.load_ptr_mask(address, mask);
        }
        let wanted = ops.select(ops.splat(1.0), ops.zero(), mask);
        // Plain reads could be compiled to the same instruction.
        from_lanes::<f32, I>(|i| match lane::<f32, I>(&wanted, i) == 0.0 {
            true => 0.0,
            false => address.wrapping_add(i).read_volatile(),
        })
    }
}

/// A non-temporal store, where the processor has one.
///
/// # Safety
/// A whole vector must be writable at `address`, which is a multiple of its size. Nothing else may
/// touch that memory before [`finish_uncached`].
#[inline(always)]
pub unsafe fn store_uncached<T, I: Isa>(vector: Vector<I>, address: *mut T) {
    // SAFETY: the caller's promise, and a vector of each size exists only where its instructions do.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::x86_64::{_mm256_stream_ps, _mm512_stream_ps};
            use std::mem::transmute_copy as cast;
            match size_of::<Vector<I>>() {
                32 => return _mm256_stream_ps(address.cast(), cast(&vector)),
                64 => return _mm512_stream_ps(address.cast(), cast(&vector)),
                _ => {}
            }
        }
        store::<T, I>(vector, address);
    }
}

/// Orders this thread's uncached stores before whatever it does next.
pub fn finish_uncached() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has it.
    unsafe {
        std::arch::x86_64::_mm_sfence()
    };
}

/// The sum of the lanes of each vector.
#[inline(always)]
pub fn totals<I: Isa>(isa: I, vectors: [Vector<I>; 8]) -> [f32; 8] {
    #[cfg(target_arch = "x86_64")]
    if size_of::<Vector<I>>() >= 32 {
        // SAFETY: such vectors exist only where AVX2 does, and each is one or two of its registers.
        unsafe {
            use std::arch::x86_64::*;
            let mut v = [_mm256_setzero_ps(); 8];
            for (sum, vector) in v.iter_mut().zip(&vectors) {
                let halves = std::ptr::from_ref(vector).cast::<__m256>();
                *sum = halves.read_unaligned();
                if size_of::<Vector<I>>() == 64 {
                    *sum = _mm256_add_ps(*sum, halves.add(1).read_unaligned());
                }
            }
            macro_rules! pairs {
                ($a:expr, $b:expr) => {{
                    let (a, b) = ($a, $b);
                    _mm256_add_ps(_mm256_shuffle_ps::<0x88>(a, b), _mm256_shuffle_ps::<0xDD>(a, b))
                }};
            }
            let low = pairs!(pairs!(v[0], v[1]), pairs!(v[2], v[3]));
            let high = pairs!(pairs!(v[4], v[5]), pairs!(v[6], v[7]));
            let crossed = _mm256_permute2f128_ps::<0x21>(low, high);
            return bytemuck::cast(_mm256_add_ps(_mm256_blend_ps::<0xF0>(low, high), crossed));
        }
    }
    let mut totals = [0.0; 8];
    totals.iter_mut().zip(vectors).for_each(|(total, vector)| *total = isa.f32().sum(vector));
    totals
}

/// Asks for a cache line early. The address need not be valid.
#[inline(always)]
pub fn prefetch<T, I: Isa>(isa: I, address: *const T) {
    note_prefetch(address.addr());
    isa.f32().prefetch(address.cast());
}

/// Like [`prefetch`], for a line that is not needed soon enough to be worth the first-level cache.
#[inline(always)]
pub fn prefetch_far<T, I: Isa>(isa: I, address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has it.
    unsafe {
        let _ = isa;
        note_prefetch(address.addr());
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast())
    };
    #[cfg(not(target_arch = "x86_64"))]
    prefetch(isa, address);
}

#[inline(always)]
fn note_prefetch(_address: usize) {
    #[cfg(test)]
    crate::marks::recording::note(|seen| _ = seen.prefetched.insert(_address / 64));
}

/// Like [`SimdOp::dispatch`], which examines the processor anew for each call. A small tile takes no longer.
#[inline(always)]
pub fn dispatch<Op: SimdOp>(op: Op) -> Op::Output {
    #[cfg(target_arch = "x86_64")]
    {
        use std::sync::LazyLock;

        use rten_simd::isa::{Avx2Isa, Avx512Isa, GenericIsa};

        static BEST: LazyLock<(Option<Avx512Isa>, Option<Avx2Isa>)> =
            LazyLock::new(|| (Avx512Isa::new(), Avx2Isa::new()));

        #[target_feature(enable = "avx512f,avx512vl,avx512bw,avx512dq,f16c")]
        fn avx512<Op: SimdOp>(isa: Avx512Isa, op: Op) -> Op::Output {
            op.eval(isa)
        }
        #[target_feature(enable = "avx2,fma,f16c")]
        fn avx2<Op: SimdOp>(isa: Avx2Isa, op: Op) -> Op::Output {
            op.eval(isa)
        }
        #[inline(never)]
        fn baseline<Op: SimdOp>(op: Op) -> Op::Output {
            op.eval(GenericIsa::new())
        }
        // SAFETY: an instruction set's value exists only where the processor has those features.
        unsafe {
            match *BEST {
                (Some(isa), _) => avx512(isa, op),
                (_, Some(isa)) => avx2(isa, op),
                _ => baseline(op),
            }
        }
    }
    #[cfg(not(target_arch = "x86_64"))]
    op.dispatch()
}

/// Defines a function whose body is compiled for each instruction set, and has it as `$I`.
macro_rules! for_each_isa {
    ($(#[$doc:meta])* $visibility:vis unsafe fn $($rest:tt)*) => {
        for_each_isa!(@define [unsafe] $(#[$doc])* $visibility fn $($rest)*);
    };
    ($(#[$doc:meta])* $visibility:vis fn $($rest:tt)*) => {
        for_each_isa!(@define [] $(#[$doc])* $visibility fn $($rest)*);
    };
    (@define [$($unsafe:tt)?] $(#[$doc:meta])* $visibility:vis fn $name:ident<$($T:ident: $Bound:path),* $(; const $N:ident)?>
     ($isa:ident: $I:ident, $($argument:ident: $Argument:ty),* $(,)?) $body:block) => {
        $(#[$doc])*
        $visibility $($unsafe)? fn $name<'a, $($T: $Bound,)* $(const $N: usize)?>($($argument: $Argument),*) {
            struct Call<'a, $($T: $Bound,)* $(const $N: usize)?> {
                $($argument: $Argument,)*
                types: std::marker::PhantomData<(&'a (), $($T,)*)>,
            }
            impl<'a, $($T: $Bound,)* $(const $N: usize)?> rten_simd::SimdOp for Call<'a, $($T,)* $($N)?> {
                type Output = ();

                #[inline(always)]
                fn eval<$I: rten_simd::Isa>(self, $isa: $I) {
                    let Self { $($argument,)* .. } = self;
                    // SAFETY: the promise that the caller of an unsafe function has made.
                    $($unsafe)? { $body }
                }
            }
            $crate::simd::dispatch(Call::<$($T,)* $($N)?> { $($argument,)* types: std::marker::PhantomData })
        }
    };
}
pub(crate) use for_each_isa;

//! Resources whose weight the garbage collector can feel.
//!
//! The BEAM decides when to collect a process from the sizes of the resources that it refers to,
//! and cannot see the memory behind them. So these are allocated with ballast that is never touched.

use std::ffi::{CStr, c_void};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicPtr, Ordering};

use rustler::sys::{self, ErlNifEnv, ErlNifResourceFlags, ErlNifResourceType};
use rustler::{Env, Term};

use crate::buffer::Buffer;
use crate::memory::Exposed;

pub trait Weighted: Send + Sync + 'static {
    fn kind() -> &'static AtomicPtr<ErlNifResourceType>;
}

macro_rules! weighted {
    ($($T:ty),*) => {$(
        impl Weighted for $T {
            #[inline]
            fn kind() -> &'static AtomicPtr<ErlNifResourceType> {
                static KIND: AtomicPtr<ErlNifResourceType> = AtomicPtr::new(null_mut());
                const { assert!(align_of::<$T>() <= 8) };
                &KIND
            }
        }
    )*};
}

weighted!(Buffer, Exposed);

pub fn open_types(env: Env<'_>) -> bool {
    open::<Buffer>(env, c"buffer") && open::<Exposed>(env, c"exposed")
}

fn open<T: Weighted>(env: Env<'_>, name: &CStr) -> bool {
    unsafe extern "C" fn destroy<T>(_: *mut ErlNifEnv, object: *mut c_void) {
        // SAFETY: the BEAM calls this once, on an object that `Handle::new` filled.
        let _ = std::panic::catch_unwind(|| unsafe { object.cast::<T>().drop_in_place() });
    }
    let (destructor, flags) = (Some(destroy::<T> as _), ErlNifResourceFlags::ERL_NIF_RT_CREATE);
    // SAFETY: this is the load callback's environment.
    let kind = unsafe {
        sys::enif_open_resource_type(
            env.as_c_arg(),
            std::ptr::null(),
            name.as_ptr(),
            destructor,
            flags,
            null_mut(),
        )
    };
    T::kind().store(kind.cast_mut(), Ordering::Relaxed);
    !kind.is_null()
}

/// Small tensors count in full. Past the point at which any one of them triggers a collection,
/// ballast only has to keep their proportions.
fn ballast(bytes: usize) -> usize {
    bytes.min((384 << 10) + bytes / 256).min(16 << 20)
}

/// An owning reference to a resource.
pub struct Handle<T: Weighted>(NonNull<T>);

// SAFETY: the BEAM counts references atomically, and `T` is `Send` and `Sync`.
unsafe impl<T: Weighted> Send for Handle<T> {}

impl<T: Weighted> Handle<T> {
    /// Makes a resource that stands for `bytes` of memory.
    #[inline]
    pub fn new(value: T, bytes: usize) -> Self {
        // SAFETY: the BEAM gives 8-aligned memory of the size asked for.
        unsafe {
            let object = sys::enif_alloc_resource(
                T::kind().load(Ordering::Relaxed),
                size_of::<T>() + ballast(bytes),
            );
            let object = NonNull::new(object.cast::<T>())
                .expect("the BEAM does not return from a failed allocation");
            object.write(value);
            Self(object)
        }
    }

    /// Borrows the resource behind a term.
    #[inline]
    pub fn borrow(term: Term<'_>) -> Option<&T> {
        let mut object = std::ptr::null();
        // SAFETY: the type is checked, and the term keeps the object alive.
        unsafe {
            let kind = T::kind().load(Ordering::Relaxed);
            (sys::enif_get_resource(
                term.get_env().as_c_arg(),
                term.as_c_arg(),
                kind,
                &raw mut object,
            ) != 0)
                .then(|| &*object.cast::<T>())
        }
    }

    pub fn keep(term: Term<'_>) -> Option<Self> {
        let object = NonNull::from(Self::borrow(term)?);
        // SAFETY: it is a live resource.
        unsafe { sys::enif_keep_resource(object.as_ptr().cast()) };
        Some(Self(object))
    }

    #[inline]
    pub fn to_term<'a>(&self, env: Env<'a>) -> Term<'a> {
        // SAFETY: it is a live resource.
        unsafe { Term::new(env, sys::enif_make_resource(env.as_c_arg(), self.0.as_ptr().cast())) }
    }

    /// A binary that refers to bytes of the resource, and keeps it alive.
    pub fn to_binary<'a>(&self, env: Env<'a>, bytes: impl FnOnce(&T) -> &[u8]) -> Term<'a> {
        let bytes = bytes(self);
        // SAFETY: the bytes are borrowed from the resource.
        unsafe {
            Term::new(
                env,
                sys::enif_make_resource_binary(
                    env.as_c_arg(),
                    self.0.as_ptr().cast(),
                    bytes.as_ptr().cast(),
                    bytes.len(),
                ),
            )
        }
    }
}

impl<T: Weighted> std::ops::Deref for Handle<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: we hold a reference.
        unsafe { self.0.as_ref() }
    }
}

impl<T: Weighted> Drop for Handle<T> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: we hold a reference, and give it up.
        unsafe { sys::enif_release_resource(self.0.as_ptr().cast()) };
    }
}

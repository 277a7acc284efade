//! The one way in which this crate calls the driver.

use std::ffi::{CStr, CString, c_char, c_void};

use cudarc::driver::sys::CUresult;
use once_cell::sync::OnceCell;

use crate::{Error, Result};

/// Calls a driver function. It must be used in an `unsafe` block that vouches for the arguments.
macro_rules! cuda {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        let binding: unsafe fn($(inferred!($argument)),*) -> _ = cudarc::driver::sys::$function;
        $crate::driver::find(stringify!($function), binding).and_then(|function| {
            $crate::driver::check(stringify!($function), function($($argument),*))
        })
    }};
}

macro_rules! inferred {
    ($argument:expr) => {
        _
    };
}

/// Like `cuda!`, for a function whose first argument is its output.
macro_rules! cuda_get {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        let mut output = std::mem::zeroed();
        cuda!($function(&raw mut output, $($argument),*)).map(|()| output)
    }};
}

/// A newer driver may return a code that `CUresult` lacks, and an enum must never hold such a value.
type Status = u32;

/// One of cudarc's functions, which serves only for its signature. Calling it would load
/// `libcuda.so`, which in a toolkit is a stub that XLA would then get in place of the driver.
pub trait Binding {
    type Function;
}

macro_rules! bindings {
    ($(($($T:ident)*))*) => {$(
        impl<$($T),*> Binding for unsafe fn($($T),*) -> CUresult {
            type Function = unsafe extern "C" fn($($T),*) -> Status;
        }
    )*};
}

bindings!(()(A)(A B)(A B C)(A B C D)(A B C D E)(A B C D E F G H I J K));

/// The driver's function of that name. The driver is loaded on first use.
///
/// # Safety
/// `B` must be the signature of that function.
pub unsafe fn find<B: Binding>(name: &'static str, _: B) -> Result<B::Function> {
    // SAFETY: the caller's promise.
    unsafe { symbol(name) }
}

/// # Safety
/// `F` must be the type of a pointer to the function of that name.
unsafe fn symbol<F>(name: &'static str) -> Result<F> {
    static DRIVER: OnceCell<usize> = OnceCell::new();
    let load = || {
        // SAFETY: loading NVIDIA's library is what the caller asks for. It is never closed.
        let library = unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY) };
        (!library.is_null()).then(|| library.expose_provenance()).ok_or(Error::NoDriver)
    };
    let library = std::ptr::with_exposed_provenance_mut(*DRIVER.get_or_try_init(load)?);
    let symbol = CString::new(name).expect("it is an identifier");
    // SAFETY: the caller's promise.
    unsafe {
        let address: *mut c_void = libc::dlsym(library, symbol.as_ptr());
        (!address.is_null())
            .then(|| std::mem::transmute_copy(&address))
            .ok_or(Error::MissingFunction(name))
    }
}

pub fn check(call: &'static str, status: Status) -> Result<()> {
    type Describe = unsafe extern "C" fn(Status, *mut *const c_char) -> Status;
    if status == CUresult::CUDA_SUCCESS as Status {
        return Ok(());
    }
    let mut text = std::ptr::null();
    // SAFETY: the driver gives a static string, or leaves null for a code that it does not know.
    let text = unsafe {
        if let Ok(describe) = symbol::<Describe>("cuGetErrorString") {
            describe(status, &raw mut text);
        }
        if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
    };
    Err(Error::Driver { call, code: status, text: text.to_string_lossy().into() })
}

/// The newest CUDA that the driver supports, as its major and minor version.
pub fn version() -> Result<(i32, i32)> {
    // SAFETY: the only argument is the output.
    unsafe { cuda_get!(cuDriverGetVersion()) }.map(|code: i32| (code / 1000, code % 1000 / 10))
}

#[test]
fn a_code_that_is_newer_than_the_bindings_is_reported_by_its_number() {
    let message = check("cuInit", 12_345).unwrap_err().to_string();
    assert!(message.starts_with("cuInit failed with CUDA error 12345"), "{message}");
}

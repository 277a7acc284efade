//! The one way in which this crate calls the driver.

use std::ffi::CStr;

use cudarc::driver::sys::{self, CUresult};
use once_cell::sync::OnceCell;

use super::{Error, Result};

/// Calls a driver function. It must be used in an `unsafe` block that vouches for the arguments.
macro_rules! cuda {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::cuda::driver::require(stringify!($function)).and_then(|()| {
            let status = cudarc::driver::sys::$function($($argument),*);
            $crate::cuda::driver::check(stringify!($function), status)
        })
    };
}

/// Like `cuda!`, for a function whose first argument is its output.
macro_rules! cuda_get {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        let mut output = std::mem::zeroed();
        cuda!($function(&raw mut output, $($argument),*)).map(|()| output)
    }};
}

/// cudarc panics over a missing library or function, so both are looked for first.
pub fn require(function: &'static str) -> Result<()> {
    static PRESENT: OnceCell<()> = OnceCell::new();
    // SAFETY: loading NVIDIA's library is what the caller asks for, and the symbol is not used.
    unsafe {
        PRESENT.get_or_try_init(|| sys::is_culib_present().then_some(()).ok_or(Error::NoDriver))?;
        let symbol = sys::culib().get::<*const ()>(function.as_bytes());
        symbol.map(drop).map_err(|_| Error::MissingFunction(function))
    }
}

pub fn check(call: &'static str, status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = std::ptr::null();
    // SAFETY: the driver gives a static string, or leaves null for a code that it does not know.
    let text = unsafe {
        if require("cuGetErrorString").is_ok() {
            sys::cuGetErrorString(status, &raw mut text);
        }
        if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
    };
    Err(Error::Driver { call, code: status as u32, text: text.to_string_lossy().into() })
}

/// The newest CUDA that the driver supports, as its major and minor version.
pub fn version() -> Result<(i32, i32)> {
    // SAFETY: the only argument is the output.
    unsafe { cuda_get!(cuDriverGetVersion()) }.map(|code: i32| (code / 1000, code % 1000 / 10))
}

//! The one way in which this crate calls a plugin.

use std::mem::size_of;
use std::ptr::NonNull;

use crate::{Code, Error, Result, sys};

/// An argument struct followed by zeros. A plugin newer than our header rejects a struct that is
/// smaller than its own, and reads zero as the default of each field that was added since.
#[repr(C)]
pub(crate) struct Padded<T> {
    pub inner: T,
    padding: [usize; 16],
}

impl<T> Padded<T> {
    pub const SIZE: usize = size_of::<Self>();

    pub fn new(inner: T) -> Self {
        Self { inner, padding: [0; 16] }
    }

    /// A pointer to the struct through which the padding may be reached too.
    pub fn as_mut_ptr(&mut self) -> *mut T {
        std::ptr::from_mut(self).cast()
    }
}

/// Builds a zero-padded PJRT struct with its `struct_size` set.
macro_rules! padded {
    ($name:ident { $($field:ident $(: $value:expr)?),* $(,)? }) => {
        $crate::api::Padded::new($crate::sys::$name {
            struct_size: $crate::api::Padded::<$crate::sys::$name>::SIZE,
            $($field $(: $value)?,)*
            ..Default::default()
        })
    };
}

/// Calls a PJRT function and returns its argument struct, which holds the outputs.
/// It must be used in an `unsafe` block that vouches for the fields.
macro_rules! call {
    ($api:expr, $function:ident, $name:ident { $($fields:tt)* }) => {{
        let api: $crate::api::Api = $api;
        let mut args = padded!($name { $($fields)* });
        let offset = std::mem::offset_of!($crate::sys::PJRT_Api, $function);
        match api.slot::<$crate::sys::$function>(offset).flatten() {
            Some(function) => {
                $crate::api::Status::check(function(args.as_mut_ptr()), api).map(|()| args.inner)
            }
            None => Err($crate::Error::Unsupported(stringify!($function))),
        }
    }};
}

/// A plugin's function table, which lives as long as the process.
#[derive(Clone, Copy)]
pub(crate) struct Api(pub NonNull<sys::PJRT_Api>);

// SAFETY: the table is immutable, and PJRT's functions may be called from any thread.
unsafe impl Send for Api {}
// SAFETY: as above.
unsafe impl Sync for Api {}

impl Api {
    /// Reads the field at `offset`, unless an older plugin's table ends before it.
    ///
    /// # Safety
    /// `F` must be the type of that field.
    pub unsafe fn slot<F>(self, offset: usize) -> Option<F> {
        // SAFETY: every version of the table starts with its size, which bounds the read.
        unsafe {
            let size = self.0.cast::<usize>().read();
            (offset + size_of::<F>() <= size).then(|| self.0.byte_add(offset).cast::<F>().read())
        }
    }
}

/// What a PJRT function returns.
pub(crate) trait Status {
    /// # Safety
    /// `self` must come from a call to `api`, and is consumed.
    unsafe fn check(self, api: Api) -> Result<()>;
}

impl Status for () {
    unsafe fn check(self, _: Api) -> Result<()> {
        Ok(())
    }
}

impl Status for *mut sys::PJRT_Error {
    #[inline]
    unsafe fn check(self, api: Api) -> Result<()> {
        // SAFETY: the caller hands over the error.
        if self.is_null() { Ok(()) } else { Err(unsafe { take_error(api, self) }) }
    }
}

#[cold]
unsafe fn take_error(api: Api, error: *mut sys::PJRT_Error) -> Error {
    // SAFETY: the error is live until the last call, and its message is copied before that.
    unsafe {
        let message = call!(api, PJRT_Error_Message, PJRT_Error_Message_Args { error })
            .map_or_else(|e| e.to_string(), |args| text(args.message, args.message_size));
        let code = call!(api, PJRT_Error_GetCode, PJRT_Error_GetCode_Args { error });
        let _ = call!(api, PJRT_Error_Destroy, PJRT_Error_Destroy_Args { error });
        let code = match code.map(|args| args.code) {
            Ok(sys::PJRT_Error_Code_INVALID_ARGUMENT) => Code::InvalidArgument,
            Ok(sys::PJRT_Error_Code_RESOURCE_EXHAUSTED) => Code::ResourceExhausted,
            Ok(sys::PJRT_Error_Code_UNIMPLEMENTED) => Code::Unimplemented,
            _ => Code::Other,
        };
        Error::Plugin { code, message }
    }
}

/// Like `slice::from_raw_parts`, but an empty C array may be null.
///
/// # Safety
/// `data` must point to `len` elements that stay unchanged for `'a`.
pub(crate) unsafe fn slice<'a, T>(data: *const T, len: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(data, len) } }
}

/// # Safety
/// `data` must point to `len` bytes.
pub(crate) unsafe fn text(data: *const std::ffi::c_char, len: usize) -> String {
    // SAFETY: the caller's promise.
    String::from_utf8_lossy(unsafe { slice(data.cast(), len) }).into_owned()
}

//! An XLA FFI handler that multiplies an `f32` tensor by its `factor` attribute.
//!
//!     rustc --edition 2024 -O --crate-type cdylib native_handler.rs
//!
//! The structs are the leading fields of those in XLA's `xla/ffi/api/c_api.h`.

use std::ffi::c_void;

#[repr(C)]
struct Header {
    struct_size: usize,
    extension: *const Extension,
}

#[repr(C)]
struct Extension {
    struct_size: usize,
    kind: u32,
    next: *const c_void,
    metadata: *mut Metadata,
}

#[repr(C)]
struct Metadata {
    struct_size: usize,
    version_header: Header,
    version: [i32; 2],
}

#[repr(C)]
struct Buffer {
    header: Header,
    element_type: u32,
    data: *mut f32,
    rank: usize,
    dims: *const usize,
}

#[repr(C)]
struct Buffers {
    header: Header,
    count: usize,
    kinds: *const u32,
    buffers: *const *const Buffer,
}

#[repr(C)]
struct Scalar {
    element_type: u32,
    value: *const f32,
}

#[repr(C)]
struct Attributes {
    header: Header,
    count: usize,
    kinds: *const u32,
    names: *const c_void,
    values: *const *const Scalar,
}

#[repr(C)]
pub struct CallFrame {
    header: Header,
    api: *const c_void,
    context: *const c_void,
    stage: u32,
    arguments: Buffers,
    results: Buffers,
    attributes: Attributes,
}

const METADATA: u32 = 1;

/// Returns null, which means success.
///
/// # Safety
/// XLA must call it with one `f32` argument, a result of that shape, and one `f32` attribute.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn scale(frame: &CallFrame) -> *mut c_void {
    // SAFETY: the caller's promise.
    unsafe {
        // XLA first asks which version of the interface the handler was written for.
        if let Some(extension) = frame.header.extension.as_ref().filter(|e| e.kind == METADATA) {
            (*extension.metadata).version = [0, 1];
            return std::ptr::null_mut();
        }
        let (input, output) = (&**frame.arguments.buffers, &**frame.results.buffers);
        let factor = *(**frame.attributes.values).value;
        let count: usize = (0..input.rank).map(|axis| *input.dims.add(axis)).product();
        (0..count).for_each(|i| *output.data.add(i) = *input.data.add(i) * factor);
    }
    std::ptr::null_mut()
}

//! The part of XLA's FFI (`xla/ffi/api/c_api.h`) and of PJRT's extensions that handlers need.
//! The plugin's wheel ships neither header, so these are written by hand.

use std::ffi::{c_char, c_void};

use super::{PJRT_Error, PJRT_Extension_Base};

pub const EXTENSION_METADATA: u32 = 1;
pub const STAGE_EXECUTE: u32 = 3;
pub const ERROR_INTERNAL: u32 = 13;
pub const ATTRIBUTE_STRING: u32 = 4;

#[repr(C)]
pub struct Extension {
    pub struct_size: usize,
    pub kind: u32,
    pub next: *mut Extension,
}

#[repr(C)]
pub struct Version {
    pub struct_size: usize,
    pub extension_start: *mut Extension,
    pub major: i32,
    pub minor: i32,
}

#[repr(C)]
pub struct Metadata {
    pub struct_size: usize,
    pub version: Version,
    pub traits: u32,
}

#[repr(C)]
pub struct MetadataExtension {
    pub base: Extension,
    pub metadata: *mut Metadata,
}

#[repr(C)]
pub struct ErrorCreateArgs {
    pub struct_size: usize,
    pub extension_start: *mut Extension,
    pub message: *const c_char,
    pub code: u32,
}

#[repr(C)]
pub struct Api {
    pub struct_size: usize,
    pub extension_start: *mut Extension,
    pub version: Version,
    pub internal_api: *const c_void,
    pub error_create: unsafe extern "C" fn(*mut ErrorCreateArgs) -> *mut c_void,
    pub error_get_message: *const c_void,
    pub error_destroy: unsafe extern "C" fn(*mut ErrorDestroyArgs),
    pub handler_register: *const c_void,
    pub stream_get: unsafe extern "C" fn(*mut StreamGetArgs) -> *mut c_void,
    /// Types, contexts, state and device memory.
    pub unused: [*const c_void; 6],
    pub thread_pool_schedule: unsafe extern "C" fn(*mut ScheduleArgs) -> *mut c_void,
}

#[repr(C)]
pub struct ScheduleArgs {
    pub struct_size: usize,
    pub extension_start: *mut Extension,
    pub context: *mut c_void,
    pub task: unsafe extern "C" fn(*mut c_void),
    pub data: *mut c_void,
}

#[repr(C)]
pub struct ErrorDestroyArgs {
    pub struct_size: usize,
    pub extension_start: *mut Extension,
    pub error: *mut c_void,
}

#[repr(C)]
pub struct StreamGetArgs {
    pub struct_size: usize,
    pub extension_start: *mut Extension,
    pub context: *mut c_void,
    pub stream: *mut c_void,
}

#[repr(C)]
pub struct Buffer {
    pub struct_size: usize,
    pub extension_start: *mut Extension,
    pub dtype: u32,
    pub data: *mut u8,
    pub rank: i64,
    pub dims: *const i64,
}

#[repr(C)]
pub struct Buffers {
    pub struct_size: usize,
    pub extension_start: *mut Extension,
    pub size: i64,
    pub kinds: *const u32,
    pub buffers: *const *const Buffer,
}

#[repr(C)]
pub struct ByteSpan {
    pub data: *const u8,
    pub len: usize,
}

#[repr(C)]
pub struct Attributes {
    pub struct_size: usize,
    pub extension_start: *mut Extension,
    pub size: i64,
    pub kinds: *const u32,
    pub names: *const *const ByteSpan,
    pub values: *const *const c_void,
}

#[repr(C)]
pub struct CallFrame {
    pub struct_size: usize,
    pub extension_start: *mut Extension,
    pub api: *const Api,
    pub context: *mut c_void,
    pub stage: u32,
    pub arguments: Buffers,
    pub results: Buffers,
    pub attributes: Attributes,
}

pub type Handler = unsafe extern "C" fn(*mut CallFrame) -> *mut c_void;

#[repr(C)]
pub struct RegisterHandlerArgs {
    pub struct_size: usize,
    pub name: *const u8,
    pub name_size: usize,
    pub handler: Handler,
    pub platform: *const u8,
    pub platform_size: usize,
    pub traits: u32,
}

#[repr(C)]
pub struct FfiExtension {
    pub base: PJRT_Extension_Base,
    pub type_register: *const c_void,
    pub user_data_add: *const c_void,
    pub register_handler: Option<RegisterHandler>,
}

pub type RegisterHandler = unsafe extern "C" fn(*mut RegisterHandlerArgs) -> *mut PJRT_Error;

#[repr(C)]
pub struct GpuRegisterArgs {
    pub struct_size: usize,
    pub name: *const u8,
    pub name_size: usize,
    pub api_version: i32,
    pub instantiate: Option<Handler>,
    pub prepare: Option<Handler>,
    pub initialize: Option<Handler>,
    pub execute: Option<Handler>,
}

#[repr(C)]
pub struct GpuCustomCallExtension {
    pub base: PJRT_Extension_Base,
    pub register: Option<unsafe extern "C" fn(*mut GpuRegisterArgs) -> *mut PJRT_Error>,
}

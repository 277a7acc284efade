//! Native functions that a compiled program calls through `stablehlo.custom_call`.

use std::ffi::{CString, c_void};
use std::mem::offset_of;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::ptr::null_mut;

use exla_graph::TensorType;

use crate::api::{Padded, Status, slice};
use crate::element::type_from_ffi;
use crate::sys::{self, ffi};
use crate::{Error, Plugin, Result, float_mode};

/// A custom call's implementation. An error fails the program with that message.
pub trait Handler {
    fn call(call: Invocation<'_>) -> Result<(), String>;
}

pub type Task = Box<dyn FnOnce() + Send>;

/// An operand or result of a custom call, in the memory of the device that runs it.
pub struct Operand {
    pub ty: TensorType,
    pub address: *mut u8,
}

/// One invocation of a handler. The addresses hold until the handler returns.
pub struct Invocation<'a> {
    pub arguments: Vec<Operand>,
    pub results: Vec<Operand>,
    frame: &'a ffi::CallFrame,
}

impl Invocation<'_> {
    /// On a GPU, the stream that the program runs on. What it has queued there may not be done.
    pub fn stream(&self) -> Result<*mut c_void> {
        let (context, extension_start) = (self.frame.context, null_mut());
        let struct_size = size_of::<ffi::StreamGetArgs>();
        let mut args =
            ffi::StreamGetArgs { struct_size, extension_start, context, stream: null_mut() };
        // SAFETY: the table and the context are those of a live frame.
        let found = unsafe { self.succeeded(((*self.frame.api).stream_get)(&raw mut args)) };
        found.then_some(args.stream).ok_or(Error::Unsupported("a stream to its custom calls"))
    }

    /// On the CPU, offers a task to the threads that run the program. It may start at any later
    /// time, or not at all.
    pub fn offer(&self, task: Task) {
        unsafe extern "C" fn run(task: *mut c_void) {
            // SAFETY: this is the box made below, and XLA calls back once.
            let task = unsafe { Box::from_raw(task.cast::<Task>()) };
            let _ = float_mode::with_default(|| catch_unwind(AssertUnwindSafe(task)));
        }
        let (context, data) = (self.frame.context, Box::into_raw(Box::new(task)));
        let struct_size = size_of::<ffi::ScheduleArgs>();
        let mut args = ffi::ScheduleArgs {
            struct_size,
            extension_start: null_mut(),
            context,
            task: run,
            data: data.cast(),
        };
        // SAFETY: the table is read within its size, and after an error XLA does not call back.
        unsafe {
            let whole = (*self.frame.api).struct_size >= size_of::<ffi::Api>();
            if !(whole && self.succeeded(((*self.frame.api).thread_pool_schedule)(&raw mut args))) {
                drop(Box::from_raw(data));
            }
        }
    }

    /// # Safety
    /// `error` must be what a function of the frame's table returned, and is consumed.
    unsafe fn succeeded(&self, error: *mut c_void) -> bool {
        if !error.is_null() {
            let struct_size = size_of::<ffi::ErrorDestroyArgs>();
            let mut args =
                ffi::ErrorDestroyArgs { struct_size, extension_start: null_mut(), error };
            // SAFETY: the caller's promise.
            unsafe { ((*self.frame.api).error_destroy)(&raw mut args) };
        }
        error.is_null()
    }

    /// A string in the call's `backend_config`.
    pub fn string_attribute(&self, name: &str) -> Option<&[u8]> {
        let all = &self.frame.attributes;
        // SAFETY: the three arrays have `size` entries, and a string attribute is a byte span.
        unsafe {
            let bytes = |span: *const ffi::ByteSpan| slice((*span).data, (*span).len);
            let names = slice(all.names, all.size as usize);
            let index = names.iter().position(|&span| bytes(span) == name.as_bytes())?;
            (*all.kinds.add(index) == ffi::ATTRIBUTE_STRING)
                .then(|| bytes((*all.values.add(index)).cast()))
        }
    }
}

impl Plugin {
    /// Whether handlers can be registered. If not, it still runs programs with no custom call.
    pub fn takes_handlers(&self) -> bool {
        self.is_for_gpus() || self.host_registrar().is_some()
    }

    fn host_registrar(&self) -> Option<ffi::RegisterHandler> {
        let base = self.extension(sys::PJRT_Extension_Type_FFI)?;
        // SAFETY: the extension is read as the type that its tag names, within its stated size.
        unsafe {
            let whole = (*base).struct_size > offset_of!(ffi::FfiExtension, register_handler);
            whole.then(|| (*base.cast::<ffi::FfiExtension>()).register_handler)?
        }
    }

    /// Makes `H` the target of custom calls named `name`.
    pub fn register<H: Handler>(&self, name: &str) -> Result<()> {
        self.register_raw(name, entry::<H>)
    }

    /// Makes a library's `XLA_FFI_Handler` the target of custom calls named `name`.
    ///
    /// # Safety
    /// The library must be safe to load, and `symbol` must be such a handler.
    pub unsafe fn register_symbol(&self, name: &str, library: &Path, symbol: &str) -> Result<()> {
        let path = Self::check_file(library)?;
        let unusable = |error: libloading::Error| Error::PluginUnusable {
            path: path.clone(),
            cause: format!("cannot load {symbol} from it: {error}"),
        };
        // SAFETY: the caller's promise. The library stays loaded, since XLA keeps the handler.
        let handler = unsafe {
            let library = Box::leak(Box::new(libloading::Library::new(&path).map_err(unusable)?));
            *library.get::<ffi::Handler>(symbol.as_bytes()).map_err(unusable)?
        };
        self.register_raw(name, handler)
    }

    fn register_raw(&self, name: &str, handler: ffi::Handler) -> Result<()> {
        let missing = Error::Unsupported("a way to register handlers");
        // SAFETY: each extension is read as the type that its tag names, within its stated size.
        unsafe {
            if let Some(extension) = self.extension(sys::PJRT_Extension_Type_Gpu_Custom_Call) {
                let register = (*extension.cast::<ffi::GpuCustomCallExtension>()).register;
                let mut args = Padded::new(ffi::GpuRegisterArgs {
                    struct_size: Padded::<ffi::GpuRegisterArgs>::SIZE,
                    name: name.as_ptr(),
                    name_size: name.len(),
                    api_version: 1,
                    instantiate: None,
                    prepare: None,
                    initialize: None,
                    execute: Some(handler),
                });
                return register.ok_or(missing)?(args.as_mut_ptr()).check(self.api);
            }
            let register = self.host_registrar();
            let mut args = Padded::new(ffi::RegisterHandlerArgs {
                struct_size: Padded::<ffi::RegisterHandlerArgs>::SIZE,
                name: name.as_ptr(),
                name_size: name.len(),
                handler,
                platform: b"Host".as_ptr(),
                platform_size: 4,
                traits: 0,
            });
            register.ok_or(missing)?(args.as_mut_ptr()).check(self.api)
        }
    }
}

unsafe extern "C" fn entry<H: Handler>(frame: *mut ffi::CallFrame) -> *mut c_void {
    // SAFETY: XLA passes a live frame, whose extensions and buffers are tagged with their types.
    unsafe {
        let frame = &*frame;
        let extension = frame.extension_start;
        if !extension.is_null() && (*extension).kind == ffi::EXTENSION_METADATA {
            let metadata = (*extension.cast::<ffi::MetadataExtension>()).metadata;
            // The CPU plugin accepts 0.1 and 0.2 only.
            ((*metadata).version.major, (*metadata).version.minor) = (0, 1);
            (*metadata).traits = 0;
            return null_mut();
        }
        if frame.stage != ffi::STAGE_EXECUTE {
            return null_mut();
        }
        let run = || {
            let (arguments, results) = (operands(&frame.arguments)?, operands(&frame.results)?);
            H::call(Invocation { arguments, results, frame })
        };
        let message = match float_mode::with_default(|| catch_unwind(AssertUnwindSafe(run))) {
            Ok(Ok(())) => return null_mut(),
            Ok(Err(message)) => message,
            Err(_) => "a native handler panicked".into(),
        };
        let message = CString::new(message.replace('\0', " ")).unwrap_or_default();
        ((*frame.api).error_create)(&mut ffi::ErrorCreateArgs {
            struct_size: size_of::<ffi::ErrorCreateArgs>(),
            extension_start: null_mut(),
            message: message.as_ptr(),
            code: ffi::ERROR_INTERNAL,
        })
    }
}

unsafe fn operands(list: &ffi::Buffers) -> Result<Vec<Operand>, String> {
    // SAFETY: the caller passes a list from a live frame.
    unsafe {
        let each = slice(list.buffers, list.size as usize).iter().map(|&buffer| {
            let ffi::Buffer { dtype, data, rank, dims, .. } = *buffer;
            let ty = type_from_ffi(dtype, slice(dims, rank as usize)).map_err(|e| e.to_string())?;
            Ok(Operand { ty, address: data })
        });
        each.collect()
    }
}

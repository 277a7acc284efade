//! A test double of `libcuda.so.1` with two GPUs, whose memory is shared memory of the host. It is
//! also a double of the CUDA PJRT plugin, which leaves the computing to the CPU plugin.
//!
//! It refuses what NVIDIA documents as an error. Its addresses fault if the host reads them, and
//! its copies happen only when their stream is synchronized. Like XLA's, its autotuning waits for
//! every handler, and it gives up a view's owner without waiting for the runs that read the view.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `CUDA_VISIBLE_DEVICES` | as for the real driver |
//! | `CUDA_DOUBLE_PLUGIN` | the CPU plugin |
//! | `CUDA_DOUBLE_WITHOUT` | any of `peer_access`, `descriptors`, `stream_waits` and `cuda13` |
//! | `CUDA_DOUBLE_DIR` | `PID.log` there gets each call and its status. While `PID.fail` holds a function and a status, that function fails with it |

// Every function has the name, and the contract, of NVIDIA's or XLA's.
#![allow(
    non_snake_case,
    non_upper_case_globals,
    clippy::missing_safety_doc,
    unsafe_op_in_unsafe_fn
)]

/// Exports driver functions, whose bodies give a `Result<()>`.
macro_rules! driver {
    ($(fn $name:ident($($argument:ident: $T:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $T),*) -> u32 {
            $crate::control::call(stringify!($name), || $body)
        }
    )*};
}

mod compiler;
mod control;
mod devices;
mod kernels;
mod legacy;
mod memory;
mod plugin;
mod requests;
mod streams;
#[path = "../../../../native/exla_pjrt/src/sys/mod.rs"]
mod sys;
mod virtual_memory;

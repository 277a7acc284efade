//! Host kernels: every op, run with no compilation and with the same meaning as in XLA.
//!
//! [`run`] does one op on dense tensors. A [`Kernel`] is prepared once, for operands in given
//! layouts, and then run any number of times.
//!
//! Arithmetic is written for the native number types. Narrow floats and sub-byte integers are
//! converted to one of those and back. Data movement needs only an element's width.

#![expect(clippy::unnecessary_cast, reason = "kernels are expanded for f32 and f64 alike")]

#[cfg(test)]
extern crate self as exla_kernels;

#[macro_use]
mod marks;
#[macro_use]
mod number;
mod attention;
mod checks;
pub mod collective;
mod context;
mod conv;
mod elementwise;
mod error;
#[cfg(test)]
mod fast_paths;
mod fft;
mod kernel;
mod linalg;
mod matmul;
mod movement;
mod nn;
mod pipeline;
mod prepare;
mod quantized;
mod reduce;
mod run;
mod simd;
mod sort;
mod tensor;
mod view;
mod work;

pub use attention::Attention;
pub use checks::check_values;
pub use context::affinity::unbind_thread;
pub use context::block::{ALIGNMENT, Block, check_room, release_cached_blocks};
pub use context::cores::{set_thread_count, share_core, thread_count};
pub use context::room::{
    Reservation, count_memory, has_headroom, limit_memory, memory_in_use, memory_limit, with_meter,
};
pub use context::threads::{
    copy_bytes, copy_to_shared, keep_awake, with_core, with_helpers, without_core,
};
pub use elementwise::chain::{ChainBuilder, Register};
pub use elementwise::recipe::{Function, Recipe, recipe};
pub use error::{Error, Result};
pub use kernel::{Following, Kernel, Operand, Strided};
pub use movement::indexing::index_of;
pub use pipeline::{Pipeline, Source, Stage};
pub use prepare::{prepare, prepare_copy, prepare_index_check, reads_views};
pub use quantized::{can_quantize, quantize};
pub use run::run;
pub use tensor::{Input, Output};
pub use view::View;
pub use work::work;

//! NVIDIA's driver, for streams and for memory that several processes use. It is loaded on first use.

#[macro_use]
mod driver;
mod allocation;
mod error;
mod gpu;
mod ipc_memory;
mod pinned;
mod request;
mod stream;
mod virtual_memory;

pub use allocation::{Allocation, Format, Purpose};
pub use driver::version as driver_version;
pub use error::Error;
pub use gpu::Gpu;
pub use request::Request;
pub use stream::Stream;

/// An address on a GPU.
pub type Address = u64;

type Result<T, E = Error> = std::result::Result<T, E>;

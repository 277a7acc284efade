//! Devices, memory, programs, sharing and queues: the sibling crates put together, with no BEAM.
//!
//! Each module uses only those before it in this order: `error`, `os`, `queues`, `admission`, `device`,
//! `memory`, `sharing`, `buffer`, `program`.

pub mod admission;
pub mod buffer;
pub mod device;
pub mod error;
pub mod memory;
pub mod os;
pub mod program;
pub mod queues;
pub mod sharing;

pub use error::{Error, Result};

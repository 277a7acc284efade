//! Programs: their sources, the engines that run them, their dumps, and single ops.

pub mod callback;
mod compiled;
pub mod disk_cache;
pub mod dump;
pub mod eager;
mod engine;
mod files;
pub mod handlers;
mod kept_graph;
mod native;
mod source;
mod temporaries;
mod variants;
mod xla;

pub use self::compiled::Program;
pub use self::engine::{Choice, Engine};
pub use self::source::{Aliasing, Source};

//! Ops that combine elements along axes.

pub mod axes;
pub mod extreme;
pub mod rows;
pub mod scan;
mod singles;
mod widening;
pub mod window;

//! Memory that other processes and libraries use too: pointers, publications, slots, pads and groups.

pub mod dlpack;
pub mod export;
pub mod gpu;
pub mod group;
pub mod import;
pub mod opening;
pub mod publication;
pub mod state;

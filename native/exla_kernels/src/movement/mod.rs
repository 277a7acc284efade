//! Ops that only move elements.

pub mod indexing;
pub mod pad;
mod runs;
pub mod shape;
pub mod strided;
pub mod update;

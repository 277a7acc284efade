//! A program as steps over numbered locals, each of which holds a stretch of memory for a while.

mod attention;
mod build;
mod builder;
mod chains;
mod control;
mod epilogues;
mod fold_loops;
mod lifetimes;
mod ops;
mod placement;
mod rewrites;
mod steps;

pub(crate) use self::steps::{Action, Block, Fold, KernelStep, Local, Shift, Step};
pub use self::steps::{Callee, ExternalCall, Plan};

//! Whole programs on the host's kernels. It knows nothing of PJRT or the BEAM.
//!
//! [`Plan::build`] turns a graph into steps, and [`Plan::run`] runs those.

mod executor;
mod jit;
mod plan;

pub use executor::{Argument, Host, Outcome, Profile};
pub use plan::{Callee, ExternalCall, Plan};

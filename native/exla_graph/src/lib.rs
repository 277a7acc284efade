//! Tensor types and operations with Nx's semantics, their validation, and their lowering to
//! StableHLO text.

#![forbid(unsafe_code)]

/// Defines an enum whose variants have the names that Elixir uses.
macro_rules! named_enum {
    ($(#[$doc:meta])* $name:ident { $($variant:ident = $text:literal),* $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum $name { $($variant),* }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $text),* }
            }

            pub fn from_name(name: &str) -> Option<Self> {
                Self::ALL.iter().copied().find(|variant| variant.name() == name)
            }
        }
    };
}

mod element_type;
mod error;
mod graph;
mod infer;
pub mod limits;
mod lower;
mod op;
pub mod packing;
mod scopes;
mod signature;
mod steps;
mod tensor_type;
mod work;

pub use element_type::{Class, ElementType};
pub use error::{Error, Result};
pub use graph::{Attribute, CustomCall, Graph, Node, Region, ValueId};
pub use infer::{Types, infer};
pub use lower::{
    HostEdit, KERNEL_TARGET, LowerOptions, Precision, Program, SOFTMAX, Sharding, apply_host_edits,
    lower, parse_host_op,
};
pub use op::*;
pub use signature::{Signature, parse_signature};
pub use steps::{Step, Steps};
pub use tensor_type::{Dims, TensorType};
pub use work::work;

//! Tensor types and operations with Nx's semantics, graphs of them, the passes that fit a graph to
//! its target, and its printing as StableHLO.

#![forbid(unsafe_code)]

/// Defines an enum whose variants have the names that Elixir uses.
macro_rules! named_enum {
    ($(#[$doc:meta])* $name:ident { $($variant:ident = $text:literal),* $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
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

pub mod blocks;
pub mod collective;
mod cuda_graphs;
mod effect;
mod element_type;
mod encoding;
mod error;
mod fused;
mod graph;
mod index_checks;
mod infer;
mod interface;
mod kernel_call;
pub mod limits;
mod module;
mod needs;
mod op;
pub mod packing;
pub mod passes;
mod queueing;
pub mod rewrite;
pub mod scopes;
mod sharding;
mod signature;
pub mod stablehlo;
mod target;
mod tensor_type;
mod trial;
mod work;

pub use blocks::BlockFormat;
pub use effect::{CHECKED_ATTRIBUTE, Change, Condition, EFFECT_TARGET, Effect, QUEUED_ATTRIBUTE};
pub use element_type::{Class, ElementType};
pub use encoding::{Encoding, Step, is_weight_type};
pub use error::{Error, Result};
pub use fused::{Attention, FlashAttention, Fused, QuantizedDot};
pub use graph::{Attribute, CustomCall, Entry, Graph, Node, Region, ValueId};
pub use index_checks::{Domain, IndexChecks, IndexFault};
pub use infer::{Types, infer};
pub use interface::{Interface, Options, Precision};
pub use kernel_call::{KERNEL_TARGET, KernelCall};
pub use module::Module;
pub use needs::Needs;
pub use op::*;
pub use sharding::Sharding;
pub use signature::{Signature, parse_signature};
pub use target::{GPU_LIBRARIES, Lowered, Target, XlaOptions, XlaValue, portable_text};
pub use tensor_type::{Dims, TensorType};
pub use trial::Trial;
pub use work::{work, work_of_module};

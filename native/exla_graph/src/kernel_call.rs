//! The custom call through which XLA's code for the host runs one of our kernels.

use serde::{Deserialize, Serialize};

use crate::{ElementType, Op};

pub const KERNEL_TARGET: &str = "exla_kernel";

/// An op and the element type of its result. The portable text of a dump never holds one, and
/// stored machine code is used only by the build that made it, so its bytes need not be stable.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct KernelCall {
    pub op: Op,
    pub element: ElementType,
}

impl KernelCall {
    /// The attribute that holds its bytes.
    pub const ATTRIBUTE: &str = "call";
    /// The attribute that holds the name of a [`Linalg`](crate::Linalg) instead, as dumps have it.
    pub const LINALG_ATTRIBUTE: &str = "op";

    pub fn to_bytes(&self) -> Vec<u8> {
        postcard::to_allocvec(self).expect("a vector takes any number of bytes")
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }
}

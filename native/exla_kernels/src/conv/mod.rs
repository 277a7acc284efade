//! Convolution in any layout, with groups and dilations.

mod direct;
mod phases;

use exla_graph::{Conv, TensorType};

pub use self::direct::Convolution;
use self::phases::Phases;
use crate::kernel::{Kernel, Strided};

/// The input must not be of a packed type.
pub fn prepare(
    conv: &Conv,
    input: &Strided,
    kernel: &Strided,
    out: &TensorType,
) -> Box<dyn Kernel> {
    match Phases::new(conv, input, kernel, out) {
        Some(phases) => Box::new(phases),
        None => Box::new(Convolution::new(conv, input, kernel, out)),
    }
}

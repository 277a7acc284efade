//! Convolution in any layout, with groups and dilations.

mod depthwise;
mod direct;
mod phases;
mod winograd;

use exla_graph::{Conv, TensorType};

use self::depthwise::Depthwise;
pub use self::direct::Convolution;
use self::phases::Phases;
use self::winograd::Winograd;
use crate::kernel::{Kernel, Strided};

/// The input must not be of a packed type.
pub fn prepare(
    conv: &Conv,
    input: &Strided,
    kernel: &Strided,
    out: &TensorType,
) -> Box<dyn Kernel> {
    if let Some(winograd) = Winograd::new(conv, input, kernel, out) {
        return Box::new(winograd);
    }
    if let Some(depthwise) = Depthwise::new(conv, input, kernel, out) {
        return Box::new(depthwise);
    }
    match Phases::new(conv, input, kernel, out) {
        Some(phases) => Box::new(phases),
        None => Box::new(Convolution::new(conv, input, kernel, out)),
    }
}

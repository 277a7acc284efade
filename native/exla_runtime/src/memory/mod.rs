//! Tensors, and the memory behind them.

mod encoded;
mod on_device;
mod outcome;
pub(crate) mod repeated;
mod storage;
mod tensor;

pub use self::on_device::{can_view, upload};
pub use self::outcome::{Dependencies, Outcome, on_unreported_failure};
pub use self::storage::{Memory, Owner, Storage};
pub use self::tensor::{HostBytes, Tensor, copy_of, require_headroom};

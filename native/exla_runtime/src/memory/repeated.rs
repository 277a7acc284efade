//! A large broadcast that is not written out until something reads all of it.
//!
//! To gather at vectorized indices, Nx first repeats the whole tensor for each of them. That is how it
//! cuts a signal into frames, and the gather can read the one signal instead.

use exla_graph::{Op, TensorType};
use exla_kernels::{Block, Strided, View};

use crate::error::Result;

/// A smaller broadcast is written out in less than a millisecond.
const DEFERRED_FROM: usize = 8 << 20;

/// Whether the op does nothing but repeat all of `x`, often enough to put it off.
pub fn only_repeats(op: &Op, x: &TensorType, result: &TensorType) -> bool {
    let Op::Broadcast { dims, axes } = op else { return false };
    let is_large = result.byte_size() >= DEFERRED_FROM && result.count() >= 8 * x.count();
    let is_plain = x.element() == result.element() && !x.element().is_packed();
    let view = || View::dense(x.dims()).broadcast(dims, axes).merged();
    is_large && is_plain && matches!(view().axes[..], [(_, 0), (_, 1)])
}

pub fn write_out(unit: &[u8], size: usize) -> Result<Block> {
    let axes = [(size / unit.len(), 0), (unit.len(), 1)][..].into();
    let bytes = Strided { element: exla_graph::ElementType::U8, view: View { offset: 0, axes } };
    let mut block = Block::new(size)?;
    exla_kernels::prepare_copy(&bytes).run(&[unit], &mut [&mut block])?;
    Ok(block)
}

/// The type under which a gather finds the same elements in the unit, of so many bytes, as in all of
/// `x`. An index is clamped, so one entry can stand for all of an axis that only repeats.
pub fn gathered_from(op: &Op, x: &TensorType, unit: usize) -> Option<TensorType> {
    let Op::Gather { axes } = op else { return None };
    let mut ty = x.clone();
    for axis in 0..x.rank() {
        if ty.byte_size() <= unit || !axes.contains(&axis) {
            break;
        }
        let dims = ty.dims().iter().enumerate().map(|(at, &dim)| if at == axis { 1 } else { dim });
        ty = TensorType::new(ty.element(), dims).ok()?;
    }
    (ty.byte_size() == unit).then_some(ty)
}

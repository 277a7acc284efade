//! Matmuls of tensors in any layout and type. A dot product and a convolution are both a
//! [`Contraction`], and its shape decides which kernel runs it.

#![expect(
    clippy::needless_range_loop,
    reason = "loops of fixed length over registers unroll best so"
)]

mod contraction;
mod epilogue;
mod inner;
mod kernel;
mod lanewise;
mod packed;
mod pairs;
mod panels;
mod recent;
mod schedule;
mod source;
mod streamed;
mod sum;
mod thin;
mod tiles;
mod tiny;
mod transposed;

pub use self::contraction::{Axis, Contraction};
pub use self::epilogue::Epilogue;
pub use self::kernel::Matmul;
pub use self::packed::Finish;
pub use self::recent::of_dense;
pub use self::source::{Bf16, Half, Same, Source};
pub use self::sum::{Sum, lanes_here, tile_width_here};
pub use self::tiles::{ROWS, Sliver, sweep};

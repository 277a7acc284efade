//! Reduces a large tensor in another type, a tile at a time, so that no converted copy is made.

use bytemuck::cast_slice_mut;
use exla_graph::ElementType;

use crate::Input;
use crate::context::threads::for_chunks;
use crate::elementwise::convert::{Conversion, conversion};
use crate::elementwise::function::Run;

/// A smaller tensor is converted whole.
const TILED_FROM: usize = 1 << 16;
const COLUMNS: usize = 256;

/// The conversion to use on each tile, if `x` is better converted like that.
pub fn direct(x: Input<'_>, to: ElementType) -> Option<Run<1>> {
    let from = x.ty.element();
    let pays = from != to && !from.is_packed() && x.ty.count() >= TILED_FROM;
    match pays.then(|| conversion(from, to))? {
        Conversion::Direct(run) => Some(run),
        Conversion::Through(_) => None,
    }
}

/// `x` as `[_, length, inner]`, whose middle axis is cut into blocks.
pub struct Tiles<'a> {
    pub x: Input<'a>,
    pub widen: Run<1>,
    pub length: usize,
    pub inner: usize,
    pub block: usize,
    /// The bytes of a converted element.
    pub width: usize,
}

impl Tiles<'_> {
    /// Fills `out`, seen as `[_, blocks, inner]`. `combine` reduces the rows of a converted tile.
    pub fn reduce(&self, out: &mut [u8], combine: &(dyn Fn(&[u8], &mut [u8]) + Sync)) {
        let &Self { x, widen, length, inner, block, width } = self;
        let (blocks, deepest) = (length.div_ceil(block), length.min(block));
        for_chunks(out, width * inner.min(COLUMNS), deepest.div_ceil(width), |start, mut rest| {
            let mut memory = vec![0u128; (deepest * inner.min(COLUMNS) * width).div_ceil(16)];
            let mut at = start / width;
            while !rest.is_empty() {
                let (index, column) = (at / inner, at % inner);
                let (row, first) = (index / blocks, index % blocks * block);
                let columns = (inner - column).min(COLUMNS).min(rest.len() / width);
                let tile =
                    &mut cast_slice_mut(&mut memory)[..block.min(length - first) * columns * width];
                // Whole rows follow each other in memory, and so are one run.
                let run = if columns == inner { tile.len() / width } else { columns };
                let source = &x.bytes[((row * length + first) * inner + column) * x.width()..];
                for (i, target) in tile.chunks_exact_mut(run * width).enumerate() {
                    widen([&source[i * inner * x.width()..][..run * x.width()]], target);
                }
                let (dsts, later) = rest.split_at_mut(columns * width);
                combine(tile, dsts);
                (at, rest) = (at + columns, later);
            }
        });
    }
}

//! A matmul with any quantized matrix, in `f32`. It dequantizes a panel of rows at a time.

use bytemuck::{cast_slice, cast_slice_mut};
use exla_graph::ElementType::F32;
use exla_graph::{Dims, Dot};

use super::{QuantizedMatmul, dequantize};
use crate::Result;
use crate::context::block::Block;
use crate::context::threads::for_chunks;
use crate::kernel::Kernel;
use crate::matmul::{Contraction, Matmul};
use crate::view::View;

/// The elements of a panel, which should stay in the cache.
const PANEL: usize = 256 << 10;
/// Fewer rows would make poor use of the matmul's tiles.
const FEWEST_ROWS: usize = 96;

pub fn multiply(matmul: &QuantizedMatmul, x: &[f32], blocks: &[u8], out: &mut [f32]) -> Result<()> {
    let QuantizedMatmul { op, rows, weights: [count, length] } = *matmul;
    let step = (PANEL / length).next_multiple_of(FEWEST_ROWS).clamp(FEWEST_ROWS.min(count), count);
    let mut panel = Block::new(4 * step * length)?;
    let mut part = Block::new(4 * rows * if op.along_blocks { step } else { length })?;
    let dot = Dot {
        left_contract: Dims::from_elem(1, 1),
        right_contract: Dims::from_elem(op.along_blocks.into(), 1),
        left_batch: Dims::new(),
        right_batch: Dims::new(),
    };
    for (first, blocks) in (0..count).step_by(step).zip(blocks.chunks(step * matmul.row_bytes())) {
        let taken = step.min(count - first);
        let panel = &mut panel[..4 * taken * length];
        dequantize(op.format, blocks, cast_slice_mut(panel));
        let mut left = View::dense(&[rows, x.len() / rows]);
        if !op.along_blocks {
            left.narrow(1, first, taken, 1);
        }
        let shape = Contraction::of_dot(&dot, &left, &View::dense(&[taken, length]));
        let part = &mut part[..4 * shape.result_count()];
        Matmul::new(shape, [F32; 2], F32).run(&[cast_slice(x), panel], &mut [part])?;
        let part: &[f32] = cast_slice(part);
        if op.along_blocks {
            for (out, part) in out.chunks_exact_mut(count).zip(part.chunks_exact(taken)) {
                out[first..first + taken].copy_from_slice(part);
            }
        } else if first == 0 {
            out.copy_from_slice(part);
        } else {
            for_chunks(out, 16, 1, |start, out| {
                out.iter_mut().zip(&part[start..]).for_each(|(total, term)| *total += term);
            });
        }
    }
    Ok(())
}

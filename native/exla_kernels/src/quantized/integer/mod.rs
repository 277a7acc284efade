//! Quantized matmuls on the processor's integer dot instructions.
//!
//! As in llama.cpp, each *chunk* of 32 activations is rounded to 8 bits under a scale of its own. The
//! sum over a chunk is then exact, and the scales are applied to it in `f32`.

#![expect(
    clippy::needless_range_loop,
    reason = "loops of fixed length over registers unroll best so"
)]

mod activations;
#[cfg(target_arch = "aarch64")]
mod arm;
mod dots;
mod few_rows;
mod tiled;
mod weights;
#[cfg(target_arch = "x86_64")]
mod wide;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::ops::Range;
use std::sync::OnceLock;

use exla_graph::{BlockFormat, QuantizedDot};

use self::activations::Activations;
#[cfg(target_arch = "aarch64")]
use self::arm::candidates;
#[cfg(target_arch = "x86_64")]
use self::x86::candidates;
use super::{QuantizedMatmul, dequantize};
use crate::Result;
use crate::context::threads::{Shared, for_ranges};
use crate::context::workspace::with_workspace;

/// With more rows, it pays to unpack the weights once for all of them.
pub const FEW_ROWS: usize = 2;
const CHUNK: usize = 32;

/// One matmul, as its tasks see it.
struct Problem<'a> {
    x: &'a [f32],
    activations: Activations,
    blocks: &'a [u8],
    out: Shared<f32>,
    rows: usize,
    columns: usize,
    /// The chunks in each sum.
    chunks: usize,
    row_bytes: usize,
}

/// The kernels for one format on one instruction set. Each works on a range of rows or columns.
#[derive(Clone, Copy)]
pub struct Kernels {
    round: unsafe fn(&Problem<'_>, Range<usize>),
    few_rows: unsafe fn(&Problem<'_>, Range<usize>),
    tiled: unsafe fn(&Problem<'_>, Range<usize>, *mut u8),
}

/// Defines `fn $name(format) -> Option<Kernels>`, for kernels that are compiled with `$features`.
macro_rules! kernels_for {
    ($name:ident, $Dots:ty, $features:literal) => {
        fn $name(format: exla_graph::BlockFormat) -> Option<super::Kernels> {
            use std::ops::Range;

            use super::{Kernels, Problem, activations, few_rows, tiled};
            #[target_feature(enable = $features)]
            unsafe fn round<const F: usize>(problem: &Problem<'_>, rows: Range<usize>) {
                // SAFETY: the caller's promise.
                unsafe { activations::round::<$Dots, F>(problem, rows) }
            }
            #[target_feature(enable = $features)]
            unsafe fn few_rows<const F: usize>(problem: &Problem<'_>, groups: Range<usize>) {
                // SAFETY: the caller's promise.
                unsafe { few_rows::run::<$Dots, F>(problem, groups) }
            }
            #[target_feature(enable = $features)]
            unsafe fn tiled<const F: usize>(
                problem: &Problem<'_>,
                panels: Range<usize>,
                room: *mut u8,
            ) {
                // SAFETY: the caller's promise.
                unsafe { tiled::run::<$Dots, F>(problem, panels, room) }
            }
            fn of<const F: usize>() -> Option<Kernels> {
                Some(Kernels { round: round::<F>, few_rows: few_rows::<F>, tiled: tiled::<F> })
            }
            use exla_graph::BlockFormat::*;
            match format {
                Q4_0 => of::<{ Q4_0 as usize }>(),
                Q4_1 => of::<{ Q4_1 as usize }>(),
                Q5_0 => of::<{ Q5_0 as usize }>(),
                Q5_1 => of::<{ Q5_1 as usize }>(),
                Q8_0 => of::<{ Q8_0 as usize }>(),
                Q4_K => of::<{ Q4_K as usize }>(),
                Q5_K => of::<{ Q5_K as usize }>(),
                Q6_K => of::<{ Q6_K as usize }>(),
                Q2_K | Q3_K => None,
            }
        }
    };
}
use kernels_for;

impl Kernels {
    /// The fastest that this processor has and that pass a trial, which is made once.
    pub fn find(format: BlockFormat) -> Option<Self> {
        static FOUND: [OnceLock<Option<Kernels>>; BlockFormat::ALL.len()] =
            [const { OnceLock::new() }; BlockFormat::ALL.len()];
        let find = || candidates(format).into_iter().flatten().find(|each| each.pass_trial(format));
        *FOUND[format as usize].get_or_init(find)
    }

    pub fn multiply(
        self,
        matmul: &QuantizedMatmul,
        x: &[f32],
        blocks: &[u8],
        out: &mut [f32],
    ) -> Result<()> {
        let (rows, [columns, depth], row_bytes) = (matmul.rows, matmul.weights, matmul.row_bytes());
        assert_eq!(
            [x.len(), blocks.len(), out.len()],
            [rows * depth, columns * row_bytes, rows * columns]
        );
        let (chunks, is_tiled) = (depth / CHUNK, rows > FEW_ROWS);
        let padded = if is_tiled { rows.next_multiple_of(tiled::ROWS) } else { rows };
        with_workspace(Activations::size(padded * chunks), |mut room| {
            let activations = Activations::new(&mut room, padded * chunks, is_tiled);
            let out = Shared::new(out.as_mut_ptr());
            let problem = Problem { x, activations, blocks, out, rows, columns, chunks, row_bytes };
            // SAFETY: the sizes have been checked, the processor has the kernels' instructions, and
            // each task writes rows or columns of its own.
            unsafe {
                for_ranges(padded, depth, &|rows| {
                    (self.round)(&problem, rows);
                    Ok(())
                })?;
                if !is_tiled {
                    let (groups, cost) = (columns.div_ceil(few_rows::COLUMNS), rows * depth);
                    return for_ranges(groups, cost * few_rows::COLUMNS / 3, &|groups| {
                        (self.few_rows)(&problem, groups);
                        Ok(())
                    });
                }
                for_ranges(columns.div_ceil(tiled::COLUMNS), (rows + 4) * depth, &|panels| {
                    let size = tiled::panel_size(chunks);
                    with_workspace(size, |mut room| {
                        (self.tiled)(&problem, panels, room.take::<u8>(size).as_mut_ptr());
                    })
                })
            }
        })?
    }

    /// Whether both kernels agree with the dequantized matrix, on activations that round exactly.
    fn pass_trial(self, format: BlockFormat) -> bool {
        let (layout, [columns, depth]) = (format.layout(), [5, 256]);
        let noise =
            |i: usize| ((i as u32 + 1).wrapping_mul(0x9E37_79B9).wrapping_pow(3) >> 24) as u8;
        let mut blocks: Vec<_> =
            (0..columns * depth / layout.elements * layout.bytes).map(noise).collect();
        for block in blocks.chunks_exact_mut(layout.bytes) {
            let offsets =
                layout.minimum.map(|minimum| minimum.offset).into_iter().chain([layout.scale]);
            offsets.for_each(|at| block[at + 1] = 0x3C);
        }
        let mut weights = vec![0.0; columns * depth];
        dequantize(format, &blocks, &mut weights);
        [1, FEW_ROWS + 1].into_iter().all(|rows| {
            let activation =
                |i| if i % CHUNK == 7 { 127.0 } else { f32::from(noise(i)).max(1.0) - 128.0 };
            let x: Vec<_> = (0..rows * depth).map(activation).collect();
            let op = QuantizedDot { format, along_blocks: true };
            let (matmul, mut out) = (
                QuantizedMatmul { op, rows, weights: [columns, depth] },
                vec![0.0; rows * columns],
            );
            let is_right = |(at, actual): (usize, &f32)| {
                let terms = || {
                    x[at / columns * depth..][..depth]
                        .iter()
                        .zip(&weights[at % columns * depth..])
                        .map(|(x, w)| x * w)
                };
                (terms().sum::<f32>() - actual).abs() <= 1e-5 * terms().map(f32::abs).sum::<f32>()
            };
            self.multiply(&matmul, &x, &blocks, &mut out).is_ok()
                && out.iter().enumerate().all(is_right)
        })
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn candidates(_: BlockFormat) -> [Option<Kernels>; 0] {
    []
}

/// A kernel that failed would otherwise give way to a slower one unnoticed.
#[test]
fn every_kernel_that_this_processor_can_run_passes_its_trial() {
    for &format in BlockFormat::ALL.iter() {
        for (rank, kernels) in candidates(format).into_iter().enumerate() {
            assert!(kernels.is_none_or(|kernels| kernels.pass_trial(format)), "{format:?}, {rank}");
        }
    }
}

//! A depthwise convolution of images with channels first. Masked loads stand in for the padding and
//! for the ends of short rows, so nothing is copied.

#![expect(
    clippy::needless_range_loop,
    reason = "loops of fixed length over registers unroll best so"
)]

use std::ops::Range;

use exla_graph::ElementType::F32;
use exla_graph::{Conv, TensorType};
use rten_simd::Isa;
use rten_simd::ops::{BitOps, MaskOps, NumOps};

use crate::Result;
use crate::context::threads::{Shared, for_each_range};
use crate::kernel::{Kernel, Strided};
use crate::matmul::lanes_here;
use crate::simd::{first_lanes, for_each_isa, from_lanes, lane, lanes, load_masked, store};
use crate::view::View;

/// The rows of results that share each tap.
const ROWS: usize = 4;
/// A longer sum is left to the kernels that add it up in parts.
const MOST_TAPS: usize = 1024;
/// Columns are compared as floats, and rows as signed numbers.
const FARTHEST: usize = 1 << 20;

pub struct Depthwise {
    /// Both have the axes image or filter, channel, row and column.
    views: [View; 2],
    dims: [usize; 4],
    /// For rows and for columns: the stride, the dilation, and the padding before the first.
    steps: [[isize; 3]; 2],
}

impl Depthwise {
    pub fn new(conv: &Conv, input: &Strided, kernel: &Strided, out: &TensorType) -> Option<Self> {
        let dims @ [_, filters, height, _] = out.dims().try_into().ok()?;
        let images = input.view.permuted(&conv.input_permutation);
        let taps = kernel.view.permuted(&conv.kernel_permutation);
        let is_depthwise = [conv.feature_groups, images.axes[1].0] == [filters; 2];
        let lies_ready = images.axes[3].1 == 1 && conv.output_permutation.is_sorted();
        let edges = conv.padding.iter().flat_map(|&(low, high)| [low, high]);
        let sizes = edges.map(|edge| edge.unsigned_abs() as usize).chain(images.dims());
        let mut sizes = sizes.chain(conv.strides.iter().chain(&conv.kernel_dilation).copied());
        let suits = [input.element, kernel.element, out.element()] == [F32; 3]
            && conv.input_dilation[..] == [1, 1]
            && conv.strides[1] <= 2
            && height > 1
            && taps.count() / filters <= MOST_TAPS
            && sizes.all(|size| size < FARTHEST);
        // Narrower vectors have no instruction for a masked load.
        (is_depthwise && lies_ready && suits && lanes_here::<f32>() >= 8).then(|| {
            let steps = |i: usize| {
                [
                    conv.strides[i] as isize,
                    conv.kernel_dilation[i] as isize,
                    conv.padding[i].0 as isize,
                ]
            };
            Self { views: [images, taps], dims, steps: [0, 1].map(steps) }
        })
    }
}

impl Kernel for Depthwise {
    fn run(&self, inputs: &[&[u8]], outputs: &mut [&mut [u8]]) -> Result<()> {
        (0..2).for_each(|i| Strided::check(F32, &self.views[i].span(), inputs[i]));
        let ([images, channels, height, width], out) = (self.dims, &mut *outputs[0]);
        let out: &mut [f32] = bytemuck::cast_slice_mut(out);
        assert_eq!(out.len(), self.dims.iter().product());
        let (out, taps) = (Shared::new(out.as_mut_ptr()), self.views[1].count() / channels);
        let bands = images * channels * height.div_ceil(ROWS);
        for_each_range(bands, taps * (width + 16) / 2, &|bands| {
            let factors = [0, 1].map(|i| inputs[i].as_ptr().cast());
            // SAFETY: everything has been checked, and each band goes to one task.
            unsafe { convolve(self, factors, bands, out.at(0)) }
        });
        Ok(())
    }

    fn name(&self) -> String {
        "conv (depthwise)".into()
    }
}

for_each_isa! {
    unsafe fn convolve<>(isa: I, conv: &'a Depthwise, factors: [*const f32; 2], bands: Range<usize>, out: *mut f32) {
        let ([_, channels, height, width], [images, taps]) = (conv.dims, &conv.views);
        let each = height.div_ceil(ROWS);
        for plane in bands.start / each..bands.end.div_ceil(each) {
            let (image, channel) = ((plane / channels) as isize, (plane % channels) as isize);
            let starts = [
                factors[0].offset(images.offset + image * images.axes[0].1 + channel * images.axes[1].1),
                factors[1].offset(taps.offset + channel * taps.axes[0].1),
            ];
            let own = bands.start.saturating_sub(plane * each)..each.min(bands.end - plane * each);
            let (rows, out) = (ROWS * own.start..height.min(ROWS * own.end), out.add(plane * height * width));
            match conv.steps[1][0] {
                1 => convolve_rows::<I, 1>(isa, conv, starts, rows, out),
                _ => convolve_rows::<I, 2>(isa, conv, starts, rows, out),
            }
        }
    }
}

/// # Safety
/// The channel's pixels and taps must be readable, and its `rows` of results writable.
#[inline(always)]
unsafe fn convolve_rows<I: Isa, const STRIDE: usize>(
    isa: I,
    conv: &Depthwise,
    [pixels, taps]: [*const f32; 2],
    rows: Range<usize>,
    out: *mut f32,
) {
    let (ops, lanes, width) = (isa.f32(), lanes::<f32, I>(), conv.dims[3]);
    let ([(tall, pitch), (wide, _)], [down, across]) =
        ([2, 3].map(|axis| conv.views[0].axes[axis]), [2, 3].map(|axis| conv.views[1].axes[axis]));
    let [[stride, row_gap, above], [_, column_gap, before]] = conv.steps;
    let (counting, end) = (from_lanes::<f32, I>(|i| i as f32), ops.splat(wide as f32));
    for top in rows.clone().step_by(ROWS) {
        for left in (0..width).step_by(lanes) {
            let mut sums = [ops.zero(); ROWS];
            // SAFETY: the caller's promise. The masks keep each access to a row.
            unsafe {
                for j in 0..across.0 as isize {
                    let column = (STRIDE * left) as isize + j * column_gap - before;
                    let mut masks = [first_lanes::<f32, I>(isa, 0); STRIDE];
                    for v in 0..STRIDE {
                        let first = ops.splat((column + (v * lanes) as isize) as i32 as f32);
                        let columns = ops.add(counting, first);
                        masks[v] = isa.m32().and(ops.ge(columns, ops.zero()), ops.lt(columns, end));
                    }
                    for i in 0..down.0 as isize {
                        let tap = ops.splat(*taps.offset(i * down.1 + j * across.1));
                        for r in 0..ROWS {
                            let row = (top + r) as isize * stride + i * row_gap - above;
                            let (from, mut read) = (
                                pixels.wrapping_offset(row * pitch + column),
                                [ops.zero(); STRIDE],
                            );
                            if (row as usize) < tall {
                                for v in 0..STRIDE {
                                    read[v] =
                                        load_masked(isa, from.wrapping_add(v * lanes), masks[v]);
                                }
                            }
                            let values = from_lanes::<f32, I>(|at| {
                                lane::<f32, I>(&read[STRIDE * at / lanes], STRIDE * at % lanes)
                            });
                            sums[r] = ops.mul_add(tap, values, sums[r]);
                        }
                    }
                }
                for r in 0..ROWS {
                    let to = out.wrapping_add((top + r) * width + left);
                    match width - left {
                        _ if top + r >= rows.end => {}
                        rest if rest >= lanes => store::<f32, I>(sums[r], to),
                        rest => ops.store_ptr_mask(sums[r], to, first_lanes::<f32, I>(isa, rest)),
                    }
                }
            }
        }
    }
}

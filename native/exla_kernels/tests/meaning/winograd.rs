use exla_graph::ElementType::{F32, F64};
use exla_graph::{Conv, Dims, Op, infer};
use exla_kernels::{Strided, prepare};
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::{Tensor, apply, apply_as};

/// The orders of the input's, the kernel's and the result's axes.
type Layout = [[usize; 4]; 3];

const FIRST: Layout = [[0, 1, 2, 3]; 3];
const LAST: Layout = [[0, 3, 1, 2], [3, 2, 0, 1], [0, 3, 1, 2]];

fn conv(layout: Layout, padding: [(i64, i64); 2], stride: usize) -> Op {
    let ones = Dims::from_elem(1, 2);
    let [input_permutation, kernel_permutation, output_permutation] =
        layout.map(|order| Dims::from_slice(&order));
    let conv = Conv {
        strides: Dims::from_elem(stride, 2),
        padding: padding.into(),
        input_dilation: ones.clone(),
        kernel_dilation: ones,
        feature_groups: 1,
        batch_groups: 1,
        input_permutation,
        kernel_permutation,
        output_permutation,
    };
    Op::Conv(conv.into())
}

fn stored(order: [usize; 4], logical: [usize; 4]) -> [usize; 4] {
    let mut dims = [0; 4];
    order.iter().zip(logical).for_each(|(&axis, size)| dims[axis] = size);
    dims
}

fn is_taken(op: &Op, operands: [&Tensor; 2]) -> bool {
    let types = operands.map(|x| &x.ty);
    let results = infer(op, &types, None).unwrap();
    prepare(op, &types.map(Strided::dense), &types, &results).name() == "conv (Winograd)"
}

/// The direct method's results, in `f64`.
fn exactly(op: &Op, operands: [&Tensor; 2]) -> Vec<f64> {
    let [x, kernel] = operands.map(|x| apply_as(&Op::Convert, &[x], Some(F64)));
    apply(op, &[&x, &kernel]).values()
}

fn scattered(i: usize) -> f64 {
    let mixed = (i as u64 + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    ((mixed ^ mixed >> 29).wrapping_mul(0xBF58_476D_1CE4_E5B9) >> 40) as f64 / 8_388_608.0 - 1.0
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(32))]

    #[test]
    fn it_is_exact_on_whole_numbers_in_any_layout_and_with_any_padding(
        shuffled in [Just([0usize, 1, 2, 3]).prop_shuffle(), Just([0, 1, 2, 3]).prop_shuffle(), Just([0, 1, 2, 3]).prop_shuffle()],
        usual in select(vec![None, Some(FIRST), Some(LAST)]),
        batch in 1..3usize, sizes in [7..10usize, 7..16], padding in [(-1..3i64, -1..4i64), (-1..3i64, -1..4i64)],
        (channels, filters) in select(vec![(32usize, 32usize), (80, 48), (144, 32), (48, 80), (48, 144), (32, 272)]),
    ) {
        let layout = usual.unwrap_or(shuffled);
        let [height, width] = [0, 1].map(|i| (sizes[i] as i64 + 2 - padding[i].0 - padding[i].1) as usize);
        let x = Tensor::small(F32, &stored(layout[0], [batch, channels, height, width]), 1);
        let odd = |i: usize| ((i * 7919 + i * i / 3) % 8 * 2) as f64 - 7.0;
        let kernel = Tensor::new(F32, &stored(layout[1], [filters, channels, 3, 3]), odd);
        let op = conv(layout, padding, 1);
        prop_assert!(is_taken(&op, [&x, &kernel]));
        prop_assert!(apply(&op, &[&x, &kernel]).values() == exactly(&op, [&x, &kernel]));
    }
}

#[test]
fn it_is_taken_only_where_it_pays() {
    for (side, [channels, filters], taps, stride, expected) in [
        (7, [32, 32], 3, 1, true),
        (6, [32, 32], 3, 1, false),
        (8, [16, 32], 3, 1, false),
        (8, [32, 40], 3, 1, false),
        (8, [32, 32], 2, 1, false),
        (16, [32, 32], 3, 2, false),
    ] {
        let x = Tensor::small(F32, &[1, side, side, channels], 0);
        let kernel = Tensor::small(F32, &[taps, taps, channels, filters], 0);
        let op = conv(LAST, [(1, 1); 2], stride);
        assert_eq!(is_taken(&op, [&x, &kernel]), expected, "{side} {channels} {filters} {taps}");
    }
}

#[test]
fn it_is_more_accurate_than_the_direct_method_despite_stray_zeros_and_dead_channels() {
    for channels in [32, 256] {
        let (op, x) =
            (conv(LAST, [(1, 1); 2], 1), Tensor::new(F32, &[1, 14, 14, channels], scattered));
        // A 65th filter of zeros sends the same work to the direct method.
        let [winograd, direct] = [64, 65].map(|filters| {
            let kernel = Tensor::new(F32, &[3, 3, channels, filters], |i| {
                let (tap, filter) = (i / filters, i % filters);
                let is_zero = filter == 64 || filter == 3 || tap % channels % 4 == 1 || tap == 7;
                if is_zero { 0.0 } else { scattered((1 << 30) + 64 * tap + filter) }
            });
            assert_eq!(is_taken(&op, [&x, &kernel]), filters == 64);
            let (actual, exact) =
                (apply(&op, &[&x, &kernel]).values(), exactly(&op, [&x, &kernel]));
            actual.iter().zip(&exact).map(|(a, b)| (a - b).powi(2)).sum::<f64>()
        });
        assert!(winograd < 0.9 * direct, "{winograd} against {direct}");
    }
}

#[test]
fn a_filter_that_picks_one_pixel_gives_it_exactly_beside_huge_ones() {
    let x = Tensor::new(F32, &[1, 10, 10, 96], |i| {
        scattered(i) * if i / 96 % 3 == 0 { 1e12 } else { 1.0 }
    });
    for (chosen, channel) in [(0, 0), (79, 95), (20, 40)] {
        let kernel = Tensor::new(F32, &[3, 3, 96, 80], |i| match i % 80 == chosen {
            true => f64::from(i / 80 == 4 * 96 + channel),
            false => scattered(i),
        });
        let results = apply(&conv(LAST, [(1, 1); 2], 1), &[&x, &kernel]).values();
        assert!(results[chosen..].iter().step_by(80).eq(x.values()[channel..].iter().step_by(96)));
    }
}

#[test]
fn infinities_and_huge_numbers_give_what_the_direct_method_does() {
    for layout in [FIRST, LAST] {
        for odd in [f64::INFINITY, f64::NAN, 2f64.powi(127)] {
            let dims = stored(layout[0], [1, 32, 9, 9]);
            let neighbour = if layout == LAST { 32 } else { 1 };
            let x = Tensor::new(F32, &dims, |i| {
                if [1300, 1300 + neighbour].contains(&i) { odd } else { 0.0 }
            });
            let kernel = Tensor::new(F32, &stored(layout[1], [32, 32, 3, 3]), |_| 0.25);
            let op = conv(layout, [(1, 1); 2], 1);
            assert!(is_taken(&op, [&x, &kernel]));
            let known = |values: Vec<f64>| values.into_iter().map(|x| (!x.is_nan()).then_some(x));
            let actual = known(apply(&op, &[&x, &kernel]).values());
            assert!(actual.eq(known(exactly(&op, [&x, &kernel]))), "{odd}");
        }
    }
}

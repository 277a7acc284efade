use exla_graph::ElementType::{self, *};
use exla_graph::{Conv, Dims, Dot, Op, TensorType, infer};
use exla_kernels::{Strided, prepare};
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::{Tensor, apply_as, indices, number};

fn dot(left_contract: &[usize], right_contract: &[usize], batch: &[usize]) -> Op {
    let (left_batch, right_batch) = (batch.into(), batch.into());
    Op::Dot(
        Dot {
            left_contract: left_contract.into(),
            right_contract: right_contract.into(),
            left_batch,
            right_batch,
        }
        .into(),
    )
}

fn side() -> impl Strategy<Value = usize> {
    prop_oneof![1..8usize, 8..70usize]
}

fn kernel_name(op: &Op, operands: [&Tensor; 2]) -> String {
    let types = operands.map(|x| &x.ty);
    prepare(op, &types.map(Strided::dense), &types, &infer(op, &types, Some(F32)).unwrap()).name()
}

/// Multiplies two batches of matrices, each of which may be stored transposed, and compares with a loop.
fn is_exact([a, b]: [&Tensor; 2], turned: [bool; 2], result: ElementType) -> bool {
    let axes = [if turned[0] { 1 } else { 2 }, if turned[1] { 2 } else { 1 }];
    let [m, k, n] = [a.ty.dims()[3 - axes[0]], a.ty.dims()[axes[0]], b.ty.dims()[3 - axes[1]]];
    let (x, y) = (a.values(), b.values());
    let sum = |at: usize| {
        let (h, i, j) = (at / (m * n), at / n % m, at % n);
        let left = |p: usize| x[h * m * k + if turned[0] { p * m + i } else { i * k + p }];
        let right = |p: usize| y[h * k * n + if turned[1] { j * k + p } else { p * n + j }];
        (0..k).map(|p| left(p) * right(p)).sum::<f64>()
    };
    let actual = apply_as(&dot(&axes[..1], &axes[1..], &[0]), &[a, b], Some(result)).values();
    actual.into_iter().eq((0..a.ty.dims()[0] * m * n).map(sum))
}

proptest! {
    #[test]
    fn a_product_is_exact_in_any_layout_and_type(
        batch in 1..3usize, m in side(), k in prop_oneof![side(), 380..900usize], n in side(),
        turned in any::<[bool; 2]>(),
        (left, right, result) in select(vec![
            (F32, F32, F32), (F32, BF16, F32), (BF16, F32, F32), (F32, F16, F32), (F32, S8, F32), (F32, S4, F32), (S4, F32, F32),
            (BF16, BF16, F32), (BF16, BF16, F32),
            (F32, F8E5M2, F32), (F32, F8E4M3FN, F32), (F32, S32, F32), (F64, F32, F64), (F64, F64, F64), (S8, S32, S32),
            (S64, S64, S64), (C64, F32, C64),
        ]),
    ) {
        let a = Tensor::small(left, &if turned[0] { [batch, k, m] } else { [batch, m, k] }, 1);
        let b = Tensor::small(right, &if turned[1] { [batch, n, k] } else { [batch, k, n] }, 2);
        prop_assert!(is_exact([&a, &b], turned, result));
    }

    #[test]
    fn many_tiny_products_and_deep_ones_are_exact(
        (batch, k) in prop_oneof![9 => (1..300usize, 1..20usize), 3 => (1..3usize, 500..1600usize), 1 => (Just(1), Just(33_000))],
        [m, n] in [prop_oneof![1..10usize, 1..34usize], prop_oneof![1..10usize, 1..34usize]], turned in any::<[bool; 2]>(),
        (element, result) in select(vec![(F32, F32), (F32, F32), (BF16, F32), (F16, F32), (F64, F64), (S32, S32), (S64, S64), (C64, C64)]),
    ) {
        let (m, n) = if k > 2000 { (m % 5 + 1, n % 5 + 1) } else { (m, n) };
        let a = Tensor::small(element, &if turned[0] { [batch, k, m] } else { [batch, m, k] }, 1);
        let b = Tensor::small(element, &if turned[1] { [batch, n, k] } else { [batch, k, n] }, 2);
        prop_assert!(is_exact([&a, &b], turned, result));
    }

    #[test]
    fn a_small_batch_against_a_large_matrix_is_exact(
        m in prop_oneof![5..36usize, 36..132usize], k in 256..300usize, n in 256..400usize, turned in any::<[bool; 2]>(),
        (left, right, result) in select(vec![
            (F32, F32, F32), (BF16, BF16, F32), (F16, F16, F32), (F32, S8, F32), (F32, S4, F32), (F64, F32, F64), (S32, S32, S32),
        ]),
    ) {
        let a = Tensor::small(left, &if turned[0] { [k, m] } else { [m, k] }, 1);
        let b = Tensor::small(right, &if turned[1] { [n, k] } else { [k, n] }, 2);
        let (x, y) = (a.values(), b.values());
        let term = |i: usize, p: usize, j: usize| {
            x[if turned[0] { p * m + i } else { i * k + p }] * y[if turned[1] { j * k + p } else { p * n + j }]
        };
        let expected: Vec<f64> = (0..m * n).map(|at| (0..k).map(|p| term(at / n, p, at % n)).sum()).collect();
        let op = dot(&[usize::from(!turned[0])], &[usize::from(turned[1])], &[]);
        prop_assert!(apply_as(&op, &[&a, &b], Some(result)).values() == expected);
    }

    #[test]
    fn a_convolution_is_exact_in_any_layout(
        orders in [Just(vec![0usize, 1, 2, 3]).prop_shuffle(), Just(vec![0, 1, 2, 3]).prop_shuffle(), Just(vec![0, 1, 2, 3]).prop_shuffle()],
        usual in select(vec![None, Some([[0, 1, 2, 3]; 3]), Some([[0, 3, 1, 2], [3, 2, 0, 1], [0, 3, 1, 2]])]),
        (groups, channels, filters) in select(vec![(1usize, 3usize, 20usize), (1, 9, 2), (2, 2, 5), (11, 1, 1), (3, 1, 1), (1, 1, 1), (9, 1, 2)]),
        by_batch: bool, size in prop_oneof![3 => 6..12usize, 1 => 17..42usize], taps in 1..4usize, stride in 1..4usize, dilations in [1..5usize, 1..3],
        low in -1..6i64, high in 0..3i64,
    ) {
        let orders = usual.map_or(orders, |usual| usual.map(Vec::from));
        let (feature_groups, batch_groups) = if by_batch { (1, groups) } else { (groups, 1) };
        let stored = |order: &[usize], logical: [usize; 4]| (0..4).map(|at| logical[order.iter().position(|&to| to == at).unwrap()]).collect::<Vec<_>>();
        let input = Tensor::small(F32, &stored(&orders[0], [2 * batch_groups, channels * feature_groups, size, size + 1]), 1);
        let kernel = Tensor::small(F32, &stored(&orders[1], [filters * groups, channels, taps, taps]), 2);
        let [input_permutation, kernel_permutation, output_permutation] = orders.clone().map(Dims::from_vec);
        let conv = Conv {
            strides: Dims::from_elem(stride, 2), padding: vec![(low, high); 2],
            input_dilation: Dims::from_elem(dilations[0], 2), kernel_dilation: Dims::from_elem(dilations[1], 2),
            feature_groups, batch_groups, input_permutation, kernel_permutation, output_permutation,
        };
        let result = apply_as(&Op::Conv(conv.into()), &[&input, &kernel], None);

        let (x, w) = (input.values(), kernel.values());
        let source = |at: usize, tap: usize, size: usize| {
            let place = usize::try_from((at * stride + tap * dilations[1]) as i64 - low).ok()?;
            (place % dilations[0] == 0 && place / dilations[0] < size).then_some(place / dilations[0])
        };
        let expected: Vec<f64> = (0..result.ty.count()).map(|at| {
            let at = indices(result.ty.dims(), at);
            let [image, filter, row, column] = [0, 1, 2, 3].map(|i| at[orders[2][i]]);
            let group = filter / filters;
            (0..channels * taps * taps).filter_map(|term| {
                let (channel, i, j) = (term / (taps * taps), term / taps % taps, term % taps);
                let (image, feature) = if by_batch { (2 * group + image, channel) } else { (image, group * channels + channel) };
                let from = stored(&orders[0], [image, feature, source(row, i, size)?, source(column, j, size + 1)?]);
                Some(x[number(input.ty.dims(), &from)] * w[number(kernel.ty.dims(), &stored(&orders[1], [filter, channel, i, j]))])
            }).sum()
        }).collect();
        prop_assert_eq!(result.values(), expected);
    }
}

#[test]
fn every_width_of_the_last_tile_is_exact() {
    for (element, n) in [F32, F64, BF16].into_iter().flat_map(|e| (5..=130).map(move |n| (e, n))) {
        // The depth takes several blocks, so that a tile also adds to what is there.
        let (m, k) = (17, 402);
        let (a, b) = (Tensor::small(element, &[m, k], 1), Tensor::small(element, &[k, n], 2));
        let (x, y) = (a.values(), b.values());
        let sum = |at: usize| (0..k).map(|p| x[at / n * k + p] * y[p * n + at % n]).sum();
        let actual = apply_as(&dot(&[1], &[0], &[]), &[&a, &b], Some(element.working())).values();
        assert!(actual == (0..m * n).map(sum).collect::<Vec<f64>>(), "{element}, {n} columns");
    }
}

#[test]
fn every_count_of_lanes_is_exact() {
    for count in 2..=140 {
        let [a, b] = [1, 2].map(|seed| Tensor::small(F32, &[9, count], seed));
        let (op, x, y) = (dot(&[0], &[0], &[1]), a.values(), b.values());
        assert_eq!(kernel_name(&op, [&a, &b]), "dot (f32 by f32 in f32, lanewise)");
        let sum = |lane: usize| (0..9).map(|p| x[p * count + lane] * y[p * count + lane]).sum();
        let expected: Vec<f64> = (0..count).map(sum).collect();
        assert_eq!(apply_as(&op, &[&a, &b], None).values(), expected, "{count} lanes");
    }
}

#[test]
fn products_that_are_cut_into_many_tasks_are_exact() {
    let shapes = [
        [1, 3000, 2500],
        [3, 700, 4200],
        [1100, 40, 300],
        [130, 800, 530],
        [7, 20_000, 9],
        [9, 70, 2057],
    ];
    for ([m, k, n], left) in shapes.into_iter().flat_map(|shape| [(shape, F32), (shape, BF16)]) {
        let (a, b) = (Tensor::small(left, &[m, k], 1), Tensor::small(BF16, &[k, n], 2));
        let (x, y, mut expected) = (a.values(), b.values(), vec![0.0; m * n]);
        for (at, factor) in x.iter().enumerate() {
            expected[at / k * n..][..n]
                .iter_mut()
                .zip(&y[at % k * n..])
                .for_each(|(sum, y)| *sum += factor * y);
        }
        assert!(
            apply_as(&dot(&[1], &[0], &[]), &[&a, &b], Some(F32)).values() == expected,
            "{m} by {k} by {n}"
        );
    }
}

#[test]
fn a_deep_matrix_that_is_stored_by_columns_is_exact() {
    let shapes = [[7, 4133, 50], [19, 2100, 67], [43, 1601, 89], [70, 777, 1403]];
    for ([m, k, n], right) in
        shapes.into_iter().flat_map(|shape| [F32, BF16, S4].map(|right| (shape, right)))
    {
        let (a, b) = (Tensor::small(F32, &[2, m, k], 1), Tensor::small(right, &[2, n, k], 2));
        let (x, y) = (a.values(), b.values());
        let sum = |at: usize| {
            let (row, column) = (&x[at / n * k..][..k], &y[(at / (m * n) * n + at % n) * k..]);
            row.iter().zip(column).map(|(x, y)| x * y).sum()
        };
        let actual = apply_as(&dot(&[2], &[2], &[0]), &[&a, &b], Some(F32)).values();
        assert!(
            actual == (0..2 * m * n).map(sum).collect::<Vec<f64>>(),
            "{m} by {k} by {n}, {right}"
        );
    }
}

#[test]
fn narrow_weights_are_read_where_they_lie_by_the_kernel_that_suits_the_shape() {
    for element in [F32, BF16, F16, F8E5M2, F8E4M3FN, S8, S4] as [ElementType; 7] {
        let weights = Tensor::small(element, &[64, 64], 0);
        for (rows, axis, method) in
            [(1, 0, "thin, by rows"), (4, 1, "thin, by columns"), (16, 0, "packed")]
        {
            let name = kernel_name(
                &dot(&[1], &[axis], &[]),
                [&Tensor::small(F32, &[rows, 64], 0), &weights],
            );
            assert_eq!(name, format!("dot (f32 by {element} in f32, {method})"));
        }
    }
}

#[test]
fn a_small_batch_reads_a_large_matrix_without_packing_it() {
    let weights = Tensor::small(S8, &[256, 256], 0);
    for (rows, axis, method) in [
        (5, 0, "streamed"),
        (96, 0, "streamed"),
        (97, 0, "packed"),
        (40, 1, "thin, by columns"),
        (41, 1, "transposed"),
        (128, 1, "transposed"),
        (129, 1, "packed"),
    ] {
        let x = Tensor::small(F32, &[rows, 256], 0);
        let name = kernel_name(&dot(&[1], &[axis], &[]), [&x, &weights]);
        assert_eq!(name, format!("dot (f32 by s8 in f32, {method})"));
    }
}

#[test]
fn a_tall_matrix_is_thin_only_against_very_few_columns() {
    for (columns, method) in [(12, "thin, by columns"), (13, "packed")] {
        let [x, y] = [[1000, 256], [256, columns]].map(|dims| Tensor::small(F32, &dims, 0));
        let name = kernel_name(&dot(&[1], &[0], &[]), [&x, &y]);
        assert_eq!(name, format!("dot (f32 by f32 in f32, {method})"));
    }
}

#[test]
fn a_depthwise_convolution_packs_nothing_in_either_layout() {
    const LANEWISE: &str = "conv (f32 by f32 in f32, lanewise)";
    #[cfg(target_arch = "x86_64")]
    let has_masks = is_x86_feature_detected!("avx2");
    #[cfg(not(target_arch = "x86_64"))]
    let has_masks = false;
    let first = if has_masks { "conv (depthwise)" } else { LANEWISE };
    let strided = has_masks.then_some(([0, 1, 2, 3], 2, first));
    let cases = [([0, 1, 2, 3], 1, first), ([0, 3, 1, 2], 1, LANEWISE)];
    for (order, stride, expected) in cases.into_iter().chain(strided) {
        let (order, ones) = (Dims::from_slice(&order), Dims::from_elem(1, 2));
        let conv = Conv {
            strides: Dims::from_elem(stride, 2),
            padding: vec![(1, 1); 2],
            input_dilation: ones.clone(),
            kernel_dilation: ones,
            feature_groups: 20,
            batch_groups: 1,
            input_permutation: order.clone(),
            kernel_permutation: Dims::from_slice(&[3, 2, 0, 1]),
            output_permutation: order,
        };
        let [x, kernel] = [[1, 20, 20, 20], [3, 3, 1, 20]].map(|dims| Tensor::small(F32, &dims, 0));
        let name = kernel_name(&Op::Conv(conv.into()), [&x, &kernel]);
        assert_eq!(name, expected);
    }
}

#[test]
fn a_depthwise_convolution_of_any_width_treats_padding_as_zeros() {
    let cases = (1..=70).flat_map(|width| [1, 2].map(|stride| (width, stride)));
    for (width, stride) in cases.chain([(300, 1), (301, 2)]) {
        let (ones, order) = (Dims::from_elem(1, 2), Dims::from_iter(0..4));
        let (edge, channels, taps) = (width as i64 % 3 + 2, 2 + width % 40, [3, 1 + width % 5]);
        let op = Op::Conv(Box::new(Conv {
            strides: [1 + width % 3, stride][..].into(),
            padding: vec![(edge, 1), (edge - 1, edge)],
            input_dilation: ones.clone(),
            kernel_dilation: ones,
            feature_groups: channels,
            batch_groups: 1,
            input_permutation: order.clone(),
            kernel_permutation: order.clone(),
            output_permutation: order,
        }));
        // Another kernel runs it in `f64`.
        let [actual, expected] = [F32, F64].map(|element| {
            let x = Tensor::small(element, &[2, channels, 2 + width % 21, width], 1);
            let tap = |i: usize| if i == 0 { f64::INFINITY } else { (i * i % 7) as f64 - 3.0 };
            let kernel = Tensor::new(element, &[channels, 1, taps[0], taps[1]], tap);
            apply_as(&op, &[&x, &kernel], None).values()
        });
        let is_same = |(a, b): (&f64, &f64)| a == b || (a.is_nan() && b.is_nan());
        assert!(actual.iter().zip(&expected).all(is_same), "{width} by {stride}");
    }
}

#[test]
fn small_results_need_no_packing_unless_their_rows_would_be_gathered_often() {
    for ([m, k, n], axis, is_tiny) in [
        ([2, 2, 2], 1, true),
        ([32, 900, 32], 1, true),
        ([3, 40_000, 2], 1, true),
        ([3, 16, 2], 2, true),
        ([3, 17, 2], 2, false),
        ([33, 8, 8], 1, false),
        ([8, 8, 33], 1, false),
        ([4, 900, 32], 1, false),
    ] {
        let y = Tensor::small(F32, &if axis == 1 { [2, k, n] } else { [2, n, k] }, 0);
        let name = kernel_name(&dot(&[2], &[axis], &[0]), [&Tensor::small(F32, &[2, m, k], 0), &y]);
        assert_eq!(name.ends_with("tiny)"), is_tiny, "{name} for {m} by {k} by {n}");
    }
    // Only with the factors exchanged does this have a row to load.
    let [x, y] = [[900, 2], [900, 1]].map(|dims| Tensor::small(F32, &dims, 0));
    assert_eq!(kernel_name(&dot(&[0], &[0], &[]), [&x, &y]), "dot (f32 by f32 in f32, tiny)");
}

#[test]
fn narrow_activations_are_widened_once_and_the_weights_beside_them_are_not() {
    let [x, weights] = [[16, 64], [64, 256]].map(|dims| Tensor::small(F16, &dims, 0));
    let name = kernel_name(&dot(&[1], &[0], &[]), [&x, &weights]);
    assert_eq!(name, "dot (f32 by f16 in f32, packed)");
}

#[test]
fn two_bf16_factors_go_in_pairs_where_the_processor_is_faster_so() {
    #[cfg(target_arch = "x86_64")]
    let is_faster = is_x86_feature_detected!("avx512bf16") && is_x86_feature_detected!("sse4a");
    #[cfg(not(target_arch = "x86_64"))]
    let is_faster = false;
    let expected = match is_faster {
        true => "dot (bf16 by bf16 in f32, packed in pairs)",
        false => "dot (f32 by bf16 in f32, packed)",
    };
    for (dims, axis) in [([64, 256], 0), ([256, 64], 1)] {
        let [x, weights] = [[16, 64], dims].map(|dims| Tensor::small(BF16, &dims, 0));
        assert_eq!(kernel_name(&dot(&[1], &[axis], &[]), [&x, &weights]), expected);
    }
}

#[test]
fn a_product_of_bf16_keeps_subnormal_factors_and_sums() {
    let [m, k, n] = [13, 900, 150];
    // The powers of two of one left and one right element. The rest of that row is zero.
    for (powers, turned) in [[-130, 100], [100, -130], [-70, -70], [-56, -56]]
        .into_iter()
        .flat_map(|powers| [(powers, false), (powers, true)])
    {
        for [i, p, j] in [[0, 0, 0], [7, 451, 70], [12, 899, 149]] {
            let [x, y] = powers.map(|power| 2f64.powi(power));
            let a = Tensor::new(BF16, &[m, k], |at| match (at / k == i, at % k == p) {
                (true, true) => x,
                (true, false) => 0.0,
                (false, _) => 1.0,
            });
            let (dims, place) = if turned { ([n, k], j * k + p) } else { ([k, n], p * n + j) };
            let b = Tensor::new(BF16, &dims, |at| if at == place { y } else { 1.0 });
            let values = apply_as(&dot(&[1], &[turned.into()], &[]), &[&a, &b], Some(F32)).values();
            assert_eq!(values[i * n + j], x * y, "{powers:?} at {i}, {p}, {j}");
            assert_eq!(values[(i + 1) % m * n + (j + 1) % n], k as f64);
        }
    }
}

#[test]
fn a_transposed_convolution_skips_the_holes_in_its_input() {
    let (ones, order) = (Dims::from_elem(1, 2), Dims::from_iter(0..4));
    let conv = Conv {
        strides: ones.clone(),
        padding: vec![(2, 2); 2],
        input_dilation: Dims::from_elem(2, 2),
        kernel_dilation: ones,
        feature_groups: 1,
        batch_groups: 1,
        input_permutation: order.clone(),
        kernel_permutation: order.clone(),
        output_permutation: order,
    };
    let [x, kernel] = [[1, 3, 8, 8], [5, 3, 4, 4]].map(|dims| Tensor::small(F32, &dims, 0));
    assert_eq!(kernel_name(&Op::Conv(conv.into()), [&x, &kernel]), "conv in 4 phases");
}

#[test]
fn complex_products_are_exact_in_any_layout() {
    // Each pair of numbers in a real tensor's memory is one complex number.
    let complex = |dims: [usize; 2], seed| {
        let parts = Tensor::small(F32, &[dims[0], dims[1], 2], seed);
        let ty = TensorType::new(C64, dims).unwrap();
        (parts.values(), Tensor { ty, data: parts.data })
    };
    for [m, k, n] in [[1, 1, 1], [1, 70, 33], [33, 70, 1], [3, 5, 2], [40, 300, 50]] {
        for turned in [false, true] {
            let ((x, a), (y, b)) =
                (complex([m, k], 1), complex(if turned { [n, k] } else { [k, n] }, 2));
            let mut expected = vec![0.0; 2 * m * n];
            for at in 0..m * n * k {
                let (i, j, p) = (at / k / n, at / k % n, at % k);
                let (x, y) =
                    (&x[2 * (i * k + p)..], &y[2 * if turned { j * k + p } else { p * n + j }..]);
                expected[2 * (i * n + j)] += (x[0] * y[0] - x[1] * y[1]) as f32;
                expected[2 * (i * n + j) + 1] += (x[0] * y[1] + x[1] * y[0]) as f32;
            }
            let result = apply_as(&dot(&[1], &[turned.into()], &[]), &[&a, &b], None);
            assert!(bytemuck::cast_slice::<_, f32>(&result.data) == expected, "{m} by {k} by {n}");
        }
    }
}

#[test]
fn a_deep_product_keeps_its_digits() {
    for (m, n) in [(1, 1), (1, 3), (5, 5)] {
        let k = 6_000_000 / m.max(n);
        let (a, b) = (Tensor::new(F32, &[m, k], |_| 0.1), Tensor::new(F32, &[k, n], |_| 0.3));
        let exact = f64::from(0.1f32) * f64::from(0.3f32) * k as f64;
        let values = apply_as(&dot(&[1], &[0], &[]), &[&a, &b], None).values();
        assert!(
            values.iter().all(|value| (value / exact - 1.0).abs() < 1e-7),
            "{values:?} for {exact}"
        );
    }
}

#[test]
fn a_long_inner_product_has_a_kernel_of_its_own() {
    for (k, method) in
        [(32_767, "f32, thin, by columns"), (32_768, "f64, inner"), (70_001, "f64, inner")]
    {
        let (op, [a, b]) =
            (dot(&[0], &[0], &[]), [1, 2].map(|seed| Tensor::small(F32, &[k], seed)));
        assert_eq!(kernel_name(&op, [&a, &b]), format!("dot (f32 by f32 in {method})"));
        let expected: f64 = a.values().iter().zip(b.values()).map(|(x, y)| x * y).sum();
        assert_eq!(apply_as(&op, &[&a, &b], None).values(), [expected]);
    }
}

#[test]
fn a_long_convolution_with_a_stride_of_two_is_exact() {
    let (ones, order) = (Dims::from_elem(1, 1), Dims::from_iter(0..3));
    let conv = Conv {
        strides: Dims::from_elem(2, 1),
        padding: vec![(0, 0)],
        input_dilation: ones.clone(),
        kernel_dilation: ones,
        feature_groups: 1,
        batch_groups: 1,
        input_permutation: order.clone(),
        kernel_permutation: order.clone(),
        output_permutation: order,
    };
    for element in [F32, F64, BF16] {
        let [x, kernel] = [[1, 2, 193], [20, 2, 3]].map(|dims| Tensor::small(element, &dims, 0));
        let (values, taps) = (x.values(), kernel.values());
        let sum = |at: usize| {
            (0..6).map(|p| values[p / 3 * 193 + at % 96 * 2 + p % 3] * taps[at / 96 * 6 + p]).sum()
        };
        let actual =
            apply_as(&Op::Conv(conv.clone().into()), &[&x, &kernel], Some(element.working()));
        assert!(actual.values() == (0..20 * 96).map(sum).collect::<Vec<f64>>(), "{element}");
    }
}

use std::cmp::Ordering;

use exla_graph::ElementType::{F32, F64, S16, U32, U64};
use exla_graph::{Binary, Extreme, Op, Reducer};
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::{Tensor, apply, apply_all};

/// Two rows with many ties, and perhaps both zeros and some NaN.
fn rows() -> impl Strategy<Value = (exla_graph::ElementType, usize, u64, bool)> {
    (
        select(vec![F32, F64, S16]),
        select(vec![1usize, 7, 33, 47, 600, 2100, 9000]),
        any::<u64>(),
        any::<bool>(),
    )
}

fn tensor(
    (element, length, seed, with_nan): (exla_graph::ElementType, usize, u64, bool),
) -> Tensor {
    Tensor::new(element, &[2, length], |i| {
        match (i as u64 ^ seed).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 55 {
            0 if with_nan => f64::NAN,
            1 if seed % 2 == 0 => -0.0,
            other => (other as f64 - 256.0) * 1.5,
        }
    })
}

fn compare(a: f64, b: f64) -> Ordering {
    a.partial_cmp(&b).unwrap_or(a.is_nan().cmp(&b.is_nan()))
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(96))]

    #[test]
    fn sorts_are_stable_and_top_k_is_their_start(case in rows(), descending: bool, k in 1..40usize) {
        let (x, length, mut order) = (tensor(case), case.1, Vec::new());
        let values = x.values();
        for row in values.chunks(length) {
            let mut positions: Vec<_> = (0..length).collect();
            positions.sort_by(|&i, &j| if descending { compare(row[j], row[i]) } else { compare(row[i], row[j]) });
            order.extend(positions.into_iter().map(|position| position as f64));
        }
        let found = apply(&Op::Argsort { axis: 1, descending }, &[&x]).values();
        prop_assert!(found == order);
        let sorted = apply(&Op::Sort { axis: 1, descending }, &[&x]).values();
        let expected = order.iter().enumerate().map(|(i, &at)| values[i / length * length + at as usize].to_bits());
        prop_assert!(sorted.iter().map(|value| value.to_bits()).eq(expected));
        if descending && k <= length {
            prop_assert_eq!(apply_all(&Op::TopK { k }, &[&x], None)[1].values(), [&order[..k], &order[length..][..k]].concat());
        }
    }

    #[test]
    fn argmax_keeps_to_its_tie_break_and_the_last_nan_wins(case in rows(), last_tie: bool) {
        let x = tensor(case);
        let wins = |value: f64, best: f64| value > best || value.is_nan() || (last_tie && value == best);
        let position = |row: &[f64]| (0..row.len()).reduce(|best, i| if wins(row[i], row[best]) { i } else { best }).unwrap() as f64;
        let expected: Vec<_> = x.values().chunks(case.1).map(position).collect();
        let turned = apply(&Op::Transpose { axes: [1, 0][..].into() }, &[&x]);
        for (axis, x) in [(1, &x), (0, &turned)] {
            let op = Op::ArgReduce { extreme: Extreme::Max, axis: Some(axis), keep_axis: false, last_tie };
            prop_assert_eq!(&apply(&op, &[x]).values(), &expected);
        }
    }
}

const SPECIAL: [f64; 7] = [0.0, -0.0, 1.0, -1.0, f64::INFINITY, f64::NEG_INFINITY, f64::NAN];

/// NaN wins, and 0.0 is above -0.0.
fn extreme_of(a: f64, b: f64, wanted: Ordering) -> f64 {
    if a.is_nan() || (!b.is_nan() && a.total_cmp(&b) == wanted) { a } else { b }
}

fn bits(values: impl IntoIterator<Item = f64>) -> Vec<Option<u64>> {
    values.into_iter().map(|value| (!value.is_nan()).then_some(value.to_bits())).collect()
}

#[test]
fn the_extreme_of_a_row_keeps_nan_and_the_sign_of_zero() {
    // Each row has one special value throughout, but for another in one place.
    let value = |i: usize| SPECIAL[if i % 100 == i / 100 { i / 100 % 7 } else { i / 700 }];
    let x = Tensor::new(F32, &[49, 100], value);
    for (reducer, wanted) in [(Reducer::Max, Ordering::Greater), (Reducer::Min, Ordering::Less)] {
        let op = Op::Reduce { reducer, axes: [1][..].into(), keep_axes: false };
        let fold = |row: &[f64]| row.iter().fold(row[0], |a, &b| extreme_of(a, b, wanted));
        assert_eq!(bits(apply(&op, &[&x]).values()), bits(x.values().chunks(100).map(fold)));
    }
}

#[test]
fn the_extreme_against_one_number_keeps_nan_and_the_sign_of_zero() {
    let x = Tensor::new(F32, &[70], |i| SPECIAL[i % 7]);
    for (op, wanted) in [(Binary::Max, Ordering::Greater), (Binary::Min, Ordering::Less)] {
        for bound in SPECIAL {
            let expected = bits(x.values().into_iter().map(|a| extreme_of(a, bound, wanted)));
            let bound = Tensor::new(F32, &[], |_| bound);
            for operands in [[&x, &bound], [&bound, &x]] {
                assert_eq!(bits(apply(&Op::Binary(op), &operands).values()), expected);
            }
        }
    }
}

#[test]
fn words_are_sorted_at_every_length_and_however_they_are_spread() {
    let scattered = |i: usize| ((i as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32) as u32;
    let spreads: [&dyn Fn(usize) -> u32; 5] = [
        &scattered,
        &|i| scattered(i) % 3,
        &|i| scattered(i) >> (i % 32),
        &|i| if i % 1000 == 0 { u32::MAX } else { scattered(i) % 50_000 },
        &|i| !(i as u32),
    ];
    for length in (38..300).chain(1020..1060).chain([513, 4097, 8192, 8193, 24_999, 65_536, 70_001])
    {
        // As `u64`, the largest word saturates to the key that fills a network.
        let widths = [(U32, 1.0), (U64, 4_294_967_298.0)];
        for (spread, (element, scale)) in
            spreads.into_iter().flat_map(|it| widths.map(|width| (it, width)))
        {
            let x = Tensor::new(element, &[length], |i| f64::from(spread(i)) * scale);
            let mut expected = x.values();
            expected.sort_by(f64::total_cmp);
            let sorted = apply(&Op::Sort { axis: 0, descending: false }, &[&x]).values();
            assert!(sorted == expected, "{length} keys of {element}");
        }
    }
}

#[test]
fn running_sums_start_afresh_in_each_row() {
    let op = Op::Cumulative { reducer: Reducer::Sum, axis: 1, reverse: false };
    for (rows, length) in [(3, 5), (4, 2), (11, 7), (1003, 129)] {
        let x = Tensor::small(F32, &[rows, length], rows);
        let mut expected = x.values();
        for row in expected.chunks_mut(length) {
            (1..length).for_each(|i| row[i] += row[i - 1]);
        }
        assert!(apply(&op, &[&x]).values() == expected, "{rows} rows of {length}");
    }
}

#[test]
fn many_short_rows_are_sorted_at_every_length() {
    let scattered =
        |i: usize| ((i as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 55) as f64 - 256.0;
    for length in (1..=70).chain([127, 128, 129, 255, 257, 384, 385]) {
        let (x, descending) =
            (Tensor::new(F32, &[32 + length % 17, length], scattered), length % 3 == 0);
        let mut expected = x.values();
        for row in expected.chunks_mut(length) {
            row.sort_by(|a, b| if descending { b.total_cmp(a) } else { a.total_cmp(b) });
        }
        assert!(apply(&Op::Sort { axis: 1, descending }, &[&x]).values() == expected, "{length}");
    }
}

#[test]
fn rows_of_every_length_have_their_sums_extremes_and_positions() {
    for (length, odd) in
        (2..=140).chain([4095, 4096, 4097]).flat_map(|length| SPECIAL.map(|odd| (length, odd)))
    {
        // The rows are in turn below zero and above it, and one of them has the odd value twice.
        let (rows, at) = (1 + length % 9, length / 2);
        let x = Tensor::new(F32, &[rows, length], |i| {
            match i / length == rows / 2 && [at, length - 1].contains(&(i % length)) {
                true => odd,
                false => ((i * i + i / 3) % 11 + 1) as f64 * [-1.0, 1.0][i / length % 2],
            }
        });
        let values = x.values();
        let reduced = |reducer| {
            bits(
                apply(&Op::Reduce { reducer, axes: [1][..].into(), keep_axes: false }, &[&x])
                    .values(),
            )
        };
        let sums = values.chunks(length).map(|row| row.iter().fold(0.0, |a, b| a + b));
        assert_eq!(reduced(Reducer::Sum), bits(sums), "{length} {odd}");
        for (reducer, extreme, wanted) in [
            (Reducer::Max, Extreme::Max, Ordering::Greater),
            (Reducer::Min, Extreme::Min, Ordering::Less),
        ] {
            let fold = |row: &[f64]| row.iter().fold(row[0], |a, &b| extreme_of(a, b, wanted));
            assert_eq!(reduced(reducer), bits(values.chunks(length).map(fold)), "{length} {odd}");
            for last_tie in [false, true] {
                let wins = |value: f64, best: f64| {
                    value.partial_cmp(&best) == Some(wanted)
                        || value.is_nan()
                        || (last_tie && value == best)
                };
                let position = |row: &[f64]| {
                    (0..length)
                        .reduce(|best, i| if wins(row[i], row[best]) { i } else { best })
                        .unwrap() as f64
                };
                let op = Op::ArgReduce { extreme, axis: Some(1), keep_axis: false, last_tie };
                assert!(
                    apply(&op, &[&x]).values().into_iter().eq(values.chunks(length).map(position)),
                    "{length} {odd}"
                );
            }
        }
    }
}

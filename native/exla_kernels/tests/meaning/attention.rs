use exla_graph::ElementType::{self, BF16, F16, F32};
use exla_kernels::{Attention, Block, Kernel, Strided, View};
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::Tensor;

#[derive(Clone, Copy, Debug)]
struct Case {
    element: ElementType,
    batch: usize,
    key_heads: usize,
    group: usize,
    queries: usize,
    keys: usize,
    /// The features of a key, and of a value.
    features: [usize; 2],
}

const SCALE: f32 = 0.25;
const LEAST: f64 = -3.0e38;

fn numbers(element: ElementType, dims: &[usize], seed: usize) -> Tensor {
    Tensor::new(element, dims, |i| ((i * i + 7919 * (i + seed)) % 41) as f64 / 16.0 - 1.25)
}

/// The kernel's name, and its results beside those of plain loops. `bias` takes a batch entry, a query
/// and a key, and `poison` says which values are NaN for the kernel alone.
fn attend(
    case: Case,
    bias: impl Fn(usize, usize, usize) -> f64,
    poison: impl Fn(usize) -> bool,
) -> (String, Vec<(f64, f64)>) {
    let Case { element, batch, key_heads, group, queries, keys, features: [depth, width] } = case;
    let heads = key_heads * group;
    let query = numbers(element, &[batch, queries, heads, depth], 1);
    let key = numbers(element, &[batch, keys, key_heads, depth], 2);
    let v = numbers(element, &[batch, keys, key_heads, width], 3).values();
    let value = Tensor::new(element, &[batch, keys, key_heads, width], |i| {
        if poison(i / (key_heads * width) % keys) { f64::NAN } else { v[i] }
    });
    let biases = Tensor::new(F32, &[batch, 1, queries, keys], |i| {
        bias(i / (queries * keys), i / keys % queries, i % keys)
    });

    let by_head =
        |x: &Tensor| Strided { element, view: View::dense(x.ty.dims()).permuted(&[0, 2, 1, 3]) };
    let scale = Strided { element: F32, view: View::dense(&[]) };
    let operands =
        [by_head(&query), by_head(&key), by_head(&value), scale, Strided::dense(&biases.ty)];
    let kernel = Attention::new(&operands, F32, None);
    let mut out = numbers(element, &[batch, queries, heads, width], 0);
    let mut scale = Block::new(4).unwrap();
    scale.copy_from_slice(&SCALE.to_ne_bytes());
    let inputs = [&query.data, &key.data, &value.data, &scale, &biases.data].map(|x| &x[..]);
    kernel.run(&inputs, &mut [&mut out.data]).unwrap();

    let (q, k, mut expected) = (query.values(), key.values(), Vec::new());
    for row in 0..batch * queries * heads {
        let (b, i, h) = (row / (queries * heads), row / heads % queries, row % heads);
        let at = |j: usize| (b * keys + j) * key_heads + h / group;
        let score = |j: usize| {
            let product: f64 = (0..depth).map(|d| q[row * depth + d] * k[at(j) * depth + d]).sum();
            product * f64::from(SCALE) + bias(b, i, j)
        };
        let scores: Vec<_> = (0..keys).map(score).collect();
        let largest = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let weights: Vec<_> = scores.iter().map(|score| (score - largest).exp()).collect();
        let mixed =
            |d| weights.iter().enumerate().map(|(j, w)| w * v[at(j) * width + d]).sum::<f64>();
        expected.extend((0..width).map(|d| mixed(d) / weights.iter().sum::<f64>()));
    }
    (kernel.name(), out.values().into_iter().zip(expected).collect())
}

fn worst_error(pairs: &[(f64, f64)]) -> f64 {
    let error = |&(ours, right): &(f64, f64)| match (ours.is_nan(), right.is_nan()) {
        (false, false) => (ours - right).abs(),
        (ours, right) => {
            if ours == right {
                0.0
            } else {
                f64::INFINITY
            }
        }
    };
    pairs.iter().map(error).fold(0.0, f64::max)
}

proptest! {
    #[test]
    fn attention_agrees_with_plain_loops_under_any_mask(
        element in select(vec![F32, F32, BF16, F16]), batch in 1..3usize, key_heads in 1..3usize, group in 1..4usize,
        queries in prop_oneof![1..4usize, 4..70usize], keys in prop_oneof![1..70usize, 70..600usize],
        features in [select(vec![1usize, 5, 16, 24, 64]), select(vec![1usize, 7, 13, 32, 72])],
        mask in 0..7usize, cuts in [0.0..1.0f64, 0.0..1.0f64], fill in select(vec![LEAST, f64::NEG_INFINITY]), is_biased: bool,
    ) {
        let [first, second] = cuts.map(|cut| (cut * keys as f64) as usize);
        let bias = |b: usize, i: usize, j: usize| {
            let is_kept = match mask {
                0 => true,
                1 => j <= i + first,
                2 => j <= i + first && j >= second * b,
                3 => j <= i + first && i + first - j <= second,
                4 => j < 2 || j > first,
                5 => (i * 31 + j * 17 + b).is_multiple_of(second + 1),
                _ => j < first * b,
            };
            if !is_kept { fill } else if is_biased { ((i + 3 * j) % 9) as f64 / 2.0 } else { 0.0 }
        };
        let case = Case { element, batch, key_heads, group, queries, keys, features };
        let bound = match element { F32 => 5e-6, F16 => 1e-3, _ => 8e-3 };
        prop_assert!(worst_error(&attend(case, bias, |_| false).1) < bound);
    }
}

#[test]
fn masked_blocks_are_not_read_at_the_start_in_the_middle_or_at_the_end() {
    let is_masked = |key: usize| key < 128 || (256..448).contains(&key) || key >= 470;
    for (queries, kind) in [(1, "few"), (40, "many")] {
        let case = Case {
            element: F32,
            batch: 1,
            key_heads: 2,
            group: 3,
            queries,
            keys: 1000,
            features: [16; 2],
        };
        let (name, pairs) =
            attend(case, |_, _, key| if is_masked(key) { LEAST } else { 0.0 }, is_masked);
        assert_eq!(name, format!("attention (f32, {kind} queries)"));
        assert!(worst_error(&pairs) < 5e-6);
    }
}

#[test]
fn nan_in_a_bias_reaches_its_own_query_and_no_other() {
    for queries in [2, 40] {
        let case = Case {
            element: F32,
            batch: 1,
            key_heads: 1,
            group: 1,
            queries,
            keys: 300,
            features: [8; 2],
        };
        let bias = |_, query, key| match (query, key) {
            (1, 290) => f64::NAN,
            (_, 100..) => LEAST,
            _ => 0.0,
        };
        let (_, pairs) = attend(case, bias, |_| false);
        assert_eq!(pairs.iter().filter(|pair| pair.0.is_nan()).count(), 8);
        assert!(worst_error(&pairs) < 5e-6);
    }
}

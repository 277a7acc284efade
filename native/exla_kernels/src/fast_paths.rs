//! Runs whole ops on each side of a fast path's threshold, and looks at the [marks](crate::marks).
//! The paths that a kernel's name shows are tested with their results, in `tests/meaning`.

#[path = "../tests/meaning/support.rs"]
#[expect(dead_code)]
mod support;

use exla_graph::ElementType::{self, *};
use exla_graph::{Binary, Conv, Dims, Dot, Epsilon, Extreme, Op, Reducer, Unary, Window, infer};

use self::support::{Tensor, apply_all};
use crate::marks::recording::{Seen, record};
use crate::matmul::lanes_here;
use crate::{Attention, Block, Following, Kernel, Operand, Strided, View, keep_awake, prepare};

fn singles(dims: &[usize]) -> Tensor {
    Tensor::new(F32, dims, |i| (i * 7919 % 1009 + 1) as f64)
}

fn run(op: &Op, operands: &[&Tensor]) -> Seen {
    record(|| apply_all(op, operands, None)).0
}

fn count(mark: &str, seen: &Seen) -> usize {
    seen.marks.iter().filter(|&&other| other == mark).count()
}

/// Whether the op, on `f32` tensors of these dimensions, makes the mark.
fn takes(mark: &str, op: &Op, dims: &[&[usize]]) -> bool {
    let operands: Vec<_> = dims.iter().map(|dims| singles(dims)).collect();
    count(mark, &run(op, &operands.iter().collect::<Vec<_>>())) > 0
}

/// The part of the cache lines of `bytes` that were asked for.
fn prefetched(bytes: &[u8], seen: &Seen) -> f64 {
    let lines = bytes.as_ptr_range().start.addr() / 64..bytes.as_ptr_range().end.addr() / 64;
    seen.prefetched.range(lines.clone()).count() as f64 / lines.len() as f64
}

fn dot(right_axis: usize) -> Op {
    let (left_contract, right_contract) = ([1][..].into(), [right_axis][..].into());
    let (left_batch, right_batch) = Default::default();
    Op::Dot(Dot { left_contract, right_contract, left_batch, right_batch }.into())
}

fn conv(order: [usize; 4], stride: usize) -> Op {
    let ones = Dims::from_elem(1, 2);
    let conv = Conv {
        strides: Dims::from_elem(stride, 2),
        padding: vec![(0, 0); 2],
        input_dilation: ones.clone(),
        kernel_dilation: ones,
        feature_groups: 1,
        batch_groups: 1,
        input_permutation: order[..].into(),
        kernel_permutation: (0..4).collect(),
        output_permutation: order[..].into(),
    };
    Op::Conv(conv.into())
}

fn window(length: usize, stride: usize) -> Box<Window> {
    let [dims, strides, dilations] = [length, stride, 1].map(|size| [1, size][..].into());
    Window { dims, strides, padding: vec![(0, 0); 2], dilations }.into()
}

fn reduce(reducer: Reducer, axis: usize) -> Op {
    Op::Reduce { reducer, axes: [axis][..].into(), keep_axes: false }
}

fn argmax(axis: usize) -> Op {
    Op::ArgReduce { extreme: Extreme::Max, axis: Some(axis), last_tie: false, keep_axis: false }
}

fn cumulative_sum(axis: usize) -> Op {
    Op::Cumulative { reducer: Reducer::Sum, axis, reverse: false }
}

fn fft(length: usize) -> Op {
    Op::Fft { inverse: false, axis: 1, length, epsilon: Epsilon::new(0.0) }
}

const SORT: Op = Op::Sort { axis: 1, descending: false };

#[test]
fn many_short_rows_are_sorted_by_a_network() {
    let shapes = [[32, 384], [31, 384], [32, 385]];
    assert_eq!(shapes.map(|dims| takes("sorting network", &SORT, &[&dims])), [true, false, false]);
}

#[test]
fn a_row_just_past_a_network_is_merged_from_pieces() {
    let merges = |length| count("merge", &run(&SORT, &[&singles(&[1, length])]));
    assert_eq!([600, 1024, 1025, 1536, 1537, 8193, 16_385].map(merges), [0, 0, 1, 1, 0, 1, 2]);
}

#[test]
fn doubles_and_positions_go_through_the_network_if_a_vector_holds_eight() {
    let argsort = Op::Argsort { axis: 1, descending: false };
    for (op, element) in [(SORT, F64), (SORT, S64), (argsort, F32)] {
        let networks = |length| {
            count("bitonic network", &run(&op, &[&Tensor::small(element, &[1, length], 0)]))
        };
        assert_eq!([39, 40].map(networks), [0, usize::from(lanes_here::<u64>() >= 8)], "{op:?}");
    }
}

#[test]
fn argmax_shares_a_row_among_threads_only_if_it_is_alone_or_very_long() {
    let _awake = keep_awake();
    let jobs = |dims: [usize; 2]| count("several tasks", &run(&argmax(1), &[&singles(&dims)]));
    assert_eq!([[1, 1 << 16], [3, 1 << 16], [3, 1 << 20]].map(jobs), [1, 1, 4]);
}

#[test]
fn top_k_skips_the_groups_that_have_no_candidate() {
    let searched = |value: fn(usize) -> f64| {
        let x = Tensor::new(F32, &[16_000], value);
        count("group with a candidate", &run(&Op::TopK { k: 4 }, &[&x]))
    };
    assert_eq!([searched(|i| i as f64), searched(|i| -(i as f64))], [1000, 32]);
}

#[test]
fn short_runs_and_repeated_ones_are_copied_in_vectors() {
    let rows = Tensor::new(S32, &[3], |i| i as f64);
    let taken = [15, 16, 511, 512].map(|length| {
        count("runs in vectors", &run(&Op::Take { axis: 0 }, &[&singles(&[4, length]), &rows]))
    });
    assert_eq!(taken, [0, 1, 1, 0]);
    let repeat = Op::Broadcast { dims: [4, 1000][..].into(), axes: [1][..].into() };
    assert!(takes("runs in vectors", &repeat, &[&[1000]]));
}

#[test]
fn a_flat_transposition_is_shared_among_threads() {
    let turn = Op::Transpose { axes: [1, 0][..].into() };
    assert!(takes("several tasks", &turn, &[&[60_000, 8]]));
    assert!(!takes("several tasks", &turn, &[&[1000, 8]]));
}

#[test]
fn a_copy_is_shared_among_waking_threads_from_256_kib_on() {
    let _awake = keep_awake();
    let is_shared = |count: usize| {
        takes("several tasks", &Op::Reshape { dims: [1, count][..].into() }, &[&[count]])
    };
    assert_eq!([65_535, 65_536].map(is_shared), [false, true]);
}

#[test]
fn joining_along_the_first_axis_needs_only_plain_copies() {
    let is_plain = |axis| takes("plain join", &Op::Concatenate { axis }, &[&[4, 5], &[4, 5]]);
    assert_eq!([0, 1].map(is_plain), [true, false]);
}

#[test]
fn many_short_transforms_stay_in_single_precision() {
    let is_double = |rows| takes("double transform", &fft(16), &[&[rows, 16]]);
    assert_eq!([64, 65].map(is_double), [true, false]);
}

#[test]
fn rows_of_singles_are_reduced_and_scanned_four_at_a_time() {
    for op in [reduce(Reducer::Sum, 1), reduce(Reducer::Max, 1), cumulative_sum(1)] {
        assert!(takes("four rows", &op, &[&[8, 40]]), "{op:?}");
    }
    assert!(!takes("four rows", &cumulative_sum(1), &[&[3, 40]]));
}

#[test]
fn argmax_reads_a_short_row_twice_instead_of_searching_it() {
    let is_read_twice = |length| takes("row read twice", &argmax(1), &[&[8, length]]);
    assert_eq!([4096, 4097].map(is_read_twice), [true, false]);
}

#[test]
fn argmax_searches_a_long_row_with_nan_in_vectors() {
    let searches = |length| {
        let x = Tensor::new(F32, &[1, length], |i| if i == 3 { f64::NAN } else { 1.0 });
        count("search in vectors", &run(&argmax(1), &[&x]))
    };
    assert_eq!([23, 24].map(searches), [0, 1]);
}

#[test]
fn large_windows_go_by_runs_unless_they_overlap() {
    let by_runs = |stride| {
        let op = Op::Window { reducer: Reducer::Max, window: window(1000, stride) };
        takes("windows by runs", &op, &[&[2, 4000]])
    };
    assert_eq!([1000, 1].map(by_runs), [true, false]);
}

#[test]
fn a_convolution_with_a_stride_of_two_packs_whole_vectors() {
    let alternates = |stride| {
        takes("every other column", &conv([0, 1, 2, 3], stride), &[&[1, 8, 4, 192], &[32, 8, 1, 1]])
    };
    assert_eq!([2, 3].map(alternates), [true, false]);
}

#[test]
fn ordinary_powers_call_no_library() {
    let is_quick = |base: f64| {
        let bases = Tensor::new(F32, &[64], |_| base);
        count("vector power", &run(&Op::Binary(Binary::Pow), &[&bases, &singles(&[64])])) > 0
    };
    assert_eq!([0.5, -0.5].map(is_quick), [true, false]);
}

#[test]
fn the_hottest_loops_may_use_the_widest_vectors() {
    let (x, long, halves) = (singles(&[64, 64]), singles(&[1, 1 << 15]), singles(&[64, 32]));
    let (flags, zero) = (Tensor::small(U8, &[64, 64], 0), Tensor::small(F32, &[], 0));
    let scatter = Op::WindowScatter { extreme: Extreme::Max, window: window(2, 2) };
    let cases: [(&str, Op, &[&Tensor]); 15] = [
        ("elementwise/function.rs", Op::Unary(Unary::Tanh), &[&x]),
        ("elementwise/function.rs", Op::Binary(Binary::Add), &[&x, &x]),
        ("elementwise/unary.rs", Op::Unary(Unary::Tan), &[&x]),
        ("elementwise/binary.rs", Op::Binary(Binary::Pow), &[&x, &x]),
        ("elementwise/binary.rs", Op::Select, &[&flags, &x, &x]),
        ("fft.rs", fft(64), &[&x]),
        ("matmul/inner.rs", dot(1), &[&long, &long]),
        ("reduce/axes.rs", reduce(Reducer::Sum, 0), &[&x]),
        ("reduce/extreme.rs", argmax(0), &[&x]),
        ("reduce/scan.rs", cumulative_sum(0), &[&x]),
        ("reduce/window.rs", Op::Window { reducer: Reducer::Max, window: window(2, 1) }, &[&x]),
        ("reduce/window.rs", scatter, &[&x, &halves, &zero]),
        ("sort/lanewise.rs", SORT, &[&x]),
        ("sort/rows.rs", SORT, &[&x]),
        ("sort/rows.rs", SORT, &[&long]),
    ];
    for (file, op, operands) in cases {
        assert!(run(&op, operands).marks.iter().any(|mark| mark.ends_with(file)), "{op:?}");
    }
    // Only some processors pack in pairs.
    let (x, op) = (Tensor::small(BF16, &[64, 64], 0), dot(0));
    let packs_pairs = run(&op, &[&x, &x]).marks.iter().any(|mark| mark.ends_with("pairs.rs"));
    assert_eq!(packs_pairs, prepared(&op, [&x, &x]).0.name().contains("pairs"));
    for [from, to] in [[BF16, F32], [F32, BF16], [F64, F32], [S32, F32]] {
        let x = Tensor::small(from, &[4096], 0);
        let (seen, _) = record(|| apply_all(&Op::Convert, &[&x], Some(to)));
        assert!(seen.marks.iter().any(|mark| mark.ends_with("function.rs")), "{from} to {to}");
    }
}

#[test]
fn every_matmul_kernel_asks_for_its_weights_ahead() {
    // With the widest vectors, the thin kernel asks for every other line of a column.
    for (rows, axis, method, least) in [
        (1, 0, "thin, by rows", 0.7),
        (1, 1, "thin, by columns", 0.49),
        (16, 0, "streamed", 0.7),
        (48, 1, "transposed", 0.7),
        (200, 0, "packed", 0.7),
    ] {
        let (x, weights) = (singles(&[rows, 1024]), singles(&[1024, 1024]));
        let (kernel, mut out) = prepared(&dot(axis), [&x, &weights]);
        assert!(kernel.name().contains(method), "{} for {rows} rows", kernel.name());
        let (seen, _) = record(|| kernel.run(&[&x.data, &weights.data], &mut [&mut out]).unwrap());
        let part = prefetched(&weights.data, &seen);
        assert!(part > least, "{method}: {part}");
    }
}

fn prepared(op: &Op, operands: [&Tensor; 2]) -> (Box<dyn Kernel>, Block) {
    let types = operands.map(|x| &x.ty);
    let results = infer(op, &types, None).unwrap();
    let (_, kernel) = record(|| prepare(op, &types.map(Strided::dense), &types, &results));
    (kernel, Block::new(results[0].byte_size()).unwrap())
}

#[test]
fn a_packed_matmul_asks_for_its_results_and_an_epilogue_for_its_residual() {
    let (x, weights, residual) = (singles(&[240, 64]), singles(&[64, 256]), singles(&[240, 256]));
    let (mut kernel, mut out) = prepared(&dot(0), [&x, &weights]);
    let operand = Operand::Input(&Strided::dense(&residual.ty));
    assert!(kernel.absorb(&Following { op: Binary::Add, result_is_left: true, operand }));
    let inputs = [&x, &weights, &residual].map(|x| &x.data[..]);
    let (seen, _) = record(|| kernel.run(&inputs, &mut [&mut out]).unwrap());
    let parts = [&residual.data, &out].map(|bytes| prefetched(bytes, &seen));
    assert!(parts[0] > 0.9 && parts[1] > 0.2, "{parts:?}");
}

#[test]
fn a_lookup_asks_for_the_next_row() {
    let (table, rows) = (singles(&[32, 256]), Tensor::new(S32, &[32], |i| (i * 5 % 32) as f64));
    assert!(prefetched(&table.data, &run(&Op::Take { axis: 0 }, &[&table, &rows])) > 0.9);
}

/// Attends over 512 keys with this bias. It gives what was seen, and the query, key, value and result.
fn attend(element: ElementType, bias: f64, written: Option<usize>) -> (Seen, [Block; 4]) {
    let [query, key, value] = [32, 512, 512].map(|n| Tensor::small(element, &[1, n, 2, 64], n));
    let (scale, bias) = (singles(&[]), Tensor::new(F32, &[1, 1, 32, 512], |_| bias));
    let operands = [&query, &key, &value, &scale, &bias];
    let mut views = operands.map(|x| Strided::dense(&x.ty));
    views[..3].iter_mut().for_each(|x| x.view = View::permuted(&x.view, &[0, 2, 1, 3]));
    let (kernel, mut out) =
        (Attention::new(&views, F32, written), Block::new(query.data.len()).unwrap());
    let (seen, _) = record(|| kernel.run(&operands.map(|x| &x.data[..]), &mut [&mut out]).unwrap());
    (seen, [query.data, key.data, value.data, out])
}

#[test]
fn attention_asks_for_its_operands_and_results_ahead() {
    for element in [F32, BF16] {
        let (seen, tensors) = attend(element, 0.0, None);
        let parts = tensors.map(|bytes| prefetched(&bytes, &seen));
        assert!(parts.iter().all(|&part| part > 0.99), "{parts:?}");
    }
}

#[test]
fn attention_prefaults_a_cache_only_to_read_all_of_it() {
    let prefaults = |(bias, written)| count("prefault", &attend(F32, bias, written).0);
    assert_eq!([(-3e38, None), (-3e38, Some(9)), (0.0, None)].map(prefaults), [1, 0, 0]);
}

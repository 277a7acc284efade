//! What ops cost on these kernels, where that is far less than the bound that holds for any engine.

use exla_graph::ElementType::{BF16, C64, F16, F32, S32};
use exla_graph::{Binary, ElementType, Op, Reducer, TensorType, Unary};

use crate::elementwise::recipe::recipe;
use crate::reduce::window::is_by_plain_runs;

/// From this length on, a kernel spends little on getting from one run of elements to the next.
const LONG_RUN: usize = 32;

/// Like [`exla_graph::work`], and in its units.
#[inline]
pub fn work(op: &Op, operands: &[&TensorType], results: &[TensorType]) -> u64 {
    let bound = exla_graph::work(op, operands, results);
    // The closer estimate takes longer than a small op.
    if bound < 1 << 16 {
        bound
    } else {
        vectorized(op, operands, &results[0]).unwrap_or(bound).min(bound)
    }
}

/// The work of an op that runs at the speed of vector instructions.
fn vectorized(op: &Op, operands: &[&TensorType], out: &TensorType) -> Option<u64> {
    let is_quick = |element: ElementType| {
        !element.is_complex() && (element.working() == element || matches!(element, F16 | BF16))
    };
    let is_paired = matches!(op, Op::Binary(Binary::Add | Binary::Subtract | Binary::Multiply));
    if is_paired && operands.iter().all(|&ty| ty == out) && out.element() == C64 {
        return Some(2 * out.count() as u64);
    }
    if let (&Op::Fft { axis, length, .. }, C64) = (op, out.element()) {
        let is_direct = axis + 1 == out.rank() && operands[0].dims() == out.dims();
        let passes = u64::from(length.ilog2()) + 2;
        return (is_direct && is_smooth(length)).then(|| out.count() as u64 * passes);
    }
    let all = || operands.iter().copied().chain([out]);
    if !all().all(|ty| is_quick(ty.element())) {
        return None;
    }
    let words = |ty: &TensorType| ty.count() as u64 * ty.element().bits().div_ceil(32) as u64;
    let (largest, x) = (all().map(words).max()?, operands.first()?);
    let has_long_rows = |ty: &TensorType| ty.dims().last() >= Some(&LONG_RUN);
    if let Some(work) = of_singles(op, x, out) {
        return Some(work);
    }
    let factor = match op {
        _ if !has_long_rows(out) && !matches!(op, Op::Reduce { .. } | Op::ArgReduce { .. }) => {
            return None;
        }
        Op::Binary(Binary::Pow | Binary::Remainder | Binary::Quotient) => return None,
        // Large angles go to the C library.
        Op::Unary(Unary::Sin | Unary::Cos | Unary::Tan) => return None,
        Op::Convert if (x.element(), out.element()) == (F32, S32) => 1,
        // Most conversions from floats to integers are not vectorized.
        Op::Convert if x.element().is_float() && out.element().is_integer() => 4,
        _ if op.is_elementwise() => match recipe(op, |i| operands[i].element(), out).cost {
            1 => 1,
            _ if out.element().working() == F32 && is_quickest(op) => 3,
            _ => return None,
        },
        Op::Reduce { .. } | Op::ArgReduce { .. } if has_long_rows(x) => 1,
        Op::Transpose { axes } if axes.last() == Some(&(x.rank() - 1)) => 1,
        Op::Broadcast { .. } | Op::Reverse { .. } | Op::Concatenate { .. } | Op::PutSlice => 1,
        Op::Pad { padding } if has_long_rows(x) && padding.iter().all(|pad| pad.interior == 0) => 1,
        _ => return None,
    };
    Some(largest.saturating_mul(factor))
}

/// The ops on `f32` whose kernels are quick on short rows too.
fn of_singles(op: &Op, x: &TensorType, out: &TensorType) -> Option<u64> {
    let (&length, count) = (x.dims().last().filter(|_| x.element() == F32)?, x.count() as u64);
    let along_rows = (length < LONG_RUN).then_some(count + 8 * out.count() as u64);
    match op {
        Op::Reduce { reducer: Reducer::Sum | Reducer::Max | Reducer::Min, axes, .. }
            if axes[..] == [x.rank() - 1] && out.element() == F32 =>
        {
            along_rows
        }
        &Op::ArgReduce { axis, .. } if axis == Some(x.rank() - 1) => {
            along_rows.map(|work| 3 * work / 2)
        }
        Op::Transpose { axes } if axes[..] == [1, 0] && x.dims().iter().all(|&dim| dim >= 8) => {
            Some(2 * count)
        }
        Op::Window { window, .. } if is_by_plain_runs(x.dims(), window) => {
            let taps = window.dims.iter().product::<usize>() as u64;
            Some((taps + taps / 4 + 64).saturating_mul(out.count() as u64))
        }
        _ => None,
    }
}

/// Whether a transform of this length is quick to plan, and needs only the library's butterflies.
fn is_smooth(length: usize) -> bool {
    let without = |mut rest: usize, prime: &usize| {
        while rest.is_multiple_of(*prime) {
            rest /= prime;
        }
        rest
    };
    (1..=1024).contains(&length) && [2, 3, 5, 7, 11].iter().fold(length, without) == 1
}

fn is_quickest(op: &Op) -> bool {
    use Unary::*;
    matches!(op, Op::Unary(Exp | Log | Log1p | Sigmoid | Tanh | Erf))
}

#[test]
fn only_ops_that_stream_through_memory_count_as_quick() {
    use exla_graph::Padding;
    let ty = |element, dims: &[usize]| TensorType::new(element, dims.iter().copied()).unwrap();
    let is_quick = |op: Op, operands: &[&TensorType], element| {
        let results = exla_graph::infer(&op, operands, Some(element)).unwrap();
        work(&op, operands, &results) < exla_graph::work(&op, operands, &results)
    };
    let (x, z, zero) = (ty(F32, &[512, 512]), ty(C64, &[512, 512]), ty(F32, &[]));
    let pad = |interior| Op::Pad { padding: vec![Padding { low: 1, high: 1, interior }; 2] };
    assert!(is_quick(Op::Binary(Binary::Multiply), &[&z, &z], C64));
    assert!(is_quick(pad(0), &[&x, &zero], F32));
    assert!(!is_quick(Op::Binary(Binary::Divide), &[&z, &z], C64));
    assert!(!is_quick(pad(1), &[&x, &zero], F32));
    for (length, expected) in [(400, true), (401, false), (2048, false)] {
        let op =
            Op::Fft { inverse: false, axis: 1, length, epsilon: exla_graph::Epsilon::new(0.0) };
        assert_eq!(is_quick(op, &[&ty(C64, &[64, length])], C64), expected, "{length}");
    }
    let sum =
        |axis| Op::Reduce { reducer: Reducer::Sum, axes: [axis][..].into(), keep_axes: false };
    let (narrow, turn) = (ty(F32, &[8192, 8]), || Op::Transpose { axes: [1, 0][..].into() });
    assert!(is_quick(sum(1), &[&narrow], F32) && !is_quick(sum(0), &[&narrow], F32));
    assert!(is_quick(turn(), &[&narrow], F32) && !is_quick(turn(), &[&ty(F32, &[8192, 7])], F32));
    for (padding, expected) in [(0, true), (1, false)] {
        let (dims, ones) = ([1, 512][..].into(), exla_graph::Dims::from_elem(1, 2));
        let window = exla_graph::Window {
            dims,
            strides: ones.clone(),
            padding: vec![(padding, 0), (0, 0)],
            dilations: ones,
        };
        assert_eq!(
            is_quick(Op::Window { reducer: Reducer::Max, window: window.into() }, &[&x], F32),
            expected
        );
    }
    // Each row of a mapped table may have to come from the disk.
    assert!(!is_quick(Op::Take { axis: 0 }, &[&x, &ty(S32, &[512])], F32));
}

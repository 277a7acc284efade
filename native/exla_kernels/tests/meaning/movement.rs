use exla_graph::ElementType::{BF16, F32, F64, S8, S32, U8};
use exla_graph::{Binary, Dims, Op, Padding, Reducer, Window};
use exla_kernels::{Block, Error, Input, Strided, View, check_values, prepare_copy};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::{Tensor, apply, apply_as, indices, number};

/// Dimensions, and an order of their axes.
fn shuffled() -> impl Strategy<Value = (Vec<usize>, Vec<usize>)> {
    vec(select(vec![1usize, 2, 3, 4, 6, 17]), 1..5).prop_flat_map(|dims| {
        (Just(dims.clone()), Just((0..dims.len()).collect::<Vec<_>>()).prop_shuffle())
    })
}

proptest! {
    #[test]
    fn a_copy_and_a_reshape_of_any_view_keep_its_elements_in_order((dims, order) in shuffled(), reversed: bool, element in select(vec![S8, BF16, F32, F64])) {
        let x = Tensor::new(element, &dims, |i| (i % 127) as f64);
        let view = View::dense(&dims).permuted(&order).reversed(&[0][..usize::from(reversed)]);
        let places: Vec<_> = (0..x.ty.count()).map(|i| view.place(i)).collect();
        let mut copy = Tensor { ty: x.ty.clone(), data: Block::new(x.data.len()).unwrap() };
        prepare_copy(&Strided { element, view: view.clone() }).run(&[&x.data], &mut [&mut copy.data]).unwrap();
        prop_assert_eq!(copy.values(), places.iter().map(|place| (place % 127) as f64).collect::<Vec<_>>());

        let split: Dims = view.dims().iter().flat_map(|&dim| if dim % 2 == 0 { [2, dim / 2] } else { [dim, 1] }).collect();
        for reshaped in [Some(view.reshaped(&split).unwrap()), view.reshaped(&dims)].into_iter().flatten() {
            prop_assert_eq!(&(0..places.len()).map(|i| reshaped.place(i)).collect::<Vec<_>>(), &places);
        }
    }

    #[test]
    fn operands_broadcast_at_any_size(dims in vec(select(vec![1usize, 3, 40, 300]), 3), kept in any::<[[bool; 3]; 2]>()) {
        prop_assume!(dims.iter().product::<usize>() < 500_000);
        let shapes = kept.map(|kept| dims.iter().zip(kept).map(|(&dim, kept)| if kept { dim } else { 1 }).collect::<Vec<_>>());
        let (a, b) = (Tensor::small(F32, &shapes[0], 1), Tensor::small(S8, &shapes[1], 2));
        let (result, values) = (apply(&Op::Binary(Binary::Subtract), &[&a, &b]), [a.values(), b.values()]);
        let expected = (0..result.ty.count()).map(|at| {
            let at = indices(result.ty.dims(), at);
            let [x, y] = [0, 1].map(|i| values[i][number(&shapes[i], &[0, 1, 2].map(|axis| at[axis] % shapes[i][axis]))]);
            x - y
        });
        prop_assert!(result.values().into_iter().eq(expected));
    }

    #[test]
    fn any_axes_reduce_at_any_size(
        dims in vec(select(vec![1usize, 3, 40, 70]), 3), reduced in any::<[bool; 3]>(),
        reducer in select(vec![Reducer::Sum, Reducer::Max, Reducer::All, Reducer::Any]),
        element in select(vec![F32, BF16, S8, U8]),
    ) {
        let x = Tensor::new(element, &dims, |i| if i % 1009 == 5 { 0.0 } else { (i % 7 + 1) as f64 });
        let axes = (0..3).filter(|&axis| reduced[axis]).collect();
        let wide = matches!(reducer, Reducer::Sum).then_some(F32);
        let result = apply_as(&Op::Reduce { reducer, axes, keep_axes: true }, &[&x], wide);
        let mut expected = vec![if reducer == Reducer::All { 1.0 } else { 0.0 }; result.ty.count()];
        for (at, value) in x.values().into_iter().enumerate() {
            let at = indices(&dims, at);
            let total = &mut expected[number(result.ty.dims(), &[0, 1, 2].map(|axis| if reduced[axis] { 0 } else { at[axis] }))];
            *total = match reducer {
                Reducer::Sum => *total + value,
                Reducer::Max => value.max(*total),
                Reducer::All => value.min(*total),
                _ => value.min(1.0).max(*total),
            };
        }
        prop_assert!(result.values() == expected);
    }

    #[test]
    fn padding_sets_every_element_of_its_result(
        axes in vec((select(vec![1usize, 3, 20, 70]), -1..3i64, 1..3i64, select(vec![0usize, 0, 1])), 1..4),
    ) {
        let dims: Vec<_> = axes.iter().map(|axis| axis.0).collect();
        let padding: Vec<_> = axes.iter().map(|&(_, low, high, interior)| Padding { low, high, interior }).collect();
        let (x, value) = (Tensor::small(F32, &dims, 0), Tensor::new(F32, &[], |_| 9.0));
        let (result, values) = (apply(&Op::Pad { padding: padding.clone() }, &[&x, &value]), x.values());
        let expected = (0..result.ty.count()).map(|at| {
            let source = |((at, pad), &dim): ((usize, &Padding), &usize)| {
                let (at, step) = (usize::try_from(at as i64 - pad.low).ok()?, pad.interior + 1);
                (at % step == 0 && at / step < dim).then_some(at / step)
            };
            let from: Option<Vec<_>> = indices(result.ty.dims(), at).into_iter().zip(&padding).zip(&dims).map(source).collect();
            from.map_or(9.0, |from| values[number(&dims, &from)])
        });
        prop_assert!(result.values().into_iter().eq(expected));
    }

    #[test]
    fn a_stack_on_the_last_axis_takes_from_each_in_turn(
        count in 1..6usize, length in select(vec![1usize, 37, 70_001]), element in select(vec![S8, BF16, F32, F64]),
    ) {
        let parts: Vec<_> = (0..count).map(|seed| Tensor::small(element, &[length], seed)).collect();
        let values: Vec<_> = parts.iter().map(Tensor::values).collect();
        let result = apply(&Op::Stack { axis: 1 }, &parts.iter().collect::<Vec<_>>());
        prop_assert!(result.values().into_iter().eq((0..count * length).map(|at| values[at % count][at / count])));
    }

    #[test]
    fn a_long_window_sums_what_it_covers(
        width in 32..80usize, taps in [1..5usize, 32..80], strides in [1..3usize, 1..50], low in [-1..2i64, -1..3], dilation in 1..3usize,
    ) {
        let (x, padded) = (Tensor::small(F32, &[2, 9, width], 0), (width as i64 + low[1] + 1) as usize);
        let taps = [taps[0], taps[1].min(padded)];
        let window = Window {
            dims: [1, taps[0], taps[1]][..].into(), strides: [1, strides[0], strides[1]][..].into(),
            padding: vec![(0, 0), (low[0], 1), (low[1], 1)], dilations: [1, dilation, 1][..].into(),
        };
        let (result, values) = (apply(&Op::Window { reducer: Reducer::Sum, window: window.into() }, &[&x]), x.values());
        let expected: Vec<f64> = (0..result.ty.count()).map(|at| {
            let at = indices(result.ty.dims(), at);
            (0..taps[0] * taps[1]).filter_map(|tap| {
                let row = usize::try_from((at[1] * strides[0] + tap / taps[1] * dilation) as i64 - low[0]).ok()?;
                let column = usize::try_from((at[2] * strides[1] + tap % taps[1]) as i64 - low[1]).ok()?;
                (row < 9 && column < width).then(|| values[(at[0] * 9 + row) * width + column])
            }).sum()
        }).collect();
        prop_assert_eq!(result.values(), expected);
    }

    #[test]
    fn a_window_sums_what_it_covers(size in 5..30usize, taps in 1..4usize, stride in 1..4usize, dilation in 1..3usize, low in -1..3i64, high in 1..3i64) {
        let x = Tensor::small(F32, &[2, size, 3], 0);
        let along = |step| Dims::from_slice(&[1, step, 1]);
        let window = Window { dims: along(taps), strides: along(stride), padding: vec![(0, 0), (low, high), (0, 0)], dilations: along(dilation) };
        let (result, values) = (apply(&Op::Window { reducer: Reducer::Sum, window: window.into() }, &[&x]), x.values());
        let expected = (0..result.ty.count()).map(|at| {
            let at = indices(result.ty.dims(), at);
            let places = (0..taps).filter_map(|tap| usize::try_from((at[1] * stride + tap * dilation) as i64 - low).ok());
            places.filter(|&place| place < size).map(|place| values[number(x.ty.dims(), &[at[0], place, at[2]])]).sum::<f64>()
        });
        prop_assert!(result.values().into_iter().eq(expected));
    }
}

#[test]
fn each_index_is_held_to_its_own_axis_wherever_it_stands() {
    let (dims, count) = ([7, 3, 5], 100_000);
    let (x, op) = (Tensor::small(F32, &dims, 0), Op::Gather { axes: (0..3).collect() });
    let check = |outside: Option<usize>| {
        let index = |i| (dims[i % 3] - usize::from(outside != Some(i))) as f64;
        let indices = Tensor::new(S32, &[count, 3], index);
        check_values(&op, &[&x, &indices].map(|x| Input { ty: &x.ty, bytes: &x.data }))
    };
    assert!(check(None).is_ok());
    for place in [0, 1, 254, 255, 256, 150_001, 3 * count - 1] {
        let found = check(Some(place));
        assert!(matches!(found, Err(Error::IndexOutOfBounds { axis, .. }) if axis == place % 3));
    }
}

#[test]
fn a_large_scatter_makes_its_updates_in_order() {
    // The parts of two threads meet inside a row.
    let ([rows, length], count) = ([7, 301], 1000);
    let (x, updates) =
        (Tensor::small(F32, &[rows, length], 0), Tensor::small(F32, &[count, length], 1));
    let indices = Tensor::new(S32, &[count, 1], |i| (i * i % 11 % rows) as f64);
    for add in [false, true] {
        let mut expected = x.values();
        for (row, update) in indices.values().into_iter().zip(updates.values().chunks(length)) {
            let pairs = expected[row as usize * length..].iter_mut().zip(update);
            pairs.for_each(|(old, new)| *old = if add { *old + new } else { *new });
        }
        let op = Op::Scatter { axes: [0][..].into(), add };
        assert!(apply(&op, &[&x, &indices, &updates]).values() == expected);
    }
}

#[test]
fn flat_tall_and_ragged_matrices_are_transposed() {
    let sides = [[9, 5003], [5003, 9], [7, 300], [65, 1025], [71, 72], [200, 2100]];
    for (element, [rows, columns]) in
        [S8, BF16, F32, F64].into_iter().flat_map(|e| sides.map(|s| (e, s)))
    {
        let x = Tensor::new(element, &[rows, columns], |i| (i % 127) as f64);
        let expected = (0..rows * columns).map(|i| ((i % rows * columns + i / rows) % 127) as f64);
        let turned = apply(&Op::Transpose { axes: [1, 0][..].into() }, &[&x]).values();
        assert!(turned.into_iter().eq(expected), "{rows} by {columns} of {element}");
    }
}

#[test]
fn runs_of_every_length_are_copied_to_any_address() {
    for length in (60..200).chain([2047, 2048]) {
        let x = Tensor::new(U8, &[3, 5, length], |i| (i % 251) as f64);
        let (values, rows) = (x.values(), Tensor::new(S32, &[4], |i| [2.0, 0.0, 2.0, 1.0][i]));
        let run = |i: usize, j: usize| &values[(5 * i + j) * length..][..length];
        let swapped: Vec<_> = (0..15).map(|at| run(at % 3, at / 3)).collect();
        assert!(
            apply(&Op::Transpose { axes: [1, 0, 2][..].into() }, &[&x]).values()
                == swapped.concat()
        );
        let taken: Vec<_> = (0..12).map(|at| run(at / 4, [2, 0, 2, 1][at % 4])).collect();
        assert!(apply(&Op::Take { axis: 1 }, &[&x, &rows]).values() == taken.concat());
    }
}

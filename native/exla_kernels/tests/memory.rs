//! The kernels that have unsafe code under them, for `make valgrind`. Elixir tests their meaning.

use bytemuck::{cast_slice, cast_slice_mut};
use exla_graph::{Dot, ElementType, Op, Reducer, TensorType, Unary, infer};
use exla_kernels::{
    ALIGNMENT, Block, Input, Output, check_room, release_cached_blocks, run, with_helpers,
};

fn apply(op: &Op, dims: [usize; 2], operands: usize, element: impl Fn(usize) -> f32) -> Vec<f32> {
    let ty = TensorType::new(ElementType::F32, dims).unwrap();
    let mut data = Block::new(ty.byte_size()).unwrap();
    cast_slice_mut(&mut data).iter_mut().enumerate().for_each(|(index, x)| *x = element(index));
    let result = infer(op, &vec![&ty; operands], None).unwrap().remove(0);
    let mut block = Block::new(result.byte_size()).unwrap();
    run(
        op,
        &vec![Input { ty: &ty, bytes: &data }; operands],
        &mut [Output { ty: &result, bytes: &mut block }],
    )
    .unwrap();
    cast_slice(&block).to_vec()
}

#[test]
fn blocks_of_every_kind_are_aligned_and_apart_also_when_reused() {
    for round in 0..3 {
        let sizes = [0, 1, 4095, 4096, 4097, 131_071, 131_072, 2_097_151, 2_097_153];
        let mut blocks = sizes.map(|size| Block::new(size).unwrap());
        blocks.iter_mut().zip(1..).for_each(|(block, mark)| block.fill(mark));
        for ((block, mark), size) in blocks.iter().zip(1..).zip(sizes) {
            assert!(block.as_ptr().addr().is_multiple_of(ALIGNMENT));
            assert!(block.len() == size && block.iter().all(|&byte| byte == mark));
        }
        if round == 1 {
            release_cached_blocks();
        }
    }
}

#[test]
fn a_size_beyond_the_machine_is_an_error() {
    for size in [1 << 60, usize::MAX] {
        assert!(Block::new(size).is_err() && check_room(size).is_err());
    }
}

#[test]
fn vector_code_stays_within_rows_of_any_length() {
    for dims @ [rows, columns] in [[1, 1], [7, 9], [8, 8], [17, 33], [513, 515]] {
        let turned =
            apply(&Op::Transpose { axes: [1, 0][..].into() }, dims, 1, |index| index as f32);
        assert!(
            turned
                .iter()
                .enumerate()
                .all(|(index, &x)| x as usize == index % rows * columns + index / rows)
        );
        assert_eq!(apply(&Op::Unary(Unary::Exp), dims, 1, |_| 0.0), vec![1.0; rows * columns]);
        let sum = Op::Reduce { reducer: Reducer::Sum, axes: [1][..].into(), keep_axes: false };
        assert_eq!(apply(&sum, dims, 1, |_| 1.0), vec![columns as f32; rows]);
    }
}

#[test]
fn a_helper_may_start_at_once_or_after_the_kernel_has_returned() {
    let (contract, batch) = (|| [1][..].into(), Default::default);
    let dot = Dot {
        left_contract: contract(),
        right_contract: contract(),
        left_batch: batch(),
        right_batch: batch(),
    };
    let op = Op::Dot(dot.into());
    let multiply = || assert_eq!(apply(&op, [250, 211], 2, |_| 2.0), vec![844.0; 250 * 250]);

    multiply();
    with_helpers(&|task| drop(std::thread::spawn(task)), multiply);
    let late = std::cell::RefCell::new(Vec::new());
    with_helpers(&|task| late.borrow_mut().push(task), multiply);
    late.take().into_iter().for_each(|task| task());
}

use exla_graph::ElementType;
use exla_kernels::Block;
use exla_kernels::collective::{Terms, Writing, copy, replace, sum_in_place};

const WRITINGS: [Writing; 2] = [Writing::Cached, Writing::Uncached];
/// On both sides of a vector, and of the shortest copy that bypasses the cache.
const LENGTHS: [usize; 8] = [0, 1, 15, 64, 65, 1023, 1024, 5003];

fn bytes(length: usize, step: usize) -> Vec<u8> {
    (0..length).map(|i| (i * step % 251) as u8).collect()
}

/// A target with a margin after it, which must stay as it is.
fn target(length: usize) -> Block {
    let mut block = Block::new(length + 128).unwrap();
    block.fill(255);
    block
}

#[test]
fn a_copy_writes_its_target_and_nothing_else_wherever_that_starts() {
    for (writing, length) in WRITINGS.into_iter().flat_map(|w| LENGTHS.map(|l| (w, l))) {
        for start in [0, 1, 32, 63] {
            let (source, mut block) = (bytes(length, 7), target(length));
            copy(&source, &mut block[start..][..length], writing);
            assert_eq!(*block, [vec![255; start], source, vec![255; 128 - start]].concat());
        }
    }
}

#[test]
fn replacing_gives_the_old_bytes_and_leaves_the_new() {
    for (writing, length) in WRITINGS.into_iter().flat_map(|w| LENGTHS.map(|l| (w, l))) {
        let (mut shared, next, mut result) = (bytes(length, 7), bytes(length, 11), target(length));
        replace(&mut shared, &next, &mut result[..length], writing);
        assert_eq!(*result, [bytes(length, 7), vec![255; 128]].concat());
        assert_eq!(shared, next);
    }
}

/// The total, or `None` if the type has no loop. It checks that the others' terms became the total.
fn sum(
    element: ElementType,
    mut all: Vec<Vec<u8>>,
    rank: usize,
    mean: bool,
    writing: Writing,
) -> Option<Vec<u8>> {
    let own = all.remove(rank);
    let mut result = target(own.len());
    let (total, margin) = result.split_at_mut(own.len());
    let others = &mut all.iter_mut().map(Vec::as_mut_slice).collect::<Vec<_>>();
    let terms = &mut Terms { rank, own: &own, others };
    sum_in_place(element, terms, mean, total, writing).then(|| {
        assert!(margin == [255; 128] && all.iter().all(|other| other == total));
        total.to_vec()
    })
}

macro_rules! check_sums {
    ($float:ty, $element:expr, $count:expr) => {
        for (ranks, mean) in [(1, true), (2, false), (3, true), (7, false), (7, true)] {
            // The sizes differ by much, so another order would round differently.
            let term = |rank: usize, i: usize| {
                ((i * 31 + rank) as $float).sin() * (10.0 as $float).powi((rank * 3 % 5) as i32)
            };
            let expected: Vec<_> = (0..$count)
                .map(|i| (1..ranks).fold(term(0, i), |total, rank| total + term(rank, i)))
                .map(|total| if mean { total / ranks as $float } else { total })
                .flat_map(<$float>::to_ne_bytes)
                .collect();
            let of = |rank| (0..$count).flat_map(|i| term(rank, i).to_ne_bytes()).collect();
            for (rank, writing) in (0..ranks).flat_map(|rank| WRITINGS.map(|w| (rank, w))) {
                let total = sum($element, (0..ranks).map(of).collect(), rank, mean, writing);
                assert_eq!(total.as_ref(), Some(&expected), "{ranks} ranks, {} values", $count);
            }
        }
    };
}

#[test]
fn floats_are_summed_in_one_pass_in_the_order_of_the_ranks() {
    for count in LENGTHS {
        check_sums!(f32, ElementType::F32, count);
        check_sums!(f64, ElementType::F64, count);
        check_sums!(f32, ElementType::C64, 2 * count);
    }
}

#[test]
fn a_type_with_no_such_loop_is_declined() {
    assert_eq!(sum(ElementType::S32, vec![vec![1; 256]; 2], 0, false, Writing::Cached), None);
}

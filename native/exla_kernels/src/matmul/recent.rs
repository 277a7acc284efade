//! The matmuls that a thread has lately prepared for dense factors. Preparing a small one takes longer
//! than running it, and eager code repeats its shapes.

use std::cell::RefCell;
use std::rc::Rc;

use exla_graph::{Dot, TensorType};

use super::contraction::Contraction;
use super::kernel::Matmul;
use crate::context::threads::thread_count;
use crate::view::View;

const KEPT: usize = 8;

struct Prepared {
    dot: Dot,
    types: [TensorType; 3],
    threads: usize,
    matmul: Rc<Matmul>,
}

thread_local!(static RECENT: RefCell<Vec<Prepared>> = const { RefCell::new(Vec::new()) });

/// `types` are those of the two factors and of the result.
pub fn of_dense(dot: &Dot, types: [&TensorType; 3]) -> Rc<Matmul> {
    let threads = thread_count();
    let is_it =
        |x: &&Prepared| x.types.each_ref() == types && x.dot == *dot && x.threads == threads;
    RECENT.with_borrow_mut(|recent| {
        if let Some(found) = recent.iter().rev().find(is_it) {
            return found.matmul.clone();
        }
        let [left, right] = [0, 1].map(|i| View::dense(types[i].dims()));
        let (shape, elements) =
            (Contraction::of_dot(dot, &left, &right), types.map(TensorType::element));
        let matmul = Rc::new(Matmul::new(shape, [elements[0], elements[1]], elements[2]));
        recent.drain(..recent.len().saturating_sub(KEPT - 1));
        recent.push(Prepared {
            dot: dot.clone(),
            types: types.map(Clone::clone),
            threads,
            matmul: matmul.clone(),
        });
        matmul
    })
}

#[test]
fn a_matmul_is_prepared_again_only_if_it_differs_or_is_old() {
    use exla_graph::Dims;
    use exla_graph::ElementType::F32;
    let prepared = |side: usize, axis: usize| {
        let (ty, none) = (TensorType::new(F32, [side, side]).unwrap(), Dims::new());
        let [left_contract, right_contract] = [1, axis].map(|axis| Dims::from_elem(axis, 1));
        let dot =
            Dot { left_contract, right_contract, left_batch: none.clone(), right_batch: none };
        of_dense(&dot, [&ty; 3])
    };
    let first = prepared(4, 0);
    assert!(!Rc::ptr_eq(&first, &prepared(4, 1)) && !Rc::ptr_eq(&first, &prepared(5, 0)));
    assert!(Rc::ptr_eq(&first, &prepared(4, 0)));
    (6..6 + KEPT).for_each(|side| drop(prepared(side, 0)));
    assert!(!Rc::ptr_eq(&first, &prepared(4, 0)));
}

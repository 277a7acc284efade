//! The graph that a program keeps. Once there is a plan, only a dump or another variant needs it.

use std::sync::Arc;

use exla_graph::{Module, Node};
use parking_lot::Mutex;

/// The nodes from which a graph takes megabytes.
const LARGE_FROM: usize = 2000;
/// Roughly the bytes of a node, with its operands and types.
pub const NODE_BYTES: usize = 512;

pub struct KeptGraph {
    state: Mutex<State>,
    pub nodes: usize,
    pub constant_bytes: usize,
    /// The constants' bytes or elements, whichever are more. Text has two digits for each.
    pub printed_constants: usize,
}

#[derive(Clone)]
enum State {
    Whole(Arc<Module>),
    Serialized(Arc<[u8]>),
}

impl KeptGraph {
    pub fn new(module: Module) -> Self {
        let (mut constant_bytes, mut printed_constants) = (0, 0);
        for entry in module.graph.entries() {
            if let Node::Constant(ty, bytes) = &entry.node {
                constant_bytes += bytes.len();
                if bytes.len() == ty.byte_size() {
                    printed_constants += bytes.len().max(ty.count());
                }
            }
        }
        let nodes = module.graph.entries().len();
        Self { state: State::Whole(module.into()).into(), nodes, constant_bytes, printed_constants }
    }

    pub fn get(&self) -> Arc<Module> {
        let state = self.state.lock().clone();
        match state {
            State::Whole(module) => module,
            State::Serialized(bytes) => Module::from_bytes(&bytes).expect("we wrote it").into(),
        }
    }

    pub fn is_large(&self) -> bool {
        self.nodes >= LARGE_FROM
    }

    /// Keeps a large graph serialized from now on, unless that would mostly copy its constants.
    pub fn shrink(&self) {
        let mut state = self.state.lock();
        if let State::Whole(module) = &*state
            && self.is_large()
            && self.constant_bytes <= NODE_BYTES * self.nodes
        {
            *state = State::Serialized(module.to_bytes().into());
        }
    }
}

#[test]
fn a_large_graph_is_kept_serialized_and_comes_back_the_same() {
    use exla_graph::{ElementType::F32, Op, TensorType, Unary};
    let negations = |count: usize| {
        let negate = Node::Op(Op::Unary(Unary::Negate), None);
        let mut module = Module::of_node(negate.clone(), &[TensorType::scalar(F32)]).unwrap();
        for _ in 1..count {
            let operands = module.main.results.clone();
            module.main.results = module.graph.push(negate.clone(), operands).unwrap().collect();
        }
        module
    };
    for (count, is_shrunk) in [(10, false), (LARGE_FROM, true)] {
        let kept = KeptGraph::new(negations(count));
        kept.shrink();
        assert_eq!(matches!(*kept.state.lock(), State::Serialized(_)), is_shrunk);
        assert_eq!(kept.get().to_bytes(), negations(count).to_bytes());
    }
}

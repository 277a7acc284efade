//! A small program as a plain list of ops, which is quicker to run one by one than to hand to XLA.

use crate::scopes::{self, MAIN};
use crate::{Graph, Node, Op, Region, TensorType, ValueId};

/// What XLA takes to start a program, and for each argument, in ops that could be run instead.
const STARTING: usize = 32;
const EACH_ARGUMENT: usize = 2;

/// Values are numbered from the parameters on, and each step defines the next one.
pub struct Steps {
    pub steps: Vec<(Step, TensorType)>,
    pub results: Vec<usize>,
}

pub enum Step {
    /// Row-major data, or a single element that fills the tensor.
    Constant(Vec<u8>),
    Op(Op, Vec<usize>),
}

impl Steps {
    /// Gives nothing for a program with many ops, with control flow, or with packed or empty tensors.
    pub fn of(graph: &Graph, main: &Region) -> Option<Self> {
        let scopes = scopes::assign(graph, main).ok()?;
        let entries = &scopes.all[MAIN].entries;
        if entries.len() > STARTING + EACH_ARGUMENT * main.parameters.len() {
            return None;
        }
        let mut builder = Builder {
            graph,
            numbers: vec![None; graph.types.len()],
            steps: Vec::new(),
            first: main.parameters.len(),
        };
        main.parameters
            .iter()
            .enumerate()
            .for_each(|(number, &id)| builder.numbers[id] = Some(number));
        entries.iter().try_for_each(|&index| {
            builder.number(graph.entries[index].values.clone().next()?).map(drop)
        })?;
        let results = main.results.iter().map(|&id| builder.number(id)).collect::<Option<_>>()?;
        Some(Self { steps: builder.steps, results })
    }
}

struct Builder<'a> {
    graph: &'a Graph,
    numbers: Vec<Option<usize>>,
    steps: Vec<(Step, TensorType)>,
    /// The number of the first step's value.
    first: usize,
}

impl Builder<'_> {
    /// Entries come in order, so this recurses only to a scalar constant, which is in no scope.
    fn number(&mut self, id: ValueId) -> Option<usize> {
        let (entry, ty) = (&self.graph.entries[self.graph.definitions[id]], &self.graph.types[id]);
        if ty.element().is_packed() || ty.count() == 0 {
            return None;
        }
        if self.numbers[id].is_none() {
            let step = match &entry.node {
                Node::Constant(_, bytes) => Step::Constant(bytes.clone()),
                Node::Op(op, _) if entry.values.len() == 1 && !matches!(op, Op::Linalg(_)) => {
                    Step::Op(
                        op.clone(),
                        entry.operands.iter().map(|&id| self.number(id)).collect::<Option<_>>()?,
                    )
                }
                _ => return None,
            };
            self.numbers[id] = Some(self.first + self.steps.len());
            self.steps.push((step, ty.clone()));
        }
        self.numbers[id]
    }
}

//! Walks a graph's scopes, and lowers branches, loops and effects.

use super::writer::{Value, Writer};
use crate::ElementType::{Pred, S32, U64};
use crate::graph::Entry;
use crate::passes::counting::counter;
use crate::scopes::{Scopes, is_inlined};
use crate::{
    Attribute, CHECKED_ATTRIBUTE, Domain, EFFECT_TARGET, Graph, IndexChecks, KERNEL_TARGET,
    KernelCall, Node, Op, QUEUED_ATTRIBUTE, Region, Target, TensorType, ValueId,
};

pub struct Walker<'a> {
    pub writer: Writer,
    pub(super) graph: &'a Graph,
    pub(super) scopes: &'a Scopes,
    pub(super) checks: &'a IndexChecks,
    pub(super) values: Vec<Option<Value>>,
    /// The run's id, as the latest ordered call returned it. Passing it on keeps them in order.
    pub token: Option<Value>,
    /// The first index so far that was out of range, if the program checks them.
    pub fault: Option<Value>,
}

/// Which of the token and the fault a loop or a branch passes along.
#[derive(Clone, Copy)]
pub(super) struct Threads {
    token: bool,
    fault: bool,
}

impl<'a> Walker<'a> {
    pub fn new(
        writer: Writer,
        graph: &'a Graph,
        scopes: &'a Scopes,
        checks: &'a IndexChecks,
    ) -> Self {
        let values = vec![None; graph.types.len()];
        Self { writer, graph, scopes, checks, values, token: None, fault: None }
    }

    /// Emits the body of a region, and returns its results.
    pub fn body(&mut self, scope: usize, region: &Region, arguments: &[Value]) -> Vec<Value> {
        for (&id, argument) in region.parameters.iter().zip(arguments) {
            self.values[id] = Some(argument.clone());
        }
        self.checks
            .hoisted_from(scope, self.scopes)
            .into_iter()
            .for_each(|index| self.check(index));
        for &index in &self.scopes.all[scope].entries {
            if self.checks.home(index) == Some(scope) {
                self.check(index);
            }
            let entry = &self.graph.entries[index];
            let results = self.entry(entry, self.scopes.first_child[index]);
            entry.values.clone().zip(results).for_each(|(id, value)| self.values[id] = Some(value));
        }
        self.fetch(&region.results)
    }

    pub(super) fn fetch(&mut self, ids: &[ValueId]) -> Vec<Value> {
        let each =
            ids.iter().map(|&id| match &self.graph.entries[self.graph.definitions[id]].node {
                node @ Node::Constant(ty, bytes) if is_inlined(node) => {
                    self.writer.constant(ty, bytes)
                }
                _ => {
                    self.values[id].clone().expect("a value is placed where all of its uses see it")
                }
            });
        each.collect()
    }

    pub(super) fn entry(&mut self, entry: &Entry, child: usize) -> Vec<Value> {
        let mut operands = self.fetch(&entry.operands);
        let types = &self.graph.types[entry.values.clone()];
        if let Node::Op(Op::PutSlice, _) = entry.node
            && let Node::Barrier = self.graph.definition(entry.operands[1]).node
        {
            operands[1] = self.writer.materialize(&operands[1]);
        }
        match &entry.node {
            Node::Parameter(_) => unreachable!("parameters are bound by their regions"),
            Node::Constant(ty, bytes) => vec![self.writer.constant(ty, bytes)],
            Node::Op(op, _) => self.writer.lower_op(op, &operands, types),
            Node::Barrier => {
                let x = &operands[0];
                vec![self.writer.rearrange("optimization_barrier", &[x], "", &x.dims)]
            }
            Node::Kernel(call) => {
                let attributes =
                    [(KernelCall::ATTRIBUTE.into(), Attribute::String(call.to_bytes()))];
                let results: Vec<_> = types.iter().map(|ty| self.writer.fresh_for(ty)).collect();
                self.writer.custom_call(KERNEL_TARGET, &attributes, false, &operands, &results);
                results
            }
            Node::If(regions) => {
                // XLA compiles a row of `if`s in time that grows faster than their number, but not `case`s.
                let holds = self.writer.convert(&operands[0], Pred);
                let fails = self.writer.map("not", &[&holds]);
                let index = self.writer.convert(&fails, S32);
                self.branch(&index, regions, child, types)
            }
            Node::Switch(regions) => self.branch(&operands[0], regions, child, types),
            Node::While(regions) => self.repeat(entry, operands, regions, child),
            Node::Fold { axes, reducer, .. } => {
                vec![self.fold(&operands, axes, reducer, child, &types[0])]
            }
            Node::WindowFold { window, reducer } => {
                vec![self.window_fold(&operands, window, reducer, child, &types[0])]
            }
            Node::CustomCall(call) => {
                self.call(&call.target, &call.attributes, None, &operands, types)
            }
            Node::Effect(effect, _) => {
                let mut attributes = effect.attributes();
                if let Some(fault) = &self.fault {
                    attributes.push((CHECKED_ATTRIBUTE.into(), Attribute::String(b"true".into())));
                    operands.insert(0, fault.clone());
                }
                if self.writer.queue_effects {
                    attributes.push((QUEUED_ATTRIBUTE.into(), Attribute::String(b"true".into())));
                }
                self.call(EFFECT_TARGET, &attributes, self.token.clone(), &operands, types)
            }
        }
    }

    /// A call that is given the token passes it on.
    fn call(
        &mut self,
        target: &str,
        attributes: &[(String, Attribute)],
        token: Option<Value>,
        operands: &[Value],
        types: &[TensorType],
    ) -> Vec<Value> {
        let (w, ordered) = (&mut self.writer, token.is_some());
        let operands: Vec<_> =
            token.into_iter().chain(operands.iter().map(|x| w.pack(x))).collect();
        let mut results = Vec::from_iter(ordered.then(|| w.fresh(U64, &[])));
        results.extend(types.iter().map(|ty| w.fresh(ty.element(), ty.dims())));
        w.custom_call(target, attributes, ordered, &operands, &results);
        if ordered {
            self.token = Some(results.remove(0));
        }
        results.iter().map(|x| w.unpack(x)).collect()
    }

    /// What `count` scopes, from `child` on, must pass along.
    pub(super) fn threads(&self, child: usize, count: usize) -> Threads {
        let token = self.scopes.all[child..child + count].iter().any(|scope| scope.ordered);
        Threads { token, fault: self.checks.are_in(child, count) }
    }

    /// The values, and then those that are passed along.
    pub(super) fn with_threaded(&self, mut values: Vec<Value>, threads: Threads) -> Vec<Value> {
        values.extend(self.token.clone().filter(|_| threads.token));
        values.extend(self.fault.clone().filter(|_| threads.fault));
        values
    }

    /// Undoes [`Self::with_threaded`], and goes on with what was passed along.
    pub(super) fn take_threaded(&mut self, mut values: Vec<Value>, threads: Threads) -> Vec<Value> {
        if threads.fault {
            self.fault = values.pop();
        }
        if threads.token {
            self.token = values.pop();
        }
        values
    }

    /// Checks the indices of the op at this position.
    fn check(&mut self, position: usize) {
        let (graph, fault) = (self.graph, self.fault.take().expect("the program checks indices"));
        let entry = &graph.entries[position];
        let domain = Domain::of_entry(graph, entry).expect("it is checked");
        let indices = self.fetch(&entry.operands[1..2]);
        self.fault = Some(self.writer.check_indices(fault, &indices[0], &domain));
    }

    fn branch(
        &mut self,
        choice: &Value,
        regions: &[Region],
        child: usize,
        types: &[TensorType],
    ) -> Vec<Value> {
        let threads = self.threads(child, regions.len());
        let before = self.with_threaded(Vec::new(), threads);
        let mut results: Vec<_> = types.iter().map(|ty| self.writer.fresh_for(ty)).collect();
        results.extend(before.iter().map(|x| self.writer.fresh_like(x)));
        self.writer.open("case", &[choice], &results);
        for (index, region) in regions.iter().enumerate() {
            self.writer.open_region(index, &[]);
            self.take_threaded(before.clone(), threads);
            let values = self.body(child + index, region, &[]);
            let values = self.with_threaded(values, threads);
            self.writer.close_region(&values, index + 1 == regions.len());
        }
        self.writer.close("", &[choice], &results);
        self.take_threaded(results, threads)
    }

    /// A `while`. `test` gives a truth value, and `next` the next state.
    pub(super) fn emit_loop(
        &mut self,
        initial: Vec<Value>,
        threads: Threads,
        test: impl FnOnce(&mut Self, &[Value]) -> Value,
        next: impl FnOnce(&mut Self, &[Value]) -> Vec<Value>,
    ) -> Vec<Value> {
        let initial = self.with_threaded(initial, threads);
        let [results, tested, state] =
            [(); 3].map(|()| initial.iter().map(|x| self.writer.fresh_like(x)).collect::<Vec<_>>());
        let operands: Vec<_> = initial.iter().collect();
        self.writer.open("while", &operands, &results);

        self.writer.open_region(0, &tested);
        let tested = self.take_threaded(tested, threads);
        let goes_on = test(self, &tested);
        self.writer.close_region(&[goes_on], false);

        self.writer.open_region(1, &state);
        let state = self.take_threaded(state, threads);
        let state = next(self, &state);
        let state = self.with_threaded(state, threads);
        self.writer.close_region(&state, true);
        self.writer.close("", &operands, &results);
        self.take_threaded(results, threads)
    }

    fn repeat(
        &mut self,
        entry: &Entry,
        mut initial: Vec<Value>,
        [condition, body]: &[Region; 2],
        child: usize,
    ) -> Vec<Value> {
        for (value, id) in initial.iter_mut().zip(entry.values.clone()) {
            value.declared = self.graph.ty(id).element();
        }
        let (threads, count) = (self.threads(child, 2), initial.len());
        let test = |this: &mut Self, state: &[Value]| {
            let verdict = this.body(child, condition, state);
            this.loop_test(condition.results[0], &verdict[0])
        };
        // Nothing can be passed out of a condition. So one that has checks is evaluated before the
        // loop and at the end of its body, and its verdict joins the state.
        let is_rotated = self.checks.are_in(child, 1);
        let with_verdict = |this: &mut Self, mut state: Vec<Value>| {
            state.extend(is_rotated.then(|| test(this, &state)));
            state
        };
        // With clamped indices, a loop might never end.
        let ends_at_fault = threads.fault && counter(self.graph, entry).is_none();
        let initial = with_verdict(self, initial);
        let mut results = self.emit_loop(
            initial,
            threads,
            |this, state| {
                let goes_on = if is_rotated { state[count].clone() } else { test(this, state) };
                let Some(fault) = this.fault.clone().filter(|_| ends_at_fault) else {
                    return goes_on;
                };
                let is_sound = this.writer.has_no_fault(&fault);
                this.writer.map("and", &[&goes_on, &is_sound])
            },
            |this, state| {
                let state = this.body(child + 1, body, state);
                with_verdict(this, state)
            },
        );
        results.truncate(count);
        results
    }

    /// A condition as a truth value. XLA finds a loop's count only in a bare comparison, and a GPU's
    /// host need not wait for the rounds of a loop whose count is known.
    fn loop_test(&mut self, id: ValueId, value: &Value) -> Value {
        match self.graph.op_of(id) {
            Some((&Op::Compare(op), sides)) if self.writer.target == Target::Cuda => {
                let sides = self.fetch(sides);
                self.writer.comparison(op, &sides[0], &sides[1], self.graph.ty(id))
            }
            _ => self.writer.convert(value, Pred),
        }
    }
}

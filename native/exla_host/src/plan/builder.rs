//! The state of a plan while it is being built: its steps so far, and where each value is.

use std::collections::HashMap;

use exla_graph::ElementType::{BF16, F16, F32, S8};
use exla_graph::rewrite::Log;
use exla_graph::{Dims, ElementType, Graph, IndexChecks, Node, Op, TensorType, ValueId};
use exla_kernels::{Block, Kernel, Result, Strided, View};
use smallvec::SmallVec;

use super::attention::{Origin, Origins};
use super::steps::{Action, ExternalCall, KernelStep, Local, Locals, Step};

/// An op on constants is done while planning, if it has no more work and makes no more bytes.
const FOLDED_WORK: u64 = 1 << 22;
const FOLDED_BYTES: usize = 256 << 10;
/// Fewer zeros are quicker to write than to map.
const UNTOUCHED_FROM: usize = 256 << 10;
/// From this size on, a repeated constant that will be overwritten is made in each run, and not kept.
const REFILLED_FROM: usize = 4 << 10;
/// What starting a step costs, as `exla_graph::work` counts it.
const STEP_WORK: u64 = 512;

/// A value, as a view on the memory in a local.
#[derive(Clone)]
pub struct Location {
    pub local: Local,
    pub strided: Strided,
}

impl Location {
    pub fn whole(local: Local, ty: &TensorType) -> Self {
        Self { local, strided: Strided::dense(ty) }
    }

    pub fn viewed(&self, view: View) -> Self {
        Self { local: self.local, strided: Strided { element: self.strided.element, view } }
    }

    pub fn view(&self) -> &View {
        &self.strided.view
    }

    pub fn ty(&self) -> TensorType {
        TensorType::from_dims(self.strided.element, self.view().dims())
            .expect("a value has such a type")
    }
}

pub struct LocalFacts {
    /// The bytes that it holds, unless it is part of another local's memory.
    pub size: Option<usize>,
    /// The local whose memory it is in, which may be itself.
    pub root: Local,
}

/// A block that is waiting while one inside it is planned.
struct Outer {
    steps: Vec<Step>,
    /// If the inner block repeats, its first parameter. Earlier locals are the same in every round.
    varying_from: Option<Local>,
}

pub struct Builder<'a> {
    pub graph: &'a Graph,
    pub checks: &'a IndexChecks,
    locations: Vec<Option<Location>>,
    /// The earlier locations of the values that have moved, to restore when their block ends.
    moved: Vec<(ValueId, Location)>,
    /// How many uses of each value are still to be planned.
    pub remaining: Vec<u32>,
    /// For each local, the values that are views on a small part of it.
    pub parts: HashMap<Local, Vec<ValueId>>,
    /// For a local that is zeros but for an update, its dense view and where that ends on each axis.
    pub updated_zeros: HashMap<Local, (View, Dims)>,
    pub locals: Vec<LocalFacts>,
    pub constants: HashMap<Local, Block>,
    pub steps: Vec<Step>,
    outer: Vec<Outer>,
    pub calls: Vec<ExternalCall>,
    pub origins: Origins,
    pub work: Option<u64>,
    pub bytes_made: usize,
    /// Whether matmuls may absorb the ops after them, and how many have.
    pub has_epilogues: bool,
    pub epilogues: usize,
    pub log: Log,
}

impl<'a> Builder<'a> {
    pub fn new(graph: &'a Graph, checks: &'a IndexChecks, uses: Vec<u32>, log: &Log) -> Self {
        let (moved, parts, locals, constants, steps, calls, origins) = Default::default();
        let locations = vec![None; graph.value_count()];
        Self {
            graph,
            checks,
            locations,
            moved,
            remaining: uses,
            parts,
            updated_zeros: HashMap::new(),
            locals,
            constants,
            steps,
            outer: Vec::new(),
            calls,
            origins,
            work: Some(0),
            bytes_made: 0,
            has_epilogues: log.allows(super::epilogues::NAME),
            epilogues: 0,
            log: Log::without(log.disabled.clone()),
        }
    }

    pub fn local(&mut self, size: Option<usize>) -> Local {
        self.locals.push(LocalFacts { size, root: self.locals.len() });
        self.locals.len() - 1
    }

    pub fn fresh(&mut self, ty: &TensorType) -> Location {
        Location::whole(self.local(Some(ty.byte_size())), ty)
    }

    pub fn bind(&mut self, id: ValueId, location: Location) {
        let root = self.locals[location.local].root;
        let size = self.graph.ty(id).byte_size();
        if self.locals[root].size.is_some_and(|whole| 2 * size <= whole) {
            self.parts.entry(root).or_default().push(id);
        }
        if let Some(earlier) = self.locations[id].replace(location) {
            self.moved.push((id, earlier));
        }
    }

    /// Constants get their locals when they are first asked for.
    pub fn locate(&mut self, id: ValueId) -> Result<Location> {
        if let (None, Node::Constant(ty, bytes)) =
            (&self.locations[id], &self.graph.definition(id).node)
        {
            let fills = bytes.len() != ty.byte_size();
            let mut block = Block::new(bytes.len())?;
            block.copy_from_slice(bytes);
            let scalar = TensorType::scalar(ty.element());
            let stored = self.fresh(if fills { &scalar } else { ty });
            self.constants.insert(stored.local, block);
            if fills && ty.element().is_packed() {
                let op = Op::Broadcast { dims: ty.dims().into(), axes: Default::default() };
                return Ok(self.op(&op, &[stored], std::slice::from_ref(ty))?.remove(0));
            }
            self.locations[id] = Some(stored.viewed(stored.view().broadcast_to(ty.dims())));
        }
        Ok(self.locations[id].clone().expect("a value is placed where all of its uses see it"))
    }

    /// Plans a block. An inner one repeats if it has parameters. What it copies is not there for the
    /// steps after it.
    pub fn nested<T>(
        &mut self,
        parameters: &[Location],
        body: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<(Vec<Step>, T)> {
        let (is_main, mark) = (self.outer.is_empty(), self.moved.len());
        let varying_from = parameters.iter().map(|x| x.local).min().filter(|_| !is_main);
        self.outer.push(Outer { steps: std::mem::take(&mut self.steps), varying_from });
        let value = body(self)?;
        for (id, earlier) in self.moved.drain(mark..).rev() {
            self.locations[id] = Some(earlier);
        }
        let outer = self.outer.pop().expect("it was pushed above");
        Ok((std::mem::replace(&mut self.steps, outer.steps), value))
    }

    /// Plans `body`, which reads only `input`, before the loops that leave `input` unchanged.
    fn hoisted<T>(&mut self, input: Local, body: impl FnOnce(&mut Self) -> T) -> T {
        let is_constant = self.constants.contains_key(&input);
        let keeps =
            |outer: &Outer| outer.varying_from.is_some_and(|first| is_constant || input < first);
        let level = self.outer.iter().rposition(|outer| !keeps(outer)).map_or(0, |last| last + 1);
        let swap = |builder: &mut Self| {
            if let Some(outer) = builder.outer.get_mut(level) {
                std::mem::swap(&mut outer.steps, &mut builder.steps);
            }
        };
        swap(self);
        let value = body(self);
        swap(self);
        value
    }

    pub fn push(&mut self, action: Action, inputs: Locals, outputs: Locals) {
        self.steps.push(Step { action, inputs, outputs, dying: Locals::new() });
    }

    /// Adds a step, or runs it now if its inputs are constants.
    pub fn kernel(
        &mut self,
        kernel: Box<dyn Kernel>,
        inputs: Locals,
        results: &[TensorType],
        work: u64,
    ) -> Result<Vec<Location>> {
        let outputs: Vec<_> = results.iter().map(|ty| self.fresh(ty)).collect();
        let sizes: SmallVec<[_; 2]> = results.iter().map(TensorType::byte_size).collect();
        let known: Option<Vec<_>> =
            inputs.iter().map(|local| self.constants.get(local).map(|block| &block[..])).collect();
        if let Some(known) =
            known.filter(|_| work <= FOLDED_WORK && sizes.iter().sum::<usize>() <= FOLDED_BYTES)
        {
            let mut blocks =
                sizes.iter().map(|&size| Block::new(size)).collect::<Result<Vec<_>>>()?;
            kernel.run(
                &known,
                &mut blocks.iter_mut().map(|block| &mut block[..]).collect::<Vec<_>>(),
            )?;
            self.constants.extend(outputs.iter().map(|output| output.local).zip(blocks));
            return Ok(outputs);
        }
        self.push_kernel(kernel, inputs, outputs.iter().map(|output| output.local).collect(), work);
        Ok(outputs)
    }

    /// Adds a step whose outputs are whole locals.
    pub fn push_kernel(
        &mut self,
        kernel: Box<dyn Kernel>,
        inputs: Locals,
        outputs: Locals,
        work: u64,
    ) {
        let sizes: SmallVec<_> =
            outputs.iter().filter_map(|&local| self.locals[local].size).collect();
        self.work = self.work.map(|total| total.saturating_add(work).saturating_add(STEP_WORK));
        self.bytes_made = sizes.iter().fold(self.bytes_made, |sum, &size| sum.saturating_add(size));
        let step = KernelStep {
            kernel,
            sizes,
            overwrites: SmallVec::new(),
            destinations: SmallVec::new(),
        };
        self.push(Action::Kernel(step), inputs, outputs);
    }

    /// Runs an op with its own kernel, and first copies any operand that the kernel cannot read.
    pub fn op(
        &mut self,
        op: &Op,
        operands: &[Location],
        results: &[TensorType],
    ) -> Result<Vec<Location>> {
        let types: Vec<_> = operands.iter().map(Location::ty).collect();
        let types: Vec<_> = types.iter().collect();
        let (mut inputs, mut views) = (Locals::new(), Vec::new());
        let others_viewed = exla_kernels::reads_views(op, 2, &types, &results[0]);
        for (index, operand) in operands.iter().enumerate() {
            let viewed = if index < 2 {
                exla_kernels::reads_views(op, index, &types, &results[0])
            } else {
                others_viewed
            };
            let operand = if viewed || operand.view().is_contiguous() {
                operand.clone()
            } else {
                self.copy(operand)?
            };
            inputs.push(operand.local);
            views.push(operand.strided);
        }
        let kernel = exla_kernels::prepare(op, &views, &types, results);
        let work = exla_kernels::work(op, &types, results);
        let outputs = self.kernel(kernel, inputs, results, work)?;
        // Any other factor would be converted whole for each block of attention.
        let lies_ready = |ty: &&TensorType| {
            let (element, result) = (ty.element(), results[0].element().working());
            result.is_float()
                && (element == result || (result == F32 && matches!(element, BF16 | F16 | S8)))
        };
        if let (Op::Dot(dot), Ok(factors)) = (op, views.try_into())
            && !dot.left_batch.is_empty()
            && types.iter().all(lies_ready)
        {
            let origin = Origin::Matmul { dot: dot.clone(), factors, result: results[0].clone() };
            self.origins.insert(outputs[0].local, (origin, work));
        }
        Ok(outputs)
    }

    pub fn copy(&mut self, x: &Location) -> Result<Location> {
        let (kernel, ty) = (exla_kernels::prepare_copy(&x.strided), x.ty());
        let (length, stride) = *x.view().merged().axes.last().expect("there is an axis");
        let has_long_runs = length >= 32 && stride.abs() <= 1;
        let work = ty.byte_size() as u64 / if has_long_runs { 4 } else { 1 };
        let step = |builder: &mut Self| builder.kernel(kernel, [x.local][..].into(), &[ty], work);
        // Made before a loop, a broadcast would hold more memory than its source for all of the rounds.
        let is_broadcast = x.view().span().len() < x.view().count();
        Ok(if is_broadcast { step(self) } else { self.hoisted(x.local, step) }?.remove(0))
    }

    /// If `x` is a large tensor of zeros, a dense one whose pages take no memory until they are written.
    /// That suits a cache, of which a run may fill only a small part.
    pub fn untouched_zeros(&mut self, x: &Location) -> Option<Location> {
        let (ty, bytes) = (x.ty(), self.constants.get(&x.local)?);
        let suits = ty.byte_size() >= UNTOUCHED_FROM && x.view().span().len() == 1;
        (suits && bytes.iter().all(|&byte| byte == 0)).then(|| {
            let zeros = self.fresh(&ty);
            self.bytes_made = self.bytes_made.saturating_add(ty.byte_size());
            self.push(
                Action::Zeros(ty.byte_size()),
                Locals::new(),
                Locals::from_elem(zeros.local, 1),
            );
            zeros
        })
    }

    /// A dense copy of `x`, if it repeats one constant. Keeping that in the plan would spare no work,
    /// since whoever overwrites it needs a copy.
    pub fn refilled(&mut self, x: &Location) -> Option<Location> {
        let (ty, repeats) = (x.ty(), x.view().span().len() == 1);
        (repeats && ty.byte_size() >= REFILLED_FROM && self.constants.contains_key(&x.local)).then(
            || {
                let (kernel, copy) = (exla_kernels::prepare_copy(&x.strided), self.fresh(&ty));
                let [input, output] =
                    [x, &copy].map(|location| Locals::from_elem(location.local, 1));
                self.push_kernel(kernel, input, output, ty.byte_size() as u64 / 4);
                copy
            },
        )
    }

    /// Moves a value to a dense copy, which its later uses in this block share.
    pub fn materialize(&mut self, id: ValueId) -> Result<Location> {
        let location = self.locate(id)?;
        let copy = self.copy(&location)?;
        self.bind(id, copy.clone());
        Ok(copy)
    }

    pub fn is_whole(&self, x: &Location) -> bool {
        let size = (x.view().count() * x.strided.element.bits()).div_ceil(8);
        x.view().offset == 0 && x.view().is_contiguous() && self.locals[x.local].size == Some(size)
    }

    /// A local that holds the value, densely, and nothing else.
    pub fn whole(&mut self, x: &Location) -> Result<Local> {
        Ok(if self.is_whole(x) { x.local } else { self.copy(x)?.local })
    }

    pub fn convert(&mut self, x: Location, element: ElementType) -> Result<Location> {
        if x.strided.element == element {
            return Ok(x);
        }
        let ty = x.ty().with_element(element);
        Ok(self.op(&Op::Convert, &[x], &[ty])?.remove(0))
    }
}

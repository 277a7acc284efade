//! Single ops: by sharing memory, by a host kernel, or by a cached program.

use std::sync::{Arc, LazyLock};

use exla_graph::{
    ElementType, Encoding, Graph, Module, Node, Op, Options, Region, TensorType, Types,
};
use exla_kernels::{Block, Input, Output};
use smallvec::SmallVec;

use super::compiled::Program;
use super::engine::Engine;
use super::source::{Aliasing, Source};
use crate::device::Place;
use crate::error::Result;
use crate::memory::repeated::{gathered_from, only_repeats};
use crate::memory::{Memory, Tensor, can_view, copy_of};
use crate::queues::{SHORT_COPY, SHORT_WORK};

const CACHED_PROGRAMS: usize = 2048;

pub type Operands = SmallVec<[Tensor; 2]>;
pub type Results = SmallVec<[Tensor; 1]>;

/// The client's address, and everything about a call but its data. Each operand has the type that
/// it is stored as, and then its own. Last is whether it is for XLA.
type Key = (usize, Op, Vec<[TensorType; 2]>, ElementType, bool);

static PROGRAMS: LazyLock<quick_cache::sync::Cache<Key, Arc<Program>>> =
    LazyLock::new(|| quick_cache::sync::Cache::new(CACHED_PROGRAMS));

/// A checked op and its operands.
pub struct EagerOp {
    op: Op,
    operands: Operands,
    pub results: Types,
    place: Place,
    committed: bool,
    pub work: u64,
    route: Route,
}

enum Route {
    Alias,
    /// A broadcast that is put off.
    Repeat,
    Kernel,
    /// A gather that reads the unit of repeated memory, under this type.
    FromUnit(TensorType),
    /// A view on what is stored for the operand.
    View(Box<Encoding>),
    /// A kernel, on the values of encoded operands.
    Decode,
    /// On an accelerator, or where it spares decoding an operand. This is the program, once it has
    /// been found in the cache.
    Program(Option<Arc<Program>>),
}

impl Route {
    #[inline]
    fn on_host(op: &Op, operands: &[Tensor], result: &TensorType) -> Self {
        let Some(x) = operands.first() else { return Self::Kernel };
        match x.memory.unit() {
            Some(unit) => gathered_from(op, &x.ty, unit.len()).map_or(Self::Kernel, Self::FromUnit),
            None if only_repeats(op, &x.ty, result) => Self::Repeat,
            None => Self::Kernel,
        }
    }
}

/// Where the operands want an op to run: on an accelerator rather than the host, and where they are
/// committed rather than where a literal was made.
pub fn preferred_place(operands: impl Iterator<Item = (Place, bool)>) -> Option<(Place, bool)> {
    let rank = |(place, committed): (Place, bool)| {
        if committed { 1 + u8::from(!place.client.has_host_memory()) } else { 0 }
    };
    operands.reduce(|best, next| if rank(next) > rank(best) { next } else { best })
}

impl EagerOp {
    #[inline]
    pub fn new(
        op: Op,
        operands: Operands,
        element: Option<ElementType>,
        place: Place,
        committed: bool,
    ) -> Result<Self> {
        let types: SmallVec<[_; 4]> = operands.iter().map(|tensor| &tensor.ty).collect();
        let results = exla_graph::infer(&op, &types, element)?;
        operands.iter().try_for_each(|tensor| tensor.check_usable_on(place))?;
        let committed = committed || results[0].rank() > 0;
        let is_here = |x: &Tensor| x.stored().memory.bytes().is_some() || x.memory.unit().is_some();
        let is_encoded = operands.iter().any(|x| x.memory.encoded().is_some());
        let on_host =
            (place.client.has_host_memory() || !committed) && operands.iter().all(is_here);
        let same_bytes = match op {
            Op::Reshape { .. } | Op::Bitcast => true,
            Op::Convert => results[0] == operands[0].ty,
            _ => false,
        };
        let on_device =
            |x: &Tensor| x.place == place && x.memory.device_buffer().is_some() && can_view(&x.ty);
        let aliases = same_bytes && !is_encoded && operands[0].memory.is_immutable();
        let view = operands
            .first()
            .filter(|x| x.place == place)
            .and_then(|x| x.view_after(&op, &results[0]));
        let reads_a_part =
            matches!(op, Op::Dot(_) | Op::Slice { .. } | Op::Take { .. } | Op::Gather { .. });
        let route = match on_host {
            _ if view.is_some() => Route::View(view.expect("it is there").into()),
            true if is_encoded && !reads_a_part => Route::Decode,
            true if is_encoded => Route::Program(None),
            _ if aliases && (on_host || on_device(&operands[0])) => Route::Alias,
            true => Route::on_host(&op, &operands, &results[0]),
            false => Route::Program(None),
        };
        let work = match route {
            Route::Alias | Route::Repeat | Route::View(_) => 0,
            Route::Kernel | Route::FromUnit(_) => exla_kernels::work(&op, &types, &results),
            _ => exla_graph::work(&op, &types, &results),
        };
        drop(types);
        Ok(Self { op, operands, results, place, committed, work, route })
    }

    pub fn needs_program(&self) -> bool {
        matches!(self.route, Route::Program(_))
    }

    #[inline]
    pub fn is_short(&mut self) -> bool {
        match self.route {
            Route::Program(_) => {
                self.route = Route::Program(PROGRAMS.get(&self.key()));
                matches!(&self.route, Route::Program(Some(program)) if program.is_short(&self.operands))
            }
            Route::Alias | Route::View(_) => true,
            Route::Decode => false,
            Route::Repeat => self.operands[0].ty.byte_size() <= SHORT_COPY,
            Route::Kernel | Route::FromUnit(_) => {
                let read_whole =
                    &self.operands[usize::from(!matches!(self.route, Route::Kernel))..];
                if read_whole.iter().any(|x| x.memory.bytes().is_none()) {
                    return false;
                }
                // Touching fresh pages can take a millisecond for each MiB.
                let size = self.results[0].byte_size();
                self.work <= SHORT_WORK && (size <= SHORT_COPY || Block::is_cached(size))
            }
        }
    }

    fn element(&self) -> ElementType {
        // The first result of LU keeps the operand's type, and the second of top-k is an index.
        self.results[if matches!(self.op, Op::Linalg(_)) { self.results.len() - 1 } else { 0 }]
            .element()
    }

    /// On the host, only an operand in a device's memory or an encoded one needs a program.
    fn engine(&self) -> Option<Engine> {
        self.operands.iter().all(|x| x.memory.encoded().is_none()).then_some(Engine::Xla)
    }

    fn key(&self) -> Key {
        let types = self.operands.iter().map(|x| [x.stored_type().clone(), x.ty.clone()]).collect();
        (
            std::ptr::from_ref(self.place.client).addr(),
            self.op.clone(),
            types,
            self.element(),
            self.engine().is_some(),
        )
    }

    #[inline]
    pub fn run(&self) -> Result<Results> {
        let tensor = |ty: &TensorType, memory| Tensor {
            ty: ty.clone(),
            place: self.place,
            committed: self.committed,
            memory,
        };
        match &self.route {
            Route::View(encoding) => {
                return Ok(
                    [self.operands[0].stored().clone().decoded_by((**encoding).clone())].into()
                );
            }
            Route::Decode => {
                let mut operands = self.operands.clone();
                operands.iter_mut().try_for_each(Tensor::write_out)?;
                let (op, results) = (self.op.clone(), self.results.clone());
                return Self { op, operands, results, route: Route::Kernel, ..*self }.run();
            }
            _ => {}
        }
        let mut inputs = SmallVec::<[Input<'_>; 4]>::new();
        for (index, Tensor { ty, memory, .. }) in self.operands.iter().enumerate() {
            let bytes = match self.route {
                Route::Alias => return Ok([tensor(&self.results[0], memory.clone())].into()),
                Route::Repeat => {
                    // It is a copy, since whoever has the operand's address may write there.
                    let unit = copy_of(&self.operands[0].all_bytes()?)?;
                    let memory = Memory::repeating(unit, self.results[0].byte_size(), self.place);
                    return Ok([tensor(&self.results[0], memory)].into());
                }
                Route::FromUnit(_) if index == 0 => memory.unit(),
                _ => memory.write_out()?.unwrap_or(memory).bytes(),
            };
            inputs.extend(bytes.map(|bytes| Input { ty, bytes }));
        }
        if inputs.len() == self.operands.len() {
            exla_kernels::check_values(&self.op, &inputs)?;
        }
        if let Route::FromUnit(ty) = &self.route {
            inputs[0].ty = ty;
        }
        if let Route::Program(cached) = &self.route {
            let program = cached.clone().map_or_else(|| self.program(), Ok)?;
            let as_stored = |x: &Tensor| Tensor { ty: x.stored_type().clone(), ..x.clone() };
            let arguments = &mut self.operands.iter().map(as_stored).collect();
            return Ok(program.run(self.place, arguments, Aliasing::Donate, None)?.into());
        }
        if let [ty] = &self.results[..] {
            let mut block = Block::new(ty.byte_size())?;
            exla_kernels::run(&self.op, &inputs, &mut [Output { ty, bytes: &mut block }])?;
            return Ok([tensor(ty, Memory::heap(block, self.place))].into());
        }
        let mut blocks = self
            .results
            .iter()
            .map(|ty| Block::new(ty.byte_size()))
            .collect::<Result<Vec<_>, _>>()?;
        let mut outputs: Vec<_> = self
            .results
            .iter()
            .zip(&mut blocks)
            .map(|(ty, block)| Output { ty, bytes: block })
            .collect();
        exla_kernels::run(&self.op, &inputs, &mut outputs)?;
        Ok(self
            .results
            .iter()
            .zip(blocks)
            .map(|(ty, block)| tensor(ty, Memory::heap(block, self.place)))
            .collect())
    }

    /// The program does the reshapes and bitcasts that its operands have been through. They cost
    /// nothing there, while a view would have to wait for the operand.
    fn module(&self) -> Result<Module> {
        let (mut graph, mut parameters, mut operands) = (Graph::default(), Vec::new(), Vec::new());
        for x in &self.operands {
            let stored = x.stored_type();
            let mut value = graph.push(Node::Parameter(stored.clone()), Vec::new())?.start;
            parameters.push(value);
            if stored.element() != x.ty.element() {
                value = graph.push(Node::Op(Op::Bitcast, Some(x.ty.element())), vec![value])?.start;
            }
            if stored.dims() != x.ty.dims() {
                let reshape = Op::Reshape { dims: x.ty.dims().into() };
                value = graph.push(Node::Op(reshape, None), vec![value])?.start;
            }
            operands.push(value);
        }
        let results = graph.push(Node::Op(self.op.clone(), Some(self.element())), operands)?;
        Ok(Module { graph, main: Region { parameters, results: results.collect() } })
    }

    fn program(&self) -> Result<Arc<Program>> {
        let key = self.key();
        let compile = || -> Result<_> {
            let module = self.module()?;
            let target = self.place.client.target();
            let options = Options { target, check_indices: true, ..Options::default() };
            let source = Source::of_graph(module, options, Vec::new())?;
            Program::compile(self.place.client, source.into(), self.engine()).map(Arc::new)
        };
        PROGRAMS.get_or_insert_with(&key, compile)
    }
}

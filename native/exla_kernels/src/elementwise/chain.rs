//! Many elementwise ops, and reductions of the last axis among them, as one pass over memory.
//!
//! The tensor is cut into tiles that fit the cache, and the whole chain runs on one tile before the
//! next. So softmax, the normalisations and their gradients each read their input once, however
//! they are written.

use exla_graph::ElementType::{self, Pred, U8};
use exla_graph::{Dims, Op, Reducer, TensorType};

use super::convert::{Conversion, conversion};
use super::recipe::{Function, recipe};
use super::tiles::{Action, Chain, Extent, Feed, Home, Instruction, TileBuffer, Tiling};
use crate::kernel::{Kernel, Strided};
use crate::reduce::rows::{RowReducer, row_reducer};
use crate::view::{View, merge_together};

/// A value inside a chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Register(usize);

#[derive(Clone)]
enum Definition {
    Input(usize),
    Constant(u128),
    Apply(Function, [usize; 3]),
    Reduce(RowReducer, usize),
}

#[derive(Clone)]
pub struct ChainBuilder {
    dims: Dims,
    inputs: Vec<Strided>,
    values: Vec<(Definition, ElementType)>,
    /// Each conversion so far: a value, and the one that it became.
    converted: Vec<(usize, usize)>,
    outputs: Vec<(usize, Extent)>,
    cost: usize,
}

fn width(element: ElementType) -> usize {
    element.bits() / 8
}

impl ChainBuilder {
    /// On longer rows, the result of a reduction can only be an output, of a native type.
    pub const LONGEST_ROW: usize = 16384;

    /// Whether a chain can hold the op.
    pub fn takes<'a>(op: &Op, types: impl IntoIterator<Item = &'a TensorType>) -> bool {
        op.is_elementwise() && types.into_iter().all(|ty| !ty.element().is_packed())
    }

    pub fn new(dims: &[usize]) -> Self {
        let (inputs, values, converted, outputs) = Default::default();
        Self { dims: dims.into(), inputs, values, converted, outputs, cost: 0 }
    }

    fn define(&mut self, definition: Definition, element: ElementType) -> usize {
        self.values.push((definition, element));
        self.values.len() - 1
    }

    /// Adds the next input, which is broadcast with the last axes aligned.
    pub fn input(&mut self, input: &Strided) -> Register {
        self.inputs
            .push(Strided { element: input.element, view: input.view.broadcast_to(&self.dims) });
        Register(self.define(Definition::Input(self.inputs.len() - 1), input.element))
    }

    pub fn constant(&mut self, element: ElementType, bytes: &[u8]) -> Register {
        let mut bits = [0; 16];
        bits[..bytes.len()].copy_from_slice(bytes);
        Register(self.define(Definition::Constant(u128::from_ne_bytes(bits)), element))
    }

    fn convert(&mut self, x: usize, to: ElementType) -> usize {
        let from = self.values[x].1;
        let known =
            self.converted.iter().find(|&&(source, made)| source == x && self.values[made].1 == to);
        if let Some(found) = known.map(|pair| pair.1).or((from == to).then_some(x)) {
            return found;
        }
        let made = match (conversion(from, to), &self.values[x].0) {
            (Conversion::Through(middle), _) => {
                let halfway = self.convert(x, middle);
                self.convert(halfway, to)
            }
            (Conversion::Direct(run), Definition::Constant(bits)) => {
                let mut result = 0u128;
                let out = &mut bytemuck::bytes_of_mut(&mut result)[..width(to)];
                run([&bytemuck::bytes_of(bits)[..width(from)]], out);
                self.define(Definition::Constant(result), to)
            }
            (Conversion::Direct(run), _) => {
                self.cost += 1;
                self.define(Definition::Apply(Function::One(run), [x; 3]), to)
            }
        };
        self.converted.push((x, made));
        made
    }

    /// Adds an op that the chain [takes](Self::takes).
    pub fn op(&mut self, op: &Op, operands: &[Register], out: &TensorType) -> Register {
        let recipe = recipe(op, |i| self.values[operands[i].0].1, out);
        let sources = [0, 1, 2].map(|i| i.min(operands.len() - 1));
        let sources = sources.map(|i| self.convert(operands[i].0, recipe.operands[i]));
        if matches!(recipe.function, Function::Same) && self.values[sources[0]].1 == recipe.result {
            return Register(sources[0]);
        }
        self.cost += recipe.cost;
        let made = self.define(Definition::Apply(recipe.function, sources), recipe.result);
        Register(self.convert(made, out.element()))
    }

    /// Reduces the last axis, which must have more than one element.
    pub fn reduce(&mut self, reducer: Reducer, x: Register, out: ElementType) -> Register {
        let truth = matches!(reducer, Reducer::All | Reducer::Any);
        let element = if truth { U8 } else { out.working() };
        let x = self.convert(x.0, if truth { Pred } else { element });
        self.cost += 1;
        let made = self.define(Definition::Reduce(row_reducer(reducer, element), x), element);
        Register(self.convert(made, out))
    }

    /// Adds the next output, of the chain's dimensions.
    pub fn output(&mut self, x: Register) {
        self.outputs.push((x.0, Extent::Full));
    }

    /// Adds the next output, with one element for each row. The chain must have a reduction.
    pub fn output_for_rows(&mut self, x: Register) {
        self.outputs.push((x.0, Extent::Row));
    }

    /// The chain's dimensions, and its inputs, which have been broadcast to them.
    pub fn layout(&self) -> (&[usize], &[Strided]) {
        (&self.dims, &self.inputs)
    }

    /// The same ops on other views of the inputs, which have the same rows but fewer of them.
    pub fn with_views(&self, dims: &[usize], views: impl Iterator<Item = View>) -> Self {
        let mut chain = Self { dims: dims.into(), ..self.clone() };
        chain.inputs.iter_mut().zip(views).for_each(|(input, view)| input.view = view);
        chain
    }

    pub fn finish(self) -> impl Kernel + use<> {
        self.build()
    }

    pub(super) fn build(self) -> Chain {
        let reduces = self.values.iter().any(|value| matches!(value.0, Definition::Reduce(..)));
        let mut views: Vec<_> = self.inputs.iter().map(|input| input.view.clone()).collect();
        views.push(View::dense(&self.dims));
        merge_together(&mut views, if reduces { self.dims.len() - 1 } else { 0 });
        let whole = views.pop().expect("it was just added");
        let length = whole.axes.last().map_or(1, |axis| axis.0);
        let tiling =
            Tiling::new(whole.count() / length, length, reduces.then_some(Self::LONGEST_ROW));
        let mut later =
            self.values.iter().skip_while(|value| !matches!(value.0, Definition::Reduce(..)));
        let only_reduces = reduces && later.all(|value| matches!(value.0, Definition::Reduce(..)));
        let stacks = only_reduces && views.iter().all(View::is_contiguous);
        let tiling = if stacks { tiling.stacked() } else { tiling };
        // One op on dense inputs keeps nothing in the cache for another.
        let ops = self.values.iter().filter(|value| matches!(value.0, Definition::Apply(..)));
        let is_direct = |view: &View| view.is_contiguous() || view.span().len() == 1;
        let is_alone = !reduces && ops.count() == 1 && views.iter().all(is_direct);
        let tiling = if is_alone { tiling.widened(8) } else { tiling };
        let feeds: Vec<_> = views
            .iter()
            .zip(&self.inputs)
            .map(|(view, input)| Feed::new(input.element, view))
            .collect();

        let mut program = Program { tiling, homes: Vec::new(), instructions: Vec::new() };
        let mut buffers: Vec<TileBuffer> = Vec::with_capacity(self.values.len());
        for (definition, element) in &self.values {
            let buffer = match *definition {
                Definition::Constant(bits) => {
                    program.buffer(Home::Constant(bits), *element, Extent::One)
                }
                Definition::Input(index) => program.load(index, &feeds[index]),
                Definition::Apply(function, sources) => {
                    program.apply(function, sources.map(|i| buffers[i]), *element)
                }
                Definition::Reduce(reducer, source) => {
                    let whole = program.expand(buffers[source], Extent::Full);
                    program.emit(Action::Reduce(reducer), [whole; 3], *element, Extent::Row)
                }
            };
            buffers.push(buffer);
        }
        let outputs = self.outputs.iter();
        let outputs =
            outputs.map(|&(value, extent)| program.store(buffers[value], extent)).collect();
        Chain::new(
            tiling,
            feeds,
            program.homes,
            program.instructions,
            outputs,
            self.cost + self.inputs.len() / 2,
        )
    }
}

/// The instructions for one tile, while they are being written.
struct Program {
    tiling: Tiling,
    homes: Vec<Home>,
    instructions: Vec<Instruction>,
}

impl Program {
    fn buffer(&mut self, home: Home, element: ElementType, extent: Extent) -> TileBuffer {
        self.homes.push(home);
        TileBuffer { index: self.homes.len() - 1, width: width(element), extent }
    }

    fn emit(
        &mut self,
        action: Action,
        sources: [TileBuffer; 3],
        element: ElementType,
        extent: Extent,
    ) -> TileBuffer {
        let target = self.buffer(Home::Temporary(0), element, extent);
        self.instructions.push(Instruction { action, sources, target });
        target
    }

    fn load(&mut self, index: usize, feed: &Feed) -> TileBuffer {
        let buffer = self.buffer(Home::Input(index), feed.element, feed.extent);
        if feed.lies_ready(&self.tiling) {
            return buffer;
        }
        let gathered = self.emit(Action::Gather(index), [buffer; 3], feed.element, feed.extent);
        self.homes[buffer.index] = Home::Constant(0);
        gathered
    }

    fn copy(&mut self, x: TileBuffer, extent: Extent) -> TileBuffer {
        self.homes.push(Home::Temporary(0));
        let target = TileBuffer { index: self.homes.len() - 1, extent, ..x };
        self.instructions.push(Instruction { action: Action::Repeat, sources: [x; 3], target });
        target
    }

    fn expand(&mut self, x: TileBuffer, extent: Extent) -> TileBuffer {
        if x.extent == extent { x } else { self.copy(x, extent) }
    }

    fn apply(
        &mut self,
        function: Function,
        sources: [TileBuffer; 3],
        element: ElementType,
    ) -> TileBuffer {
        let extent = sources.iter().map(|source| source.extent).max().expect("there are three");
        let mut expanded = sources;
        for (i, source) in sources.into_iter().enumerate() {
            // A function broadcasts a single element by itself, as a row's is in a tile of one row.
            if source.extent == Extent::Row && self.tiling.height > 1 {
                let earlier = sources[..i].iter().position(|other| other.index == source.index);
                expanded[i] =
                    earlier.map_or_else(|| self.expand(source, extent), |at| expanded[at]);
            }
        }
        let action = match function {
            Function::Same => return TileBuffer { width: width(element), ..sources[0] },
            Function::One(run) => Action::One(run),
            Function::Two(run) => Action::Two(run),
            Function::Three(run) => Action::Three(run),
        };
        self.emit(action, expanded, element, extent)
    }

    /// A value that is computed for an output is computed in it.
    fn store(&mut self, x: TileBuffer, extent: Extent) -> TileBuffer {
        let is_free = x.extent == extent && matches!(self.homes[x.index], Home::Temporary(_));
        let buffer = if is_free { x } else { self.copy(x, extent) };
        self.homes[buffer.index] = Home::Output;
        buffer
    }
}

//! Runs a [chain](super::chain), one tile at a time.

use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use bytemuck::{cast_slice, cast_slice_mut};
use exla_graph::ElementType;
use smallvec::SmallVec;

use super::function::Run;
use super::rows::{read_rows, repeat};
use crate::Result;
use crate::context::block::{ALIGNMENT, Block};
use crate::context::threads::{Shared, for_ranges};
use crate::context::workspace::with_workspace;
use crate::kernel::{Kernel, Strided};
use crate::number::Plain;
use crate::reduce::rows::RowReducer;
use crate::view::{Axes, View, place};

/// The elements in a tile. A few values of this size fit the first-level cache.
const TILE: usize = 1024;
/// From this length on a row is a tile by itself, which then needs nothing broadcast.
const LONG_ROW: usize = 192;

/// How many different elements a value has in a tile.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Extent {
    One,
    Row,
    Full,
}

#[derive(Clone, Copy)]
pub struct TileBuffer {
    pub index: usize,
    pub width: usize,
    pub extent: Extent,
}

/// Where a value is.
#[derive(Clone, Copy)]
pub enum Home {
    Constant(u128),
    Input(usize),
    Output,
    /// At this offset in the workspace.
    Temporary(usize),
}

#[derive(Clone, Copy)]
pub enum Action {
    One(Run<1>),
    Two(Run<2>),
    Three(Run<3>),
    Reduce(RowReducer),
    /// Repeats each element as often as it takes to fill the target.
    Repeat,
    /// Copies the tile of an input that does not lie in one piece.
    Gather(usize),
}

pub struct Instruction {
    pub action: Action,
    pub sources: [TileBuffer; 3],
    pub target: TileBuffer,
}

/// A matrix of `rows` by `length`, cut into tiles of `height` whole rows or into pieces of one row.
#[derive(Clone, Copy)]
pub struct Tiling {
    rows: usize,
    length: usize,
    pub height: usize,
    width: usize,
    pieces: usize,
}

impl Tiling {
    /// Rows of up to `keep_whole` elements are not cut.
    pub fn new(rows: usize, length: usize, keep_whole: Option<usize>) -> Self {
        let width = if length <= keep_whole.unwrap_or(2 * TILE) { length } else { TILE };
        let height = if length >= LONG_ROW { 1 } else { (TILE / length).min(rows) };
        Self { rows, length, height, width, pieces: length.div_ceil(width) }
    }

    /// Cuts long rows into pieces of `factor` tiles, which spares the work of going from one to the next.
    pub fn widened(self, factor: usize) -> Self {
        let width = if self.pieces > 1 { (factor * TILE).min(self.length) } else { self.width };
        Self { width, pieces: self.length.div_ceil(width), ..self }
    }

    /// Puts long rows together too. That pays if nothing has to be broadcast along them.
    pub fn stacked(self) -> Self {
        let fitting =
            if self.length < LONG_ROW || self.pieces > 1 { 0 } else { 2 * TILE / self.length };
        Self { height: fitting.min(self.rows).max(self.height), ..self }
    }
}

/// How an input is read.
pub struct Feed {
    pub element: ElementType,
    pub extent: Extent,
    offset: isize,
    /// The axes that count rows, and the stride along one.
    outer: Axes,
    stride: isize,
    span: Range<isize>,
    is_dense: bool,
}

impl Feed {
    /// The last axis of the view is that of the rows.
    pub fn new(element: ElementType, view: &View) -> Self {
        let mut rows = view.clone();
        let stride = rows.axes.pop().map_or(0, |axis| axis.1);
        let extent = match (stride, rows.axes.iter().all(|axis| axis.1 == 0)) {
            (0, true) => Extent::One,
            (0, false) => Extent::Row,
            _ => Extent::Full,
        };
        let (outer, span, is_dense) = (rows.merged().axes, view.span(), view.is_contiguous());
        Self { element, extent, offset: view.offset, outer, stride, span, is_dense }
    }

    /// Whether each tile's elements follow each other in memory.
    pub fn lies_ready(&self, tiling: &Tiling) -> bool {
        match self.extent {
            Extent::One => true,
            Extent::Row => tiling.height == 1 || matches!(self.outer[..], [(_, 1)]),
            Extent::Full => self.is_dense || (tiling.height == 1 && self.stride == 1),
        }
    }

    fn is_same_in_every_row(&self) -> bool {
        matches!(self.outer[..], [(_, 0)])
    }

    #[inline]
    fn start(&self, row: usize, column: usize) -> isize {
        self.offset + place(&self.outer, row) + column as isize * self.stride
    }

    fn gather<T: Plain>(
        &self,
        source: &[T],
        row: usize,
        column: usize,
        length: usize,
        out: &mut [T],
    ) {
        let length = if self.extent == Extent::Row { 1 } else { length };
        let ((count, step), mut row, mut rest) = (self.outer[self.outer.len() - 1], row, out);
        while !rest.is_empty() {
            let rows = (count - row % count).min(rest.len() / length);
            let run = rest.split_off_mut(..rows * length).expect("it has that many rows");
            read_rows(source, self.start(row, column), [step, self.stride], length, run);
            row += rows;
        }
    }
}

/// An input that is read where it lies.
struct Direct {
    input: usize,
    buffer: usize,
    /// Whether it has been read for the last time before the first output is written.
    is_spent_first: bool,
}

pub struct Chain {
    tiling: Tiling,
    feeds: Vec<Feed>,
    homes: Vec<Home>,
    instructions: Vec<Instruction>,
    outputs: Vec<TileBuffer>,
    direct: Vec<Direct>,
    /// The bytes of one value in the workspace, and how many it holds.
    buffer_size: usize,
    buffer_count: usize,
    cost: usize,
}

impl Chain {
    /// Gives each temporary a place that no value needs any more.
    pub fn new(
        tiling: Tiling,
        feeds: Vec<Feed>,
        mut homes: Vec<Home>,
        instructions: Vec<Instruction>,
        outputs: Vec<TileBuffer>,
        cost: usize,
    ) -> Self {
        let widths =
            instructions.iter().flat_map(|each| [each.target.width, each.sources[0].width]);
        let buffer_size =
            (tiling.height * tiling.width * widths.max().unwrap_or(1)).next_multiple_of(ALIGNMENT);
        let mut last_use = vec![0; homes.len()];
        for (at, instruction) in instructions.iter().enumerate() {
            instruction.sources.iter().for_each(|source| last_use[source.index] = at);
        }
        let (mut free, mut buffer_count) = (Vec::new(), 0);
        let mut kept = vec![false; homes.len()];
        for (at, Instruction { action, sources, target }) in instructions.iter().enumerate() {
            if let Home::Temporary(offset) = &mut homes[target.index] {
                // What is the same in every tile is gathered once, into a place of its own.
                kept[target.index] = matches!(action, Action::Gather(input) if feeds[*input].is_same_in_every_row() && tiling.pieces == 1);
                *offset =
                    (!kept[target.index]).then(|| free.pop()).flatten().unwrap_or_else(|| {
                        buffer_count += 1;
                        (buffer_count - 1) * buffer_size
                    });
            }
            for source in
                sources.iter().filter(|source| last_use[source.index] == at && !kept[source.index])
            {
                if let Home::Temporary(offset) = homes[source.index]
                    && !free.contains(&offset)
                {
                    free.push(offset);
                }
            }
        }
        let written = instructions.iter().position(|each| each.target.index == outputs[0].index);
        let direct = homes.iter().enumerate().filter_map(|(buffer, home)| match *home {
            Home::Input(input) => {
                Some(Direct { input, buffer, is_spent_first: Some(last_use[buffer]) < written })
            }
            _ => None,
        });
        let direct = direct.collect();
        Self {
            tiling,
            feeds,
            homes,
            instructions,
            outputs,
            direct,
            buffer_size,
            buffer_count,
            cost,
        }
    }

    /// An output for rows has an element for each piece of a row, until those are reduced too.
    fn output_count(&self, buffer: TileBuffer) -> usize {
        self.tiling.rows
            * if buffer.extent == Extent::Row { self.tiling.pieces } else { self.tiling.length }
    }

    fn run_all(&self, inputs: &[&[u8]], outputs: &mut [&mut [u8]]) -> Result<()> {
        let overwritten = inputs.iter().position(|input| input.is_empty());
        assert!(
            inputs.len() == self.feeds.len()
                && overwritten.is_none_or(|input| self.may_overwrite(input))
        );
        for (_, (feed, input)) in
            self.feeds.iter().zip(inputs).enumerate().filter(|(i, _)| overwritten != Some(*i))
        {
            Strided::check(feed.element, &feed.span, input);
        }
        let mut starts = SmallVec::<[_; 4]>::new();
        for (index, &buffer) in self.outputs.iter().enumerate() {
            assert_eq!(outputs[index].len(), self.output_count(buffer) * buffer.width);
            starts.push(Shared::new(outputs[index].as_mut_ptr()));
        }

        let Tiling { rows, height, width, pieces, .. } = self.tiling;
        let size = (self.buffer_count + usize::from(overwritten.is_some())) * self.buffer_size;
        for_ranges(rows.div_ceil(height) * pieces, height * width * self.cost.max(1), &|tiles| {
            with_workspace(size, |mut space| {
                // SAFETY: the inputs and outputs were checked above, and each tile is done once.
                unsafe { self.run_tiles(tiles, inputs, &starts, overwritten, space.take(size)) }
            })
        })
    }

    #[inline]
    unsafe fn run_tiles(
        &self,
        tiles: Range<usize>,
        inputs: &[&[u8]],
        outputs: &[Shared<u8>],
        overwritten: Option<usize>,
        space: &mut [u8],
    ) {
        let (Tiling { rows, length, height, width, pieces }, space) =
            (self.tiling, space.as_mut_ptr());
        let mut addresses = SmallVec::<[*mut u8; 64]>::with_capacity(self.homes.len());
        addresses.extend(self.homes.iter().map(|home| match home {
            Home::Constant(bits) => std::ptr::from_ref(bits).cast::<u8>().cast_mut(),
            Home::Temporary(offset) => space.wrapping_add(*offset),
            Home::Input(_) | Home::Output => std::ptr::null_mut(),
        }));
        let addresses = &mut addresses[..];

        for tile in tiles.clone() {
            let (row, column) = if pieces == 1 {
                (tile * height, 0)
            } else {
                (tile / pieces, tile % pieces * width)
            };
            let (height, width) = (height.min(rows - row), width.min(length - column));
            let counts = [1, height, height * width];
            let size = |buffer: TileBuffer| counts[buffer.extent as usize] * buffer.width;
            for (buffer, start) in self.outputs.iter().zip(outputs) {
                let first = match buffer.extent {
                    Extent::Row if pieces > 1 => tile,
                    Extent::Row => row,
                    _ => row * length + column,
                };
                addresses[buffer.index] = start.at((first * buffer.width) as isize);
            }
            for &Direct { input, buffer, is_spent_first } in &self.direct {
                let (feed, first) = (&self.feeds[input], self.outputs[0]);
                addresses[buffer] = if overwritten == Some(input) && is_spent_first {
                    addresses[first.index]
                } else if overwritten == Some(input) {
                    let spare = space.wrapping_add(self.buffer_count * self.buffer_size);
                    // SAFETY: the workspace has one more buffer for this.
                    unsafe { spare.copy_from_nonoverlapping(addresses[first.index], size(first)) };
                    spare
                } else {
                    let offset = feed.start(row, column) * (feed.element.bits() / 8) as isize;
                    inputs[input].as_ptr().wrapping_offset(offset).cast_mut()
                };
            }

            for &Instruction { action, sources: [a, b, c], target } in &self.instructions {
                // SAFETY: each value is whole where it is, and no target overlaps a value in use.
                let (read, out) = unsafe {
                    let read = |buffer: TileBuffer| {
                        from_raw_parts(addresses[buffer.index].cast_const(), size(buffer))
                    };
                    (read, from_raw_parts_mut(addresses[target.index], size(target)))
                };
                match action {
                    Action::One(run) => run([read(a)], out),
                    Action::Two(run) => run([read(a), read(b)], out),
                    Action::Three(run) => run([read(a), read(b), read(c)], out),
                    Action::Reduce(reduce) => reduce(read(a), out),
                    Action::Repeat => {
                        with_width!(a.width, T => repeat::<T>(cast_slice(read(a)), cast_slice_mut(out)))
                    }
                    Action::Gather(input) => {
                        let (feed, stays) = (
                            &self.feeds[input],
                            matches!(self.homes[target.index], Home::Temporary(_)),
                        );
                        if tile == tiles.start
                            || !(stays && pieces == 1 && feed.is_same_in_every_row())
                        {
                            with_width!(a.width, T => feed.gather::<T>(cast_slice(inputs[input]), row, column, width, cast_slice_mut(out)));
                        }
                    }
                }
            }
        }
    }

    /// Reduces each piece of the long rows, and then the results for the pieces.
    fn run_in_pieces(&self, inputs: &[&[u8]], outputs: &mut [&mut [u8]]) -> Result<()> {
        let partial = |buffer: &TileBuffer| {
            (buffer.extent == Extent::Row)
                .then(|| Block::new(self.output_count(*buffer) * buffer.width))
        };
        let mut partials = self
            .outputs
            .iter()
            .map(|buffer| partial(buffer).transpose())
            .collect::<Result<Vec<_>>>()?;
        let targets = outputs.iter_mut().zip(&mut partials);
        self.run_all(
            inputs,
            &mut targets
                .map(|(out, partial)| partial.as_deref_mut().unwrap_or(out))
                .collect::<Vec<_>>(),
        )?;
        for ((buffer, out), partial) in self.outputs.iter().zip(outputs).zip(&partials) {
            let Some(partial) = partial else { continue };
            let mut made = *buffer;
            loop {
                match self.instructions.iter().find(|each| each.target.index == made.index) {
                    Some(Instruction { action: Action::Reduce(reduce), .. }) => {
                        break reduce(partial, out);
                    }
                    Some(Instruction { action: Action::Repeat, sources, .. }) => made = sources[0],
                    _ => unreachable!("only a reduction is an output for long rows"),
                }
            }
        }
        Ok(())
    }
}

impl Kernel for Chain {
    fn run(&self, inputs: &[&[u8]], outputs: &mut [&mut [u8]]) -> Result<()> {
        match self.tiling.pieces > 1
            && self.outputs.iter().any(|buffer| buffer.extent == Extent::Row)
        {
            true => self.run_in_pieces(inputs, outputs),
            false => self.run_all(inputs, outputs),
        }
    }

    fn may_overwrite(&self, input: usize) -> bool {
        let (feed, first) = (&self.feeds[input], self.outputs[0]);
        let fits = first.extent == Extent::Full && feed.element.bits() == 8 * first.width;
        fits && feed.is_dense && feed.offset == 0
    }

    fn copies_otherwise(&self) -> bool {
        false
    }

    fn name(&self) -> String {
        let reduces = self.instructions.iter().any(|each| matches!(each.action, Action::Reduce(_)));
        if reduces { "chain with reductions" } else { "chain" }.into()
    }
}

#[test]
fn only_a_lone_op_has_wide_tiles() {
    use exla_graph::{ElementType::F32, Op, TensorType, Unary};
    let ty = TensorType::new(F32, [1 << 20]).unwrap();
    let width = |count: usize| {
        let mut chain = super::chain::ChainBuilder::new(ty.dims());
        let x = chain.input(&Strided::dense(&ty));
        let y = (0..count).fold(x, |x, _| chain.op(&Op::Unary(Unary::Negate), &[x], &ty));
        chain.output(y);
        chain.build().tiling.width
    };
    assert_eq!([width(1), width(2)], [8 * TILE, TILE]);
}

//! Joins a matmul, the chain that reads it, and a matmul that reads the chain into one step, which
//! works on a block of rows at a time. That is attention, however its scale, masks and softmax are
//! written, and its scores are then never stored whole.

use std::collections::HashMap;

use exla_graph::rewrite::Log;
use exla_graph::{Dims, Dot, Op, TensorType, other_axes};
use exla_kernels::{ChainBuilder, Pipeline, Source, Stage, Strided, View, thread_count};

use super::steps::{Action, Block, Local, Locals, Step};

const NAME: &str = "attention";
/// About the bytes of a block's scores. They stay in the second-level cache.
const BLOCK_BYTES: usize = 192 << 10;
/// Each block packs its keys and values anew, which must be shared by enough rows.
const FEWEST_ROWS: usize = 48;

/// What a batch of matmuls, or a chain with one output that reads one, was prepared from.
pub enum Origin {
    Matmul { dot: Box<Dot>, factors: Box<[Strided; 2]>, result: TensorType },
    Chain { chain: Box<ChainBuilder>, result: TensorType },
}

/// The origins of steps, by their outputs, each with its work.
pub type Origins = HashMap<Local, (Origin, u64)>;

pub fn join(main: &mut Block, origins: &Origins, log: &mut Log) {
    if log.allows(NAME) {
        let mut reads = HashMap::new();
        count_reads(main, &mut reads);
        join_in(main, &Finder { origins, reads }, log);
    }
}

fn count_reads(block: &Block, reads: &mut HashMap<Local, usize>) {
    let inputs = block.steps.iter().flat_map(|step| &step.inputs);
    inputs.chain(&block.results).for_each(|&local| *reads.entry(local).or_default() += 1);
    let inner = block.steps.iter().flat_map(|step| step.action.blocks());
    inner.for_each(|block| count_reads(block, reads));
}

fn join_in(block: &mut Block, finder: &Finder<'_>, log: &mut Log) {
    // The step that reads each local. A step may be put off until then, but not past an effect.
    let (mut readers, mut joined) = (HashMap::new(), vec![false; block.steps.len()]);
    for at in (0..block.steps.len()).rev() {
        let is_pure = matches!(block.steps[at].action, Action::Kernel(_) | Action::Shift(_));
        if !is_pure {
            readers = HashMap::new();
            let inner = block.steps[at].action.blocks_mut();
            inner.iter_mut().for_each(|inner| join_in(inner, finder, log));
            continue;
        }
        let Some((members, pipeline, inputs)) = finder.starting_at(at, &block.steps, &readers)
        else {
            readers.extend(block.steps[at].inputs.iter().map(|&local| (local, at)));
            continue;
        };
        // No other pipeline may take a step of this one.
        for member in members {
            block.steps[member].inputs.iter().for_each(|local| _ = readers.remove(local));
        }
        let Step { action: Action::Kernel(step), inputs: old, .. } = &mut block.steps[members[2]]
        else {
            unreachable!("only a kernel has an origin")
        };
        (step.kernel, *old) = (Box::new(pipeline), inputs);
        (joined[members[0]], joined[members[1]]) = (true, true);
        log.record(NAME);
    }
    let mut joined = joined.into_iter();
    block.steps.retain(|_| joined.next() == Some(false));
}

struct Finder<'a> {
    origins: &'a Origins,
    reads: HashMap<Local, usize>,
}

impl Finder<'_> {
    /// The positions of the steps of a pipeline that starts with this one, its kernel and its inputs.
    fn starting_at(
        &self,
        first: usize,
        steps: &[Step],
        readers: &HashMap<Local, usize>,
    ) -> Option<([usize; 3], Pipeline, Locals)> {
        let origin = |at: usize| self.origins.get(steps[at].outputs.first()?);
        let only_reader = |at: usize| {
            let local = &steps[at].outputs[0];
            readers.get(local).copied().filter(|_| self.reads[local] == 1)
        };
        let (Origin::Matmul { result, .. }, _) = origin(first)? else { return None };
        let second = only_reader(first)?;
        let (Origin::Chain { chain, .. }, _) = origin(second)? else { return None };
        let (dims, inputs) = chain.layout();
        let passed =
            steps[second].inputs.iter().position(|&local| local == steps[first].outputs[0])?;
        let is_whole = |x: &Strided| {
            x.view.dims()[..] == *dims && x.view.offset == 0 && x.view.is_contiguous()
        };
        if dims != result.dims()
            || !is_whole(&inputs[passed])
            || inputs[passed].element != result.element()
        {
            return None;
        }
        let third = only_reader(second)?;
        let (Origin::Matmul { dot, factors, .. }, _) = origin(third)? else { return None };
        let keeps_rows = steps[third].inputs[0] == steps[second].outputs[0]
            && is_whole(&factors[0])
            && dot.left_contract[..] == [dims.len() - 1]
            && dot.left_batch.iter().copied().eq(0..dot.left_batch.len());
        if !keeps_rows {
            return None;
        }

        let (cut, members) = (Cut::of(result)?, [first, second, third]);
        let (mut stages, mut inputs, mut work, mut previous) = (Vec::new(), Locals::new(), 0, None);
        for at in members {
            let (origin, own_work) = origin(at)?;
            stages.push(cut.stage(origin, &steps[at].inputs, previous, &mut inputs)?);
            (work, previous) = (own_work.saturating_add(work), Some(steps[at].outputs[0]));
        }
        let cost =
            usize::try_from(work).unwrap_or(usize::MAX) / cut.counts.iter().product::<usize>();
        Some((members, Pipeline { stages, counts: cut.counts, cost }, inputs))
    }
}

/// The leading axes of every stage's result, cut into equal blocks that each lie in one piece.
struct Cut {
    sizes: Dims,
    counts: Dims,
}

impl Cut {
    fn of(whole: &TensorType) -> Option<Self> {
        let (&length, leading) = whole.dims().split_last()?;
        let fitting = BLOCK_BYTES / (length * whole.element().working().bits() / 8);
        let (mut room, mut sizes) =
            (fitting.max(2 * FEWEST_ROWS), Dims::from_elem(1, leading.len()));
        for (size, &dim) in sizes.iter_mut().zip(leading).rev() {
            *size = (1..=room.min(dim)).rfind(|&size| dim.is_multiple_of(size)).unwrap_or(1);
            room = if *size == dim { room / dim } else { 1 };
        }
        // An axis with no good divisor, such as the 197 patches of an image, stays whole.
        if sizes.iter().product::<usize>() < FEWEST_ROWS {
            *sizes.last_mut()? = *leading.last()?;
        }
        let counts: Dims = leading.iter().zip(&sizes).map(|(dim, size)| dim / size).collect();
        let (rows, blocks) = (sizes.iter().product::<usize>(), counts.iter().product::<usize>());
        let pays = rows >= FEWEST_ROWS && blocks >= 2 * thread_count();
        pays.then_some(Self { sizes, counts })
    }

    fn first_block(&self, whole: &TensorType) -> TensorType {
        let dims = self.sizes.iter().chain(&whole.dims()[self.sizes.len()..]).copied();
        TensorType::new(whole.element(), dims).expect("it is smaller than the whole")
    }

    /// The first block of an operand, and its steps. `axes` has its axis for each leading one, if any.
    fn operand(
        &self,
        x: &Strided,
        axes: impl Iterator<Item = Option<usize>>,
    ) -> Option<(View, Dims)> {
        let (mut view, mut steps) = (x.view.clone(), Dims::new());
        for (axis, &size) in axes.zip(&self.sizes) {
            let stride = axis.map_or(0, |axis| view.axes[axis].1);
            axis.into_iter().for_each(|axis| view.narrow(axis, 0, size, 1));
            steps.push(usize::try_from(stride).ok()? * size * x.element.bits() / 8);
        }
        (!x.element.is_packed()).then_some((view, steps))
    }

    /// Prepares a step's kernel for one block, and adds what it reads to the pipeline's `inputs`.
    fn stage(
        &self,
        origin: &Origin,
        locals: &[Local],
        previous: Option<Local>,
        inputs: &mut Locals,
    ) -> Option<Stage> {
        let (operands, result): (Option<Vec<_>>, _) = match origin {
            Origin::Matmul { dot, factors, result } => {
                let axes = result_axes(dot, factors);
                let side = |i: usize| self.operand(&factors[i], axes.iter().map(|pair| pair[i]));
                ([0, 1].into_iter().map(side).collect(), result)
            }
            Origin::Chain { chain, result } => (
                chain.layout().1.iter().map(|x| self.operand(x, (0..).map(Some))).collect(),
                result,
            ),
        };
        let (views, steps): (Vec<_>, Vec<_>) = operands?.into_iter().unzip();
        let block = self.first_block(result);
        let size = block.byte_size();
        let kernel = match origin {
            Origin::Matmul { dot, factors, .. } => {
                let factors =
                    [0, 1].map(|i| Strided { element: factors[i].element, view: views[i].clone() });
                let types = factors
                    .each_ref()
                    .map(|x| TensorType::from_dims(x.element, x.view.dims()).ok());
                let types = [types[0].as_ref()?, types[1].as_ref()?];
                exla_kernels::prepare(&Op::Dot(dot.clone()), &factors, &types, &[block])
            }
            Origin::Chain { chain, .. } => {
                Box::new(chain.with_views(block.dims(), views.into_iter()).finish())
            }
        };
        let source = |(&local, steps)| match previous == Some(local) {
            true => Source::Previous,
            false => {
                inputs.push(local);
                Source::Input { index: inputs.len() - 1, steps }
            }
        };
        Some(Stage { kernel, sources: locals.iter().zip(steps).map(source).collect(), size })
    }
}

/// For each axis of a matmul's result, the axis of each factor that it runs along.
fn result_axes(dot: &Dot, [left, right]: &[Strided; 2]) -> Vec<[Option<usize>; 2]> {
    let free = |x: &Strided, batch: &[usize], contract: &[usize]| {
        other_axes(x.view.axes.len(), &[batch, contract].concat()).into_iter().map(Some)
    };
    let batch = dot.left_batch.iter().zip(&dot.right_batch).map(|(&a, &b)| [Some(a), Some(b)]);
    let rows = free(left, &dot.left_batch, &dot.left_contract).map(|axis| [axis, None]);
    let columns = free(right, &dot.right_batch, &dot.right_contract).map(|axis| [None, axis]);
    batch.chain(rows).chain(columns).collect()
}

//! Gathers elementwise ops, and reductions of rows, into chains.
//!
//! An op that a chain can hold is not planned at once. It joins the open group of one of its operands,
//! or opens one. A group is closed, and becomes one step, when something outside needs a value of it.
//! So a group never depends on another open one, and no order of closing them is wrong.

use std::collections::{BTreeMap, HashMap};

use exla_graph::{Dims, Entry, Graph, Node, Op, TensorType, ValueId};
use exla_kernels::{ChainBuilder, Register, Result};

use super::attention::Origin;
use super::builder::{Builder, Location};
use super::steps::Locals;

/// More ops in one group would keep more values than the cache holds.
const MOST_MEMBERS: usize = 96;

/// What a value is to the chain that computes it.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Full,
    /// It has one element for each row.
    Row,
}

struct Group {
    dims: Dims,
    members: Vec<(ValueId, Role)>,
}

#[derive(Default)]
pub struct Chains {
    groups: BTreeMap<usize, Group>,
    /// The group of each value that is not planned yet.
    pending: HashMap<ValueId, (usize, Role)>,
}

fn chainable(graph: &Graph, entry: &Entry) -> bool {
    let types = entry.operands.iter().copied().chain(entry.values.clone()).map(|id| graph.ty(id));
    matches!(&entry.node, Node::Op(op, _) if ChainBuilder::takes(op, types))
}

/// Whether one chain can hold all of these entries, of which there is at least one.
pub fn is_elementwise(graph: &Graph, entries: &[usize]) -> bool {
    let is_scalar_op =
        |entry: &Entry| chainable(graph, entry) && graph.ty(entry.values.start).rank() == 0;
    !entries.is_empty() && entries.iter().all(|&index| is_scalar_op(&graph.entries()[index]))
}

fn row_length(dims: &[usize]) -> usize {
    dims.last().copied().unwrap_or(1)
}

/// Whether `dims` are those of the rows of `whole`, with or without a last axis of one.
fn is_per_row(dims: &[usize], whole: &[usize]) -> bool {
    let rows = &whole[..whole.len() - 1];
    dims == rows
        || dims.split_last() == Some((&1, rows))
        || [dims, rows].concat().iter().all(|&dim| dim == 1)
}

/// The role that an op's result has in a group that one of its operands is in, if it can join.
fn role_beside(
    op: &Op,
    operand: (&TensorType, Role),
    result: &TensorType,
    whole: &[usize],
) -> Option<Role> {
    let (dims, out) = (operand.0.dims(), result.dims());
    match (op, operand.1) {
        (Op::Reduce { .. }, role) => (role == Role::Full).then_some(Role::Row),
        (Op::Reshape { .. } | Op::Broadcast { .. }, Role::Full) => None,
        (_, Role::Full) => (out == whole).then_some(Role::Full),
        _ if row_length(whole) > ChainBuilder::LONGEST_ROW => None,
        (Op::Reshape { .. }, _) => is_per_row(out, whole).then_some(Role::Row),
        (Op::Broadcast { axes, .. }, _) => {
            let stays = axes.iter().enumerate().all(|(from, &to)| from == to || dims[from] == 1);
            (stays && out == whole).then_some(Role::Full)
        }
        _ if out == whole => {
            (dims.len() == whole.len() || operand.0.count() == 1).then_some(Role::Full)
        }
        _ => {
            (is_per_row(out, whole) && (dims == out || operand.0.count() == 1)).then_some(Role::Row)
        }
    }
}

impl Chains {
    /// Puts the entry's op in a group, and says whether it could.
    pub fn admit(&mut self, builder: &mut Builder<'_>, entry: &Entry) -> Result<bool> {
        let (graph, id) = (builder.graph, entry.values.start);
        let (Node::Op(op, _), Some(&first)) = (&entry.node, entry.operands.first()) else {
            return Ok(false);
        };
        let (x, result) = (graph.ty(first), graph.ty(id));
        let (is_pending, length) = (self.pending.contains_key(&first), row_length(x.dims()));
        // The group to open, if there is none to join.
        let own = match op {
            Op::Reshape { .. } | Op::Broadcast { .. } => None,
            Op::Convert | Op::Bitcast if !is_pending && (*op == Op::Bitcast || x == result) => {
                return Ok(false);
            }
            Op::Reduce { axes, .. } => {
                let along_rows = length > 1
                    && axes.contains(&(x.rank() - 1))
                    && result.count() * length == x.count();
                let native = result.element() == result.element().working();
                let fits = length <= ChainBuilder::LONGEST_ROW || (is_pending && native);
                if !along_rows
                    || !fits
                    || !is_per_row(result.dims(), x.dims())
                    || [x, result].iter().any(|ty| ty.element().is_packed())
                {
                    return Ok(false);
                }
                Some((x.dims(), Role::Row))
            }
            _ if chainable(graph, entry) => Some((result.dims(), Role::Full)),
            _ => return Ok(false),
        };

        let mut joined = None::<(Dims, Role)>;
        let mut size = 0;
        for operand in &entry.operands {
            let Some(&(key, role)) = self.pending.get(operand) else { continue };
            let group = &self.groups[&key];
            size += group.members.len();
            let fit = role_beside(op, (graph.ty(*operand), role), result, &group.dims)
                .map(|role| (group.dims.clone(), role));
            match fit.filter(|fit| {
                size < MOST_MEMBERS && joined.as_ref().is_none_or(|joined| joined == fit)
            }) {
                Some(fit) => joined = Some(fit),
                None => self.close(builder, key)?,
            }
        }
        let keys: Vec<_> = entry
            .operands
            .iter()
            .filter_map(|operand| Some(self.pending.get(operand)?.0))
            .collect();
        let (key, role) =
            match (keys.iter().max_by_key(|key| self.groups[key].members.len()), joined, own) {
                (Some(&key), Some((_, role)), _) => (key, role),
                (_, _, Some((dims, role))) => {
                    self.groups.insert(id, Group { dims: dims.into(), members: Vec::new() });
                    (id, role)
                }
                _ => return Ok(false),
            };
        let others = keys
            .iter()
            .filter(|&&other| other != key)
            .filter_map(|other| self.groups.remove(other));
        let members: Vec<_> = others.flat_map(|group| group.members).chain([(id, role)]).collect();
        self.pending.extend(members.iter().map(|&(id, role)| (id, (key, role))));
        self.groups.get_mut(&key).expect("it is open").members.extend(members);
        Ok(true)
    }

    /// Plans the groups that these values are in.
    pub fn close_for(&mut self, builder: &mut Builder<'_>, values: &[ValueId]) -> Result<()> {
        values.iter().try_for_each(|id| {
            self.pending.get(id).copied().map_or(Ok(()), |(key, _)| self.close(builder, key))
        })
    }

    pub fn close_all(&mut self, builder: &mut Builder<'_>) -> Result<()> {
        while let Some(&key) = self.groups.keys().next() {
            self.close(builder, key)?;
        }
        Ok(())
    }

    fn close(&mut self, builder: &mut Builder<'_>, key: usize) -> Result<()> {
        let Group { dims, mut members } = self.groups.remove(&key).expect("it is open");
        members.sort_unstable_by_key(|member| member.0);
        members.iter().for_each(|(id, _)| _ = self.pending.remove(id));
        // The last is first, so that it is the one that may overwrite an input.
        let outputs: Vec<_> =
            members.iter().rev().copied().filter(|&(id, _)| builder.remaining[id] > 0).collect();
        let types: Vec<_> = outputs.iter().map(|&(id, _)| builder.graph.ty(id).clone()).collect();
        let locations = plan_chain(builder, &dims, &members, &outputs, &types)?;
        outputs.iter().zip(locations).for_each(|(&(id, _), location)| builder.bind(id, location));
        Ok(())
    }
}

/// Plans ops on scalars as one chain over `result`'s dimensions, which their parameters must have.
pub fn plan_lanes(
    builder: &mut Builder<'_>,
    entries: &[usize],
    output: ValueId,
    result: &TensorType,
) -> Result<Location> {
    let members: Vec<_> = entries
        .iter()
        .map(|&index| (builder.graph.entries()[index].values.start, Role::Full))
        .collect();
    Ok(plan_chain(
        builder,
        result.dims(),
        &members,
        &[(output, Role::Full)],
        std::slice::from_ref(result),
    )?
    .remove(0))
}

fn plan_chain(
    builder: &mut Builder<'_>,
    dims: &[usize],
    members: &[(ValueId, Role)],
    outputs: &[(ValueId, Role)],
    types: &[TensorType],
) -> Result<Vec<Location>> {
    let (graph, mut chain) = (builder.graph, ChainBuilder::new(dims));
    let (mut registers, mut inputs) =
        (HashMap::<ValueId, Register>::new(), Vec::<(Location, Register)>::new());
    let mut work = 0u64;
    for &(id, role) in members {
        let (op, operands) = graph.op_of(id).expect("a member is an op");
        let (result, mut sources) = (graph.ty(id), Vec::new());
        for &operand in operands {
            if let Some(&register) = registers.get(&operand) {
                sources.push(register);
                continue;
            }
            let mut x = readable(builder, operand)?;
            if role == Role::Row && !matches!(op, Op::Reduce { .. }) {
                let rows: Dims = dims[..dims.len() - 1].iter().copied().chain([1]).collect();
                x = x.viewed(
                    x.view()
                        .broadcast_to(result.dims())
                        .reshaped(&rows)
                        .expect("only axes of one differ"),
                );
            }
            let (element, is_uniform) = (x.strided.element, x.view().span().len() == 1);
            let same = |(known, _): &&(Location, _)| {
                (known.local, known.strided.element, known.view()) == (x.local, element, x.view())
            };
            sources.push(
                match (
                    builder.constants.get(&x.local).filter(|_| is_uniform),
                    inputs.iter().find(same),
                ) {
                    (Some(bytes), _) => chain.constant(
                        element,
                        &bytes[x.view().offset as usize * element.bits() / 8..]
                            [..element.bits() / 8],
                    ),
                    (None, Some(&(_, register))) => register,
                    (None, None) => {
                        inputs.push((x.clone(), chain.input(&x.strided)));
                        inputs[inputs.len() - 1].1
                    }
                },
            );
        }
        let operand_types: Vec<_> = operands.iter().map(|&id| graph.ty(id)).collect();
        work = work.saturating_add(exla_kernels::work(
            op,
            &operand_types,
            std::slice::from_ref(result),
        ));
        let register = match op {
            Op::Reshape { .. } | Op::Broadcast { .. } => sources[0],
            Op::Reduce { reducer, .. } => chain.reduce(*reducer, sources[0], result.element()),
            _ => chain.op(op, &sources, result),
        };
        registers.insert(id, register);
    }
    for (id, role) in outputs {
        if *role == Role::Row {
            chain.output_for_rows(registers[id])
        } else {
            chain.output(registers[id])
        }
    }
    let locals: Locals = inputs.iter().map(|(x, _)| x.local).collect();
    let reads_matmul =
        |local| matches!(builder.origins.get(local), Some((Origin::Matmul { .. }, _)));
    let origin = match (outputs, types) {
        ([(_, Role::Full)], [result]) if locals.iter().any(reads_matmul) => {
            Some(Origin::Chain { chain: chain.clone().into(), result: result.clone() })
        }
        _ => None,
    };
    let locations = builder.kernel(Box::new(chain.finish()), locals, types, work)?;
    builder.origins.extend(origin.map(|origin| (locations[0].local, (origin, work))));
    Ok(locations)
}

/// A chain reads along rows, which for a large transposed tensor would miss the cache every time.
fn readable(builder: &mut Builder<'_>, id: ValueId) -> Result<Location> {
    let x = builder.locate(id)?;
    let axes = x.view().merged().axes;
    let is_transposed = axes[axes.len() - 1].1.abs() > 4 && axes.iter().any(|axis| axis.1 == 1);
    let is_large = x.view().count() >= 4096 && x.view().count() == builder.graph.ty(id).count();
    if is_transposed && is_large { builder.materialize(id) } else { Ok(x) }
}

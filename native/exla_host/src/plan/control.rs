//! Walks a graph's scopes, and plans the nodes that have regions or effects.

use exla_graph::ElementType::{Pred, U8};
use exla_graph::passes::counting::counter;
use exla_graph::scopes::Scopes;
use exla_graph::{Dims, Entry, Node, Op, Padding, Region, TensorType, ValueId, Window, other_axes};
use exla_kernels::{Result, View};

use super::builder::{Builder, Location};
use super::chains::{self, Chains};
use super::steps::{Action, Block, Callee, ExternalCall, Fold, Local, Locals};
use super::{epilogues, ops};
use crate::jit::{self, CompiledLoop, Site};

/// Plans the entries of a scope, whose parameters must be bound.
fn plan_scope(builder: &mut Builder<'_>, scopes: &Scopes, scope: usize) -> Result<()> {
    let mut chains = Chains::default();
    for index in builder.checks.hoisted_from(scope, scopes) {
        ops::check_indices(builder, index)?;
    }
    for group in epilogues::group(builder, &scopes.all[scope].entries) {
        let done = if group.len() > 1 { epilogues::plan(builder, &mut chains, &group)? } else { 0 };
        for (position, &index) in group.iter().enumerate() {
            let entry = &builder.graph.entries()[index];
            if builder.checks.home(index) == Some(scope) {
                chains.close_for(builder, &entry.operands[1..2])?;
                ops::check_indices(builder, index)?;
            }
            let is_planned = position < done || matches!(entry.node, Node::Constant(..));
            if !is_planned && !chains.admit(builder, entry)? {
                // An open group may read memory that a barrier changes, or a value that it uses inside.
                match epilogues::is_barrier(entry) {
                    true => chains.close_all(builder)?,
                    false => chains.close_for(builder, &entry.operands)?,
                }
                let results = plan_entry(builder, scopes, entry, scopes.first_child[index])?;
                let each = entry.values.clone().zip(results);
                each.for_each(|(id, location)| builder.bind(id, location));
            }
            entry.operands.iter().for_each(|&id| builder.remaining[id] -= 1);
        }
    }
    chains.close_all(builder)
}

/// Plans a function. `finish` may change each result before it is made whole.
pub fn plan_block(
    builder: &mut Builder<'_>,
    scopes: &Scopes,
    (scope, region): (usize, &Region),
    parameters: &[Location],
    finish: fn(&mut Builder<'_>, Location) -> Result<Location>,
) -> Result<Block> {
    let outer_parts = std::mem::take(&mut builder.parts);
    let (steps, results) = builder.nested(parameters, |builder| {
        for (&id, parameter) in region.parameters.iter().zip(parameters) {
            let parameter = builder.convert(parameter.clone(), builder.graph.ty(id).element())?;
            builder.bind(id, parameter);
        }
        plan_scope(builder, scopes, scope)?;
        let each = region.results.iter().map(|&id| {
            let result = builder.locate(id).and_then(|result| finish(builder, result))?;
            builder.whole(&result)
        });
        each.collect::<Result<Vec<_>>>()
    })?;
    builder.parts = outer_parts;
    let parameters = parameters.iter().map(|parameter| parameter.local).collect();
    Ok(Block { parameters, steps, results, ..Block::default() })
}

pub fn as_it_is(_: &mut Builder<'_>, x: Location) -> Result<Location> {
    Ok(x)
}

fn as_truth(builder: &mut Builder<'_>, x: Location) -> Result<Location> {
    if x.strided.element == U8 { Ok(x) } else { builder.convert(x, Pred) }
}

fn unpacked(builder: &mut Builder<'_>, x: Location) -> Result<Location> {
    let element = x.strided.element.unpacked();
    builder.convert(x, element)
}

fn whole_locals(builder: &mut Builder<'_>, values: &[ValueId]) -> Result<Locals> {
    values.iter().map(|&id| builder.locate(id).and_then(|x| builder.whole(&x))).collect()
}

fn plan_entry(
    builder: &mut Builder<'_>,
    scopes: &Scopes,
    entry: &Entry,
    child: usize,
) -> Result<Vec<Location>> {
    let (graph, operands) = (builder.graph, &entry.operands);
    let types: Vec<_> = entry.values.clone().map(|id| graph.ty(id).clone()).collect();
    match &entry.node {
        Node::Op(op, _) => return ops::plan(builder, op, operands, &types),
        Node::Kernel(call) => return ops::plan(builder, &call.op, operands, &types),
        Node::Barrier => return Ok(vec![builder.locate(operands[0])?]),
        Node::Fold { reducer, .. } | Node::WindowFold { reducer, .. } => {
            return Ok(vec![plan_fold(builder, scopes, entry, (child, reducer), &types[0])?]);
        }
        _ => {}
    }
    let outputs: Vec<_> = types.iter().map(|ty| builder.fresh(ty)).collect();
    let (action, inputs) = match &entry.node {
        Node::If([then, otherwise]) => {
            let condition = builder.locate(operands[0]).and_then(|x| as_truth(builder, x))?;
            let condition = builder.whole(&condition)?;
            let then = plan_block(builder, scopes, (child, then), &[], as_it_is)?;
            let otherwise = plan_block(builder, scopes, (child + 1, otherwise), &[], as_it_is)?;
            (Action::Branch([then, otherwise].into()), Locals::from_elem(condition, 1))
        }
        Node::While([condition, body]) => {
            let mut inputs = initial_state(builder, entry, body)?;
            let site = Site { graph, scopes, checks: builder.checks, entry, child };
            let (compiled, handed_over) = (compile(builder, &site), Locals::new());
            builder.work = None;
            if let Some(code) = compiled {
                inputs.extend(whole_locals(builder, &code.captures)?);
                (Action::Compiled { code: code.into(), handed_over }, inputs)
            } else {
                let condition =
                    plan_block(builder, scopes, (child, condition), &outputs, as_truth)?;
                let body = plan_block(builder, scopes, (child + 1, body), &outputs, as_it_is)?;
                (Action::Loop { blocks: [condition, body].into(), handed_over }, inputs)
            }
        }
        Node::Switch(cases) => {
            let choice = whole_locals(builder, operands)?;
            let each =
                (child..).zip(cases).map(|case| plan_block(builder, scopes, case, &[], as_it_is));
            (Action::Switch(each.collect::<Result<_>>()?), choice)
        }
        Node::CustomCall(call) => {
            plan_call(builder, Callee::Handler(call.clone()), operands, types)?
        }
        Node::Effect(effect, _) => plan_call(builder, Callee::Effect(*effect), operands, types)?,
        _ => {
            unreachable!("parameters are bound by their regions, and constants when they are used")
        }
    };
    builder.push(action, inputs, outputs.iter().map(|output| output.local).collect());
    Ok(outputs)
}

/// A loop that may end early may never write most of a tensor that it fills slice by slice.
fn initial_state(builder: &mut Builder<'_>, entry: &Entry, body: &Region) -> Result<Locals> {
    let (graph, mut locals) = (builder.graph, Locals::new());
    let may_end_early = counter(graph, entry).is_none();
    for (at, &id) in entry.operands.iter().enumerate() {
        let is_filled = matches!(graph.op_of(body.results[at]), Some((Op::PutSlice, operands)) if operands[0] == body.parameters[at]);
        let x = builder.locate(id)?;
        let zeros = (may_end_early && is_filled).then(|| builder.untouched_zeros(&x)).flatten();
        let own = zeros.or_else(|| is_filled.then(|| builder.refilled(&x)).flatten());
        locals.push(builder.whole(&own.unwrap_or(x))?);
    }
    Ok(locals)
}

fn compile(builder: &mut Builder<'_>, site: &Site<'_>) -> Option<CompiledLoop> {
    if !builder.log.allows(jit::NAME) {
        return None;
    }
    let compiled =
        CompiledLoop::new(site, |id| builder.locate(id).is_ok_and(|x| builder.is_whole(&x)));
    let code = compiled.inspect_err(|reason| builder.log.decline(jit::NAME, reason)).ok()?;
    builder.log.record(jit::NAME);
    code.uses.iter().for_each(|&id| builder.remaining[id] -= 1);
    Some(code)
}

fn plan_call(
    builder: &mut Builder<'_>,
    callee: Callee,
    operands: &[ValueId],
    results: Vec<TensorType>,
) -> Result<(Action, Locals)> {
    let types = operands.iter().map(|&id| builder.graph.ty(id).clone()).collect();
    builder.calls.push(ExternalCall { callee, operands: types, results });
    builder.work = None;
    Ok((Action::Call(builder.calls.len() - 1), whole_locals(builder, operands)?))
}

/// A reducer of elementwise ops works on all results at once. Any other runs for each by itself.
fn plan_fold(
    builder: &mut Builder<'_>,
    scopes: &Scopes,
    entry: &Entry,
    (scope, reducer): (usize, &Region),
    result: &TensorType,
) -> Result<Location> {
    let mut stored = |id| {
        let x = builder.locate(id).and_then(|x| builder.convert(x, result.element()))?;
        unpacked(builder, x)
    };
    let (mut x, initial) = (stored(entry.operands[0])?, stored(entry.operands[1])?);
    let (runs, steps) = match &entry.node {
        Node::WindowFold { window, .. } => {
            x = padded(builder, x, &initial, window)?;
            let (mut runs, mut steps) = (x.view().clone(), x.view().clone());
            for (axis, &count) in result.dims().iter().enumerate() {
                runs.narrow(axis, 0, count, window.strides[axis] as isize);
                steps.narrow(axis, 0, window.dims[axis], window.dilations[axis] as isize);
            }
            (runs, steps)
        }
        Node::Fold { axes, .. } => {
            x = Location::whole(builder.whole(&x)?, &x.ty());
            let kept = other_axes(x.view().axes.len(), axes);
            (x.view().permuted(&kept), x.view().permuted(&other_axes(x.view().axes.len(), &kept)))
        }
        _ => unreachable!("it is a fold"),
    };

    let (element, entries) = (x.strided.element, &scopes.all[scope].entries);
    let is_computed = entries.contains(&builder.graph.position(reducer.results[0]));
    let together = is_computed
        && !result.element().is_packed()
        && !builder.checks.are_in(scope, 1)
        && chains::is_elementwise(builder.graph, entries);
    let lanes = if together { runs.clone() } else { View::dense(&[]) };
    let accumulator =
        TensorType::from_dims(element, lanes.dims()).expect("it is no larger than the result");
    let parameters = [
        Location { local: builder.local(None), ..x.viewed(lanes.clone()) },
        builder.fresh(&accumulator),
    ];
    let body = if together {
        let (steps, result) = builder.nested(&parameters, |builder| {
            reducer
                .parameters
                .iter()
                .zip(&parameters)
                .for_each(|(&id, parameter)| builder.bind(id, parameter.clone()));
            chains::plan_lanes(builder, entries, reducer.results[0], &accumulator)
        })?;
        Block {
            parameters: parameters.iter().map(|x| x.local).collect(),
            steps,
            results: vec![result.local],
            ..Block::default()
        }
    } else {
        plan_block(builder, scopes, (scope, reducer), &parameters, unpacked)?
    };

    let in_bytes = |mut view: View| {
        view.axes.iter_mut().for_each(|axis| axis.1 *= (element.bits() / 8) as isize);
        view.merged()
    };
    let runs = in_bytes(if together { View::dense(&[]) } else { runs });
    let fold = Fold { body, runs, steps: in_bytes(steps), size: accumulator.byte_size() };
    let initial: Local =
        builder.whole(&initial.viewed(initial.view().broadcast_to(&lanes.dims())))?;
    let output = builder.fresh(&result.with_element(element));
    builder.push(
        Action::Fold(fold.into()),
        [x.local, initial][..].into(),
        [output.local][..].into(),
    );
    builder.work = None;
    builder.convert(output, result.element())
}

fn padded(
    builder: &mut Builder<'_>,
    x: Location,
    fill: &Location,
    window: &Window,
) -> Result<Location> {
    let padding =
        window.padding.iter().map(|&(low, high)| Padding { low, high, interior: 0 }).collect();
    let size =
        |(axis, (low, high)): (&(usize, isize), &(i64, i64))| (axis.0 as i64 + low + high) as usize;
    let dims: Dims = x.view().axes.iter().zip(&window.padding).map(size).collect();
    let ty = TensorType::from_dims(x.strided.element, dims).expect("inference has checked it");
    Ok(builder.op(&Op::Pad { padding }, &[x, fill.clone()], &[ty])?.remove(0))
}

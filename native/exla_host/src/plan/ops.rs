//! Plans one op: as a view if it only rearranges its operand, and otherwise as a kernel.

use exla_graph::{Dims, Domain, ElementType, Entry, Fused, Op, TensorType, ValueId};
use exla_kernels::{Attention, Result, Strided, View, index_of, prepare_index_check};

use super::builder::{Builder, Location};
use super::steps::{Action, Local, Locals, Shift};

pub fn plan(
    builder: &mut Builder<'_>,
    op: &Op,
    operands: &[ValueId],
    results: &[TensorType],
) -> Result<Vec<Location>> {
    if let Some(view) = as_view(builder, op, operands, &results[0])? {
        return Ok(vec![view]);
    }
    if let &Op::Fused(Fused::TiledAttention { softmax, .. }) = op {
        return attend(builder, op, operands, softmax, results);
    }
    if matches!(op, Op::PutSlice | Op::Scatter { .. }) {
        detach_parts(builder, operands[0])?;
    }
    let mut locations =
        operands.iter().map(|&id| builder.locate(id)).collect::<Result<Vec<_>>>()?;
    let mut ends = None;
    if *op == Op::PutSlice
        && 4 * locations[1].view().count() <= results[0].count()
        && let Some(zeros) = builder.untouched_zeros(&locations[0])
    {
        (locations[0], ends) = (zeros, update_ends(builder, &locations));
    }
    if matches!(op, Op::PutSlice | Op::Scatter { .. }) {
        locations[0] = builder.refilled(&locations[0]).unwrap_or_else(|| locations[0].clone());
    }
    // An index is clamped, so one entry can stand for all of an axis that only repeats. Nx
    // broadcasts a whole tensor like that to slice it at vectorized starts.
    if let Op::Gather { axes } = op {
        let mut view = locations[0].view().clone();
        axes.iter().for_each(|&axis| {
            view.axes[axis].0 = if view.axes[axis].1 == 0 { 1 } else { view.axes[axis].0 }
        });
        if view.is_contiguous() {
            locations[0] = locations[0].viewed(view);
        }
    }
    // A copy that the kernel needs is made here, where the value's other uses can share it.
    let types: Vec<_> = operands.iter().map(|&id| builder.graph.ty(id)).collect();
    for (index, location) in locations.iter_mut().enumerate().take(3) {
        if !location.view().is_contiguous()
            && !exla_kernels::reads_views(op, index, &types, &results[0])
        {
            *location = builder.materialize(operands[index])?;
        }
    }
    let outputs = builder.op(op, &locations, results)?;
    builder
        .updated_zeros
        .extend(ends.map(|ends| (outputs[0].local, (outputs[0].view().clone(), ends))));
    Ok(outputs)
}

/// Where the update of a `put_slice` ends on each axis, if its starts are constants.
fn update_ends(builder: &Builder<'_>, operands: &[Location]) -> Option<Dims> {
    let [whole, update] = [0, 1].map(|i| operands[i].view().dims());
    let end = |(axis, start): (usize, &Location)| {
        let start = index_of(&start.strided, builder.constants.get(&start.local)?).max(0) as usize;
        Some(start.min(whole[axis] - update[axis]) + update[axis])
    };
    operands[2..].iter().enumerate().map(end).collect()
}

/// How many keys have values, if those of the others are known to be zeros, as in a fresh cache.
fn written_values(builder: &Builder<'_>, local: Local, values: &View) -> Option<usize> {
    let (whole, ends) = builder.updated_zeros.get(&local)?;
    let axis = whole.axes.iter().position(|&axis| axis == values.axes[2])?;
    let is_transposed = values.axes.iter().all(|axis| axis.0 == 1 || whole.axes.contains(axis));
    (values.offset == 0 && is_transposed).then_some(ends[axis])
}

fn attend(
    builder: &mut Builder<'_>,
    op: &Op,
    operands: &[ValueId],
    softmax: ElementType,
    results: &[TensorType],
) -> Result<Vec<Location>> {
    let types: Vec<_> = operands.iter().map(|&id| builder.graph.ty(id)).collect();
    let each = operands.iter().map(|&id| builder.locate(id).map(|x| (x.local, x.strided)));
    let (inputs, views): (Locals, Vec<_>) = each.collect::<Result<_>>()?;
    let kernel =
        Attention::new(&views, softmax, written_values(builder, inputs[2], &views[2].view));
    let (view, work) = (kernel.result(), exla_kernels::work(op, &types, results));
    Ok(vec![builder.kernel(Box::new(kernel), inputs, results, work)?[0].viewed(view)])
}

/// Checks the indices of the op at this position. Constant ones that are out of range get a step
/// too, since it may be in a branch that is never taken.
pub fn check_indices(builder: &mut Builder<'_>, position: usize) -> Result<()> {
    let graph = builder.graph;
    let entry @ Entry { operands, .. } = &graph.entries()[position];
    let mut indices = builder.locate(operands[1])?;
    if !indices.view().is_contiguous() {
        indices = builder.materialize(operands[1])?;
    }
    let domain = Domain::of_entry(graph, entry).expect("it is checked");
    let check = prepare_index_check(&indices.strided, domain);
    let known = builder.constants.get(&indices.local);
    if known.is_none_or(|bytes| check.run(&[bytes], &mut []).is_err()) {
        let work = indices.view().count() as u64 / 4;
        builder.push_kernel(check, Locals::from_elem(indices.local, 1), Locals::new(), work);
    }
    Ok(())
}

/// Copies the small views on a tensor that is about to be updated. If they stayed views, the update
/// would have to copy the whole tensor instead.
fn detach_parts(builder: &mut Builder<'_>, tensor: ValueId) -> Result<()> {
    let local = builder.locate(tensor)?.local;
    if builder.remaining[tensor] > 1 || builder.constants.contains_key(&local) {
        return Ok(());
    }
    for part in builder.parts.remove(&local).unwrap_or_default() {
        let at = builder.locate(part)?.local;
        if part != tensor && builder.remaining[part] > 0 && builder.locals[at].root == local {
            builder.materialize(part)?;
        }
    }
    Ok(())
}

fn as_view(
    builder: &mut Builder<'_>,
    op: &Op,
    operands: &[ValueId],
    result: &TensorType,
) -> Result<Option<Location>> {
    let packed = result.element().is_packed();
    if let (&Op::Iota { axis: Some(axis), .. }, false) = (op, packed) {
        let line = TensorType::new(result.element(), [result.dims()[axis]]).expect("it is smaller");
        let counted =
            builder.op(&Op::Iota { dims: line.dims().into(), axis: None }, &[], &[line])?.remove(0);
        return Ok(Some(counted.viewed(counted.view().broadcast(result.dims(), &[axis]))));
    }
    let Some(&first) = operands.first() else { return Ok(None) };
    let x = builder.locate(first)?;
    let view = match op {
        Op::Bitcast | Op::Convert
            if *op == Op::Bitcast || x.strided.element == result.element() =>
        {
            let strided = Strided { element: result.element(), view: x.view().clone() };
            return Ok(Some(Location { local: x.local, strided }));
        }
        Op::Reshape { dims } => match x.view().reshaped(dims) {
            Some(view) => view,
            None => return Ok(Some(builder.materialize(first)?.viewed(View::dense(dims)))),
        },
        // Packed elements have no addresses.
        _ if packed => return Ok(None),
        Op::Broadcast { dims, axes } => x.view().broadcast(dims, axes),
        Op::Transpose { axes } => x.view().permuted(axes),
        Op::Reverse { axes } => x.view().reversed(axes),
        Op::Slice { lengths, strides } => {
            return slice(builder, x, &operands[1..], lengths, strides).map(Some);
        }
        _ => return Ok(None),
    };
    Ok(Some(x.viewed(view)))
}

fn slice(
    builder: &mut Builder<'_>,
    x: Location,
    starts: &[ValueId],
    lengths: &[usize],
    steps: &[usize],
) -> Result<Location> {
    let (mut view, mut shifts, mut inputs) =
        (x.view().clone(), Vec::new(), Locals::from_elem(x.local, 1));
    for (axis, &start) in starts.iter().enumerate() {
        let (start, (size, stride)) = (builder.locate(start)?, view.axes[axis]);
        let last = size - lengths[axis];
        let first = match builder.constants.get(&start.local) {
            Some(bytes) => (index_of(&start.strided, bytes).max(0) as usize).min(last),
            None if last == 0 || stride == 0 => 0,
            None => {
                let width = (x.strided.element.bits() / 8) as isize;
                inputs.push(start.local);
                shifts.push(Shift { start: start.strided, last, stride: stride * width });
                if stride < 0 { last } else { 0 }
            }
        };
        view.narrow(axis, first, lengths[axis].div_ceil(steps[axis]), steps[axis] as isize);
    }
    if shifts.is_empty() {
        return Ok(x.viewed(view));
    }
    let local = builder.local(None);
    builder.locals[local].root = builder.locals[x.local].root;
    builder.push(Action::Shift(shifts), inputs, [local][..].into());
    Ok(Location { local, ..x.viewed(view) })
}

//! Values that Nx documents as errors. A compiled program does not refuse a singular system.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use exla_graph::ElementType::{Pred, S64, U64};
use exla_graph::{Domain, Op};

use crate::context::threads::for_ranges;
use crate::number::Number;
use crate::{Error, Input, Result};

/// Refuses indices that are out of bounds, negative shifts and singular triangular systems.
#[inline]
pub fn check_values(op: &Op, inputs: &[Input<'_>]) -> Result<()> {
    match (op, inputs) {
        (Op::TriangularSolve { .. }, _) => check_diagonal(inputs[0]),
        (_, [first, second, ..]) => {
            Domain::of(op, first.ty).map_or(Ok(()), |domain| check_domain(*second, &domain))
        }
        _ => Ok(()),
    }
}

pub(crate) fn check_domain(given: Input<'_>, domain: &Domain) -> Result<()> {
    match domain {
        Domain::Indices { dims, axes } => check_indices(given, dims, axes),
        &Domain::Shift { is_left } => check_shift(is_left, given),
    }
}

/// The indices address `axes` of `dims`, in turn.
fn check_indices(given: Input<'_>, dims: &[usize], axes: &[usize]) -> Result<()> {
    let element = given.ty.element().unpacked();
    // Nearly always all are in bounds, which this finds out many at a time.
    let (sizes, indices) = (exla_graph::pick(dims, axes), given.to(element)?);
    if element.is_integer() && with_integer!(element, T => all_below::<T>(indices.values(), &sizes))
    {
        return Ok(());
    }
    let indices = given.to(S64)?;
    let indices = indices.values::<i64>();
    let mut each = indices.iter().zip(axes.iter().cycle());
    match each.find(|&(&index, &axis)| index as u64 >= dims[axis] as u64) {
        Some((&index, &axis)) => {
            let index =
                if given.ty.element() == U64 { (index as u64).into() } else { index.into() };
            Err(Error::IndexOutOfBounds { index, axis, dims: dims.into() })
        }
        None => Ok(()),
    }
}

/// Whether each index is below the size of its axis. They go through `sizes` in turn.
fn all_below<T: Number + TryFrom<usize>>(indices: &[T], sizes: &[usize]) -> bool {
    const PATTERN: usize = 256;
    #[inline(always)]
    fn within<T: Number>(indices: &[T], lasts: &[T]) -> bool {
        let mut all = true;
        for (&index, &last) in indices.iter().zip(lasts) {
            all &= (index >= T::ZERO) & (index <= last);
        }
        all
    }
    if sizes.is_empty() || sizes.contains(&0) {
        return false;
    }
    let last = |size: &usize| T::try_from(size - 1).unwrap_or(T::HIGHEST);
    if indices.len() <= 16 {
        let mut each = indices.iter().zip(sizes.iter().map(last).cycle());
        return each.all(|(&index, last)| index >= T::ZERO && index <= last);
    }
    let lasts = &mut [T::ZERO; PATTERN][..PATTERN - PATTERN % sizes.len()];
    lasts
        .iter_mut()
        .zip(sizes.iter().map(last).cycle())
        .take(indices.len())
        .for_each(|(dst, last)| *dst = last);
    let outside = AtomicBool::new(false);
    let checked = for_ranges(indices.len().div_ceil(lasts.len()), PATTERN, &|mut blocks| {
        if !blocks.all(|block| vectorized!(within(&indices[block * lasts.len()..], lasts))) {
            outside.store(true, Relaxed);
        }
        Ok(())
    });
    checked.is_ok() && !outside.into_inner()
}

fn check_shift(is_left: bool, amounts: Input<'_>) -> Result<()> {
    if !amounts.ty.element().is_signed() {
        return Ok(());
    }
    match amounts.to(S64)?.values::<i64>().iter().find(|amount| **amount < 0) {
        Some(&amount) => Err(Error::NegativeShift { is_left, amount: amount.into() }),
        None => Ok(()),
    }
}

fn check_diagonal(a: Input<'_>) -> Result<()> {
    let size = a.ty.dims()[a.ty.rank() - 1];
    let nonzero = a.to(Pred)?;
    let mut matrices = nonzero.input().bytes.chunks_exact(size * size);
    match matrices.any(|matrix| matrix.iter().step_by(size + 1).any(|&flag| flag == 0)) {
        true => Err(Error::Singular),
        false => Ok(()),
    }
}

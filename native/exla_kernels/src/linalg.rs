//! Batches of dense linear algebra.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use exla_graph::ElementType::{C64, C128, F32, F64};
use exla_graph::{ElementType, Linalg, Transform};
use exla_linalg::{Decomposition, Element, Matrix, Triangular};
use smallvec::SmallVec;

use crate::context::threads::{Shared, copy_bytes, for_ranges, thread_count};
use crate::elementwise::convert::convert;
use crate::tensor::Scratch;
use crate::{Error, Input, Output, Result, check_room};

/// Up to this side, double precision costs next to nothing and gives correctly rounded results.
const DOUBLE_UP_TO: usize = 32;

/// The same goes for this many columns, however long they are.
const NARROW: usize = 8;

/// The side from which one matrix gains from threads.
fn parallel_from(op: Linalg) -> usize {
    if op == Linalg::Eigh { 160 } else { 384 }
}

fn native_element(element: ElementType) -> Element {
    match element {
        F32 => Element::F32,
        F64 => Element::F64,
        C64 => Element::C64,
        C128 => Element::C128,
        _ => unreachable!("linear algebra is done in a working type"),
    }
}

fn decomposition(op: Linalg) -> Decomposition {
    match op {
        Linalg::Cholesky => Decomposition::Cholesky,
        Linalg::QrReduced => Decomposition::QrReduced,
        Linalg::QrComplete => Decomposition::QrComplete,
        Linalg::Eigh => Decomposition::Eigh,
        Linalg::SvdThin => Decomposition::SvdThin,
        Linalg::SvdFull => Decomposition::SvdFull,
        Linalg::Lu => Decomposition::Lu,
        Linalg::Solve => Decomposition::Solve,
        Linalg::Determinant => Decomposition::Determinant,
    }
}

fn computed_in(result: ElementType, double: bool) -> ElementType {
    match (double, result.is_complex()) {
        (true, true) => C128,
        (true, false) => F64,
        (false, _) => result.working(),
    }
}

/// Runs `op` on each matrix, and fails at the end if any system was singular.
pub fn run(op: Linalg, inputs: &[Input<'_>], outputs: &mut [Output<'_>]) -> Result<()> {
    let &[.., rows, columns] = inputs[0].ty.dims() else { unreachable!("the rank was checked") };
    let (count, side) = (inputs[0].ty.count() / (rows * columns), rows.max(columns));
    let result = outputs[outputs.len() - 1].ty.element();
    let narrow = rows.min(columns) <= NARROW && matches!(op, Linalg::QrReduced | Linalg::SvdThin);
    let element = computed_in(result, side <= DOUBLE_UP_TO || narrow);
    let epsilon = if matches!(result, F64 | C128) { f64::EPSILON } else { f32::EPSILON.into() };
    let matrix = Matrix { element: native_element(element), rows, columns, epsilon };
    // faer aborts when it cannot allocate, so ask first for as much as it may need.
    let largest =
        outputs.iter().map(|out| out.ty.count()).fold(inputs[0].ty.count(), usize::max) / count;
    if largest > 1 << 22 {
        check_room(largest * element.bits())?;
    }

    let inputs = inputs.iter().map(|x| x.to(element)).collect::<Result<Vec<_>>>()?;
    let needs_scratch = |out: &Output<'_>| {
        (out.ty.element() != element).then(|| Scratch::new(out.ty.with_element(element)))
    };
    let mut scratches =
        outputs.iter().map(|out| needs_scratch(out).transpose()).collect::<Result<Vec<_>>>()?;
    let results: SmallVec<[_; 3]> = (outputs.iter_mut().zip(&mut scratches))
        .map(|(out, scratch)| {
            scratch.as_mut().map_or(&mut *out.bytes, |scratch| scratch.output().bytes)
        })
        .map(|bytes| (Shared::new(bytes.as_mut_ptr()), bytes.len() / count))
        .collect();

    let threads = if side >= parallel_from(op) && !narrow { thread_count() } else { 1 };
    let singular = AtomicBool::new(false);
    // Matrices that do not gain from threads go to a thread each.
    let cost = if threads == 1 { rows * columns * rows.min(columns) + 512 } else { 0 };
    for_ranges(count, cost, &|indices| {
        for index in indices {
            let whole = inputs.iter().map(|x| x.input().bytes);
            let operands: SmallVec<[_; 2]> = whole
                .map(|bytes| &bytes[index * (bytes.len() / count)..][..bytes.len() / count])
                .collect();
            // SAFETY: each matrix is inside its result, and goes to one task.
            let part = |(start, size): &(Shared<u8>, usize)| unsafe {
                std::slice::from_raw_parts_mut(start.at((index * size) as isize), *size)
            };
            let mut parts: SmallVec<[_; 3]> = results.iter().map(part).collect();
            if exla_linalg::decompose(decomposition(op), matrix, &operands, &mut parts, threads) {
                singular.store(true, Relaxed);
            }
        }
        Ok(())
    })?;
    for (out, scratch) in outputs.iter_mut().zip(&scratches) {
        scratch.as_ref().map_or(Ok(()), |scratch| convert(scratch.input(), out))?;
    }
    if singular.into_inner() { Err(Error::Singular) } else { Ok(()) }
}

/// Solves each triangular system. A zero on a diagonal gives a solution that is not finite.
pub fn triangular_solve(
    lower: bool,
    left_side: bool,
    transform: Transform,
    inputs: &[Input<'_>],
    out: &mut Output<'_>,
) -> Result<()> {
    let side = inputs[0].ty.dims()[inputs[0].ty.rank() - 1];
    let count = inputs[0].ty.count() / (side * side);
    let vectors = out.ty.count() / count / side;
    let element = computed_in(out.ty.element(), side.max(vectors) <= DOUBLE_UP_TO);
    let (a, b) = (inputs[0].to(element)?, inputs[1].to(element)?);
    let system = Triangular {
        side,
        lower,
        left_side,
        transpose: transform == Transform::Transpose,
        conjugate: transform == Transform::Conjugate,
    };
    let threads = if (side * side).saturating_mul(vectors) >= 1 << 25 { thread_count() } else { 1 };
    out.via(element, |out| {
        copy_bytes(b.input().bytes, out.bytes);
        let matrices = a.input().bytes.chunks_exact(a.input().bytes.len() / count);
        for (a, x) in matrices.zip(out.bytes.chunks_exact_mut(out.bytes.len() / count)) {
            exla_linalg::triangular_solve(native_element(element), system, a, x, threads);
        }
        Ok(())
    })
}

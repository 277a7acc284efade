//! Fourier transforms, on `rustfft`.

use std::sync::Arc;

use bytemuck::cast_slice_mut;
use exla_graph::ElementType::{self, C128};
use exla_graph::{Dims, Padding, pick};
use parking_lot::Mutex;
use rustfft::num_complex::Complex;
use rustfft::{Fft, FftDirection, FftPlanner};

use crate::Result;
use crate::context::block::check_room;
use crate::context::threads::for_chunks;
use crate::elementwise::convert::convert;
use crate::kernel::Strided;
use crate::movement::pad::Pad;
use crate::movement::shape::transpose;
use crate::tensor::{Input, Output, Scratch, intermediate};

/// Up to this length and this many elements, double precision costs little and gives correctly
/// rounded results.
const DOUBLE_UP_TO: [usize; 2] = [32, 1024];
/// About how many elements go through all of the steps together, and so stay in the cache.
const PIECE: usize = 2048;
const KEPT_PLANS: usize = 16;
/// A longer transform takes about as long to run as to plan, and its plan is large.
const KEPT_UP_TO: usize = 1 << 20;

pub fn run(
    x: Input<'_>,
    inverse: bool,
    axis: usize,
    epsilon: f64,
    out: &mut Output<'_>,
) -> Result<()> {
    let (length, last) = (out.ty.dims()[axis], out.ty.rank() - 1);
    let is_small = length <= DOUBLE_UP_TO[0] && out.ty.count() <= DOUBLE_UP_TO[1];
    let element = if is_small { C128 } else { out.ty.element() };
    mark!(if element == C128 { "double transform" } else { "single transform" });
    // The library aborts when it cannot allocate its tables.
    if length > KEPT_UP_TO {
        check_room(16 * length * element.bits() / 8)?;
    }
    let (mut swap, mut padding): (Dims, _) = ((0..=last).collect(), vec![Padding::NONE; last + 1]);
    swap.swap(axis, last);
    padding[last].high = length as i64 - x.ty.dims()[axis] as i64;
    let direction = if inverse { FftDirection::Inverse } else { FftDirection::Forward };

    let transform = |rows: &mut Output<'_>| {
        let lies_ready = axis == last && length == x.ty.dims()[axis] && !x.ty.element().is_packed();
        if !lies_ready {
            let source = Strided { element, view: Strided::dense(x.ty).view.permuted(&swap) };
            Pad::new(&source, &padding).fill(x.to(element)?.input().bytes, None, rows.bytes);
        }
        with_float!(element.component(), T => {
            static PLANS: Mutex<Vec<Arc<dyn Fft<T>>>> = Mutex::new(Vec::new());
            let fft = plan(&PLANS, length, direction);
            let cost = 4 * (length.ilog2() as usize + 1);
            let outcome = Mutex::new(Ok(()));
            let is_ready = lies_ready && x.ty.element() == element;
            let spare = if is_ready { fft.get_immutable_scratch_len() } else { fft.get_inplace_scratch_len() };
            for_chunks(rows.values::<Complex<T>>(), length, cost, |start, chunk| {
                let mut scratch = vec![Complex::default(); spare];
                let step = PIECE.next_multiple_of(length);
                for (piece, first) in chunk.chunks_mut(step).zip((start..).step_by(step)) {
                    if is_ready {
                        fft.process_immutable_with_scratch(&x.values()[first..][..piece.len()], piece, &mut scratch);
                    } else {
                        if lies_ready && let Err(error) = convert_part(x, first, element, cast_slice_mut(piece)) {
                            return *outcome.lock() = Err(error);
                        }
                        fft.process_with_scratch(piece, &mut scratch);
                    }
                    let (scale, least) = (length as T, epsilon as T);
                    let parts = cast_slice_mut::<_, T>(piece);
                    if inverse {
                        vectorized!(parts.iter_mut().for_each(|part| *part /= scale));
                    }
                    // With a zero that the optimizer can see, the loop would use slow masked stores.
                    let zero: T = std::hint::black_box(0.0);
                    vectorized!(widest if true, for part in parts {
                        *part = if part.abs() <= least { zero } else { *part + -zero };
                    });
                }
            });
            outcome.into_inner()
        })
    };
    if axis == last {
        return out.via(element, transform);
    }
    let rows = Scratch::build(intermediate(element, &pick(out.ty.dims(), &swap)), transform)?;
    transpose(rows.input(), &swap, out)
}

/// Fills `bytes` with the elements of `x` from number `first` on, as `element`.
fn convert_part(x: Input<'_>, first: usize, element: ElementType, bytes: &mut [u8]) -> Result<()> {
    let count = 8 * bytes.len() / element.bits();
    let [from, to] = [x.ty.element(), element].map(|element| intermediate(element, &[count]));
    let part = Input { ty: &from, bytes: &x.bytes[first * x.width()..][..from.byte_size()] };
    convert(part, &mut Output { ty: &to, bytes })
}

fn plan<T: rustfft::FftNum>(
    kept: &Mutex<Vec<Arc<dyn Fft<T>>>>,
    length: usize,
    direction: FftDirection,
) -> Arc<dyn Fft<T>> {
    let known = kept
        .lock()
        .iter()
        .find(|fft| (fft.len(), fft.fft_direction()) == (length, direction))
        .cloned();
    known.unwrap_or_else(|| {
        let fft = FftPlanner::new().plan_fft(length, direction);
        if length <= KEPT_UP_TO {
            let mut kept = kept.lock();
            kept.truncate(KEPT_PLANS - 1);
            kept.insert(0, fft.clone());
        }
        fft
    })
}

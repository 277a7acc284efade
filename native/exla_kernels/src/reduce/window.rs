//! Sliding windows. Once the tensor is padded, each element of the window is a strided view with the
//! result's dimensions, and the views are combined a row at a time.

use std::hint::select_unpredictable;

use bytemuck::{bytes_of, bytes_of_mut, cast_slice, cast_slice_mut};
use exla_graph::ElementType::{self, F32, F64, U8};
use exla_graph::{Extreme, Padding, Reducer, TensorType, Window};

use super::rows::row_reducer;
use crate::Result;
use crate::context::block::Block;
use crate::context::threads::for_chunks;
use crate::kernel::Strided;
use crate::movement::pad::Pad;
use crate::movement::strided::read_run;
use crate::number::Number;
use crate::tensor::{Input, Output, Scratch};
use crate::view::{Axes, View, place, places};

/// The most results in a row to work on at once.
const RUN: usize = 512;
/// The fewest neighbouring elements that are worth reducing in vectors.
const LONG_RUN: usize = 32;

/// Where the windows are in a padded tensor.
struct Windows {
    pad: Option<Pad>,
    /// The first element of each window.
    starts: Axes,
    /// The elements of one window, from its first on.
    taps: Block,
}

fn padding(window: &Window, sign: i64) -> Vec<Padding> {
    window
        .padding
        .iter()
        .map(|&(low, high)| Padding { low: sign * low, high: sign * high, interior: 0 })
        .collect()
}

impl Windows {
    fn new(x: &TensorType, window: &Window, counts: &[usize]) -> Result<Self> {
        Self::in_runs(x, window, counts, 1)
    }

    /// It keeps only the first tap of every `run`, which must follow each other in memory.
    fn in_runs(x: &TensorType, window: &Window, counts: &[usize], run: usize) -> Result<Self> {
        let (x, padded) = (Strided::dense(x), window.padding.iter().any(|&edges| edges != (0, 0)));
        let pad = padded.then(|| Pad::new(&x, &padding(window, 1)));
        let whole = pad.as_ref().map_or(&x.view, Pad::result);
        let (mut starts, mut offsets) = (whole.clone(), whole.clone());
        for (axis, &count) in counts.iter().enumerate() {
            starts.narrow(axis, 0, count, window.strides[axis] as isize);
            offsets.narrow(axis, 0, window.dims[axis], window.dilations[axis] as isize);
        }
        let mut offsets = offsets.merged();
        let last = offsets.axes.len() - 1;
        offsets.narrow(last, 0, offsets.axes[last].0 / run, run as isize);
        let mut taps = Block::new(size_of::<isize>() * offsets.count())?;
        places(&offsets.axes, 0, cast_slice_mut(&mut taps));
        Ok(Self { pad, starts: starts.merged().axes, taps })
    }

    fn padded(&self, x: &[u8], fill: &[u8]) -> Result<Option<Block>> {
        let Some(pad) = &self.pad else { return Ok(None) };
        let mut block = Block::new(pad.byte_size()?)?;
        pad.fill(x, Some(fill), &mut block);
        Ok(Some(block))
    }

    /// Calls `task(start, stride, results)` on runs of windows that are evenly spaced.
    fn for_runs<T: Send>(&self, out: &mut [T], task: impl Fn(isize, isize, &mut [T]) + Sync) {
        let ((length, stride), cost) = (self.starts[self.starts.len() - 1], self.taps.len() / 8);
        for_chunks(out, length.min(RUN), cost, |mut index, mut rest| {
            while !rest.is_empty() {
                let (run, later) =
                    rest.split_at_mut(RUN.min(length - index % length).min(rest.len()));
                task(place(&self.starts, index), stride, run);
                (index, rest) = (index + run.len(), later);
            }
        });
    }
}

/// The elements of one tap in a run of windows, copied only if they are apart.
#[inline(always)]
fn tap<'a, T: Number>(x: &'a [T], start: isize, stride: isize, spare: &'a mut [T]) -> &'a [T] {
    if stride == 1 {
        return &x[start as usize..][..spare.len()];
    }
    read_run(x, start, stride, spare);
    spare
}

pub fn reduce(reducer: Reducer, x: Input<'_>, window: &Window, out: &mut Output<'_>) -> Result<()> {
    let (declared, taps) = (x.ty.element(), window.dims.iter().product::<usize>());
    let run = longest_run(x.ty.dims(), window);
    if run >= LONG_RUN && !declared.is_packed() {
        mark!("windows by runs");
        return reduce_runs(reducer, x, (window, run), out);
    }
    // A long running total in f32 would lose digits.
    let long = reducer == Reducer::Sum && taps > 1024;
    let element = if long && declared.working() == F32 { F64 } else { declared.working() };
    let x = x.to(element)?;
    let windows = Windows::new(x.input().ty, window, out.ty.dims())?;
    out.via(element, |out| {
        with_numeric!(element, T => with_reducer!(reducer, T, |identity, combine| {
            // A window of nothing but padding gives the limit of the type that the tensor has.
            let limit = packed_limit(reducer, declared).map(|limit| [limit]);
            let padded = windows.padded(x.input().bytes, limit.as_ref().map_or(bytes_of(&identity), |limit| limit))?;
            let x: &[T] = cast_slice(padded.as_deref().unwrap_or(x.input().bytes));
            windows.for_runs(out.values::<T>(), |start, stride, run| {
                let spare = &mut [identity; RUN][..run.len()];
                run.fill(identity);
                vectorized!(widest if size_of::<T>() == 4, for offset in cast_slice::<_, isize>(&windows.taps) {
                    let values = tap(x, start + offset, stride, spare);
                    run.iter_mut().zip(values).for_each(|(total, &value)| *total = combine(*total, value));
                })
            });
        }));
        Ok(())
    })
}

/// Whether the windows are read where they lie, in runs that are long enough for the call that each takes.
pub fn is_by_plain_runs(dims: &[usize], window: &Window) -> bool {
    window.padding.iter().all(|&edges| edges == (0, 0)) && longest_run(dims, window) >= 4 * LONG_RUN
}

/// How many elements of a window follow each other in memory, if the windows do not. Those that do
/// are better combined side by side.
fn longest_run(dims: &[usize], window: &Window) -> usize {
    let mut run = 1;
    for axis in (0..dims.len()).rev() {
        let (low, high) = window.padding[axis];
        let positions = dims[axis] as i64 + low + high - window.dims[axis] as i64 + 1;
        if run == 1 && window.strides[axis] == 1 && positions >= LONG_RUN as i64 {
            break;
        }
        if window.dilations[axis] > 1 && window.dims[axis] > 1 {
            break;
        }
        run *= window.dims[axis];
        if positions > 1 {
            break;
        }
    }
    run
}

/// Reduces each window by itself, a run of its elements at a time.
fn reduce_runs(
    reducer: Reducer,
    x: Input<'_>,
    (window, run): (&Window, usize),
    out: &mut Output<'_>,
) -> Result<()> {
    /// The most elements to combine before their total is set aside, which keeps a sum accurate.
    const DEEPEST: usize = 8192;
    let element = x.ty.element().working();
    let (x, along) = (x.to(element)?, row_reducer(reducer, element));
    let windows = Windows::in_runs(x.input().ty, window, out.ty.dims(), run)?;
    let firsts: &[isize] = cast_slice(&windows.taps);
    out.via(element, |out| {
        with_numeric!(element, T => {
            let identity = with_reducer!(reducer, T, |identity, _combine| identity);
            let padded = windows.padded(x.input().bytes, bytes_of(&identity))?;
            let x: &[T] = cast_slice(padded.as_deref().unwrap_or(x.input().bytes));
            for_chunks(out.values::<T>(), 1, firsts.len() * run, |first, dsts| {
                let mut totals = vec![identity; firsts.len() * run.div_ceil(DEEPEST)];
                for (dst, index) in dsts.iter_mut().zip(first..) {
                    let start = place(&windows.starts, index);
                    let pieces = firsts.iter().flat_map(|at| x[(start + at) as usize..][..run].chunks(DEEPEST));
                    for (total, piece) in totals.iter_mut().zip(pieces) {
                        along(cast_slice(piece), bytes_of_mut(total));
                    }
                    along(cast_slice(&totals), bytes_of_mut(dst));
                }
            });
        });
        Ok(())
    })
}

fn packed_limit(reducer: Reducer, element: ElementType) -> Option<u8> {
    match reducer {
        Reducer::Max if element.is_packed() => Some(element.integer_range().0 as u8),
        Reducer::Min if element.is_packed() => Some(element.integer_range().1 as u8),
        _ => None,
    }
}

/// Adds each source element at the extreme of its window. The last NaN or the last of equals wins,
/// and padding never does.
pub fn scatter(
    extreme: Extreme,
    inputs: &[Input<'_>],
    window: &Window,
    out: &mut Output<'_>,
) -> Result<()> {
    let (key, element) = (inputs[0].ty.element().working(), out.ty.element().working());
    let (x, source, initial) = (inputs[0].to(key)?, inputs[1].to(element)?, inputs[2].to(element)?);
    let windows = Windows::new(x.input().ty, window, inputs[1].ty.dims())?;
    let padded = windows.padded(x.input().bytes, bytes_of(&0u128))?;
    let real = match &windows.pad {
        Some(_) => {
            let ones = Strided { element: U8, view: View::dense(&[]).broadcast_to(out.ty.dims()) };
            let pad = Pad::new(&ones, &padding(window, 1));
            let mut block = Block::new(pad.byte_size()?)?;
            pad.fill(&[1], None, &mut block);
            Some(block)
        }
        None => None,
    };

    let mut chosen = Block::new(size_of::<isize>() * inputs[1].ty.count())?;
    let (keys, places) =
        (padded.as_deref().unwrap_or(x.input().bytes), cast_slice_mut(&mut chosen));
    with_number!(key, T => match extreme {
        Extreme::Max => choose(&windows, cast_slice(keys), real.as_deref(), places, |a: T, b| a > b),
        Extreme::Min => choose(&windows, cast_slice(keys), real.as_deref(), places, |a: T, b| a < b),
    });

    out.via(element, |out| {
        let add_into = |bytes: &mut [u8]| {
            with_number!(element, T => {
                let sums: &mut [T] = cast_slice_mut(bytes);
                for_chunks(sums, 64, 1, |_, chunk| chunk.fill(initial.values::<T>()[0].plus(T::ZERO)));
                for (&at, &value) in places.iter().zip(source.values::<T>()).filter(|(at, _)| **at >= 0) {
                    sums[at as usize] = sums[at as usize].plus(value);
                }
            })
        };
        let Some(pad) = &windows.pad else {
            add_into(out.bytes);
            return Ok(());
        };
        let mut sums = Scratch::new(crate::tensor::intermediate(element, &pad.result().dims()))?;
        add_into(sums.output().bytes);
        let zero = with_number!(element, T => bytes_of(&initial.values::<T>()[0]));
        Pad::new(&Strided::dense(sums.input().ty), &padding(window, -1)).fill(sums.input().bytes, Some(zero), out.bytes);
        Ok(())
    })
}

/// Finds the place of each window's extreme, or a negative one if it has only padding.
fn choose<T: Number>(
    windows: &Windows,
    x: &[T],
    real: Option<&[u8]>,
    chosen: &mut [isize],
    stays: impl Fn(T, T) -> bool + Sync,
) {
    const GROUP: usize = 64;
    const NO_TAP: u32 = u32::MAX;
    let taps: &[isize] = cast_slice(&windows.taps);
    windows.for_runs(chosen, |mut start, stride, run| {
        let (mut spare, mut flags) = ([T::ZERO; GROUP], [1u8; GROUP]);
        vectorized!(widest if size_of::<T>() == 4, for group in run.chunks_mut(GROUP) {
            // Each tap reads one state and writes the other, as in `extreme`, to avoid masked stores.
            let mut states = [([T::ZERO; GROUP], [NO_TAP; GROUP]); 2];
            let ([mut old, mut new], count) = (states.each_mut(), group.len().min(GROUP));
            for (&offset, number) in taps.iter().zip(0..NO_TAP) {
                let values = &tap(x, start + offset, stride, &mut spare[..count])[..count];
                let flags = match real {
                    Some(real) => &tap(real, start + offset, stride, &mut flags[..count])[..count],
                    None => &flags[..count],
                };
                for i in 0..count {
                    let (best, at, value) = (old.0[i], old.1[i], values[i]);
                    let kept = stays(best, value) | (best.is_unordered() & !value.is_unordered());
                    let takes = (flags[i] != 0) & ((at == NO_TAP) | !kept);
                    new.0[i] = select_unpredictable(takes, value, best);
                    new.1[i] = select_unpredictable(takes, number, at);
                }
                std::mem::swap(&mut old, &mut new);
            }
            for (at, &number) in group.iter_mut().zip(&old.1) {
                *at = taps.get(number as usize).map_or(-1, |offset| start + offset);
                start += stride;
            }
        })
    });
}

#[test]
fn large_windows_go_by_runs_unless_they_lie_side_by_side() {
    let run = |dims: [usize; 2], window: [usize; 2], stride| {
        let (strides, dilations) = ([1, stride][..].into(), [1, 1][..].into());
        let window =
            Window { dims: window[..].into(), strides, padding: vec![(0, 0); 2], dilations };
        longest_run(&dims, &window)
    };
    assert_eq!(run([56, 56], [56, 56], 1), 56 * 56);
    assert_eq!(run([8, 200_000], [1, 1000], 1000), 1000);
    assert_eq!(run([8, 200_000], [1, 1000], 1), 1);
}

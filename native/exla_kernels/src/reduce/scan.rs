//! Cumulative ops.

use exla_graph::ElementType::F32;
use exla_graph::Reducer;

use crate::Result;
use crate::context::threads::for_chunks;
use crate::number::{Number, Plain};
use crate::tensor::{Input, Output, around};

/// How many columns are accumulated together.
const BAND: usize = 512;

pub fn cumulative(
    reducer: Reducer,
    x: Input<'_>,
    axis: usize,
    reverse: bool,
    out: &mut Output<'_>,
) -> Result<()> {
    let ([_, length, inner], element) = (around(x.ty.dims(), axis), x.ty.element().working());
    let (x, walk) = (x.to(element)?, Walk { length, inner, reverse });
    out.via(element, |out| {
        match (reducer, element) {
            // A running f32 total stops growing long before a large tensor ends.
            (Reducer::Sum, F32) => walk.run(
                x.values(),
                out.values(),
                0.0,
                |total, x: f32| total + f64::from(x),
                |total| total as f32,
            ),
            _ => with_numeric!(element, T => with_reducer!(reducer, T, |identity, combine| {
                walk.run::<T, T>(x.values(), out.values(), identity, combine, |total| total)
            })),
        }
        Ok(())
    })
}

#[derive(Clone, Copy)]
struct Walk {
    length: usize,
    inner: usize,
    reverse: bool,
}

impl Walk {
    fn run<T: Plain, Total: Number>(
        self,
        x: &[T],
        out: &mut [T],
        identity: Total,
        include: impl Fn(Total, T) -> Total + Sync,
        finish: impl Fn(Total) -> T + Sync,
    ) {
        let Self { length, inner, reverse } = self;
        let step = |total: &mut Total, dst: &mut T, value: T| {
            *total = include(*total, value);
            *dst = finish(*total);
        };
        for_chunks(out, length * inner, 4, |mut start, mut chunk| {
            // Each step waits for the one before, so four rows take hardly longer than one.
            while inner == 1 && !reverse && chunk.len() >= 4 * length {
                mark!("four rows");
                let mut row = || chunk.split_off_mut(..length).expect("four are left");
                let rows = [row(), row(), row(), row()];
                let values = [0, 1, 2, 3].map(|i| &x[start + i * length..][..length]);
                let mut totals = [identity; 4];
                for at in 0..length {
                    for i in 0..4 {
                        step(&mut totals[i], &mut rows[i][at], values[i][at]);
                    }
                }
                start += 4 * length;
            }
            for (out, x) in
                chunk.chunks_exact_mut(length * inner).zip(x[start..].chunks_exact(length * inner))
            {
                if inner == 1 {
                    let (mut total, pairs) = (identity, out.iter_mut().zip(x));
                    let visit = |(dst, &value)| step(&mut total, dst, value);
                    if reverse {
                        pairs.rev().for_each(visit)
                    } else {
                        pairs.for_each(visit)
                    };
                    continue;
                }
                for first in (0..inner).step_by(BAND) {
                    let (mut totals, count) = ([identity; BAND], BAND.min(inner - first));
                    for row in 0..length {
                        let at = if reverse { length - 1 - row } else { row } * inner + first;
                        let each = totals.iter_mut().zip(&mut out[at..at + count]).zip(&x[at..]);
                        vectorized!(widest if size_of::<T>() == 4, for ((total, dst), &value) in each {
                            step(total, dst, value);
                        });
                    }
                }
            }
        });
    }
}

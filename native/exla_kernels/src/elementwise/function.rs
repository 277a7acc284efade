//! Functions that fill a run of results, and the loops that they are made of.

use bytemuck::{cast_slice, cast_slice_mut};

use crate::number::Plain;

/// Each operand has an element for each result. One of several may have just one for all instead.
pub type Run<const N: usize> = fn([&[u8]; N], &mut [u8]);

#[inline(always)]
pub fn map<A: Plain, B: Plain>([x]: [&[u8]; 1], out: &mut [u8], function: impl Fn(A) -> B) {
    let (x, out): (&[A], &mut [B]) = (cast_slice(x), cast_slice_mut(out));
    vectorized!(widest if matches!([size_of::<A>(), size_of::<B>()], [2 | 4 | 8, 4] | [4, 2] | [8, 8] | [16, 16]), for (dst, &value) in out.iter_mut().zip(x) {
        *dst = function(value);
    })
}

#[inline(always)]
pub fn zip<A: Plain, B: Plain, C: Plain>(
    [left, right]: [&[u8]; 2],
    out: &mut [u8],
    function: impl Fn(A, B) -> C,
) {
    let (left, right, out): (&[A], &[B], &mut [C]) =
        (cast_slice(left), cast_slice(right), cast_slice_mut(out));
    vectorized!(widest if size_of::<A>() == 4, match (left, right) {
        (_, &[b]) => {
            for (dst, &a) in out.iter_mut().zip(left) {
                *dst = function(a, b);
            }
        }
        (&[a], _) => {
            for (dst, &b) in out.iter_mut().zip(right) {
                *dst = function(a, b);
            }
        }
        _ => {
            for ((dst, &a), &b) in out.iter_mut().zip(left).zip(right) {
                *dst = function(a, b);
            }
        }
    })
}

/// A loop for functions that call a library, and gain nothing from vector instructions.
pub fn zip_slowly<A: Plain>(
    [left, right]: [&[u8]; 2],
    out: &mut [u8],
    function: impl Fn(A, A) -> A,
) {
    let (left, right, out): (&[A], &[A], &mut [A]) =
        (cast_slice(left), cast_slice(right), cast_slice_mut(out));
    for (i, dst) in out.iter_mut().enumerate() {
        *dst = function(left[i.min(left.len() - 1)], right[i.min(right.len() - 1)]);
    }
}

/// The [`Run`] of a function of one element.
macro_rules! each {
    ($function:expr) => {
        (|operands, out| $crate::elementwise::function::map(operands, out, $function))
            as $crate::elementwise::function::Run<1>
    };
}

/// The [`Run`] of a function of two elements.
macro_rules! pairwise {
    ($function:expr) => {
        (|operands, out| $crate::elementwise::function::zip(operands, out, $function))
            as $crate::elementwise::function::Run<2>
    };
}
pub(super) use {each, pairwise};

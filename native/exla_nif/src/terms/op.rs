//! Ops, as `EXLA.Op` writes them: a name, or a tuple of a name and attributes.

use exla_graph::{
    Binary, Compare, Conv, Dot, Epsilon, Extreme, Linalg, Logical, Op, Padding, Reducer, Transform,
    Unary, Window,
};
use exla_runtime::error::Result;
use rustler::Term;

use super::decode::{FromTerm, Name, decode, expected, named, tagged};

impl<'a> FromTerm<'a> for Op {
    #[inline]
    fn from_term(term: Term<'a>) -> Result<Self> {
        let Some(name) = Name::of(term) else { return with_attributes(term) };
        let name = name.as_str();
        let other = || match name {
            "as_type" => Some(Op::Convert),
            "bitcast" => Some(Op::Bitcast),
            "select" => Some(Op::Select),
            "clip" => Some(Op::Clip),
            "put_slice" => Some(Op::PutSlice),
            _ => None,
        };
        (Binary::from_name(name).map(Op::Binary))
            .or_else(|| Unary::from_name(name).map(Op::Unary))
            .or_else(|| Compare::from_name(name).map(Op::Compare))
            .or_else(|| Logical::from_name(name).map(Op::Logical))
            .or_else(other)
            .or_else(|| Linalg::from_name(name).map(Op::Linalg))
            .ok_or_else(|| expected("an op", term))
    }
}

fn with_attributes(term: Term<'_>) -> Result<Op> {
    let (name, fields) = tagged(term, "an op")?;
    let reducer = |term| named(term, "a reducer", Reducer::from_name);
    let extreme = |term| named(term, ":max or :min", Extreme::from_name);
    Ok(match (name.as_str(), &fields[..]) {
        ("iota", &[dims, axis]) => Op::Iota { dims: decode(dims)?, axis: decode(axis)? },
        ("eye", &[dims]) => Op::Eye { dims: decode(dims)? },
        ("reshape", &[dims]) => Op::Reshape { dims: decode(dims)? },
        ("broadcast", &[dims, axes]) => Op::Broadcast { dims: decode(dims)?, axes: decode(axes)? },
        ("transpose", &[axes]) => Op::Transpose { axes: decode(axes)? },
        ("reverse", &[axes]) => Op::Reverse { axes: decode(axes)? },
        ("pad", &[padding]) => Op::Pad { padding: decode(padding)? },
        ("concatenate", &[axis]) => Op::Concatenate { axis: decode(axis)? },
        ("stack", &[axis]) => Op::Stack { axis: decode(axis)? },
        ("slice", &[lengths, strides]) => {
            Op::Slice { lengths: decode(lengths)?, strides: decode(strides)? }
        }
        ("gather", &[axes]) => Op::Gather { axes: decode(axes)? },
        ("take", &[axis]) => Op::Take { axis: decode(axis)? },
        ("take_along_axis", &[axis]) => Op::TakeAlongAxis { axis: decode(axis)? },
        ("scatter", &[axes, add]) => Op::Scatter { axes: decode(axes)?, add: decode(add)? },
        ("reduce", &[how, axes, keep]) => {
            Op::Reduce { reducer: reducer(how)?, axes: decode(axes)?, keep_axes: decode(keep)? }
        }
        ("arg_reduce", &[which, axis, keep, last]) => Op::ArgReduce {
            extreme: extreme(which)?,
            axis: decode(axis)?,
            keep_axis: decode(keep)?,
            last_tie: decode(last)?,
        },
        ("cumulative", &[how, axis, reverse]) => Op::Cumulative {
            reducer: reducer(how)?,
            axis: decode(axis)?,
            reverse: decode(reverse)?,
        },
        ("window", &[how, window]) => {
            Op::Window { reducer: reducer(how)?, window: Box::new(decode(window)?) }
        }
        ("window_scatter", &[which, window]) => {
            Op::WindowScatter { extreme: extreme(which)?, window: Box::new(decode(window)?) }
        }
        ("sort", &[axis, descending]) => {
            Op::Sort { axis: decode(axis)?, descending: decode(descending)? }
        }
        ("argsort", &[axis, descending]) => {
            Op::Argsort { axis: decode(axis)?, descending: decode(descending)? }
        }
        ("top_k", &[k]) => Op::TopK { k: decode(k)? },
        ("dot", &[left_contract, left_batch, right_contract, right_batch]) => {
            Op::Dot(Box::new(Dot {
                left_contract: decode(left_contract)?,
                left_batch: decode(left_batch)?,
                right_contract: decode(right_contract)?,
                right_batch: decode(right_batch)?,
            }))
        }
        ("conv", &[strides, padding, dilations, groups, permutations]) => {
            let ((input_dilation, kernel_dilation), (feature_groups, batch_groups)) =
                (decode(dilations)?, decode(groups)?);
            let (input_permutation, kernel_permutation, output_permutation) = decode(permutations)?;
            Op::Conv(Box::new(Conv {
                strides: decode(strides)?,
                padding: decode(padding)?,
                input_dilation,
                kernel_dilation,
                feature_groups,
                batch_groups,
                input_permutation,
                kernel_permutation,
                output_permutation,
            }))
        }
        ("fft", &[inverse, axis, length, epsilon]) => Op::Fft {
            inverse: decode(inverse)?,
            axis: decode(axis)?,
            length: decode(length)?,
            epsilon: Epsilon::new(decode(epsilon)?),
        },
        ("triangular_solve", &[lower, left_side, transform]) => Op::TriangularSolve {
            lower: decode(lower)?,
            left_side: decode(left_side)?,
            transform: named(transform, ":none, :transpose or :conjugate", Transform::from_name)?,
        },
        _ => return Err(expected("an op", term)),
    })
}

impl<'a> FromTerm<'a> for Padding {
    fn from_term(term: Term<'a>) -> Result<Self> {
        decode(term).map(|(low, high, interior)| Self { low, high, interior })
    }
}

impl<'a> FromTerm<'a> for Window {
    fn from_term(term: Term<'a>) -> Result<Self> {
        decode(term).map(|(dims, strides, padding, dilations)| Self {
            dims,
            strides,
            padding,
            dilations,
        })
    }
}

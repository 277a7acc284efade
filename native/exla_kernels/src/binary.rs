//! Elementwise ops on several tensors.

use bytemuck::{cast_slice, cast_slice_mut};
use exla_graph::ElementType::{self, Pred, S64, U64};
use exla_graph::{Binary, Compare, Logical, TensorType};

use crate::broadcast::{Run, for_runs};
use crate::number::{Number, Plain};
use crate::tensor::Scratch;
use crate::unary::SCALAR_MATH_LIMIT;
use crate::{Input, Output, Result};

pub fn supports(op: Binary, out: &TensorType) -> bool {
    op != Binary::Atan2 || out.count() < SCALAR_MATH_LIMIT
}

#[inline(always)]
fn zip<A: Plain, B: Plain, C: Plain>(
    [left, right]: [&[u8]; 2],
    out: &mut [u8],
    function: impl Fn(A, B) -> C,
) {
    let (left, right, out): (&[A], &[B], &mut [C]) =
        (cast_slice(left), cast_slice(right), cast_slice_mut(out));
    vectorized!(match (left, right) {
        (_, &[b]) => out.iter_mut().zip(left).for_each(|(slot, &a)| *slot = function(a, b)),
        (&[a], _) => out.iter_mut().zip(right).for_each(|(slot, &b)| *slot = function(a, b)),
        _ =>
            out.iter_mut().zip(left).zip(right).for_each(|((slot, &a), &b)| *slot = function(a, b)),
    })
}

macro_rules! pairwise {
    ($function:expr) => {
        (|operands, out| zip(operands, out, $function)) as Run<2>
    };
}

pub fn arithmetic_run(op: Binary, element: ElementType) -> Run<2> {
    use Binary::*;
    // A negative amount becomes a huge one, and huge ones shift everything out.
    fn amount(value: impl TryInto<u32>) -> u32 {
        value.try_into().unwrap_or(u32::MAX)
    }
    match op {
        Add => with_number!(element, T => pairwise!(T::plus)),
        Subtract => with_number!(element, T => pairwise!(T::minus)),
        Multiply => with_number!(element, T => pairwise!(T::times)),
        Divide | Quotient => with_number!(element, T => pairwise!(T::over)),
        Remainder => with_number!(element, T => pairwise!(T::modulo)),
        Pow => with_number!(element, T => pairwise!(T::power)),
        Max => with_number!(element, T => pairwise!(T::larger)),
        Min => with_number!(element, T => pairwise!(T::smaller)),
        Atan2 => {
            with_float!(element, T => pairwise!(|y: T, x: T| (y as f64).atan2(x as f64) as T))
        }
        BitwiseAnd => with_integer!(element, T => pairwise!(|a: T, b: T| a & b)),
        BitwiseOr => with_integer!(element, T => pairwise!(|a: T, b: T| a | b)),
        BitwiseXor => with_integer!(element, T => pairwise!(|a: T, b: T| a ^ b)),
        LeftShift => {
            with_integer!(element, T => pairwise!(|a: T, b: T| a.unbounded_shl(amount(b))))
        }
        RightShift => {
            with_integer!(element, T => pairwise!(|a: T, b: T| a.unbounded_shr(amount(b))))
        }
    }
}

pub fn arithmetic(op: Binary, inputs: &[Input<'_>], out: &mut Output<'_>) -> Result<()> {
    let element = out.ty.element().working();
    let (left, right) = (inputs[0].to(element)?, inputs[1].to(element)?);
    let cost = if matches!(op, Binary::Pow | Binary::Atan2 | Binary::Remainder | Binary::Quotient) {
        8
    } else {
        1
    };
    out.via(element, |out| {
        for_runs([left.input(), right.input()], out, cost, arithmetic_run(op, element));
        Ok(())
    })
}

pub fn compare(op: Compare, inputs: &[Input<'_>], out: &mut Output<'_>) -> Result<()> {
    macro_rules! comparing {
        ($A:ty, $B:ty, $Common:ty) => {
            match op {
                Compare::Equal => {
                    pairwise!(|a: $A, b: $B| u8::from(<$Common>::from(a) == <$Common>::from(b)))
                }
                Compare::NotEqual => {
                    pairwise!(|a: $A, b: $B| u8::from(<$Common>::from(a) != <$Common>::from(b)))
                }
                Compare::Greater => {
                    pairwise!(|a: $A, b: $B| u8::from(<$Common>::from(a) > <$Common>::from(b)))
                }
                Compare::Less => {
                    pairwise!(|a: $A, b: $B| u8::from(<$Common>::from(a) < <$Common>::from(b)))
                }
                Compare::GreaterEqual => {
                    pairwise!(|a: $A, b: $B| u8::from(<$Common>::from(a) >= <$Common>::from(b)))
                }
                Compare::LessEqual => {
                    pairwise!(|a: $A, b: $B| u8::from(<$Common>::from(a) <= <$Common>::from(b)))
                }
            }
        };
    }
    let (left, right) = (inputs[0].ty.element(), inputs[1].ty.element());
    let (elements, run) = match left.comparing(right) {
        S64 if left == U64 => ([U64, S64], comparing!(u64, i64, i128)),
        S64 if right == U64 => ([S64, U64], comparing!(i64, u64, i128)),
        common => ([common; 2], with_number!(common, T => comparing!(T, T, T))),
    };
    let (left, right) = (inputs[0].to(elements[0])?, inputs[1].to(elements[1])?);
    for_runs([left.input(), right.input()], out, 1, run);
    Ok(())
}

pub fn logical(op: Logical, inputs: &[Input<'_>], out: &mut Output<'_>) -> Result<()> {
    let op = match op {
        Logical::And => Binary::BitwiseAnd,
        Logical::Or => Binary::BitwiseOr,
        Logical::Xor => Binary::BitwiseXor,
    };
    let (left, right) = (inputs[0].to(Pred)?, inputs[1].to(Pred)?);
    for_runs([left.input(), right.input()], out, 1, arithmetic_run(op, ElementType::U8));
    Ok(())
}

pub fn select(inputs: &[Input<'_>], out: &mut Output<'_>) -> Result<()> {
    fn run<T: Plain>([flags, on_true, on_false]: [&[u8]; 3], out: &mut [u8]) {
        let (yes, no, out): (&[T], &[T], &mut [T]) =
            (cast_slice(on_true), cast_slice(on_false), cast_slice_mut(out));
        let choose = |flag: u8, a: T, b: T| if flag != 0 { a } else { b };
        if let [flag] = flags {
            return match if *flag != 0 { yes } else { no } {
                [only] => out.fill(*only),
                all => out.copy_from_slice(all),
            };
        }
        let slots = out.iter_mut().zip(flags);
        vectorized!(match (yes, no) {
            (&[a], &[b]) => slots.for_each(|(slot, &flag)| *slot = choose(flag, a, b)),
            (&[a], _) => slots.zip(no).for_each(|((slot, &flag), &b)| *slot = choose(flag, a, b)),
            (_, &[b]) => slots.zip(yes).for_each(|((slot, &flag), &a)| *slot = choose(flag, a, b)),
            _ => slots
                .zip(yes.iter().zip(no))
                .for_each(|((slot, &flag), (&a, &b))| *slot = choose(flag, a, b)),
        })
    }

    let element = out.ty.element().unpacked();
    let flags = if inputs[0].ty.element() == ElementType::U8 { ElementType::U8 } else { Pred };
    let (flags, on_true, on_false) =
        (inputs[0].to(flags)?, inputs[1].to(element)?, inputs[2].to(element)?);
    out.via(element, |out| {
        let run = with_width!(element.bits() / 8, T => run::<T> as Run<3>);
        for_runs([flags.input(), on_true.input(), on_false.input()], out, 1, run);
        Ok(())
    })
}

pub fn clip(inputs: &[Input<'_>], out: &mut Output<'_>) -> Result<()> {
    let working = out.ty.with_element(out.ty.element().working());
    let raised = Scratch::build(working, |raised| arithmetic(Binary::Max, &inputs[..2], raised))?;
    arithmetic(Binary::Min, &[raised.input(), inputs[2]], out)
}

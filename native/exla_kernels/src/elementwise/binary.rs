//! Functions of two or three elements.

use bytemuck::{bytes_of, cast_slice, cast_slice_mut};
use exla_graph::ElementType::{self, F32, S64, U64};
use exla_graph::{Binary, Compare};

use super::function::{Run, map, pairwise, zip, zip_slowly};
use super::unary::VECTOR_MATH_FROM;
use super::{complex, math};
use crate::number::{Complex, Number, Plain};

/// Gives the function and its cost. `count` is the size of the whole result.
pub fn arithmetic(op: Binary, element: ElementType, count: usize) -> (Run<2>, usize) {
    if (op, element) == (Binary::Atan2, F32) && count >= VECTOR_MATH_FROM {
        return (pairwise!(math::atan2), 3);
    }
    let cost = match op {
        Binary::Atan2 => 32,
        Binary::Pow | Binary::Remainder | Binary::Quotient => 8,
        _ => 1,
    };
    (arithmetic_run(op, element), cost)
}

fn arithmetic_run(op: Binary, element: ElementType) -> Run<2> {
    use Binary::*;
    // A negative amount becomes a huge one, and huge ones shift everything out.
    fn amount(value: impl TryInto<u32>) -> u32 {
        value.try_into().unwrap_or(u32::MAX)
    }
    match op {
        Add => with_numeric!(element, T => pairwise!(T::plus)),
        Subtract => with_numeric!(element, T => pairwise!(T::minus)),
        Multiply => with_numeric!(element, T => pairwise!(T::times)),
        Divide | Quotient => with_numeric!(element, T => pairwise!(T::over)),
        Remainder => with_number!(element, T => pairwise!(T::modulo)),
        Pow | Atan2 if element.is_complex() => complex::binary(op, element),
        Pow if element == F32 => power_of_singles,
        Pow => with_number!(element, T => pairwise!(T::power)),
        Max => {
            with_number!(element, T => |x, out| bounded(x, out, T::larger, |x: T, low| x <= low))
        }
        Min => {
            with_number!(element, T => |x, out| bounded(x, out, T::smaller, |x: T, high| x >= high))
        }
        Atan2 => {
            with_float!(element, T => |operands, out| zip_slowly(operands, out, |y: T, x: T| (y as f64).atan2(x as f64) as T))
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

/// Against one number, as in ReLU, a comparison does what `combine` takes six instructions for. That
/// is not so if the number is NaN, or the zero that loses a tie.
#[inline(always)]
fn bounded<T: Number>(
    operands: [&[u8]; 2],
    out: &mut [u8],
    combine: impl Fn(T, T) -> T,
    loses: impl Fn(T, T) -> bool,
) {
    let wins_ties = |bound: T| {
        bound != T::ZERO || bytes_of(&combine(bound, bound.negated())) == bytes_of(&bound)
    };
    match operands.map(cast_slice::<_, T>) {
        [x, &[bound]] | [&[bound], x]
            if T::IS_FLOAT && !bound.is_unordered() && wins_ties(bound) =>
        {
            map([cast_slice(x)], out, move |x: T| if loses(x, bound) { bound } else { x })
        }
        _ => zip(operands, out, combine),
    }
}

fn power_of_singles(operands: [&[u8]; 2], out: &mut [u8]) {
    let [bases, exponents] = operands.map(cast_slice::<_, f32>);
    let is_ordinary = |x: &f32| x.abs() < f32::INFINITY;
    match exponents {
        [2.0] => map([operands[0]], out, |x: f32| x * x),
        [3.0] => {
            map([operands[0]], out, |x: f32| (f64::from(x) * f64::from(x) * f64::from(x)) as f32)
        }
        _ if vectorized!(widest if true, bases.iter().fold(true, |all, x| all & (*x > 0.0) & is_ordinary(x)))
            && vectorized!(widest if true, exponents.iter().fold(true, |all, y| all & is_ordinary(y))) =>
        {
            mark!("vector power");
            zip(operands, out, math::power)
        }
        _ => zip_slowly(operands, out, |x: f32, y: f32| f64::from(x).powf(y.into()) as f32),
    }
}

/// Gives the types to convert the operands to, and the function.
pub fn compare(op: Compare, left: ElementType, right: ElementType) -> ([ElementType; 2], Run<2>) {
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
    match left.comparing(right) {
        S64 if left == U64 => ([U64, S64], comparing!(u64, i64, i128)),
        S64 if right == U64 => ([S64, U64], comparing!(i64, u64, i128)),
        common if common.is_complex() => (
            [common; 2],
            with_float!(common.component(), T => match op {
                Compare::Equal => pairwise!(|a: Complex<T>, b: Complex<T>| u8::from(a == b)),
                _ => pairwise!(|a: Complex<T>, b: Complex<T>| u8::from(a != b)),
            }),
        ),
        common => ([common; 2], with_number!(common, T => comparing!(T, T, T))),
    }
}

pub fn select(element: ElementType) -> Run<3> {
    fn run<T: Plain>([flags, on_true, on_false]: [&[u8]; 3], out: &mut [u8]) {
        let (yes, no, out): (&[T], &[T], &mut [T]) =
            (cast_slice(on_true), cast_slice(on_false), cast_slice_mut(out));
        if let [flag] = flags {
            return match if *flag != 0 { yes } else { no } {
                [only] => out.fill(*only),
                all => out.copy_from_slice(all),
            };
        }
        vectorized!(widest if size_of::<T>() == 4, match (yes, no) {
            (&[a], &[b]) => choose(flags, out, |_| a, |_| b),
            (&[a], _) => choose(flags, out, |_| a, at(no, flags.len())),
            (_, &[b]) => choose(flags, out, at(yes, flags.len()), |_| b),
            _ => choose(flags, out, at(yes, flags.len()), at(no, flags.len())),
        })
    }

    #[inline(always)]
    fn at<T: Plain>(values: &[T], count: usize) -> impl Fn(usize) -> T {
        let values = &values[..count];
        #[inline(always)]
        move |i| values[i]
    }

    #[inline(always)]
    fn choose<T: Plain>(
        flags: &[u8],
        out: &mut [T],
        yes: impl Fn(usize) -> T,
        no: impl Fn(usize) -> T,
    ) {
        let out = &mut out[..flags.len()];
        for i in 0..flags.len() {
            out[i] = std::hint::select_unpredictable(flags[i] != 0, yes(i), no(i));
        }
    }

    with_width!(element.bits() / 8, T => run::<T>)
}

pub fn clip(element: ElementType) -> Run<3> {
    #[inline(always)]
    fn between<T: Number>(x: &[T], low: T, high: T, out: &mut [T]) {
        for (dst, &x) in out.iter_mut().zip(x) {
            let raised = if x < low { low } else { x };
            *dst = if raised > high { high } else { raised };
        }
    }

    #[inline(always)]
    fn exactly_between<T: Number>(x: &[T], low: T, high: T, out: &mut [T]) {
        for (dst, &x) in out.iter_mut().zip(x) {
            *dst = x.larger(low).smaller(high);
        }
    }

    fn run<T: Number>([x, min, max]: [&[u8]; 3], out: &mut [u8]) {
        let [min, max]: [&[T]; 2] = [min, max].map(cast_slice);
        let is_ordinary = |bound: T| bound != T::ZERO && !bound.is_unordered();
        match (min, max) {
            // Only zeros and NaN need more than a comparison.
            (&[low], &[high]) if is_ordinary(low) && is_ordinary(high) => {
                vectorized!(between(cast_slice(x), low, high, cast_slice_mut(out)))
            }
            (&[low], &[high]) => {
                vectorized!(exactly_between(cast_slice(x), low, high, cast_slice_mut(out)))
            }
            // A reducer that runs on many lanes at once has bounds for each.
            _ => {
                for (i, dst) in cast_slice_mut::<_, T>(out).iter_mut().enumerate() {
                    let [x, low, high] =
                        [cast_slice(x), min, max].map(|all| all[i.min(all.len() - 1)]);
                    *dst = x.larger(low).smaller(high);
                }
            }
        }
    }
    with_number!(element, T => run::<T>)
}

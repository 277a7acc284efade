use exla_graph::ElementType::{BF16, F8E4M3FN, F16, F32, F64, S32, U8, U16};
use exla_graph::{Binary, Epsilon, Op, Unary};

use crate::support::{Tensor, apply, apply_as};

const SPECIAL: [f64; 12] = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    f64::INFINITY,
    f64::NEG_INFINITY,
    f64::NAN,
    1e30,
    -1e30,
    709.5,
    -700.0,
    1e-30,
];

/// The special values, then magnitudes from 1e-7 to 1e11, and then the interval from -5 to 5.
fn argument(i: usize) -> f64 {
    match i {
        ..12 => SPECIAL[i],
        12..20_000 => {
            10f64.powf(i as f64 * 0.0009 - 7.0) * if i.is_multiple_of(2) { 1.0 } else { -1.0 }
        }
        _ => (i - 30_000.min(i)) as f64 * 0.0005 - (30_000 - 30_000.min(i)) as f64 * 0.0005,
    }
}

fn assert_near(what: &str, x: &[f64], actual: &[f64], expected: &[f64], tolerance: f64) {
    for ((x, actual), expected) in x.iter().zip(actual).zip(expected) {
        let same = actual.to_bits() == expected.to_bits() || (actual.is_nan() && expected.is_nan());
        let near =
            *expected != 0.0 && (actual - expected).abs() <= tolerance * expected.abs() + 1e-320;
        assert!(same || near, "{what} of {x:e} is {actual:e}, not {expected:e}");
    }
}

#[test]
fn vector_functions_agree_with_the_library() {
    type Exact = fn(f64) -> f64;
    let singles: [(Unary, Exact); 15] = [
        (Unary::Tanh, f64::tanh),
        (Unary::Erf, libm::erf),
        (Unary::Sin, f64::sin),
        (Unary::Cos, f64::cos),
        (Unary::Tan, f64::tan),
        (Unary::Asin, f64::asin),
        (Unary::Acos, f64::acos),
        (Unary::Atan, f64::atan),
        (Unary::Sinh, f64::sinh),
        (Unary::Cosh, f64::cosh),
        (Unary::Asinh, libm::asinh),
        (Unary::Acosh, |x| if x < 1.0 { f64::NAN } else { libm::acosh(x) }),
        (Unary::Atanh, libm::atanh),
        (Unary::Cbrt, f64::cbrt),
        (Unary::Expm1, f64::exp_m1),
    ];
    let doubles: [(Unary, Exact); 7] = [
        (Unary::Sin, f64::sin),
        (Unary::Cos, f64::cos),
        (Unary::Log1p, f64::ln_1p),
        (Unary::Exp, f64::exp),
        (Unary::Expm1, f64::exp_m1),
        (Unary::Log, f64::ln),
        (Unary::Tanh, f64::tanh),
    ];
    for (element, functions, tolerance) in [(F32, &singles[..], 6e-7), (F64, &doubles[..], 1e-15)] {
        let x = Tensor::new(element, &[40_000], argument);
        for &(op, exact) in functions {
            let arguments = x.values();
            let expected = Tensor::new(element, &[40_000], |i| exact(arguments[i])).values();
            assert_near(
                op.name(),
                &arguments,
                &apply(&Op::Unary(op), &[&x]).values(),
                &expected,
                tolerance,
            );
        }
    }
}

#[test]
fn atan2_agrees_with_the_library_in_every_quadrant_and_on_the_axes() {
    let chosen = |i: usize| argument(if i < 12 { i } else { i * 199 });
    let y = Tensor::new(F32, &[40_000], |i| chosen(i / 200));
    let x = Tensor::new(F32, &[40_000], |i| chosen(i % 200));
    let (ys, xs) = (y.values(), x.values());
    let expected = Tensor::new(F32, &[40_000], |i| ys[i].atan2(xs[i])).values();
    let actual = apply(&Op::Binary(Binary::Atan2), &[&y, &x]).values();
    assert_near("atan2", &ys, &actual, &expected, 6e-7);
}

#[test]
fn erf_inv_undoes_erf() {
    let arguments = Tensor::new(F32, &[4000], |i| {
        if i < 2000 { i as f64 / 1000.0 - 0.9995 } else { 1.0 - 0.992f64.powi(i as i32 - 2000) }
    })
    .values();
    let exact =
        apply(&Op::Unary(Unary::ErfInv), &[&Tensor::new(F64, &[4000], |i| arguments[i])]).values();
    let complements = [&arguments, &exact].map(|values| values[2001..].to_vec());
    assert_near(
        "erf",
        &exact,
        &exact.iter().map(|&y| libm::erf(y)).collect::<Vec<_>>(),
        &arguments,
        1e-15,
    );
    let (tails, back): (Vec<_>, Vec<_>) =
        complements[0].iter().zip(&complements[1]).map(|(x, &y)| (1.0 - x, libm::erfc(y))).unzip();
    assert_near("erfc", &complements[1], &back, &tails, 1e-13);
    let fast =
        apply(&Op::Unary(Unary::ErfInv), &[&Tensor::new(F32, &[4000], |i| arguments[i])]).values();
    assert_near("erf_inv", &arguments, &fast, &exact, 6e-7);
}

#[test]
fn powers_agree_with_the_library() {
    for base in [
        Tensor::new(F32, &[40_000], argument),
        Tensor::new(F32, &[5000], |i| 0.01 + i as f64 / 7.0),
        Tensor::new(F32, &[5500], |i| 2f64.powf(i as f64 / 20.0 - 148.0)),
        Tensor::new(F32, &[5000], |i| 1.0 + (i as f64 - 2500.0) * 1e-7),
    ] {
        for exponent in [2.0, 3.0, 0.5, -1.5, 0.0, 1.0, 40.0, 262_144.0, -(2f64.powi(120))] {
            let actual =
                apply(&Op::Binary(Binary::Pow), &[&base, &Tensor::new(F32, &[], |_| exponent)])
                    .values();
            let x = base.values();
            let expected = Tensor::new(F32, &[x.len()], |i| x[i].powf(exponent)).values();
            assert_near("pow", &x, &actual, &expected, 1.2e-7);
        }
    }
}

#[test]
fn every_narrow_float_survives_widening_and_narrowing() {
    for (element, bits, count) in [(F16, U16, 1 << 16), (BF16, U16, 1 << 16), (F8E4M3FN, U8, 256)] {
        let all =
            apply_as(&Op::Bitcast, &[&Tensor::new(bits, &[count], |i| i as f64)], Some(element));
        let wide = apply_as(&Op::Convert, &[&all], Some(F32));
        let back =
            apply_as(&Op::Bitcast, &[&apply_as(&Op::Convert, &[&wide], Some(element))], Some(bits))
                .values();
        assert!(
            wide.values()
                .iter()
                .zip(back)
                .enumerate()
                .all(|(i, (value, bits))| value.is_nan() || bits == i as f64)
        );
    }
}

#[test]
fn a_float_saturates_into_an_integer() {
    let x = Tensor::new(F32, &[40_000], argument);
    let expected: Vec<_> = x.values().iter().map(|&value| f64::from(value as i32)).collect();
    assert!(apply_as(&Op::Convert, &[&x], Some(S32)).values() == expected);
}

#[test]
fn many_short_transforms_agree_with_each_alone() {
    let (rows, length) = (100, 16);
    let x = Tensor::small(F32, &[rows, length], 0);
    for inverse in [false, true] {
        let op = Op::Fft { inverse, axis: 1, length, epsilon: Epsilon::new(0.0) };
        let parts = |x: &Tensor| bytemuck::cast_slice::<_, f32>(&apply(&op, &[x]).data).to_vec();
        for (row, together) in x.values().chunks(length).zip(parts(&x).chunks(2 * length)) {
            let alone = parts(&Tensor::new(F32, &[1, length], |i| row[i]));
            assert!(alone.iter().zip(together).all(|(a, b)| (a - b).abs() < 1e-5));
        }
    }
}

//! Residuals and orthogonality, on the kinds of matrix that real data gives.

mod support;

use exla_linalg::Decomposition::*;
use exla_linalg::{Element, Triangular, triangular_solve};
use proptest::prelude::*;
use support::*;

#[derive(Clone, Copy, Debug)]
enum Kind {
    Plain,
    /// Columns with a large mean, which are therefore nearly parallel.
    Offset,
    LowRank,
    RepeatedColumns,
    Constant,
    Zero,
    Sparse,
    GradedColumns,
    GradedRows,
    Tiny,
    Huge,
}

use Kind::*;

const KINDS: [Kind; 11] = [
    Plain,
    Offset,
    LowRank,
    RepeatedColumns,
    Constant,
    Zero,
    Sparse,
    GradedColumns,
    GradedRows,
    Tiny,
    Huge,
];

fn sample(kind: Kind, element: Element, [m, n]: [usize; 2], seed: u64) -> Dense {
    let plain = Dense::random(element, m, n, seed);
    let extreme: f64 = if is_single(element) { 1e30 } else { 1e290 };
    let grade = |i: usize, count: usize| 1e12f64.powf((i * 7 % count) as f64 / count as f64 - 0.5);
    let rank = m.min(n).div_ceil(3);
    let matrix = match kind {
        Plain => plain,
        Offset => plain.map(|_, _, x| x + 1000.0),
        LowRank => plain.corner(m, rank).times(&Dense::random(element, rank, n, !seed)),
        RepeatedColumns => plain.map(|i, j, _| plain.at(i, j / 2)),
        Constant => plain.map(|_, _, _| plain.at(0, 0)),
        Zero => plain.map(|_, _, _| Number::ZERO),
        Sparse => plain.map(|_, _, x| if x.re.abs() > 0.9 { x.re.signum() } else { 0.0 }.into()),
        GradedColumns => plain.map(|_, j, x| x * grade(j, n)),
        GradedRows => plain.map(|i, _, x| x * grade(i, m)),
        Tiny => plain.map(|_, _, x| x / extreme),
        Huge => plain.map(|_, _, x| x * extreme),
    };
    matrix.rounded(element)
}

/// The bound depends on the shorter side alone. LAPACK's own tests allow `30 · rows · ε`.
#[track_caller]
fn assert_small(what: &str, error: f64, element: Element, side: usize) {
    let (roundings, limit) = (error / epsilon(element), 40.0 + 2.0 * side as f64);
    assert!(roundings <= limit, "{what} is {roundings:.1} ε in {element:?}, at side {side}");
}

fn check_qr(element: Element, a: &Dense, complete: bool) {
    let (m, n, side) = (a.rows, a.columns, a.rows.min(a.columns));
    let (op, inner) = if complete { (QrComplete, m) } else { (QrReduced, side) };
    let [q, r] = run(op, element, &[a], [[m, inner], [inner, n]]);
    assert_eq!(r, r.map(|i, j, x| if i > j { Number::ZERO } else { x }));
    assert_small("Q's skew", q.distance_from_orthonormal(), element, side);
    // Each column is reproduced relative to its own size.
    let product = q.times(&r);
    for j in 0..n {
        let [ours, given] = [&product, a].map(|x| Dense::new(m, 1, |i, _| x.at(i, j)));
        assert_small("QR's residual", ours.distance(&given), element, side);
    }
}

fn check_svd(element: Element, a: &Dense, full: bool) -> Vec<f64> {
    let (m, n, side) = (a.rows, a.columns, a.rows.min(a.columns));
    let (op, inner) = if full { (SvdFull, [m, n]) } else { (SvdThin, [side; 2]) };
    let [u, s, vh] = run(op, element, &[a], [[m, inner[0]], [1, side], [inner[1], n]]);
    assert_small("U's skew", u.distance_from_orthonormal(), element, side);
    assert_small("V's skew", vh.adjoint().distance_from_orthonormal(), element, side);
    let product = u.corner(m, side).map(|_, j, x| x * s.at(0, j)).times(&vh.corner(side, n));
    assert_small("SVD's residual", product.distance(a), element, side);
    let values: Vec<_> = s.entries.iter().map(|x| x.re).collect();
    assert!(values.is_sorted_by(|x, y| x >= y) && values[side - 1] >= 0.0, "{values:?}");
    values
}

fn check_eigh(element: Element, a: &Dense) {
    let (n, a) = (a.rows, a.map(|i, j, x| x + a.at(j, i).conj()).rounded(element));
    let [values, v] = run(Eigh, element, &[&a], [[1, n], [n, n]]);
    assert_small("the eigenvectors' skew", v.distance_from_orthonormal(), element, n);
    let product = v.map(|_, j, x| x * values.at(0, j)).times(&v.adjoint());
    assert_small("eigh's residual", product.distance(&a), element, n);
    assert!(values.entries.is_sorted_by(|x, y| x.norm() >= y.norm()));
}

fn check_lu(element: Element, a: &Dense) {
    let [p, l, u] = run(Lu, element, &[a], [[a.rows; 2]; 3]);
    assert_small("LU's residual", p.times(&l.times(&u)).distance(a), element, a.rows);
}

/// Factorises `root rootᴴ`, which is semi-definite if `root` is narrow or rank-deficient.
fn check_cholesky(element: Element, root: &Dense) {
    let (n, a) = (root.rows, root.times(&root.adjoint()).rounded(element));
    let [l] = run(Cholesky, element, &[&a], [[n, n]]);
    // Each entry is reproduced relative to its own two variances.
    let error = l.times(&l.adjoint()).map(|i, j, x| x - a.at(i, j));
    for (i, j) in (0..n * n).map(|at| (at / n, at % n)) {
        let unit = (a.at(i, i).re * a.at(j, j).re).sqrt().max(f64::MIN_POSITIVE);
        assert_small("Cholesky's residual", error.at(i, j).norm() / unit, element, n);
        assert!(i >= j || l.at(i, j) == Number::ZERO);
    }
}

fn check_all(kind: Kind, element: Element, shape: [usize; 2], seed: u64) {
    println!("{kind:?} {element:?} {shape:?} {seed}");
    let a = sample(kind, element, shape, seed);
    for whole in [false, true] {
        check_qr(element, &a, whole);
        check_svd(element, &a, whole);
    }
    let square = sample(kind, element, [shape[0]; 2], seed);
    check_eigh(element, &square);
    check_lu(element, &square);
    if !matches!(kind, Tiny | Huge) {
        check_cholesky(element, &a);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 600,
        failure_persistence: None,
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn factors_are_accurate_for_any_kind_and_shape(
        kind in prop::sample::select(&KINDS[..]),
        element in prop::sample::select(&ELEMENTS[..]),
        shape in [1..60usize, 1..60usize],
        seed: u64,
    ) {
        check_all(kind, element, shape, seed);
    }

    #[test]
    fn triangular_systems_are_solved_in_every_arrangement(
        element in prop::sample::select(&ELEMENTS[..]),
        [side, vectors] in [1..50usize, 1..50usize],
        [lower, left_side, transpose, conjugate]: [bool; 4],
    ) {
        let plain = Dense::random(element, side, side, 1);
        let a = plain.map(|i, j, x| if i == j { x + side as f64 + 1.0 } else { x });
        let unread = |i: usize, j: usize| i != j && (i < j) == lower;
        let stored = a.map(|i, j, x| if unread(i, j) { f64::NAN.into() } else { x });
        let mut a = a.rounded(element).map(|i, j, x| if unread(i, j) { Number::ZERO } else { x });
        a = if transpose { a.adjoint() } else { a };
        a = if transpose != conjugate { a.map(|_, _, x| x.conj()) } else { a };

        let [m, n] = if left_side { [side, vectors] } else { [vectors, side] };
        let b = sample(Plain, element, [m, n], 2);
        let mut x = Stored::new(element, &b);
        let system = Triangular { side, lower, left_side, transpose, conjugate };
        triangular_solve(element, system, Stored::new(element, &stored).bytes(), x.bytes(), 1);
        let product = if left_side { a.times(&x.read()) } else { x.read().times(&a) };
        assert_small("the residual", product.distance(&b), element, side);
    }
}

#[test]
fn factors_are_accurate_when_they_are_made_in_blocks() {
    for (kind, element) in KINDS.into_iter().flat_map(|kind| ELEMENTS.map(|ty| (kind, ty))) {
        check_all(kind, element, [130, 101], 1);
    }
}

#[test]
fn factors_are_accurate_when_threads_make_them() {
    let a = sample(Offset, Element::F32, [560, 530], 1);
    check_qr(Element::F32, &a, false);
    check_svd(Element::F32, &a, true);
}

#[test]
fn a_million_rows_or_columns_cost_no_accuracy() {
    for (kind, element) in [
        (Offset, Element::F32),
        (Constant, Element::F32),
        (Offset, Element::F64),
        (RepeatedColumns, Element::C64),
    ] {
        let a = sample(kind, element, [1_000_000, 3], 1);
        check_qr(element, &a, false);
        check_svd(element, &a, false);
        check_svd(element, &a.adjoint(), false);
    }
    for kind in [Offset, Constant, GradedColumns] {
        let a = sample(kind, Element::F32, [100_000, 20], 1);
        check_qr(Element::F32, &a, false);
        check_svd(Element::F32, &a, false);
    }
}

#[test]
fn the_thin_svd_has_as_many_nonzero_values_as_the_rank() {
    for element in ELEMENTS {
        for shape in [[3, 2], [2, 3], [9, 9], [40, 40], [5000, 12], [60, 200], [200, 200]] {
            let side = shape[0].min(shape[1]);
            for (kind, rank) in [(LowRank, usize::div_ceil(side, 3)), (Constant, 1), (Plain, side)]
            {
                let values = check_svd(element, &sample(kind, element, shape, 1), false);
                let found = values.iter().filter(|&&value| value > 0.0).count();
                assert_eq!(found, rank, "{kind:?} {element:?} {shape:?}");
            }
        }
    }
}

#[test]
fn the_full_svd_keeps_the_smallest_values() {
    let a = Dense::of(&[[1.0, 0.0], [0.0, 0.5f64.powi(40)]]);
    assert_eq!(check_svd(Element::F32, &a, true), [1.0, 0.5f64.powi(40)]);
}

#[test]
fn values_are_right_at_the_ends_of_the_range() {
    let a = Dense::of(&[[2.0, 1.0, 1.0], [1.0, 2.0, 1.0], [1.0, 1.0, 2.0]]);
    for element in ELEMENTS {
        let ends = if is_single(element) { [-140, -100, 125] } else { [-1060, -664, 1021] };
        for factor in ends.map(|exponent: i32| f64::from(exponent).exp2()) {
            let a = a.map(|_, _, x| x * factor);
            let [_, singular, _] = run(SvdFull, element, &[&a], [[3, 3], [1, 3], [3, 3]]);
            let [eigen, _] = run(Eigh, element, &[&a], [[1, 3], [3, 3]]);
            for values in [singular, eigen].map(|x| x.map(|_, _, x| x / factor)) {
                assert_small(
                    "the error",
                    values.distance(&Dense::of(&[[4.0, 1.0, 1.0]])),
                    element,
                    3,
                );
            }
            let [q, _] = run(QrReduced, element, &[&a], [[3, 3]; 2]);
            assert_small("Q's skew", q.distance_from_orthonormal(), element, 3);
            let [_, l, _] = run(Lu, element, &[&a], [[3, 3]; 3]);
            assert_small("L's error", (l.at(1, 0) - 0.5).norm(), element, 3);
        }
    }
}

#[test]
fn a_determinant_in_range_survives_partial_products_that_are_not() {
    for (element, large) in [(Element::F32, 2f64.powi(100)), (Element::C128, 2f64.powi(900))] {
        let a = Dense::identity(6).map(|i, _, x| if i < 3 { x * large } else { x / large });
        assert_eq!(run(Determinant, element, &[&a], [[1, 1]]), [Dense::identity(1)]);
    }
}

#[test]
fn solutions_have_small_residuals() {
    for (kind, element) in [Plain, Tiny, Huge].into_iter().flat_map(|k| ELEMENTS.map(|e| (k, e))) {
        for side in [2, 3, 5, 8, 9, 70] {
            let a = sample(kind, element, [side, side], 1);
            let b = a.times(&sample(Plain, element, [side, 3], 2)).rounded(element);
            let [x] = run(Solve, element, &[&a, &b], [[side, 3]]);
            assert_small("the residual", a.times(&x).distance(&b), element, side);
        }
    }
}

#[test]
fn a_determinant_changes_sign_with_each_swap_of_rows() {
    for (side, element) in (2..=9).flat_map(|side| ELEMENTS.map(|element| (side, element))) {
        // Moving the first row to the end takes one swap fewer than there are rows.
        let a = Dense::new(side, side, |i, j| if j == (i + 1) % side { 2.0 } else { 0.0 });
        let expected = Dense::of(&[[-(-2f64).powi(side as i32)]]);
        assert_eq!(run(Determinant, element, &[&a], [[1, 1]]), [expected]);
    }
}

#[test]
fn a_dependent_variable_has_a_zero_column_in_the_cholesky_factor() {
    for (a, l) in [
        ([[25.0, 25.0], [25.0, 25.0]], [[5.0, 0.0], [5.0, 0.0]]),
        ([[0.0, 0.0], [0.0, 4.0]], [[0.0, 0.0], [0.0, 2.0]]),
        ([[0.0; 2]; 2], [[0.0; 2]; 2]),
    ] {
        for element in ELEMENTS {
            assert_eq!(run(Cholesky, element, &[&Dense::of(&a)], [[2, 2]]), [Dense::of(&l)]);
        }
    }
}

#[test]
fn an_indefinite_matrix_has_no_cholesky_factor() {
    for a in [
        [[1.0, 1.001], [1.001, 1.0]],
        [[0.0, 1.0], [1.0, 0.0]],
        [[0.0, 1e-3], [1e-3, 1.0]],
        [[1.0, 0.0], [0.0, -1e-20]],
        [[1.0, f64::NAN], [f64::NAN, 1.0]],
    ] {
        for element in ELEMENTS {
            let [l] = run(Cholesky, element, &[&Dense::of(&a)], [[2, 2]]);
            assert!(l.entries.iter().all(|x| x.is_nan()), "{a:?} {element:?}");
        }
    }
}

#[test]
fn svd_and_eigh_give_a_vector_the_same_sign() {
    for (element, shape) in ELEMENTS.into_iter().zip([[5, 5], [40, 6], [7, 6], [30, 30]]) {
        let ([m, n], a) = (shape, sample(Plain, element, shape, 1));
        let [_, _, vh] = run(SvdThin, element, &[&a], [[m, n], [1, n], [n, n]]);
        let [_, v] = run(Eigh, element, &[&a.adjoint().times(&a)], [[1, n], [n, n]]);
        assert!(vh.adjoint().distance(&v) < 1e-3, "{element:?}");
    }
}

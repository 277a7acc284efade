//! The results of dense linear algebra.

use super::check::{Check, ensure};
use crate::{Dims, ElementType, Linalg, TensorType};

pub fn results(
    op: Linalg,
    operands: &[&TensorType],
    element: ElementType,
) -> Check<Vec<(ElementType, Dims)>> {
    let &[ref batch @ .., rows, columns] = operands[0].dims() else {
        return Err("it needs at least two axes".into());
    };
    let rectangular =
        matches!(op, Linalg::QrReduced | Linalg::QrComplete | Linalg::SvdThin | Linalg::SvdFull);
    ensure!(rectangular || rows == columns, "the matrix must be square");
    let short = rows.min(columns);
    let result = |matrix: &[usize]| (element, batch.iter().chain(matrix).copied().collect());
    let square = || result(&[rows, rows]);
    Ok(match op {
        Linalg::Cholesky => vec![square()],
        Linalg::QrReduced => vec![result(&[rows, short]), result(&[short, columns])],
        Linalg::QrComplete => vec![square(), result(&[rows, columns])],
        Linalg::Eigh => vec![result(&[rows]), square()],
        Linalg::SvdThin => {
            vec![result(&[rows, short]), result(&[short]), result(&[short, columns])]
        }
        Linalg::SvdFull => vec![square(), result(&[short]), result(&[columns, columns])],
        // The permutation keeps the operand's type, as in Nx.
        Linalg::Lu => vec![(operands[0].element(), square().1), square(), square()],
        Linalg::Solve => vec![(element, solution(operands[0].dims(), operands[1].dims(), true)?)],
        Linalg::Determinant => vec![result(&[])],
    })
}

/// Checks a system of equations, whose right-hand side is a vector if it has one axis fewer.
pub fn solution(a: &[usize], b: &[usize], left_side: bool) -> Check<Dims> {
    let (batch, size) = match a {
        [batch @ .., rows, columns] if rows == columns => (batch, *rows),
        _ => return Err("the matrix must be square".into()),
    };
    let fits = match b.strip_prefix(batch) {
        Some(&[length]) => length == size,
        Some(&[rows, columns]) => size == if left_side { rows } else { columns },
        _ => false,
    };
    ensure!(fits, "the right-hand side does not fit the matrix");
    Ok(b.into())
}

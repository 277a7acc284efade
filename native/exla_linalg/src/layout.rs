//! Moving between our row-major data and the column-major matrices that faer works on fastest.

use faer::traits::math_utils::zero;
use faer::{Mat, MatMut, MatRef};

use crate::{Scalar, transpose};

pub fn row<'a, T>(matrix: MatMut<'a, T>, index: usize) -> &'a mut [T] {
    matrix.row_mut(index).try_as_row_major_mut().expect("it is row-major").as_slice_mut()
}

fn column<'a, T>(matrix: MatRef<'a, T>, index: usize) -> &'a [T] {
    matrix.col(index).try_as_col_major().expect("it is column-major").as_slice()
}

/// Copies a column-major matrix into a row-major one.
pub fn store<T: Scalar>(target: MatMut<'_, T>, source: MatRef<'_, T>) {
    store_columns(target, |j| column(source, j));
}

/// Fills a row-major matrix from its columns.
pub fn store_columns<'a, T: Scalar>(target: MatMut<'_, T>, columns: impl Fn(usize) -> &'a [T]) {
    let columns: Vec<_> = (0..target.ncols()).map(columns).collect();
    transpose(target.row_iter_mut().map(|one| row(one.as_mat_mut(), 0)), |j| columns[j]);
}

/// A column-major copy of a row-major matrix.
pub fn working_copy<T: Scalar>(a: MatRef<'_, T>) -> Mat<T> {
    let mut copy = Mat::zeros(a.nrows(), a.ncols());
    store(copy.as_mut().transpose_mut(), a.transpose());
    copy
}

/// Zeroes what is above the diagonal of a row-major matrix.
pub fn keep_lower<T: Scalar>(mut matrix: MatMut<'_, T>) {
    (0..matrix.nrows()).for_each(|i| row(matrix.as_mut(), i)[i + 1..].fill(zero()));
}

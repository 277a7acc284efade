//! Moving between our row-major data and the column-major matrices that faer works on fastest.

use faer::traits::math_utils::zero;
use faer::{Mat, MatMut, MatRef};

use crate::Scalar;

const TILE: usize = 8;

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
pub fn store_columns<'a, T: Scalar>(mut target: MatMut<'_, T>, columns: impl Fn(usize) -> &'a [T]) {
    let (height, width) = target.shape();
    let columns: Vec<_> = (0..width).map(|j| &columns(j)[..height]).collect();
    let (groups, rest) = columns.as_chunks::<TILE>();
    let mut rows: Vec<_> =
        target.as_mut().row_iter_mut().map(|one| row(one.as_mat_mut(), 0)).collect();
    let (bands, last_rows) = rows.as_chunks_mut::<TILE>();

    // Whole tiles have a fixed size, so they are turned in registers.
    for (band, top) in bands.iter_mut().zip((0..).step_by(TILE)) {
        for (group, left) in groups.iter().zip((0..).step_by(TILE)) {
            let tile: [[T; TILE]; TILE] =
                std::array::from_fn(|j| *group[j][top..].first_chunk().expect("the tile is whole"));
            for (i, row) in band.iter_mut().enumerate() {
                *row[left..].first_chunk_mut().expect("the tile is whole") =
                    std::array::from_fn::<_, TILE, _>(|j| tile[j][i]);
            }
        }
        for (row, i) in band.iter_mut().zip(top..) {
            row[width - rest.len()..].iter_mut().zip(rest).for_each(|(x, column)| *x = column[i]);
        }
    }
    for (row, i) in last_rows.iter_mut().zip(height - height % TILE..) {
        row.iter_mut().zip(&columns).for_each(|(x, column)| *x = column[i]);
    }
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

//! A sum of products, described by how far each of its indices moves through each tensor.

use exla_graph::{Dot, other_axes};
use smallvec::SmallVec;

use crate::view::{Axes, View};

#[derive(Clone, Copy, Debug)]
pub struct Axis {
    pub size: usize,
    pub left: isize,
    pub right: isize,
    pub out: isize,
}

type Group = SmallVec<[Axis; 4]>;

/// `out[batch, row, column]` is the sum over `depth` of `left[batch, row, depth]` times
/// `right[batch, depth, column]`. The result is dense.
#[derive(Clone, Debug, Default)]
pub struct Contraction {
    pub batch: Group,
    pub rows: Group,
    pub depth: Group,
    pub columns: Group,
    /// Where the first elements of the two factors are.
    pub offsets: [isize; 2],
}

pub fn size(group: &[Axis]) -> usize {
    group.iter().map(|axis| axis.size).product()
}

/// The axes of a group as one tensor has them.
pub fn strides(group: &[Axis], stride: fn(&Axis) -> isize) -> Axes {
    View { offset: 0, axes: group.iter().map(|axis| (axis.size, stride(axis))).collect() }
        .merged()
        .axes
}

impl Contraction {
    pub fn of_dot(dot: &Dot, left: &View, right: &View) -> Self {
        let pair = |(&a, &b): (&usize, &usize)| Axis {
            size: left.axes[a].0,
            left: left.axes[a].1,
            right: right.axes[b].1,
            out: 0,
        };
        let free = |view: &View, batch: &[usize], contract: &[usize]| {
            view.permuted(&other_axes(view.axes.len(), &[batch, contract].concat()))
                .axes
                .into_iter()
        };
        let mut contraction = Self {
            batch: dot.left_batch.iter().zip(&dot.right_batch).map(pair).collect(),
            depth: dot.left_contract.iter().zip(&dot.right_contract).map(pair).collect(),
            rows: free(left, &dot.left_batch, &dot.left_contract)
                .map(|(size, left)| Axis { size, left, right: 0, out: 0 })
                .collect(),
            columns: free(right, &dot.right_batch, &dot.right_contract)
                .map(|(size, right)| Axis { size, left: 0, right, out: 0 })
                .collect(),
            offsets: [left.offset, right.offset],
        };
        let Self { batch, rows, columns, .. } = &mut contraction;
        let mut stride = 1;
        for axis in batch.iter_mut().chain(rows).chain(columns).rev() {
            (axis.out, stride) = (stride, stride * axis.size as isize);
        }
        contraction
    }

    pub fn result_count(&self) -> usize {
        size(&self.batch) * size(&self.rows) * size(&self.columns)
    }

    fn axes_mut(&mut self) -> impl Iterator<Item = &mut Axis> {
        let Self { batch, rows, depth, columns, .. } = self;
        batch.iter_mut().chain(rows).chain(depth).chain(columns)
    }

    /// The places that the left or the right factor is read at.
    pub fn span(&self, side: usize) -> std::ops::Range<isize> {
        let all = self.batch.iter().chain(&self.rows).chain(&self.depth).chain(&self.columns);
        let axes = all.map(|axis| (axis.size, [axis.left, axis.right][side])).collect();
        View { offset: self.offsets[side], axes }.span()
    }

    /// Exchanges the factors.
    pub fn swap(&mut self) {
        std::mem::swap(&mut self.rows, &mut self.columns);
        self.offsets.reverse();
        self.axes_mut().for_each(|axis| std::mem::swap(&mut axis.left, &mut axis.right));
    }

    /// The same for complex factors, over their parts. The right factor must be followed, `apart`
    /// elements on, by itself times `i`, which is what the left one's imaginary parts multiply.
    pub fn of_parts(&self, apart: usize) -> Self {
        let mut real = self.clone();
        for axis in real.axes_mut() {
            (axis.left, axis.right, axis.out) = (2 * axis.left, 2 * axis.right, 2 * axis.out);
        }
        real.offsets = self.offsets.map(|offset| 2 * offset);
        real.columns.push(Axis { size: 2, left: 0, right: 1, out: 1 });
        real.simplify();
        real.depth.push(Axis { size: 2, left: 1, right: 2 * apart as isize, out: 0 });
        real
    }

    /// Puts each group's axes in the order of memory, and joins those that walk it as one.
    pub fn simplify(&mut self) {
        // An axis of the batch along which one factor repeats is a free axis of the other.
        for axis in std::mem::take(&mut self.batch) {
            match axis {
                Axis { right: 0, .. } => self.rows.push(axis),
                Axis { left: 0, .. } => self.columns.push(axis),
                _ => self.batch.push(axis),
            }
        }
        for group in [&mut self.batch, &mut self.rows, &mut self.depth, &mut self.columns] {
            group.sort_by_key(|axis| (-axis.out, -axis.left.abs().min(axis.right.abs())));
            group.retain(|axis| axis.size > 1);
            group.dedup_by(|inner, outer| {
                let whole =
                    [inner.left, inner.right, inner.out].map(|step| step * inner.size as isize);
                let joins = whole == [outer.left, outer.right, outer.out];
                if joins {
                    *outer = Axis { size: outer.size * inner.size, ..*inner };
                }
                joins
            });
        }
    }

    /// Moves outer columns to the batch, until the rest follow each other in the result.
    pub fn make_columns_contiguous(&mut self) {
        while size(&self.columns) > 1
            && !matches!(strides(&self.columns, |axis| axis.out)[..], [(_, 1)])
        {
            self.batch.push(self.columns.remove(0));
        }
    }
}

/// What one task of a kernel works on.
pub struct Task<T> {
    /// The factors' memory, and where this matrix of the batch starts in each.
    pub left: (*const u8, isize),
    pub right: (*const u8, isize),
    pub out: *mut T,
    pub rows: std::ops::Range<usize>,
    pub depth: std::ops::Range<usize>,
    pub columns: std::ops::Range<usize>,
}

/// The axes of one matmul, as each tensor has them.
pub struct Matrices {
    pub left_rows: Axes,
    pub left_depth: Axes,
    pub right_depth: Axes,
    pub right_columns: Axes,
    pub out_rows: Axes,
    pub out_columns: Axes,
}

impl Matrices {
    pub fn of(Contraction { rows, depth, columns, .. }: &Contraction) -> Self {
        Self {
            left_rows: strides(rows, |axis| axis.left),
            left_depth: strides(depth, |axis| axis.left),
            right_depth: strides(depth, |axis| axis.right),
            right_columns: strides(columns, |axis| axis.right),
            out_rows: strides(rows, |axis| axis.out),
            out_columns: strides(columns, |axis| axis.out),
        }
    }
}

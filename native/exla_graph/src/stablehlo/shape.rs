//! Creation and data movement.

use super::writer::{Value, Writer, array};
use crate::ElementType::{self, S32, S64};
use crate::{Dims, Padding, TensorType, pick};

/// The narrowest type that XLA indexes well with and that can count to `size`.
pub fn index_type(size: usize) -> ElementType {
    if size <= i32::MAX as usize { S32 } else { S64 }
}

impl Writer {
    pub fn iota(&mut self, dims: &[usize], axis: usize) -> Value {
        self.emit(
            "iota",
            &[],
            &format!("iota_dimension = {axis} : i64"),
            index_type(dims[axis]),
            dims,
        )
    }

    pub fn count_up(&mut self, out: &TensorType, axis: Option<usize>) -> Value {
        let counted = match axis {
            Some(axis) => self.iota(out.dims(), axis),
            None => self.iota(&[out.count()], 0),
        };
        self.reshape(&counted, out.dims())
    }

    pub fn eye(&mut self, out: &TensorType) -> Value {
        let element = index_type(out.count());
        let [rows, columns] = [2, 1].map(|back| {
            let counted = self.iota(out.dims(), out.rank() - back);
            self.convert(&counted, element)
        });
        self.compare("EQ", &rows, &columns)
    }

    pub fn reshape(&mut self, x: &Value, dims: &[usize]) -> Value {
        if x.dims[..] == *dims { x.clone() } else { self.rearrange("reshape", &[x], "", dims) }
    }

    /// Broadcasts with the last axes aligned.
    pub fn broadcast(&mut self, x: &Value, dims: &[usize]) -> Value {
        let axes: Dims = (dims.len() - x.rank()..dims.len()).collect();
        self.broadcast_in(x, dims, &axes)
    }

    pub fn broadcast_in(&mut self, x: &Value, dims: &[usize], axes: &[usize]) -> Value {
        if x.dims[..] == *dims && axes.is_sorted() {
            return x.clone();
        }
        self.rearrange(
            "broadcast_in_dim",
            &[x],
            &format!("broadcast_dimensions = {}", array(axes)),
            dims,
        )
    }

    pub fn transpose(&mut self, x: &Value, axes: &[usize]) -> Value {
        if axes.is_sorted() {
            return x.clone();
        }
        let attributes = format!("permutation = {}", array(axes));
        self.rearrange("transpose", &[x], &attributes, &pick(&x.dims, axes))
    }

    /// Swaps `axis` with the last one. Doing so twice restores the order.
    pub fn swap_with_last(&mut self, x: &Value, axis: usize) -> Value {
        let mut axes: Dims = (0..x.rank()).collect();
        axes.swap(axis, x.rank() - 1);
        self.transpose(x, &axes)
    }

    pub fn reverse(&mut self, x: &Value, axes: &[usize]) -> Value {
        self.rearrange("reverse", &[x], &format!("dimensions = {}", array(axes)), &x.dims)
    }

    pub fn pad(&mut self, x: &Value, fill: &Value, padding: &[Padding]) -> Value {
        let column =
            |field: fn(&Padding) -> i64| array(&padding.iter().map(field).collect::<Vec<_>>());
        let attributes = format!(
            "edge_padding_low = {}, edge_padding_high = {}, interior_padding = {}",
            column(|pad| pad.low),
            column(|pad| pad.high),
            column(|pad| pad.interior as i64),
        );
        let size = |(&dim, pad): (&usize, &Padding)| {
            (dim + (dim - 1) * pad.interior) as i64 + pad.low + pad.high
        };
        let dims: Dims = x.dims.iter().zip(padding).map(|axis| size(axis) as usize).collect();
        self.rearrange("pad", &[x, fill], &attributes, &dims)
    }

    /// Adds `low` and `high` elements to the last axis, or removes them if negative.
    pub fn pad_last(&mut self, x: &Value, fill: &Value, low: i64, high: i64) -> Value {
        let mut padding = vec![Padding::NONE; x.rank()];
        padding[x.rank() - 1] = Padding { low, high, interior: 0 };
        self.pad(x, fill, &padding)
    }

    pub fn concatenate(&mut self, operands: &[Value], axis: usize, out: &TensorType) -> Value {
        let parts: Vec<_> = operands.iter().map(|x| self.store(x, out.element())).collect();
        let attributes = format!("dimension = {axis} : i64");
        self.rearrange("concatenate", &parts.iter().collect::<Vec<_>>(), &attributes, out.dims())
    }

    pub fn stack(&mut self, operands: &[Value], axis: usize, out: &TensorType) -> Value {
        let mut dims = Dims::from_slice(out.dims());
        dims[axis] = 1;
        let parts: Vec<_> = operands.iter().map(|x| self.reshape(x, &dims)).collect();
        self.concatenate(&parts, axis, out)
    }
}

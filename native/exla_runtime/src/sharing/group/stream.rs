//! A rank's tensors, taken as one stream of bytes without being packed.

use std::ops::Range;

use exla_graph::TensorType;
use exla_kernels::ALIGNMENT;
use exla_kernels::collective::{Writing, copy};

use crate::error::Result;
use crate::memory::{Memory, Tensor, copy_of};

/// The tensors on the host, and where each starts: at a multiple of [`ALIGNMENT`].
pub(super) struct Stream {
    pub tensors: Vec<Tensor>,
    starts: Vec<usize>,
    pub length: usize,
}

/// The part of one tensor that lies in some range of the stream.
pub(super) struct Piece<'a> {
    pub index: usize,
    pub ty: &'a TensorType,
    /// This rank's own data.
    pub bytes: &'a [u8],
    pub in_tensor: Range<usize>,
    pub in_range: Range<usize>,
}

impl Stream {
    pub fn new(tensors: Vec<Tensor>) -> Result<Self> {
        let on_host = |tensor: Tensor| match tensor.memory.bytes() {
            Some(_) => Ok(tensor),
            None => {
                let memory = Memory::uncharged(copy_of(&tensor.all_bytes()?)?);
                Ok(Tensor { memory, ..tensor })
            }
        };
        let tensors: Vec<_> = tensors.into_iter().map(on_host).collect::<Result<_>>()?;
        let (mut starts, mut length) = (Vec::with_capacity(tensors.len()), 0);
        for tensor in &tensors {
            starts.push(length);
            length += tensor.ty.byte_size().next_multiple_of(ALIGNMENT);
        }
        Ok(Self { tensors, starts, length })
    }

    pub fn pieces(&self, start: usize, length: usize) -> impl Iterator<Item = Piece<'_>> {
        let first = self.starts.partition_point(|&at| at <= start).saturating_sub(1);
        let end = start + length;
        (first..self.tensors.len()).take_while(move |&index| self.starts[index] < end).filter_map(
            move |index| {
                let (tensor, at) = (&self.tensors[index], self.starts[index]);
                let (from, to) = (start.max(at), end.min(at + tensor.ty.byte_size()));
                (from < to).then(|| Piece {
                    index,
                    ty: &tensor.ty,
                    bytes: &tensor.memory.bytes().expect("it is on the host")[from - at..to - at],
                    in_tensor: from - at..to - at,
                    in_range: from - start..to - start,
                })
            },
        )
    }

    /// The piece that is all of a range, if one tensor covers that.
    pub fn whole(&self, start: usize, length: usize) -> Option<Piece<'_>> {
        self.pieces(start, length).next().filter(|piece| piece.bytes.len() == length)
    }

    pub fn copy_to(&self, start: usize, target: &mut [u8], writing: Writing) {
        for piece in self.pieces(start, target.len()) {
            copy(piece.bytes, &mut target[piece.in_range], writing);
        }
    }
}

impl Piece<'_> {
    /// Where it lies in a buffer that has the piece's range at `offset`.
    pub fn at(&self, offset: usize) -> Range<usize> {
        offset + self.in_range.start..offset + self.in_range.end
    }
}

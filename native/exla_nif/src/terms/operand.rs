//! Tensors as arguments: a buffer, or one of three forms that have no say in where an op runs:
//! `{type, shape, binary}`, `{:uncommitted, buffer}`, and an integer that stands for an `s64`.

use exla_graph::{ElementType, TensorType};
use exla_runtime::buffer::Buffer;
use exla_runtime::device::Place;
use exla_runtime::error::{Error, Result};
use exla_runtime::memory::Tensor;
use rustler::{Binary, Term};

use super::decode::{FromTerm, decode, each, elements};
use crate::resource::{Handle, Resource};

impl Resource for Buffer {}

pub enum Operand<'a> {
    Buffer(&'a Buffer),
    Inline(Term<'a>),
}

#[inline]
fn borrow_buffer(term: Term<'_>) -> Result<&Buffer> {
    Handle::borrow(term).ok_or(Error::NotABuffer)
}

impl<'a> FromTerm<'a> for &'a Buffer {
    fn from_term(term: Term<'a>) -> Result<Self> {
        borrow_buffer(term)
    }
}

impl<'a> FromTerm<'a> for Tensor {
    fn from_term(term: Term<'a>) -> Result<Self> {
        borrow_buffer(term)?.tensor()
    }
}

impl<'a> FromTerm<'a> for Operand<'a> {
    #[inline]
    fn from_term(term: Term<'a>) -> Result<Self> {
        match Handle::borrow(term) {
            Some(buffer) => Ok(Self::Buffer(buffer)),
            None if term.is_ref() => Err(Error::NotABuffer),
            None => Ok(Self::Inline(term)),
        }
    }
}

impl Operand<'_> {
    /// Inline data is copied here, so Elixir passes only small binaries this way.
    #[inline]
    pub fn tensor(&self, place: Place) -> Result<Tensor> {
        match *self {
            Self::Buffer(buffer) => buffer.tensor(),
            Self::Inline(term) if term.is_number() => Tensor::literal(
                TensorType::scalar(ElementType::S64),
                &decode::<i64>(term)?.to_ne_bytes(),
                place,
            ),
            Self::Inline(term) if elements(term).is_some_and(|items| items.len() == 2) => {
                let (_, tensor): (Term<'_>, Tensor) = decode(term)?;
                Ok(Tensor { committed: false, ..tensor })
            }
            Self::Inline(term) => {
                let (element, dims, bytes): (_, _, Binary<'_>) = decode(term)?;
                Tensor::literal(TensorType::from_dims(element, dims)?, &bytes, place)
            }
        }
    }

    pub fn placement(&self) -> Option<(Place, bool)> {
        if let Self::Buffer(buffer) = self { Some((buffer.place, buffer.committed)) } else { None }
    }
}

pub fn decode_tensors(list: Term<'_>, place: Place) -> Result<Vec<Tensor>> {
    let mut tensors = Vec::with_capacity(list.list_length().unwrap_or(0));
    each(list, |item| {
        decode::<Operand<'_>>(item)?.tensor(place).map(|tensor| tensors.push(tensor))
    })?;
    Ok(tensors)
}

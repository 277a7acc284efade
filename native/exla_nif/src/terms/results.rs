//! What NIFs return.

use exla_graph::TensorType;
use exla_runtime::buffer::Buffer;
use exla_runtime::error::Result;
use exla_runtime::memory::Tensor;
use rustler::types::tuple::make_tuple;
use rustler::{Atom, Encoder, Env, NewBinary, Term};

use super::decode::element_families;
use crate::resource::Handle;

pub mod atoms {
    rustler::atoms! { ok, error, slow, pending, callback, ready, peer_down, compiled, loaded, not_saved, native, xla, nan, infinity, neg_infinity }
}

/// Like `Encoder`, but it consumes the value, so that a tensor can become a resource.
pub trait IntoTerm: 'static {
    fn into_term(self, env: Env<'_>) -> Term<'_>;
}

/// `{:ok, value}` or `{:error, reason, message}`.
#[inline]
pub fn outcome(env: Env<'_>, result: Result<impl IntoTerm>) -> Term<'_> {
    match result {
        Ok(value) => (atoms::ok(), value.into_term(env)).encode(env),
        Err(error) => {
            let reason = Atom::from_str(env, error.reason()).unwrap_or(atoms::error());
            (atoms::error(), reason, error.to_string()).encode(env)
        }
    }
}

/// Anything that rustler can encode.
pub struct Plain<T>(pub T);

impl<T: Encoder + 'static> IntoTerm for Plain<T> {
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        self.0.encode(env)
    }
}

impl IntoTerm for () {
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        atoms::ok().to_term(env)
    }
}

/// Erlang has no floats that are not finite, so those become Nx's atoms.
pub struct Number(pub f64);

impl IntoTerm for Number {
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        match self.0 {
            number if number.is_finite() => number.encode(env),
            number if number.is_nan() => atoms::nan().to_term(env),
            number if number > 0.0 => atoms::infinity().to_term(env),
            _ => atoms::neg_infinity().to_term(env),
        }
    }
}

pub struct Bytes(pub Vec<u8>);

impl IntoTerm for Bytes {
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        NewBinary::from_slice(env, &self.0).into()
    }
}

/// `{buffer, client_name, device_id}`.
impl IntoTerm for Tensor {
    #[inline]
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        let (place, size) = (self.place, self.stored().ty.byte_size());
        let name = place.client.config.label.downcast_ref::<Atom>().expect("it was opened so");
        (Handle::weighing(size, Buffer::new(self)), name, place.device).encode(env)
    }
}

/// A tensor whose type Elixir does not know: `{tensor, {type, shape}}`.
pub struct Typed(pub Tensor);

impl IntoTerm for Typed {
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        let ty = self.0.ty.clone();
        (self.0, ty).into_term(env)
    }
}

/// `{type, shape}`.
impl IntoTerm for TensorType {
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        let &(family, bits, _) = element_families()
            .iter()
            .find(|row| row.2 == self.element())
            .expect("every type is there");
        let dims: Vec<_> = self.dims().iter().map(|dim| dim.encode(env)).collect();
        ((family, bits), make_tuple(env, &dims)).encode(env)
    }
}

impl<T: IntoTerm> IntoTerm for Option<T> {
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        self.map_or_else(|| rustler::types::atom::nil().to_term(env), |value| value.into_term(env))
    }
}

impl<T: IntoTerm> IntoTerm for Vec<T> {
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        list(env, self.into_iter())
    }
}

impl IntoTerm for exla_runtime::program::eager::Results {
    #[inline]
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        list(env, self.into_iter())
    }
}

#[inline]
fn list(env: Env<'_>, items: impl DoubleEndedIterator<Item: IntoTerm>) -> Term<'_> {
    items.rfold(Term::list_new_empty(env), |tail, item| tail.list_prepend(item.into_term(env)))
}

impl<A: IntoTerm, B: IntoTerm> IntoTerm for (A, B) {
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        (self.0.into_term(env), self.1.into_term(env)).encode(env)
    }
}

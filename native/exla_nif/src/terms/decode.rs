//! Terms as arguments.

use std::path::PathBuf;

use exla_graph::{Dims, ElementType, TensorType};
use exla_runtime::device::{Client, Destination, Place};
use exla_runtime::error::{Error, Result};
use rustler::{Atom, Binary, LocalPid, Term, sys};

use crate::resource::{Handle, Resource};

/// The resource behind an `EXLA.Client`.
pub struct ClientRef(pub &'static Client);

impl Resource for ClientRef {}

pub trait FromTerm<'a>: Sized {
    fn from_term(term: Term<'a>) -> Result<Self>;
}

#[inline]
pub fn decode<'a, T: FromTerm<'a>>(term: Term<'a>) -> Result<T> {
    T::from_term(term)
}

/// Says what was expected, and shows the term if it is surely small.
#[cold]
pub fn expected(what: &str, term: Term<'_>) -> Error {
    let small = |term: Term<'_>| {
        term.is_atom() || term.decode::<i64>().is_ok() || term.decode::<f64>().is_ok()
    };
    let shown = small(term)
        || elements(term).is_some_and(|items| items.len() <= 40 && items.into_iter().all(small));
    Error::Argument(if shown {
        format!("expected {what}, got: {term:?}")
    } else {
        format!("expected {what}")
    })
}

/// The elements of a tuple, without allocating.
#[inline]
pub fn elements<'a>(term: Term<'a>) -> Option<impl ExactSizeIterator<Item = Term<'a>>> {
    let (env, mut arity, mut first) = (term.get_env(), 0, std::ptr::null());
    // SAFETY: the BEAM gives an array of `arity` terms that lives as long as the tuple.
    unsafe {
        (sys::enif_get_tuple(env.as_c_arg(), term.as_c_arg(), &raw mut arity, &raw mut first) != 0)
            .then(move || (0..arity as usize).map(move |index| Term::new(env, *first.add(index))))
    }
}

/// Calls `visit` on each element of a proper list.
#[inline]
pub fn each<'a>(list: Term<'a>, mut visit: impl FnMut(Term<'a>) -> Result<()>) -> Result<()> {
    let mut rest = list;
    while let Ok((head, tail)) = rest.list_get_cell() {
        visit(head)?;
        rest = tail;
    }
    if rest.is_empty_list() { Ok(()) } else { Err(expected("a list", rest)) }
}

/// An atom's text.
pub struct Name([u8; 32], usize);

impl Name {
    #[inline]
    pub fn of(term: Term<'_>) -> Option<Self> {
        let (mut text, latin1) = ([0u8; 32], sys::ErlNifCharEncoding::ERL_NIF_LATIN1);
        // SAFETY: the BEAM writes at most the size that it is given.
        let size = unsafe {
            sys::enif_get_atom(
                term.get_env().as_c_arg(),
                term.as_c_arg(),
                text.as_mut_ptr().cast(),
                32,
                latin1,
            )
        };
        (size > 0 && text.is_ascii()).then(|| Self(text, size as usize - 1))
    }

    #[inline]
    pub fn as_str(&self) -> &str {
        // SAFETY: `of` accepts only ASCII.
        unsafe { std::str::from_utf8_unchecked(&self.0[..self.1]) }
    }
}

/// The name at the head of a tuple, or an atom's own, and the tuple's other elements.
pub fn tagged<'a>(
    term: Term<'a>,
    what: &str,
) -> Result<(Name, smallvec::SmallVec<[Term<'a>; 10]>)> {
    let mut items: smallvec::SmallVec<_> =
        elements(term).map_or_else(|| smallvec::smallvec![term], |items| items.take(11).collect());
    let name = items.first().copied().and_then(Name::of).ok_or_else(|| expected(what, term))?;
    items.remove(0);
    Ok((name, items))
}

/// Decodes an atom with an enum's `from_name`.
pub fn named<T>(term: Term<'_>, what: &str, from_name: fn(&str) -> Option<T>) -> Result<T> {
    Name::of(term).and_then(|name| from_name(name.as_str())).ok_or_else(|| expected(what, term))
}

macro_rules! plain {
    ($($T:ty: $what:literal),*) => {$(
        impl<'a> FromTerm<'a> for $T {
            #[inline]
            fn from_term(term: Term<'a>) -> Result<Self> {
                term.decode().map_err(|_| expected($what, term))
            }
        }
    )*};
}

plain!(
    usize: "a non-negative integer below 2^64", u64: "a non-negative integer below 2^64", i64: "a 64-bit integer",
    u32: "an integer from 0 to 2^32 - 1", f64: "a float", bool: "a boolean", String: "a UTF-8 string",
    Binary<'a>: "a binary", Atom: "an atom", LocalPid: "a process of this node", Term<'a>: "a term"
);

impl<'a> FromTerm<'a> for PathBuf {
    fn from_term(term: Term<'a>) -> Result<Self> {
        Ok(<std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(&decode::<Binary<'_>>(
            term,
        )?)
        .into())
    }
}

impl<'a, T: Resource> FromTerm<'a> for Handle<T> {
    fn from_term(term: Term<'a>) -> Result<Self> {
        Self::keep(term)
            .ok_or_else(|| expected("a resource that is alive and belongs to this node", term))
    }
}

impl<'a, T: FromTerm<'a>> FromTerm<'a> for Option<T> {
    #[inline]
    fn from_term(term: Term<'a>) -> Result<Self> {
        if rustler::types::atom::nil() == term { Ok(None) } else { decode(term).map(Some) }
    }
}

impl<'a, T: FromTerm<'a>> FromTerm<'a> for Vec<T> {
    fn from_term(term: Term<'a>) -> Result<Self> {
        let mut items = Vec::new();
        each(term, |item| decode(item).map(|item| items.push(item))).map(|()| items)
    }
}

macro_rules! tuples {
    ($($size:literal: ($($T:ident),*)),*) => {$(
        impl<'a, $($T: FromTerm<'a>),*> FromTerm<'a> for ($($T,)*) {
            #[inline]
            fn from_term(term: Term<'a>) -> Result<Self> {
                let items = elements(term).filter(|items| items.len() == $size);
                let mut items = items.ok_or_else(|| expected(concat!("a tuple of ", $size), term))?;
                Ok(($(decode::<$T>(items.next().expect("the size was checked"))?,)*))
            }
        }
    )*};
}

tuples!(2: (A, B), 3: (A, B, C), 4: (A, B, C, D));

/// A tuple or a list of sizes or axes.
impl<'a> FromTerm<'a> for Dims {
    #[inline]
    fn from_term(term: Term<'a>) -> Result<Self> {
        let mut dims = Dims::new();
        let mut push = |item| match dims.len() {
            exla_graph::limits::MAX_RANK => {
                Err(exla_graph::Error::Rank(elements(term).map_or(dims.len() + 1, |all| all.len()))
                    .into())
            }
            _ => decode(item).map(|dim| dims.push(dim)),
        };
        match elements(term) {
            Some(mut items) => items.try_for_each(push)?,
            None => each(term, &mut push)?,
        }
        Ok(dims)
    }
}

/// Each element type with the first half of its tuple in Elixir.
pub fn element_families() -> &'static [(Atom, usize, ElementType)] {
    static FAMILIES: std::sync::LazyLock<Vec<(Atom, usize, ElementType)>> =
        std::sync::LazyLock::new(|| {
            let family = |element: ElementType| match element {
                ElementType::F8E4M3FN => element.name(),
                _ => element.name().trim_end_matches(|c: char| c.is_ascii_digit()),
            };
            let atom = |env: rustler::Env<'_>, element| {
                Atom::from_str(env, family(element)).expect("the name is short")
            };
            // The widest come first, since they are the most used.
            rustler::OwnedEnv::new().run(|env| {
                ElementType::ALL.iter().rev().map(|&ty| (atom(env, ty), ty.bits(), ty)).collect()
            })
        });
    &FAMILIES
}

impl<'a> FromTerm<'a> for ElementType {
    #[inline]
    fn from_term(term: Term<'a>) -> Result<Self> {
        let find = |(family, bits): (Term<'_>, usize)| {
            element_families().iter().find(|row| row.0 == family && row.1 == bits)
        };
        decode(term)
            .ok()
            .and_then(find)
            .map(|row| row.2)
            .ok_or_else(|| expected("an element type such as {:f, 32}", term))
    }
}

/// `{type, shape}`.
impl<'a> FromTerm<'a> for TensorType {
    #[inline]
    fn from_term(term: Term<'a>) -> Result<Self> {
        let (element, dims) = decode(term)?;
        Ok(Self::from_dims(element, dims)?)
    }
}

impl<'a> FromTerm<'a> for &'static Client {
    fn from_term(term: Term<'a>) -> Result<Self> {
        Handle::<ClientRef>::borrow(term)
            .map(|client| client.0)
            .ok_or_else(|| expected("a client of this node", term))
    }
}

/// `{client, device_id}`.
impl<'a> FromTerm<'a> for Place {
    fn from_term(term: Term<'a>) -> Result<Self> {
        let (client, device): (&'static Client, usize) = decode(term)?;
        client.place(device)
    }
}

/// `{place, follow?}`.
impl<'a> FromTerm<'a> for Destination {
    fn from_term(term: Term<'a>) -> Result<Self> {
        decode(term).map(|(place, follow)| Self { place, follow })
    }
}

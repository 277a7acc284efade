//! The entry points. `EXLA.NIF` lists them, and `EXLA.Native` knows how to call them.

/// Defines NIFs that decode their arguments, and return errors and panics as terms.
macro_rules! nifs {
    ($($(#[doc = $doc:literal])* $(dirty $flag:literal)? fn $name:ident<$a:lifetime>($($argument:ident: $T:ty),* $(,)?) $body:block)*) => {$(
        $(#[doc = $doc])*
        #[rustler::nif($(schedule = $flag)?)]
        fn $name<$a>(env: rustler::Env<$a>, $($argument: rustler::Term<$a>),*) -> rustler::Term<$a> {
            $crate::resource::anchor();
            let result = $crate::error::catching(|| {
                $(let $argument: $T = $crate::terms::decode($argument)?;)*
                $crate::nifs::Answer::answer($body, env)
            });
            result.unwrap_or_else(|error| $crate::terms::outcome(env, Err::<(), _>(error)))
        }
    )*};
}

mod buffers;
mod clients;
mod pointers;
mod programs;
mod signals;

use rustler::{Env, Term};

use crate::error::Result;
use crate::terms::{IntoTerm, outcome};

/// What a NIF's body may end in: a value, or what a `Reply` made of one.
trait Answer<'a> {
    fn answer(self, env: Env<'a>) -> Result<Term<'a>>;
}

impl<'a> Answer<'a> for Result<Term<'a>> {
    #[inline]
    fn answer(self, _: Env<'a>) -> Self {
        self
    }
}

impl<'a, T: IntoTerm> Answer<'a> for T {
    fn answer(self, env: Env<'a>) -> Result<Term<'a>> {
        Ok(outcome(env, Ok(self)))
    }
}

//! How a NIF answers: at once, or by a message from one of the runtime's threads.

use exla_runtime::error::{Result, catching};
use exla_runtime::queues::{COMPUTE, Pool, SHORT_COPY, SHORT_WORK};
use parking_lot::Mutex;
use rustler::env::SavedTerm;
use rustler::{Encoder, Env, LocalPid, OwnedEnv, Term};

use crate::terms::{FromTerm, IntoTerm, atoms, outcome};

/// A term that outlives the call that brought it. Large binaries are not copied.
pub struct Kept(Mutex<(OwnedEnv, SavedTerm)>);

impl Kept {
    pub fn new(term: Term<'_>) -> Self {
        let env = OwnedEnv::new();
        let saved = env.save(term);
        Self(Mutex::new((env, saved)))
    }

    pub fn with<T>(&self, read: impl for<'a> FnOnce(Term<'a>) -> T) -> T {
        let kept = self.0.lock();
        kept.0.run(|env| read(kept.1.load(env)))
    }
}

/// A process that waits for messages `{tag, payload}`. It may only be used off the schedulers.
pub struct Mailbox {
    pid: LocalPid,
    tag: Kept,
}

impl Mailbox {
    pub fn new(tag: Term<'_>) -> Self {
        Self { pid: tag.get_env().pid(), tag: Kept::new(tag) }
    }

    fn is_alive(&self) -> bool {
        // SAFETY: a thread of our own passes no environment.
        unsafe {
            rustler::sys::enif_is_process_alive(std::ptr::null_mut(), self.pid.as_c_arg()) != 0
        }
    }

    pub fn send(&self, payload: impl for<'a> FnOnce(Env<'a>) -> Term<'a>) {
        // The process may be gone, and then the payload is simply freed.
        let _ = OwnedEnv::new().send_and_clear(&self.pid, |env| {
            (self.tag.with(|tag| tag.in_env(env)), payload(env)).encode(env)
        });
    }
}

/// The first argument of every NIF that may take long: `nil` to ask for a quick answer or `:slow`,
/// or a reference to tag the answer with.
#[derive(Clone, Copy)]
pub struct Reply<'a>(pub Term<'a>);

impl<'a> Reply<'a> {
    pub fn may_wait(self) -> bool {
        self.0.is_ref()
    }

    /// Answers with work that was done here, and charges the process for it.
    #[inline]
    pub fn now(self, work: u64, value: impl IntoTerm) -> Result<Term<'a>> {
        let env = self.0.get_env();
        if work >= SHORT_WORK / 50 {
            rustler::schedule::consume_timeslice(env, (work * 50 / SHORT_WORK).min(100) as i32);
        }
        Ok(outcome(env, Ok(value)))
    }

    pub fn later<T: IntoTerm>(
        self,
        pool: &'static Pool,
        job: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<Term<'a>> {
        let env = self.0.get_env();
        if !self.may_wait() {
            return Ok(atoms::slow().to_term(env));
        }
        let mailbox = Mailbox::new(self.0);
        pool.spawn(move || {
            // To everyone else, it is as if the caller had died just before the call.
            if mailbox.is_alive() {
                let result = catching(job);
                mailbox.send(|env| outcome(env, result));
            }
        })?;
        Ok(atoms::pending().to_term(env))
    }

    /// Runs a job that copies about `bytes`, here if that is short.
    pub fn copying<T: IntoTerm>(
        self,
        bytes: usize,
        job: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<Term<'a>> {
        if bytes <= SHORT_COPY { self.now(bytes as u64, job()?) } else { self.later(&COMPUTE, job) }
    }
}

impl<'a> FromTerm<'a> for Reply<'a> {
    #[inline]
    fn from_term(term: Term<'a>) -> Result<Self> {
        Ok(Self(term))
    }
}

/// What a NIF's body may end in: a value, or what a `Reply` made of one.
pub trait Answer<'a> {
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

//! Runs of programs that call back into the Elixir process that started them.

use std::collections::HashMap;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::{Condvar, Mutex};
use rustler::{Encoder, Term};

use crate::client::Place;
use crate::error::Error;
use crate::resource::{Handle, Resource};
use crate::schedule::Mailbox;
use crate::tensor::Tensor;
use crate::terms::{IntoTerm, atoms};

pub struct Run {
    /// Where its callbacks get their tensors.
    pub place: Place,
    mailbox: Mailbox,
    abandoned: AtomicBool,
    /// The answer to the callback in progress. Its inner `None` says that the callback failed.
    answer: Mutex<Option<Option<Vec<Tensor>>>>,
    answered: Condvar,
    /// Why a handler failed, which XLA would reduce to text.
    pub failure: Mutex<Option<Box<Error>>>,
}

/// The resource through which the caller answers, and which notices its death.
pub struct Caller(Run);

/// Lets handlers find a run by its id, until it is dropped.
pub struct Registration {
    pub id: u64,
    caller: Handle<Caller>,
}

static RUNS: LazyLock<Mutex<HashMap<u64, Handle<Caller>>>> = LazyLock::new(Mutex::default);

impl Resource for Caller {
    fn down(&self) {
        self.0.abandoned.store(true, Ordering::Relaxed);
        self.answer(None);
    }
}

impl std::ops::Deref for Caller {
    type Target = Run;

    fn deref(&self) -> &Run {
        &self.0
    }
}

impl Registration {
    /// Registers a run of the calling process, whose messages will carry `tag`.
    pub fn new(tag: Term<'_>, place: Place) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let (mailbox, abandoned) = (Mailbox::new(tag), false.into());
        let run = Run {
            place,
            mailbox,
            abandoned,
            answer: None.into(),
            answered: Condvar::new(),
            failure: None.into(),
        };
        let (id, caller) = (NEXT.fetch_add(1, Ordering::Relaxed), Handle::new(Caller(run)));
        if !caller.monitor(Some(tag.get_env()), tag.get_env().pid()) {
            caller.abandoned.store(true, Ordering::Relaxed);
        }
        RUNS.lock().insert(id, caller.clone());
        Self { id, caller }
    }

    pub fn take_failure(&self) -> Option<Error> {
        self.caller.failure.lock().take().map(|error| *error)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        RUNS.lock().remove(&self.id);
    }
}

pub fn find(id: u64) -> Option<Handle<Caller>> {
    RUNS.lock().get(&id).cloned()
}

/// Has the caller run callback number `index`, and blocks until it answers or dies.
pub fn ask(caller: &Handle<Caller>, index: usize, arguments: Vec<Tensor>) -> Option<Vec<Tensor>> {
    *caller.0.answer.lock() = None;
    caller
        .mailbox
        .send(|env| (atoms::callback(), caller, index, arguments.into_term(env)).encode(env));
    let mut answer = caller.0.answer.lock();
    caller.answered.wait_while(&mut answer, |answer| answer.is_none() && !caller.is_abandoned());
    answer.take().flatten()
}

impl Run {
    pub fn is_abandoned(&self) -> bool {
        self.abandoned.load(Ordering::Relaxed)
    }

    pub fn answer(&self, results: Option<Vec<Tensor>>) {
        *self.answer.lock() = Some(results);
        self.answered.notify_all();
    }
}

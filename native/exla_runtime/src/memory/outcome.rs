//! Failures that come after a call has returned, and that XLA does not know of: those of the
//! signals that a GPU has queued. They are raised by whatever reads a result that depends on them.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::queues::REAP;

/// How one run's queued effects went. It is final by the time that any of its results is computed.
#[derive(Default)]
pub struct Outcome {
    failure: OnceLock<Arc<Error>>,
    has_ended: AtomicBool,
    is_reported: AtomicBool,
}

type Listener = Box<dyn Fn(&Error) + Send>;

static UNREPORTED: Mutex<Option<Listener>> = Mutex::new(None);

/// Has `listener` told, on one of our threads, of each failure whose results were never read.
pub fn on_unreported_failure(listener: impl Fn(&Error) + Send + 'static) {
    *UNREPORTED.lock() = Some(Box::new(listener));
}

impl Outcome {
    /// Only the first failure is kept.
    pub fn fail(&self, error: Error) {
        let _ = self.failure.set(error.into());
    }

    pub fn has_failed(&self) -> bool {
        self.failure.get().is_some()
    }

    pub fn end(&self) {
        self.has_ended.store(true, SeqCst);
    }

    pub fn check(&self) -> Result<()> {
        let Some(error) = self.failure.get() else { return Ok(()) };
        self.is_reported.store(true, SeqCst);
        Err(Error::Queued(error.clone()))
    }
}

impl Drop for Outcome {
    fn drop(&mut self) {
        let is_news = |error: &Arc<Error>| !matches!(**error, Error::Abandoned | Error::Orphaned);
        if let Some(error) = self.failure.take().filter(is_news)
            && !*self.is_reported.get_mut()
        {
            let _ = REAP.spawn(move || _ = UNREPORTED.lock().as_ref().map(|tell| tell(&error)));
        }
    }
}

/// The runs that some data comes from, of those that may still fail or have failed.
#[derive(Clone, Default)]
pub struct Dependencies(Vec<Arc<Outcome>>);

impl Dependencies {
    /// It stays short, since a queue has few unfinished runs and one failure is enough.
    pub fn of<'a>(outcomes: impl IntoIterator<Item = &'a Arc<Outcome>>) -> Self {
        let mut kept: Vec<Arc<Outcome>> = Vec::new();
        for outcome in outcomes {
            let has_ended = outcome.has_ended.load(SeqCst);
            if outcome.has_failed() {
                return Self(vec![outcome.clone()]);
            } else if !has_ended && !kept.iter().any(|other| Arc::ptr_eq(other, outcome)) {
                kept.push(outcome.clone());
            }
        }
        Self(kept)
    }

    pub fn outcomes(&self) -> &[Arc<Outcome>] {
        &self.0
    }

    pub fn has_failed(&self) -> bool {
        self.0.iter().any(|outcome| outcome.has_failed())
    }

    pub fn check(&self) -> Result<()> {
        self.0.iter().try_for_each(|outcome| outcome.check())
    }
}

#[test]
fn only_runs_that_are_unfinished_or_have_failed_are_depended_on() {
    let [ended, running, failed] = [(); 3].map(|()| Arc::new(Outcome::default()));
    ended.end();
    let both = Dependencies::of([&ended, &running, &running, &failed]);
    assert!(both.outcomes().len() == 2 && both.check().is_ok());

    failed.fail(Error::Limit("too late".into()));
    failed.end();
    let later = Dependencies::of(both.outcomes());
    assert_eq!(later.outcomes().len(), 1);
    assert_eq!(later.check().unwrap_err().reason(), "limit");
}

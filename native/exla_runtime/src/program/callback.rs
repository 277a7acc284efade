//! A run's tie to whoever started it, who serves its callbacks and may abandon it.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, OnceLock, Weak};
use std::time::Instant;

use exla_graph::passes::stopping;
use exla_host::Profile;
use exla_kernels::without_core;
use parking_lot::{Condvar, Mutex};

use crate::device::Place;
use crate::error::{Error, Result};
use crate::memory::{Dependencies, Memory, Outcome, Tensor, copy_of};
use crate::sharing::state::State;

/// Whoever started a run.
pub trait Caller: Send + Sync {
    /// Has callback number `index` run, sooner or later. Its outcome goes to [`Run::answer`].
    fn request(&self, run: &Arc<Run>, index: usize, arguments: Vec<Tensor>);
}

pub struct Run {
    /// What XLA's code passes to our handlers, which find the run by it.
    pub(super) id: u64,
    /// Where its callbacks get their tensors.
    pub place: Place,
    caller: Box<dyn Caller>,
    abandoned: AtomicBool,
    /// The answer to the callback in progress. Its inner `None` says that the callback failed.
    answer: Mutex<Option<Option<Vec<Tensor>>>>,
    answered: Condvar,
    /// Why a handler failed, which XLA would reduce to text.
    pub(super) failure: Mutex<Option<Error>>,
    /// How its queued effects went.
    pub(super) outcome: Arc<Outcome>,
    /// Set if the call returns while effects are queued. It has `outcome`, and those of the arguments.
    pub(super) dependencies: OnceLock<Dependencies>,
    /// The pads and slots that queued effects use.
    states: Mutex<Vec<Arc<State>>>,
    /// Whether the caller must see its end, as one with a deadline must.
    pub is_awaited: AtomicBool,
    /// Who made the call, once that has returned.
    owner: OnceLock<u64>,
    /// The results of an all-reduce that went through the host, between its two phases.
    pub(super) reduced: Mutex<Option<Vec<Tensor>>>,
    /// The table that XLA's loops watch.
    table: Mutex<Option<Arc<Memory>>>,
    pub account: Mutex<Account>,
}

/// What a run has cost.
#[derive(Default)]
pub struct Account {
    /// When it got a core or a device.
    pub started: Option<Instant>,
    /// The most memory that it took at once, beside its arguments.
    pub peak_bytes: usize,
    /// Whoever wants one puts it here before the run.
    pub profile: Option<Profile>,
}

/// A new table that lets XLA's loops go on.
pub(super) fn open_table(place: Place) -> Result<Tensor> {
    let memory = Memory::uncharged(copy_of(&[1; stopping::TABLE_BYTES])?);
    Ok(Tensor::committed(stopping::table_type(), place, memory))
}

static RUNS: LazyLock<Mutex<HashMap<u64, Weak<Run>>>> = LazyLock::new(Mutex::default);

/// A second id of a run, which its handlers find it by on an accelerator. These ids are used again
/// and again, so that the device already has each as a scalar.
pub(super) struct Token {
    pub id: u64,
    run: Arc<Run>,
}

impl Token {
    pub fn new(run: &Arc<Run>) -> Self {
        let mut runs = RUNS.lock();
        let id = (0..=u64::MAX).rev().find(|id| !runs.contains_key(id)).expect("few are taken");
        runs.insert(id, Arc::downgrade(run));
        Self { id, run: run.clone() }
    }
}

impl Drop for Token {
    /// The device has finished the run.
    fn drop(&mut self) {
        RUNS.lock().remove(&self.id);
        self.run.states.lock().clear();
        self.run.outcome.end();
    }
}

impl Run {
    pub fn new(caller: impl Caller + 'static, place: Place) -> Arc<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let run = Arc::new(Self {
            id: NEXT.fetch_add(1, Ordering::Relaxed),
            place,
            caller: Box::new(caller),
            abandoned: false.into(),
            answer: None.into(),
            answered: Condvar::new(),
            failure: None.into(),
            outcome: Arc::default(),
            dependencies: OnceLock::new(),
            states: Mutex::default(),
            is_awaited: false.into(),
            owner: OnceLock::new(),
            reduced: None.into(),
            table: None.into(),
            account: Mutex::default(),
        });
        RUNS.lock().insert(run.id, Arc::downgrade(&run));
        run
    }

    pub(super) fn find(id: u64) -> Option<Arc<Self>> {
        RUNS.lock().get(&id)?.upgrade()
    }

    /// Finds pads or a slot, and keeps them for as long as the run lasts.
    pub(super) fn held_state(&self, id: u64) -> Option<Arc<State>> {
        let mut held = self.states.lock();
        let known = held.iter().find(|state| state.id == id).cloned();
        known.or_else(|| State::find(id).inspect(|state| held.push(state.clone())))
    }

    /// Whether the call has returned with effects queued.
    pub fn outlasts_call(&self) -> bool {
        self.dependencies.get().is_some()
    }

    /// From now on only [`Self::abandon_all_of`] stops it.
    pub fn detach(&self, owner: u64) {
        let _ = self.owner.set(owner);
    }

    pub fn is_detached(&self) -> bool {
        self.owner.get().is_some()
    }

    pub fn abandon_all_of(owner: u64) {
        let runs: Vec<_> = RUNS.lock().values().cloned().collect();
        let live = runs.iter().filter_map(Weak::upgrade);
        live.filter(|run| run.owner.get() == Some(&owner)).for_each(|run| run.abandon());
    }

    /// Whether a queued effect of this run has failed, or of one that its arguments come from.
    pub(super) fn has_failed(&self) -> bool {
        self.outcome.has_failed() || self.dependencies.get().is_some_and(Dependencies::has_failed)
    }

    /// Has the caller run callback number `index`, and blocks until it answers or is gone.
    pub(super) fn ask(
        self: &Arc<Self>,
        index: usize,
        arguments: Vec<Tensor>,
    ) -> Option<Vec<Tensor>> {
        *self.answer.lock() = None;
        without_core(|| {
            self.caller.request(self, index, arguments);
            let mut answer = self.answer.lock();
            self.answered
                .wait_while(&mut answer, |answer| answer.is_none() && !self.is_abandoned());
            answer.take().flatten()
        })
    }

    pub fn answer(&self, results: Option<Vec<Tensor>>) {
        *self.answer.lock() = Some(results);
        self.answered.notify_all();
    }

    /// Says that nobody waits for the results any more.
    pub fn abandon(&self) {
        self.abandoned.store(true, Ordering::SeqCst);
        self.answer(None);
        if let Some(table) = &*self.table.lock() {
            for index in 0..stopping::TABLE_BYTES {
                // SAFETY: the byte is inside the table, which only XLA's code reads.
                let entry = unsafe { AtomicU8::from_ptr(table.host_address().add(index)) };
                entry.store(0, Ordering::Release);
            }
        }
    }

    /// The last argument of a program whose loops can be stopped.
    pub(super) fn watched_table(&self, place: Place) -> Result<Tensor> {
        let table = open_table(place)?;
        *self.table.lock() = Some(table.memory.clone());
        self.check().map(|()| table)
    }

    pub(super) fn note_start(&self) {
        self.account.lock().started.get_or_insert_with(Instant::now);
    }

    /// What a run of XLA's code comes to. A stopped loop leaves results that mean nothing, and a
    /// handler's own error says more than XLA's text of it.
    pub(super) fn conclude<T>(&self, outcome: Result<T>) -> Result<T> {
        self.check()?;
        outcome.map_err(|error| self.failure.lock().take().unwrap_or(error))
    }

    /// Fails if the run is abandoned.
    #[inline]
    pub fn check(&self) -> Result<()> {
        match self.is_abandoned() {
            true if self.is_detached() => Err(Error::Orphaned),
            true => Err(Error::Abandoned),
            false => Ok(()),
        }
    }

    #[inline]
    pub fn is_abandoned(&self) -> bool {
        self.abandoned.load(Ordering::SeqCst)
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        RUNS.lock().remove(&self.id);
    }
}

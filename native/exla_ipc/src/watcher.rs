//! Waiting on a segment's words without holding the waiter's thread.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use exla_graph::ElementType::U32;
use parking_lot::Mutex;

use crate::error::failed_to;
use crate::protocol::Bell;
use crate::{Error, Result, Segment, platform};

/// How often waiters are checked anyway: a process may die between a change and its bell.
const RECHECK: Duration = Duration::from_millis(250);

/// While a board's thread lives, every signal pays for waking it.
const LINGER: Duration = Duration::from_millis(1);

struct Waiter {
    ready: Box<dyn Fn(&Board) -> bool + Send>,
    notify: Box<dyn FnOnce() + Send>,
}

/// A segment of words, whose last tensor is the bell that is rung when any other changes.
pub struct Board {
    pub segment: Segment,
    waiters: Mutex<Waiters>,
}

#[derive(Default)]
struct Waiters {
    all: BTreeMap<u64, Waiter>,
    next_id: u64,
    watched: bool,
}

/// A waiter's registration. Dropping it ends the wait.
pub struct Watch {
    board: Arc<Board>,
    id: u64,
}

/// Checks that a segment is writable and holds two tensors of words: the slots, and the bell.
pub(crate) fn check_board(name: &str, segment: &Segment) -> Result<()> {
    let tensors = &segment.layout.tensors;
    let words = tensors.iter().all(|(_, ty)| ty.element() == U32 && ty.count() > 0);
    if tensors.len() != 2 || !words {
        return Err(Error::malformed(name, "its slots are not as expected"));
    }
    segment.mapping.is_writable().then_some(()).ok_or_else(|| Error::Forbidden(name.into()))
}

impl Board {
    pub(crate) fn new(segment: Segment) -> Arc<Self> {
        Arc::new(Self { segment, waiters: Mutex::default() })
    }

    pub(crate) fn words(&self, tensor: usize) -> &[AtomicU32] {
        let (offset, ty) = &self.segment.layout.tensors[tensor];
        self.segment.mapping.words(*offset, ty.count())
    }

    pub(crate) fn bell(&self) -> Bell<'_, AtomicU32> {
        Bell(&self.words(self.segment.layout.tensors.len() - 1)[0])
    }

    /// Blocks until `ready` holds, the bell rings or `timeout` passes.
    pub(crate) fn sleep_unless(&self, timeout: Duration, ready: impl FnOnce() -> bool) {
        let armed = self.bell().arm();
        if !ready() {
            platform::sleep_on(self.bell().0, armed, timeout);
        }
    }

    /// Has the board's thread call `notify` once `ready` holds. Gives `None` if it already does.
    pub(crate) fn watch(
        self: &Arc<Self>,
        ready: impl Fn(&Board) -> bool + Send + 'static,
        notify: impl FnOnce() + Send + 'static,
    ) -> Result<Option<Watch>> {
        let mut waiters = self.waiters.lock();
        // The thread may have armed the bell and looked just before this waiter came.
        if ready(self) {
            return Ok(None);
        }
        if !waiters.watched {
            let (board, thread) =
                (self.clone(), std::thread::Builder::new().name("exla_watcher".into()));
            thread
                .stack_size(256 << 10)
                .spawn(move || board.serve())
                .map_err(failed_to("watch"))?;
            waiters.watched = true;
        }
        waiters.next_id += 1;
        let id = waiters.next_id;
        waiters.all.insert(id, Waiter { ready: Box::new(ready), notify: Box::new(notify) });
        Ok(Some(Watch { board: self.clone(), id }))
    }

    /// The number of waiters in this process.
    pub fn waiting(&self) -> usize {
        self.waiters.lock().all.len()
    }

    fn serve(&self) {
        platform::unbind_thread();
        let mut idle_since = None;
        loop {
            let mut finished = false;
            self.sleep_unless(RECHECK, || {
                let mut waiters = self.waiters.lock();
                let had_waiters = !waiters.all.is_empty();
                waiters
                    .all
                    .extract_if(.., |_, waiter| (waiter.ready)(self))
                    .for_each(|(_, waiter)| (waiter.notify)());
                // The thread lingers a little, since one wait is usually followed by another.
                idle_since =
                    if had_waiters { None } else { idle_since.or(Some(std::time::Instant::now())) };
                finished = idle_since.is_some_and(|since| since.elapsed() >= LINGER);
                waiters.watched = !finished;
                finished
            });
            if finished {
                return;
            }
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.board.waiters.lock().all.remove(&self.id);
    }
}

//! Coverage marks, with which a test sees a fast path that leaves no sign in a result or a plan.
//! They are compiled only into this crate's unit tests.

macro_rules! mark {
    ($name:expr) => {
        #[cfg(test)]
        $crate::marks::recording::note(|seen| seen.marks.push($name));
    };
}

#[cfg(test)]
pub mod recording {
    use std::cell::RefCell;
    use std::collections::BTreeSet;

    #[derive(Default)]
    pub struct Seen {
        pub marks: Vec<&'static str>,
        /// The numbers of cache lines.
        pub prefetched: BTreeSet<usize>,
    }

    thread_local!(static SEEN: RefCell<Option<Seen>> = const { RefCell::new(None) });

    #[inline(never)]
    pub fn note(change: impl FnOnce(&mut Seen)) {
        SEEN.with_borrow_mut(|seen| seen.as_mut().map(change));
    }

    pub fn is_on() -> bool {
        SEEN.with_borrow(Option::is_some)
    }

    /// Runs `body` with its work cut for two threads on any machine, and all done on this one.
    pub fn record<T>(body: impl FnOnce() -> T) -> (Seen, T) {
        SEEN.set(Some(Seen::default()));
        let value = crate::with_helpers(&drop, body);
        (SEEN.take().expect("it was set above"), value)
    }
}

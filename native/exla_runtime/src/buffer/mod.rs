//! A caller's handle on a tensor, through which it can be freed, donated and exported.

pub mod share;

use std::sync::Arc;

use exla_graph::TensorType;
use parking_lot::Mutex;

use crate::device::Place;
use crate::error::{Error, Result};
use crate::memory::{Memory, Tensor};
use crate::sharing::export::Exports;

pub struct Buffer {
    pub ty: TensorType,
    pub place: Place,
    pub committed: bool,
    state: Mutex<State>,
}

enum State {
    Live(Arc<Memory>, Exports),
    Deallocated,
    Donated,
}

impl Buffer {
    #[inline]
    pub fn new(Tensor { ty, place, committed, memory }: Tensor) -> Self {
        Self { ty, place, committed, state: Mutex::new(State::Live(memory, Exports::default())) }
    }

    /// Runs something quick on the memory and the pointers of a live buffer.
    #[inline]
    pub fn with_live<T>(
        &self,
        body: impl FnOnce(&mut Arc<Memory>, &mut Exports) -> T,
    ) -> Result<T> {
        match &mut *self.state.lock() {
            State::Live(memory, exports) => {
                if let Some(whole) = memory.written_out() {
                    *memory = whole.clone();
                }
                Ok(body(memory, exports))
            }
            State::Deallocated => Err(Error::Deallocated),
            State::Donated => Err(Error::Donated),
        }
    }

    #[inline]
    pub fn tensor(&self) -> Result<Tensor> {
        let memory = self.with_live(|memory, _| memory.clone())?;
        let tensor =
            Tensor { ty: self.ty.clone(), place: self.place, committed: self.committed, memory };
        if let Some(segment) = tensor.stored().memory.segment() {
            segment.mapping.check()?;
        }
        Ok(tensor)
    }

    /// Lets go of the memory and ends the pointers to it. Says whether the buffer was live.
    pub fn deallocate(&self) -> bool {
        let mut state = self.state.lock();
        let State::Live(_, exports) = &*state else { return false };
        exports.release_all();
        *state = State::Deallocated;
        true
    }

    /// Gives up the memory, unless it is not ours to give or a pointer names it.
    pub fn donate(&self) {
        let mut state = self.state.lock();
        if matches!(&*state, State::Live(memory, exports) if memory.is_private() && !exports.any_live())
        {
            *state = State::Donated;
        }
    }

    /// Undoes a donation, given the tensor as it was.
    pub fn restore(&self, tensor: &Tensor) {
        let mut state = self.state.lock();
        if matches!(*state, State::Donated) && tensor.place == self.place {
            *state = State::Live(tensor.memory.clone(), Exports::default());
        }
    }
}

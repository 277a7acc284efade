//! Serves the signals, stores and loads that are queued on GPUs' streams, on one thread.
//!
//! A stream cannot use a pad itself: it has no atomic update of host memory, cannot wake a sleeping
//! process, and cannot give up a wait. So it posts each effect's operands, and waits for our answer.
//! This thread never calls the driver, where it could block behind a stream that waits for it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use exla_cuda::{Address, Gpu, Request, Stream};
use exla_graph::{Effect, ElementType, TensorType};
use exla_pjrt::handler::Operand;
use parking_lot::{Condvar, Mutex};

use super::access::gpu_address;
use super::signal::Signal;
use crate::error::{Error, Result, catching, refuse};
use crate::program::callback::Run;
use crate::program::xla::refuse_fault;
use crate::queues::RELAY;
use crate::sharing::state::{self, State, Target};

/// A GPU cannot wake a thread. This one polls without pause for so long after the last event.
const SPIN: Duration = Duration::from_micros(500);
const LONGEST_PAUSE: Duration = Duration::from_millis(1);

struct Queued {
    request: Request,
    effect: Effect,
    gpu: &'static Gpu,
    /// How many of the words, after the run's id, are an index fault.
    fault_words: usize,
    /// What a store reads, or a load writes.
    tensor: Option<(Address, TensorType)>,
    /// Once the stream has come to it.
    run: Option<Arc<Run>>,
    signal: Option<Signal>,
}

enum Step {
    Wait,
    Go,
    Copy { source: Address, target: Address },
}

struct Inbox {
    new: Vec<Queued>,
    is_served: bool,
}

static INBOX: Mutex<Inbox> = Mutex::new(Inbox { new: Vec::new(), is_served: false });
static ARRIVED: Condvar = Condvar::new();

/// Queues an effect, and says whether it could. The `leading` arguments are the run's id and any
/// index fault. The caller passes the operands through afterwards.
///
/// # Safety
/// The operands must be on the stream's GPU, and last until the stream is past the effect.
pub unsafe fn queue(
    stream: &Stream,
    effect: Effect,
    leading: usize,
    arguments: &[Operand],
    results: &[Operand],
) -> Result<bool> {
    let (posted, tensor) = match (effect, arguments.get(leading..), results) {
        (Effect::Signal { .. }, Some([_, _, ..]), _) => (leading + 2, None),
        (Effect::Store { .. }, Some([_, tensor]), _) => (leading + 1, Some(tensor)),
        (Effect::Load { .. }, Some([_, ..]), [_, tensor]) => (leading + 1, Some(tensor)),
        _ => return Ok(false),
    };
    let is_words = |x: &Operand| matches!(x.ty.element(), ElementType::U64 | ElementType::S64);
    let has_ids = [0, leading].iter().all(|&at| arguments[at].ty.rank() == 0);
    let is_valid = has_ids && arguments[..posted].iter().all(is_words);
    let Some(gpu) = stream.gpu().filter(|_| is_valid) else { return Ok(false) };

    let list = |operand: &Operand| [gpu_address(operand), operand.ty.count() as u64];
    let lists: Vec<_> = arguments[..posted].iter().map(list).collect();
    // SAFETY: the caller's promise.
    let request = unsafe { stream.ask(&lists, tensor.map(|x| x.ty.byte_size())) }?;
    let Some(request) = request else { return Ok(false) };
    let fault_words = arguments[1..leading].iter().map(|fault| fault.ty.count()).sum();
    let tensor = tensor.map(|tensor| (gpu_address(tensor), tensor.ty.clone()));

    let mut inbox = INBOX.lock();
    if !inbox.is_served {
        RELAY.spawn(serve)?;
        inbox.is_served = true;
    }
    inbox.new.push(Queued { request, effect, gpu, fault_words, tensor, run: None, signal: None });
    ARRIVED.notify_one();
    Ok(true)
}

fn serve() {
    let (mut all, mut last_event) = (Vec::new(), Instant::now());
    loop {
        let (mut inbox, quiet) = (INBOX.lock(), last_event.elapsed());
        if inbox.new.is_empty() && quiet > SPIN {
            if all.is_empty() {
                inbox.is_served = false;
                return;
            }
            // The pause adds a few percent to a wait, at most.
            ARRIVED.wait_for(&mut inbox, (quiet / 32).min(LONGEST_PAUSE));
        }
        let mut is_eventful = !inbox.new.is_empty();
        all.append(&mut inbox.new);
        drop(inbox);

        let mut position = 0;
        while let Some(queued) = all.get_mut(position) {
            let was_posted = queued.run.is_some();
            let step = catching(|| queued.step()).unwrap_or_else(|error| {
                queued.run.as_ref().inspect(|run| run.outcome.fail(error));
                Step::Go
            });
            is_eventful |= !matches!(step, Step::Wait) || queued.run.is_some() != was_posted;
            match step {
                Step::Wait => position += 1,
                Step::Go => all.remove(position).request.answer(),
                // SAFETY: both have the operand's size, and the run holds the slot until its end.
                Step::Copy { source, target } => unsafe {
                    all.remove(position).request.answer_with_copy(source, target)
                },
            }
        }
        if is_eventful {
            last_event = Instant::now();
        }
        std::thread::yield_now();
    }
}

impl Queued {
    fn step(&mut self) -> Result<Step> {
        if let (Some(run), Some(signal)) = (&self.run, &mut self.signal) {
            run.check()?;
            return if signal.attempt() {
                Ok(Step::Go)
            } else {
                signal.time_left().and(Ok(Step::Wait))
            };
        }
        let Some(words) = self.request.read() else { return Ok(Step::Wait) };
        self.run = Run::find(words[0]);
        let Some(run) = self.run.as_ref().filter(|run| !run.has_failed()) else {
            return Ok(Step::Go);
        };
        run.check()?;
        let (fault, operands) = words[1..].split_at(self.fault_words);
        if !fault.is_empty() {
            refuse_fault(&fault.iter().flat_map(|word| word.to_ne_bytes()).collect::<Vec<_>>())?;
        }
        let Some(state) = run.held_state(operands[0]) else {
            refuse!("the signal pad or slot does not exist on this node")
        };
        match (self.effect, &state.target, &self.tensor) {
            (Effect::Signal { .. }, Target::Pads(pads), None) => {
                let numbers: Vec<_> = operands[1..].iter().map(|&word| word as i64).collect();
                self.signal = Some(Signal::new(self.effect, pads, &numbers)?);
                self.step()
            }
            (effect, Target::Slot(slot), Some((address, ty))) => {
                let (source, target) = (*address, self.address_of(&state)?);
                if let Effect::Store { .. } = effect {
                    state::check_slot(slot, ty).and(Ok(Step::Copy { source, target }))
                } else if slot.ty == *ty {
                    Ok(Step::Copy { source: target, target: source })
                } else {
                    Err(Error::wrong_type("the slot", ty, &slot.ty))
                }
            }
            _ => refuse!("the custom call cannot do {:?} with these operands", self.effect.name()),
        }
    }

    fn address_of(&self, state: &State) -> Result<Address> {
        match state.allocation() {
            Some(allocation) if allocation.is_allowed(self.gpu) => Ok(allocation.address),
            _ => refuse!("the function was compiled for a slot on a GPU, but got one on the host"),
        }
    }
}

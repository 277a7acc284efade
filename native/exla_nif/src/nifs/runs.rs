//! Running programs: at once if they are short, or else on our threads, for a process that waits.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use exla_runtime::admission::Waiter;
use exla_runtime::buffer::Buffer;
use exla_runtime::device::Place;
use exla_runtime::error::{Error, Result, catching, refuse};
use exla_runtime::memory::{Tensor, on_unreported_failure};
use exla_runtime::program::callback::{Caller, Run};
use exla_runtime::program::eager::preferred_place;
use exla_runtime::program::{Aliasing, Engine, Program};
use parking_lot::Mutex;
use rustler::{Encoder, Env, Term};

use super::programs::{ProgramRef, engine_name};
use crate::reply::{Mailbox, Reply};
use crate::resource::{Handle, Resource};
use crate::terms::{IntoTerm, Operand, Plain, atoms, decode, decode_tensors, outcome};

/// The mailbox of a run's process, until that stops waiting. Nothing is sent to it afterwards.
#[derive(Clone)]
struct Listener(Arc<Mutex<Option<Mailbox>>>);

impl Listener {
    fn send(&self, payload: impl for<'a> FnOnce(Env<'a>) -> Term<'a>) {
        if let Some(mailbox) = &*self.0.lock() {
            mailbox.send(payload);
        }
    }
}

impl Caller for Listener {
    fn request(&self, _: &Arc<Run>, index: usize, arguments: Vec<Tensor>) {
        self.send(|env| (atoms::callback(), index, arguments.into_term(env)).encode(env));
    }
}

/// The resource through which a process follows its run, and which notices its death.
struct RunRef {
    run: Arc<Run>,
    listener: Listener,
    device: usize,
    engine: Engine,
    has_effects: bool,
    queued: Instant,
    ended: Mutex<Option<Instant>>,
}

impl Resource for RunRef {
    fn down(&self) {
        if !self.run.is_detached() {
            self.run.abandon();
        }
    }
}

/// A run in line. Its work holds the arguments, which go before the process hears of the outcome.
struct Job<F> {
    handle: Handle<RunRef>,
    work: Mutex<Option<F>>,
}

impl<F, T> Waiter for Job<F>
where
    F: FnOnce(&Arc<Run>) -> Result<T> + Send + 'static,
    T: IntoTerm,
{
    fn run(&self, done: &mut dyn FnMut()) {
        let work = self.work.lock().take().expect("a run starts once");
        let result = catching(|| work(&self.handle.run));
        *self.handle.ended.lock() = Some(Instant::now());
        done();
        self.handle.listener.send(|env| outcome(env, result));
    }

    fn refuse(&self, error: Error) {
        drop(self.work.lock().take());
        self.handle.listener.send(|env| outcome(env, Err::<(), _>(error)));
    }

    fn is_abandoned(&self) -> bool {
        self.handle.run.is_abandoned()
    }
}

/// `{nested?, profile?, deadline?, host}`. A program on an accelerator gives its callbacks tensors at `host`.
type Circumstances = (bool, bool, bool, Option<Place>);

/// Puts a run of the calling process in line. Its messages will carry `tag`.
fn start<T: IntoTerm>(
    tag: Term<'_>,
    (program, place): (&Program, Place),
    (nested, profiled, has_deadline, host): Circumstances,
    work: impl FnOnce(&Arc<Run>) -> Result<T> + Send + 'static,
) -> Result<Plain<Handle<RunRef>>> {
    let listener = Listener(Arc::new(Mutex::new(Some(Mailbox::new(tag)))));
    let run = Run::new(
        listener.clone(),
        host.filter(|_| !place.client.has_host_memory()).unwrap_or(place),
    );
    run.is_awaited.store(has_deadline, Relaxed);
    run.account.lock().profile = profiled.then(Default::default);
    let handle = Handle::new(RunRef {
        run,
        listener,
        device: place.device,
        engine: program.choice.engine,
        has_effects: program.source.ordered,
        queued: Instant::now(),
        ended: None.into(),
    });
    if !handle.monitor(Some(tag.get_env()), tag.get_env().pid()) {
        handle.run.abandon();
    }
    let job = Job { handle: handle.clone(), work: Some(work).into() };
    program.line(place, nested).join(Arc::new(job)).map(|()| Plain(handle))
}

/// Checked arguments, and where they are to be used.
struct Arguments<'a> {
    terms: Term<'a>,
    tensors: Vec<Tensor>,
    place: Place,
}

impl<'a> Arguments<'a> {
    /// With `follows`, arguments on another of the client's devices move the run there.
    #[inline]
    fn new(
        program: &Program,
        arguments: Term<'a>,
        (device, follows): (usize, bool),
    ) -> Result<Self> {
        let given: Vec<Operand<'_>> = decode(arguments)?;
        let own = given.iter().filter_map(Operand::placement).filter(|(place, committed)| {
            follows && *committed && std::ptr::eq(place.client, program.client)
        });
        let place = preferred_place(own)
            .map_or_else(|| program.client.place(device), |(place, _)| Ok(place))?;
        let mut tensors = Vec::with_capacity(given.len());
        for operand in &given {
            tensors.push(operand.tensor(place)?);
        }
        program.check_arguments(&tensors, place)?;
        Ok(Self { terms: arguments, tensors, place })
    }

    /// Takes the donated arguments from their buffers, unless the program's aliases are slots to fill.
    #[inline]
    fn commit(self, program: &Program, fills: bool) -> Result<Committed> {
        let mut donors = Vec::new();
        if !fills && !program.source.aliases.is_empty() {
            let terms: Vec<Term<'_>> = decode(self.terms)?;
            let each = program.source.aliases.iter();
            donors
                .extend(each.filter_map(|&(at, _)| Some((at, Handle::<Buffer>::keep(terms[at])?))));
            donors.iter().for_each(|(_, buffer)| buffer.donate());
        }
        let aliasing = if fills { Aliasing::Fill } else { Aliasing::Donate };
        Ok(Committed { tensors: self.tensors, place: self.place, aliasing, donors })
    }
}

/// A call whose donated arguments go back to their buffers if it is refused, or fails before it has
/// changed them.
struct Committed {
    tensors: Vec<Tensor>,
    place: Place,
    aliasing: Aliasing,
    /// Each with its position among the arguments.
    donors: Vec<(usize, Handle<Buffer>)>,
}

impl Committed {
    #[inline]
    fn run(mut self, program: &Program, run: Option<&Arc<Run>>) -> Result<Vec<Tensor>> {
        let mut tensors = std::mem::take(&mut self.tensors);
        let outcome = program.run(self.place, &mut tensors, self.aliasing, run);
        // Whoever abandoned the run has gone on, and would see the buffers come back at any time.
        if outcome.as_ref().is_err_and(|error| !matches!(error, Error::Abandoned)) {
            self.tensors = tensors;
        }
        outcome
    }
}

impl Drop for Committed {
    fn drop(&mut self) {
        for (position, buffer) in &self.donors {
            self.tensors.get(*position).inspect(|tensor| buffer.restore(tensor));
        }
    }
}

fn nanoseconds(time: Duration) -> u64 {
    time.as_nanos() as u64
}

nifs! {
    /// Runs a program here if it is short, and otherwise says `:slow`.
    fn program_run<'a>(program: Term<'a>, arguments: Term<'a>, device: (usize, bool), fills: bool) {
        let (reply, program) = (Reply(program), decode::<Handle<ProgramRef>>(program)?);
        let call = Arguments::new(&program.0, arguments, device)?;
        if program.0.is_short(&call.tensors) {
            reply.now(program.0.short_work(), call.commit(&program.0, fills)?.run(&program.0, None)?)
        } else {
            Ok(atoms::slow().to_term(arguments.get_env()))
        }
    }

    /// Gives a run, which sends `{tag, {:callback, index, arguments}}` and in the end `{tag, outcome}`.
    fn program_start<'a>(tag: Term<'a>, circumstances: Circumstances, program: Handle<ProgramRef>, arguments: Term<'a>, device: (usize, bool), fills: bool) {
        let (call, theirs) = (Arguments::new(&program.0, arguments, device)?.commit(&program.0, fills)?, program.0.clone());
        start(tag, (&program.0, call.place), circumstances, move |run| call.run(&theirs, Some(run)))?
    }

    fn program_start_sharded<'a>(tag: Term<'a>, circumstances: Circumstances, program: Handle<ProgramRef>, shards: Vec<Term<'a>>) {
        let theirs = program.0.clone();
        if shards.len() != theirs.source.partitions {
            refuse!("the program runs on {} devices, but got arguments for {}", theirs.source.partitions, shards.len());
        }
        let check = |(device, &shard)| {
            let place: Place = theirs.client.place(device)?;
            let tensors = decode_tensors(shard, place)?;
            theirs.check_arguments(&tensors, place).map(|()| tensors)
        };
        let arguments = shards.iter().enumerate().map(check).collect::<Result<Vec<_>>>()?;
        start(tag, (&program.0, theirs.client.place(0)?), circumstances, move |run| theirs.run_sharded(&arguments, run))?
    }

    /// Answers a callback with its results, or with `nil` if it failed.
    fn run_answer<'a>(handle: Handle<RunRef>, results: Option<Term<'a>>) {
        handle.run.answer(results.map(|results| decode_tensors(results, handle.run.place)).transpose()?)
    }

    /// Stops a run. Unless the process `listens` for its end, it gets no more messages.
    fn run_abandon<'a>(handle: Handle<RunRef>, listens: bool) {
        if !listens {
            handle.listener.0.lock().take();
        }
        handle.run.abandon()
    }

    /// Lets a run with queued effects go on after its process has ended, until `owner` is abandoned.
    fn run_detach<'a>(handle: Handle<RunRef>, owner: u64) {
        handle.run.detach(owner)
    }

    fn run_abandon_all<'a>(owner: u64) {
        Run::abandon_all_of(owner)
    }

    /// Sends the calling process `{tag, message}` for each failed run whose results nobody read.
    fn run_watch_failures<'a>(tag: Term<'a>) {
        let mailbox = Mailbox::new(tag);
        on_unreported_failure(move |error| mailbox.send(|env| error.to_string().encode(env)))
    }

    /// Gives `{{engine, device, effects?, queued?}, {queue_time, run_time, peak_bytes}}`, in nanoseconds so far.
    fn run_report<'a>(handle: Handle<RunRef>) {
        let account = handle.run.account.lock();
        let ended = handle.ended.lock().unwrap_or_else(Instant::now);
        let started = account.started.unwrap_or(ended);
        let costs = (nanoseconds(started - handle.queued), nanoseconds(ended - started), account.peak_bytes);
        Plain(((engine_name(handle.engine), handle.device, handle.has_effects, handle.run.outlasts_call()), costs))
    }

    /// Gives each step as `{name, calls, time, bytes_in, bytes_out}`, and each call as
    /// `{step, start, time}`.
    dirty "DirtyCpu" fn run_profile<'a>(handle: Handle<RunRef>) {
        let profile = handle.run.account.lock().profile.take().unwrap_or_default();
        let steps = profile.steps.into_iter().map(|step| (step.name, step.calls, nanoseconds(step.time), step.bytes_in, step.bytes_out));
        let spans = profile.spans.iter().map(|span| (span.step, nanoseconds(span.start), nanoseconds(span.time)));
        Plain((steps.collect::<Vec<_>>(), spans.collect::<Vec<_>>()))
    }
}

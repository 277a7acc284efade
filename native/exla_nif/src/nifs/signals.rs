use exla_graph::Dims;
use exla_ipc::protocol::{Change, Condition};
use exla_ipc::{Barrier, Member, Pad, Round, Segment, Watch};
use exla_kernels::Block;
use exla_runtime::buffer::share;
use exla_runtime::device::Place;
use exla_runtime::error::{Result, refuse};
use exla_runtime::memory::require_headroom;
use exla_runtime::queues::{COMPUTE, Reaped, SHORT_WORK};
use exla_runtime::sharing::export::Exports;
use exla_runtime::sharing::state::{self, State, Target};
use parking_lot::Mutex;
use rustler::Term;

use super::buffers::View;
use super::pointers::issue;
use crate::reply::{Mailbox, Reply};
use crate::resource::{Handle, Resource};
use crate::terms::{FromTerm, IntoTerm, Plain, atoms, decode, expected, tagged};

/// A pad or a barrier, and the pointers to it. It may be the last hold on a publication, whose
/// memory takes long to free.
pub struct Exported<T: Send + 'static>(Reaped<T>, Mutex<Exports>);

pub type PadRef = Exported<Pad>;
pub type BarrierRef = Exported<Barrier>;

impl PadRef {
    pub fn segment(&self) -> &Segment {
        &self.0.0.segment
    }
}

impl BarrierRef {
    pub fn segment(&self) -> &Segment {
        &self.0.0
    }
}

impl Resource for PadRef {}

impl Resource for BarrierRef {}

struct MemberRef(Reaped<Member>);

impl Resource for MemberRef {
    fn down(&self) {
        self.0.leave();
    }
}

/// Only the waiting process has this, so its death ends the wait.
struct WatchRef(Mutex<Option<Watch>>);

impl Resource for WatchRef {}

impl<T: Send> Exported<T> {
    fn new(value: T) -> Self {
        Self(Reaped::new(value), Mutex::default())
    }

    fn export(&self, segment: &Segment, lease: Option<u64>) -> Result<impl IntoTerm + use<T>> {
        let export = share::segment(segment, &mut self.1.lock())?;
        issue(&export, lease)
    }
}

/// `:always`, `{:equal, value}` or `{:at_least, value}`.
impl<'a> FromTerm<'a> for Condition {
    fn from_term(term: Term<'a>) -> Result<Self> {
        let (name, fields) = tagged(term, "a condition")?;
        match (name.as_str(), &fields[..]) {
            ("always", []) => Ok(Self::Always),
            ("equal", &[value]) => decode(value).map(Self::Equal),
            ("at_least", &[value]) => decode(value).map(Self::AtLeast),
            _ => Err(expected("a condition", term)),
        }
    }
}

/// `:none`, `{:set, value}` or `{:add, value}`.
impl<'a> FromTerm<'a> for Change {
    fn from_term(term: Term<'a>) -> Result<Self> {
        let (name, fields) = tagged(term, "a change")?;
        match (name.as_str(), &fields[..]) {
            ("none", []) => Ok(Self::None),
            ("set", &[value]) => decode(value).map(Self::Set),
            ("add", &[value]) => decode(value).map(Self::Add),
            _ => Err(expected("a change", term)),
        }
    }
}

/// `{pad, {type, shape}}`.
pub fn describe_pad(pad: Pad) -> impl IntoTerm {
    let ty = pad.slots().clone();
    (Plain(Handle::new(Exported::new(pad))), ty)
}

/// `{barrier, parties}`.
pub fn describe_barrier(barrier: Barrier) -> impl IntoTerm {
    let parties = barrier.parties();
    Plain((Handle::new(Exported::new(barrier)), parties))
}

/// A watch, or `nil` if there is nothing to wait for. It ends with the message `{tag, :ready}`.
fn watch(
    tag: Term<'_>,
    start: impl FnOnce(Box<dyn FnOnce() + Send>) -> exla_ipc::Result<Option<Watch>>,
) -> Result<impl IntoTerm> {
    let mailbox = Mailbox::new(tag);
    let watch = start(Box::new(move || mailbox.send(|env| atoms::ready().to_term(env))))?;
    Ok(Plain(watch.map(|watch| Handle::new(WatchRef(Mutex::new(Some(watch)))))))
}

/// What a fruitless spin is charged as, so that a spinning process soon yields.
fn spin_work(succeeded: bool) -> u64 {
    if succeeded { 0 } else { SHORT_WORK / 4 }
}

nifs! {
    fn pad_new<'a>(reply: Reply<'a>, dims: Dims) {
        reply.later(&COMPUTE, move || Ok(describe_pad(Pad::new(&dims)?)))
    }

    fn pad_open<'a>(name: String) {
        describe_pad(Pad::open(&name)?)
    }

    fn pad_export<'a>(reply: Reply<'a>, pad: Handle<PadRef>, lease: Option<u64>) {
        reply.later(&COMPUTE, move || pad.export(pad.segment(), lease))
    }

    /// The slots as native 32-bit words, if there is room for the `heap` bytes that they will become.
    fn pad_read<'a>(reply: Reply<'a>, pad: Handle<PadRef>, heap: usize) {
        let size = pad.0.slots().byte_size();
        reply.copying(size, move || {
            require_headroom(heap)?;
            let mut block = Block::new(size)?;
            block.as_chunks_mut().0.iter_mut().zip(pad.0.read()).for_each(|(bytes, word)| *bytes = word.to_ne_bytes());
            Ok(View::of_block(block))
        })
    }

    /// Gives the value found, or `nil` if the condition did not come to hold during a brief spin.
    fn pad_attempt<'a>(reply: Reply<'a>, pad: Handle<PadRef>, index: Vec<i64>, condition: Condition, change: Change) {
        let (slot, mut found) = (state::slot_of(&pad.0, &index)?, None);
        let succeeded = exla_ipc::spin(|| {
            found = pad.0.attempt(slot, condition, change);
            found.is_some()
        });
        reply.now(spin_work(succeeded), Plain(found))
    }

    fn pad_watch<'a>(tag: Term<'a>, pad: Handle<PadRef>, index: Vec<i64>, condition: Condition) {
        let slot = state::slot_of(&pad.0, &index)?;
        watch(tag, |notify| pad.0.watch(slot, condition, notify))?
    }

    fn pad_waiting<'a>(pad: Handle<PadRef>) {
        Plain(pad.0.0.waiting())
    }

    fn pad_handle<'a>(pads: Vec<Handle<PadRef>>, place: Place) {
        State::handle(Target::Pads(pads.iter().map(|pad| Pad::clone(&pad.0)).collect()), place)?
    }

    /// Once this returns, the watch sends nothing more.
    fn watch_cancel<'a>(watch: Handle<WatchRef>) {
        drop(watch.0.lock().take())
    }

    fn barrier_new<'a>(reply: Reply<'a>, parties: usize) {
        if !(1..=4096).contains(&parties) {
            refuse!("a barrier has from 1 to 4096 parties, got {parties}");
        }
        reply.later(&COMPUTE, move || Ok(describe_barrier(Barrier::new(parties)?)))
    }

    fn barrier_export<'a>(reply: Reply<'a>, barrier: Handle<BarrierRef>, lease: Option<u64>) {
        reply.later(&COMPUTE, move || barrier.export(barrier.segment(), lease))
    }

    /// Gives `{member, parties}`. The member leaves when the calling process exits.
    fn barrier_join<'a>(reply: Reply<'a>, name: String, rank: usize) {
        let (env, member) = (reply.0.get_env(), Handle::new(MemberRef(Reaped::new(Member::join(&name, rank)?))));
        member.monitor(Some(env), env.pid());
        let parties = member.0.parties();
        Plain((member, parties))
    }

    /// Arrives, and gives `:ok`, `:pending` or `:peer_down` after a brief spin.
    fn barrier_attempt<'a>(reply: Reply<'a>, member: Handle<MemberRef>) {
        member.0.arrive();
        let passed = exla_ipc::spin(|| member.0.try_pass());
        reply.now(spin_work(passed), Plain(match if passed { Round::Passed } else { member.0.check() } {
            Round::Passed => atoms::ok(),
            Round::Pending => atoms::pending(),
            Round::PeerDown => atoms::peer_down(),
        }))
    }

    fn barrier_watch<'a>(tag: Term<'a>, member: Handle<MemberRef>) {
        watch(tag, |notify| member.0.watch(notify))?
    }
}

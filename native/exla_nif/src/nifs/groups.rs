//! Elixir names a member by its group and rank. So a group is plain data there, and a program
//! that was compiled for one member also serves its replacement.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use exla_graph::collective::Operation;
use exla_ipc::Label;
use exla_ipc::group::{Joining, MAX_SIZE, Member};
use exla_runtime::device::Place;
use exla_runtime::error::{Error, Result, refuse};
use exla_runtime::queues::SHORT_WORK;
use exla_runtime::sharing::group::{Progress, Rank, Request};
use parking_lot::Mutex;
use rustler::{Env, LocalPid, Term};

use crate::reply::{Mailbox, Reply};
use crate::resource::{Handle, Resource};
use crate::terms::{Plain, decode_tensors, outcome};

mod atoms {
    rustler::atoms! { ok, pending, taken, changing }
}

/// A group's name, and a rank in it.
type RankKey = (Label, usize);

struct Joined {
    rank: Arc<Rank>,
    owner: LocalPid,
    _monitor: Handle<Monitor>,
}

static MEMBERS: Mutex<BTreeMap<RankKey, Joined>> = Mutex::new(BTreeMap::new());

/// Ends a membership with the process that began it.
struct Monitor(RankKey, LocalPid);

impl Resource for Monitor {
    fn down(&self) {
        let mut members = MEMBERS.lock();
        if members.get(&self.0).is_some_and(|member| member.owner == self.1) {
            members.remove(&self.0);
        }
    }
}

fn join(env: Env<'_>, key: RankKey, size: usize) -> Result<rustler::Atom> {
    if key.1 >= size || size > MAX_SIZE {
        refuse!(
            "a group has from 1 to {MAX_SIZE} ranks, counted from 0, got rank {} of {size}",
            key.1
        );
    }
    let owner = env.pid();
    if MEMBERS
        .lock()
        .get(&key)
        .is_some_and(|own| own.owner == owner && own.rank.membership.size == size)
    {
        return Ok(atoms::ok());
    }
    let rank = match Member::join(&key.0, key.1, size)? {
        Joining::Joined(member) => Arc::new(Rank::new(key.0.clone(), member)?),
        Joining::RankTaken => return Ok(atoms::taken()),
        Joining::Changing => return Ok(atoms::changing()),
    };
    let monitor = Handle::new(Monitor(key.clone(), owner));
    MEMBERS.lock().insert(key, Joined { rank, owner, _monitor: monitor.clone() });
    // A process can be killed while it is in a dirty call.
    if !monitor.monitor(Some(env), owner) {
        monitor.down();
    }
    Ok(atoms::ok())
}

/// A call's time is mostly waiting, so it is charged by the clock, and a loop of them soon yields.
fn work_in(time: Duration) -> u64 {
    SHORT_WORK / 50 + SHORT_WORK * time.as_micros() as u64 / 500
}

nifs! {
    /// Gives `:ok`, `:taken`, or `:changing` if the caller should try again.
    dirty "DirtyIo" fn group_join<'a>(reply: Reply<'a>, key: RankKey, size: usize) {
        Plain(join(reply.0.get_env(), key, size)?)
    }

    fn group_leave<'a>(key: RankKey) {
        drop(MEMBERS.lock().remove(&key))
    }

    /// `call` is `{operation, structure, tensors}`, and `timeout` is in milliseconds or `nil`.
    fn group_call<'a>(reply: Reply<'a>, key: RankKey, call: (Operation, u32, Term<'a>), host: Place, timeout: Option<u64>) {
        let Some(rank) = MEMBERS.lock().get(&key).map(|member| member.rank.clone()) else {
            return Err(Error::NotInGroup { group: key.0, rank: key.1 });
        };
        if !reply.may_wait() {
            refuse!("a call of a group needs a reference to tag its answer with");
        }
        let request = Request { operation: call.0, structure: call.1, tensors: decode_tensors(call.2, host)? };
        let start = Instant::now();
        match rank.start(request, timeout.map(Duration::from_millis))? {
            Progress::Finished(finished) => reply.now(work_in(start.elapsed()), finished),
            Progress::Unfinished(call) => {
                let mailbox = Mailbox::new(reply.0);
                rank.finish(call, move |result| mailbox.send(|env| outcome(env, result)));
                Ok(atoms::pending().to_term(reply.0.get_env()))
            }
        }
    }
}

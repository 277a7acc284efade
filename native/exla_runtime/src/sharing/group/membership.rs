//! A rank's place in a group, and the calls that block on it.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use exla_ipc::Label;
use exla_ipc::group::Member;
use parking_lot::Mutex;

use super::gpu::{GpuCall, Staging};
use super::host::{HostCall, Request};
use crate::error::{Error, Result, catching, refuse};
use crate::memory::{Memory, Tensor};

/// How long a wait keeps its core before it sleeps, which costs about as much.
const SPIN: Duration = Duration::from_micros(150);
/// A process that is killed rings no bell, so a sleeper looks for the dead this often.
const RECHECK: Duration = Duration::from_millis(50);

/// Compiled programs name a membership by its group and rank, so they also serve its next holder.
static MEMBERSHIPS: Mutex<BTreeMap<(Label, usize), Weak<Membership>>> = Mutex::new(BTreeMap::new());

pub struct Membership {
    key: (Label, usize),
    pub size: usize,
    /// The member, unless a call has it.
    idle: Mutex<Option<Member>>,
    staging: Mutex<Staging>,
    left: AtomicBool,
}

/// What ends a wait for the other ranks.
#[derive(Clone, Copy)]
pub struct Patience<'a> {
    pub timeout: Option<Duration>,
    /// Fails if nobody wants the result any more.
    pub check: &'a dyn Fn() -> Result<()>,
}

impl Membership {
    pub(super) fn new(group: Label, member: Member) -> Arc<Self> {
        let (key, size) = ((group, member.rank), member.geometry.size);
        let (staging, left) = Default::default();
        let membership = Arc::new(Self { key, size, idle: Some(member).into(), staging, left });
        MEMBERSHIPS.lock().insert(membership.key.clone(), Arc::downgrade(&membership));
        membership
    }

    pub fn find(group: Label, rank: usize) -> Result<Arc<Self>> {
        let key = (group, rank);
        let found = MEMBERSHIPS.lock().get(&key).and_then(Weak::upgrade);
        found.ok_or(Error::NotInGroup { group: key.0, rank })
    }

    /// Ends any call in progress, and refuses later ones.
    pub(super) fn leave(&self) {
        self.left.store(true, Relaxed);
        let mut memberships = MEMBERSHIPS.lock();
        if memberships
            .get(&self.key)
            .is_some_and(|membership| std::ptr::eq(membership.as_ptr(), self))
        {
            memberships.remove(&self.key);
        }
    }

    /// Lets go of the member, unless a call has it.
    pub(super) fn vacate(&self) {
        drop(self.idle.lock().take());
    }

    pub(super) fn take(&self) -> Result<Member> {
        let Some(member) = self.idle.lock().take() else {
            refuse!("another process is in a call of this rank, which takes one at a time");
        };
        Ok(member)
    }

    pub(super) fn put_back<T>(&self, mut member: Member, outcome: &Result<T>) {
        // The others must not take this rank's next call for the rest of this one.
        if matches!(outcome, Err(Error::Panic(_) | Error::Cuda(_) | Error::Ipc(_))) {
            member.give_up();
        }
        *self.idle.lock() = Some(member);
    }

    pub(super) fn with_member<T>(
        &self,
        mut member: Member,
        body: impl FnOnce(&mut Member) -> Result<T>,
    ) -> Result<T> {
        let outcome = catching(|| body(&mut member));
        self.put_back(member, &outcome);
        outcome
    }

    /// Makes a call through host memory, on this thread. The results stay there.
    pub fn call_on_host(&self, request: Request, patience: Patience<'_>) -> Result<Vec<Tensor>> {
        let place = request.tensors.first().map(|tensor| tensor.place);
        let call = self.with_member(self.take()?, |member| {
            self.finish(HostCall::new(request, member)?, member, patience)
        })?;
        let tensor = |((ty, block), place)| Tensor::committed(ty, place, Memory::uncharged(block));
        Ok(call.into_blocks().into_iter().zip(place.into_iter().cycle()).map(tensor).collect())
    }

    /// Makes a call through GPU memory. If it gives `false`, every rank must make it on the host.
    pub fn call_on_gpu(&self, call: &GpuCall<'_>, patience: Patience<'_>) -> Result<bool> {
        self.with_member(self.take()?, |member| {
            call.run(member, &mut self.staging.lock(), |member| self.wait(member, patience))
        })
    }

    /// Makes the others' current call fail, as if this rank had died.
    pub fn give_up(&self) {
        self.idle.lock().iter_mut().for_each(Member::give_up);
    }

    pub(super) fn finish(
        &self,
        mut call: HostCall,
        member: &mut Member,
        patience: Patience<'_>,
    ) -> Result<HostCall> {
        loop {
            self.wait(member, patience)?;
            if call.advance(member)? {
                return Ok(call);
            }
        }
    }

    /// Blocks until the member is ready. If it will not be, it gives up the call.
    fn wait(&self, member: &mut Member, Patience { timeout, check }: Patience<'_>) -> Result<()> {
        if spin(member) {
            return Ok(());
        }
        let (start, group) = (Instant::now(), || self.key.0.clone());
        let outcome = exla_kernels::without_core(|| {
            while !spin(member) {
                check()?;
                let gone = self.left.load(Relaxed).then_some(member.rank);
                if let Some(rank) = gone.or_else(|| member.lost()) {
                    return Err(Error::PeerDown { group: group(), rank });
                }
                let waited = timeout.filter(|&timeout| start.elapsed() >= timeout);
                if let Some(waited) = waited {
                    return Err(Error::LateRanks {
                        group: group(),
                        ranks: member.awaited(),
                        waited,
                    });
                }
                let left = timeout.map_or(RECHECK, |all| all.saturating_sub(start.elapsed()));
                member.sleep(left.min(RECHECK));
            }
            Ok(())
        });
        outcome.inspect_err(|_| member.give_up())
    }
}

/// With more ranks than cores, the rank that is awaited may need this very core.
pub(super) fn spin(member: &mut Member) -> bool {
    member.is_ready() || {
        let start = Instant::now();
        while start.elapsed() < SPIN {
            std::thread::yield_now();
            if member.is_ready() {
                return true;
            }
        }
        false
    }
}

//! Collectives between the processes of one host.
//!
//! A compiled program makes its calls on its own thread. A short eager call whose peers are on time runs
//! where it is called. Any other goes on in a thread that belongs to the rank, so that waiting takes no
//! thread from anything else.

mod exchange;
mod gpu;
mod header;
mod host;
mod membership;
mod reduce;
mod stream;

use std::sync::{Arc, mpsc};
use std::time::Duration;

use exla_ipc::Label;
use exla_ipc::group::Member;

pub use self::gpu::GpuCall;
use self::host::HostCall;
pub use self::host::Request;
use self::membership::spin;
pub use self::membership::{Membership, Patience};
use crate::error::{Error, Result, catching};
use crate::memory::Tensor;
use crate::queues::SHORT_COPY;

pub enum Progress {
    Finished(Vec<Tensor>),
    /// Give this to [`Rank::finish`].
    Unfinished(Box<GroupCall>),
}

/// A call in progress. It has the member to itself.
pub struct GroupCall {
    member: Member,
    work: Work,
    timeout: Option<Duration>,
}

enum Work {
    Requested(Request),
    Begun(HostCall),
}

type Job = (Box<GroupCall>, Box<dyn FnOnce(Result<Vec<Tensor>>) + Send>);

/// This process's membership of a group. Dropping it leaves the group, and ends a call in progress.
pub struct Rank {
    pub membership: Arc<Membership>,
    jobs: mpsc::Sender<Job>,
}

impl Rank {
    pub fn new(group: Label, member: Member) -> Result<Self> {
        let membership = Membership::new(group, member);
        let ((jobs, queue), theirs) = (mpsc::channel::<Job>(), membership.clone());
        let serve = move || {
            exla_kernels::unbind_thread();
            for (call, answer) in queue {
                let GroupCall { member, work, timeout } = *call;
                answer(theirs.with_member(member, |member| {
                    let call = match work {
                        Work::Requested(request) => HostCall::new(request, member)?,
                        Work::Begun(call) => call,
                    };
                    theirs
                        .finish(call, member, Patience { timeout, check: &|| Ok(()) })?
                        .into_results()
                }));
            }
            // Letting go may free the segment, which is too slow for whoever dropped the rank.
            theirs.vacate();
        };
        // The stack is that of the pools, since results may be copied to a device through XLA.
        let thread = std::thread::Builder::new().name("exla_group".into()).stack_size(16 << 20);
        thread
            .spawn(serve)
            .map_err(|error| Error::Limit(format!("cannot start a thread: {error}")))?;
        Ok(Self { membership, jobs })
    }

    /// Does as much of a call as is known to be short.
    pub fn start(&self, request: Request, timeout: Option<Duration>) -> Result<Progress> {
        let mut member = self.membership.take()?;
        let size = |tensor: &Tensor| match tensor.place.client.has_host_memory() {
            true => tensor.ty.byte_size(),
            false => SHORT_COPY + 1,
        };
        if request.tensors.iter().map(size).sum::<usize>() * self.membership.size > SHORT_COPY {
            let work = Work::Requested(request);
            return Ok(Progress::Unfinished(GroupCall { member, work, timeout }.into()));
        }
        let begun = catching(|| {
            let mut call = HostCall::new(request, &member)?;
            while spin(&mut member) {
                if call.advance(&mut member)? {
                    return Ok((call, true));
                }
            }
            Ok((call, false))
        });
        if let Ok((call, false)) = begun {
            let work = Work::Begun(call);
            return Ok(Progress::Unfinished(GroupCall { member, work, timeout }.into()));
        }
        self.membership.put_back(member, &begun);
        Ok(Progress::Finished(begun?.0.into_results()?))
    }

    /// Has the rank's thread do the rest of a call, and give its outcome to `answer`.
    pub fn finish(
        &self,
        call: Box<GroupCall>,
        answer: impl FnOnce(Result<Vec<Tensor>>) + Send + 'static,
    ) {
        self.jobs.send((call, Box::new(answer))).expect("the thread lives as long as the rank");
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        self.membership.leave();
    }
}

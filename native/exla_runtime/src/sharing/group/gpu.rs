//! One call of a group through GPU memory.
//!
//! Each rank copies its tensors into a shared allocation of its own, its staging buffer. After one
//! step the others copy from there, and after a second it may be written again. Host memory carries only
//! where the buffers are, and whether each rank could reach them.

use std::sync::Arc;

use exla_cuda::{Address, Allocation, Format, Gpu, Purpose, Stream};
use exla_graph::TensorType;
use exla_graph::collective::{Collective, Operation, Phase};
use exla_ipc::format::{ALIGNMENT, Key, Placement};
use exla_ipc::group::{Buffers, HEADER, Member};

use super::header::{Header, Transport};
use crate::error::{Result, refuse};

/// The operands of a call, on a GPU.
pub struct GpuCall<'a> {
    call: Collective,
    gpu: &'static Gpu,
    stream: &'a Stream,
    tensors: Vec<Part>,
    header: Header,
    staged_size: usize,
}

/// One tensor of a call.
struct Part {
    argument: Address,
    result: Address,
    /// The bytes of the argument, and where they lie in every rank's staging buffer.
    size: usize,
    offset: usize,
    /// The bytes of the whole tensor, and of one rank's shard of it.
    whole: usize,
    shard: usize,
}

/// The GPU memory that a rank keeps between calls.
#[derive(Default)]
pub(super) struct Staging {
    own: Option<Arc<Allocation>>,
    /// Opening the ranks' buffers takes milliseconds, so they stay open.
    opened: Vec<Arc<Allocation>>,
    /// Whether a rank's GPU is out of this one's reach, so that there is no use in trying.
    is_cut_off: bool,
}

impl<'a> GpuCall<'a> {
    /// # Safety
    /// Each operand must be memory of its type's size on `gpu`, which `stream` may use for `'a`.
    pub unsafe fn new(
        call: Collective,
        (gpu, stream): (&'static Gpu, &'a Stream),
        arguments: &[(Address, &TensorType)],
        results: &[(Address, &TensorType)],
    ) -> Result<Self> {
        let (mut tensors, mut types, mut offset) = (Vec::new(), Vec::new(), 0);
        for (&(argument, given), &(result, wanted)) in arguments.iter().zip(results) {
            let whole = if call.phase == Phase::Gather { wanted } else { given };
            let shard = call.shard(whole)?;
            let fits = match (call.operation, call.phase) {
                (Operation::AllReduce(_), Phase::Scatter) => *wanted == call.stacked(&shard)?,
                (Operation::AllReduce(_), Phase::Gather) => *given == shard,
                (Operation::AllGather, Phase::Whole) => *wanted == call.stacked(given)?,
                (Operation::Broadcast { root }, Phase::Whole) => {
                    wanted == given && root < call.size
                }
                _ => false,
            };
            if !fits || given.element().is_packed() {
                refuse!("{} cannot make {wanted} of {given}", call.operation);
            }
            let (size, shard) = (given.byte_size(), shard.byte_size());
            tensors.push(Part { argument, result, size, offset, whole: whole.byte_size(), shard });
            types.push(whole);
            offset += size.next_multiple_of(ALIGNMENT);
        }
        if arguments.len() != results.len() {
            refuse!("{} must give a result for each tensor", call.operation);
        }
        let transport = Transport::Gpu(call.phase);
        let header = Header::new(transport, call.operation, call.structure, types.into_iter());
        Ok(Self { call, gpu, stream, tensors, header, staged_size: offset })
    }

    /// Makes the call, unless some rank cannot make it on a GPU: then every rank gets `false`. `wait`
    /// blocks until the member is ready.
    pub(super) fn run(
        &self,
        member: &mut Member,
        staging: &mut Staging,
        wait: impl Fn(&mut Member) -> Result<()>,
    ) -> Result<bool> {
        let ranks = 0..member.geometry.size;
        // After a failed call, a late rank may read the buffer until this wait ends.
        wait(member)?;
        let Some(own) = staging.reserve(self.gpu, self.staged_size)? else { return Ok(false) };
        self.stage(&own, member.rank)?;
        self.header.write(&mut member.buffers());
        write_placement(own.placement(), &mut member.buffers());
        member.arrive();
        wait(member)?;

        let rank = member.rank;
        let mut buffers = member.buffers();
        if ranks.clone().any(|rank| Header::read(&buffers, rank) != self.header) {
            return Ok(false);
        }
        let placements: Vec<_> = ranks.clone().map(|rank| read_placement(&buffers, rank)).collect();
        let is_open = staging.open(&placements, self.gpu, self.staged_size);
        if is_open {
            self.collect(&staging.opened, rank)?;
        }
        buffers.outgoing()[HEADER] = is_open.into();
        member.arrive();
        wait(member)?;
        let buffers = member.buffers();
        Ok(ranks.into_iter().all(|rank| buffers.incoming(rank, HEADER..HEADER + 1) == [1]))
    }

    fn stage(&self, own: &Allocation, rank: usize) -> Result<()> {
        let is_needed =
            !matches!(self.call.operation, Operation::Broadcast { root } if root != rank);
        let parts = self.tensors.iter().filter(|_| is_needed);
        self.copy(parts.map(|x| (x.argument, own.address + x.offset as Address, x.size)))
    }

    fn collect(&self, staged: &[Arc<Allocation>], rank: usize) -> Result<()> {
        let pairs = self.tensors.iter().flat_map(|x| (0..staged.len()).map(move |from| (x, from)));
        self.copy(pairs.map(|(x, from)| {
            let shard_of = |rank: usize| x.whole.saturating_sub(rank * x.shard).min(x.shard);
            let (source, target, size) = match (self.call.phase, self.call.operation) {
                (Phase::Scatter, _) => (rank * x.shard, from * x.shard, shard_of(rank)),
                (Phase::Gather, _) => (0, from * x.shard, shard_of(from)),
                (_, Operation::Broadcast { root }) => (0, 0, if from == root { x.size } else { 0 }),
                _ => (0, from * x.size, x.size),
            };
            let source = staged[from].address + (x.offset + source) as Address;
            (source, x.result + target as Address, size)
        }))
    }

    /// Makes copies of `(source, target, size)`, and waits for them.
    fn copy(&self, mut copies: impl Iterator<Item = (Address, Address, usize)>) -> Result<()> {
        let queued = copies.try_for_each(|(source, target, size)| {
            // SAFETY: `new` has checked the operands' sizes, and `Staging` those of the buffers.
            unsafe { self.stream.queue_copy(source, target, size) }
        });
        Ok(queued.and(self.stream.wait())?)
    }
}

impl Staging {
    /// This rank's buffer, with at least `size` bytes, if it can have one.
    fn reserve(&mut self, gpu: &'static Gpu, size: usize) -> Result<Option<Arc<Allocation>>> {
        if self.is_cut_off || !gpu.has_descriptors {
            return Ok(None);
        }
        if self.own.as_ref().is_none_or(|own| own.gpu != gpu || own.placement().size < size) {
            *self = Self::default();
            self.own = match Allocation::new(gpu, size, Format::Descriptor) {
                Err(error) if error.is_out_of_memory() => None,
                allocation => Some(allocation?),
            };
        }
        Ok(self.own.clone())
    }

    /// Says whether `user` can now read `size` bytes of every rank's buffer.
    fn open(&mut self, placements: &[Placement], user: &'static Gpu, size: usize) -> bool {
        use exla_cuda::Error::{NoPeerAccess, UnknownGpu};
        let open = |(rank, &placement): (usize, &Placement)| match self.opened.get(rank) {
            Some(known) if known.key == placement.key => Ok(known.clone()),
            _ => Allocation::open(placement, user, Purpose::Collective),
        };
        let opened: Result<Vec<_>, _> = placements.iter().enumerate().map(open).collect();
        self.is_cut_off = matches!(opened, Err(NoPeerAccess { .. } | UnknownGpu(_)));
        self.opened = opened.unwrap_or_default();
        !self.opened.is_empty() && self.opened.iter().all(|one| one.placement().size >= size)
    }
}

fn write_placement(Placement { uuid, size, key }: Placement, buffers: &mut Buffers<'_>) {
    let Key::Descriptor(ticket) = key else { unreachable!("a staging buffer has a descriptor") };
    let bytes = [&uuid[..], &(size as u64).to_le_bytes(), &ticket].concat();
    buffers.outgoing()[HEADER..][..bytes.len()].copy_from_slice(&bytes);
}

fn read_placement(buffers: &Buffers<'_>, rank: usize) -> Placement {
    fn field<const N: usize>(buffers: &Buffers<'_>, rank: usize, start: usize) -> [u8; N] {
        buffers
            .incoming(rank, HEADER + start..HEADER + start + N)
            .try_into()
            .expect("it has N bytes")
    }
    Placement {
        uuid: field(buffers, rank, 0),
        size: u64::from_le_bytes(field(buffers, rank, 16)) as usize,
        key: Key::Descriptor(field(buffers, rank, 24)),
    }
}

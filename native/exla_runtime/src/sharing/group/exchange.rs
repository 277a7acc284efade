//! How the data of a collective moves through the ranks' buffers, one buffer's worth at a time.
//!
//! Rewriting cached lines that another core has read is slow if the cores share no cache. So a buffer
//! that only other ranks read uses non-temporal stores, and any other is overwritten by its reader.

use exla_graph::TensorType;
use exla_graph::collective::Operation;
use exla_ipc::group::{Buffers, Geometry, HEADER};
use exla_kernels::collective::{Terms, Writing, copy, replace};
use exla_kernels::{ALIGNMENT, Block};

use super::reduce::Reducer;
use super::stream::{Piece, Stream};
use crate::error::{Result, refuse};
use crate::memory::{Memory, Tensor};

/// Up to this many bytes from all ranks together, each rank reducing everything spares a step.
const REDUCED_WHOLE_UP_TO: usize = 64 << 10;
/// From this many bytes on, results would not stay in the cache beside their sources.
const UNCACHED_FROM: usize = 2 << 20;

enum Method {
    Broadcast {
        root: usize,
    },
    Gather,
    /// Every rank reads all of every buffer.
    ReduceWhole(Reducer),
    /// Each rank reduces one share of the buffers, and leaves the result there for their owners.
    ReduceShares(Reducer),
}

pub(super) struct Exchange {
    method: Method,
    rank: usize,
    size: usize,
    /// The bytes of the stream that go in one step. Shares of it never split an element.
    chunk: usize,
    stream: Stream,
    results: Results,
}

struct Results {
    tensors: Vec<(TensorType, Block)>,
    writing: Writing,
}

impl Results {
    /// Where the result for a piece goes.
    fn of(&mut self, piece: &Piece<'_>) -> &mut [u8] {
        &mut self.tensors[piece.index].1[piece.in_tensor.clone()]
    }
}

impl Exchange {
    pub fn new(
        operation: Operation,
        tensors: Vec<Tensor>,
        rank: usize,
        Geometry { size, capacity }: Geometry,
    ) -> Result<Self> {
        let result = |Tensor { ty, .. }: &Tensor| {
            let ty = match operation {
                Operation::AllReduce(reduction) if !reduction.suits(ty.element()) => {
                    refuse!("{operation} is not defined for {ty}")
                }
                Operation::AllGather if ty.element().is_packed() => {
                    refuse!("{operation} is not defined for {ty}")
                }
                Operation::AllGather => {
                    TensorType::new(ty.element(), [size].iter().chain(ty.dims()).copied())?
                }
                _ => ty.clone(),
            };
            let block = Block::new(ty.byte_size())?;
            Ok((ty, block))
        };
        let results: Vec<_> = tensors.iter().map(result).collect::<Result<_>>()?;
        let writing = match results.iter().map(|(_, block)| block.len()).sum() {
            ..UNCACHED_FROM => Writing::Cached,
            _ => Writing::Uncached,
        };
        let results = Results { tensors: results, writing };
        let stream = Stream::new(tensors)?;
        let mut chunk = capacity;
        let method = match operation {
            Operation::Broadcast { root } if root >= size => {
                refuse!("the root must be a rank from 0 to {}, got: {root}", size - 1)
            }
            Operation::Broadcast { root } => Method::Broadcast { root },
            Operation::AllGather | Operation::Barrier => Method::Gather,
            Operation::AllReduce(reduction) if stream.length * size <= REDUCED_WHOLE_UP_TO => {
                Method::ReduceWhole(Reducer::new(reduction, size)?)
            }
            Operation::AllReduce(reduction) => {
                // A stream that is shorter than a buffer is still shared evenly.
                let unit = ALIGNMENT * size;
                chunk = (capacity / unit * unit).min(stream.length.next_multiple_of(unit));
                Method::ReduceShares(Reducer::new(reduction, size)?)
            }
        };
        Ok(Self { method, rank, size, chunk, stream, results })
    }

    pub fn types(&self) -> impl Iterator<Item = &TensorType> {
        self.stream.tensors.iter().map(|tensor| &tensor.ty)
    }

    /// How many times the ranks wait for each other.
    pub fn steps(&self) -> usize {
        let chunks = self.stream.length.div_ceil(self.chunk).max(1);
        chunks + usize::from(matches!(self.method, Method::ReduceShares(_)))
    }

    /// Takes in what the ranks sent in a step.
    pub fn receive(&mut self, step: usize, buffers: &mut Buffers<'_>) -> Result<()> {
        let Self { rank, size, chunk, ref stream, ref mut results, .. } = *self;
        let (start, writing) = (step * chunk, results.writing);
        // A rank's own data is read from its tensor, which is nearer than its buffer.
        macro_rules! values {
            ($piece:ident) => {
                |from: usize| match from == rank {
                    true => $piece.bytes,
                    false => buffers.incoming(from, $piece.at(HEADER)),
                }
            };
        }
        match &mut self.method {
            &mut Method::Broadcast { root } => {
                for piece in stream.pieces(start, chunk) {
                    copy(values!(piece)(root), results.of(&piece), writing);
                }
            }
            Method::Gather => {
                for piece in stream.pieces(start, chunk) {
                    let rows = results.tensors[piece.index].1.chunks_mut(piece.ty.byte_size());
                    for (from, row) in rows.enumerate() {
                        copy(values!(piece)(from), &mut row[piece.in_tensor.clone()], writing);
                    }
                }
            }
            Method::ReduceWhole(reducer) => {
                for piece in stream.pieces(start, chunk) {
                    reducer.run(piece.ty.element(), values!(piece), results.of(&piece))?;
                }
            }
            Method::ReduceShares(reducer) => {
                let share = chunk / size;
                for piece in stream.pieces(start + rank * share, share) {
                    let others = &mut buffers.incoming_mut(piece.at(HEADER + rank * share));
                    let terms = Terms { rank, own: piece.bytes, others };
                    reducer.run_in_place(piece.ty.element(), terms, results.of(&piece), writing)?;
                }
            }
        }
        Ok(())
    }

    /// Takes out any results that the others have left in this rank's buffer, and fills it for a step.
    /// Past the end of the stream there is nothing to fill it with.
    pub fn send(&mut self, step: usize, buffers: &mut Buffers<'_>) {
        let Self { rank, size, chunk, ref stream, ref mut results, .. } = *self;
        let (start, own) = (step * chunk, &mut buffers.outgoing()[HEADER..][..chunk]);
        match self.method {
            Method::Broadcast { root } if root != rank => {}
            Method::ReduceShares(_) => {
                let shares = own.chunks_mut(chunk / size).enumerate();
                for (to, share) in shares.filter(|(to, _)| *to != rank) {
                    let next = start + to * share.len();
                    refill(share, stream, next.checked_sub(2 * chunk), next, results);
                }
            }
            _ => stream.copy_to(start, own, Writing::Uncached),
        }
    }

    /// The results, in host memory.
    pub fn into_blocks(self) -> Vec<(TensorType, Block)> {
        self.results.tensors
    }

    /// The results, each on the device of its tensor.
    pub fn into_results(self) -> Result<Vec<Tensor>> {
        let place = |((ty, block), Tensor { place, committed, .. }): ((_, Block), _)| match place
            .client
            .has_host_memory()
        {
            true => Ok(Tensor { ty, place, committed, memory: Memory::heap(block, place) }),
            false => Tensor::from_bytes(ty, &block, place),
        };
        self.results.tensors.into_iter().zip(self.stream.tensors).map(place).collect()
    }
}

/// Empties a share of the results for the stream from `reduced` on, and fills it from `next` on.
fn refill(
    share: &mut [u8],
    stream: &Stream,
    reduced: Option<usize>,
    next: usize,
    results: &mut Results,
) {
    let (length, writing) = (share.len(), results.writing);
    if let Some(reduced) = reduced {
        if let (Some(old), Some(new)) = (stream.whole(reduced, length), stream.whole(next, length))
        {
            return replace(share, new.bytes, results.of(&old), writing);
        }
        for piece in stream.pieces(reduced, length) {
            copy(&share[piece.at(0)], results.of(&piece), writing);
        }
    }
    stream.copy_to(next, share, Writing::Cached);
}

#[cfg(test)]
mod tests {
    use exla_graph::ElementType::F32;
    use exla_graph::collective::Reduction;

    use super::*;
    use crate::device::{Client, Config, PluginSpec};

    fn sum_of(counts: &[usize]) -> Exchange {
        let plugin =
            PluginSpec { path: "unused".into(), probe: "unused".into(), register: |_| Ok(()) };
        let config = Config {
            name: "host".into(),
            label: Box::new(()),
            target: exla_graph::Target::Host,
            plugin,
            options: vec![("cpu_device_count".into(), exla_pjrt::Value::Int(1))],
            automatic_transfers: true,
            defer_plugin: true,
        };
        let place = Client::open(config).unwrap().place(0).unwrap();
        let tensor = |&count: &usize| {
            let ty = TensorType::new(F32, [count]).unwrap();
            Tensor::from_bytes(ty, &vec![0; 4 * count], place).unwrap()
        };
        let (tensors, geometry) =
            (counts.iter().map(tensor).collect(), Geometry { size: 4, capacity: 1 << 20 });
        Exchange::new(Operation::AllReduce(Reduction::Sum), tensors, 0, geometry).unwrap()
    }

    #[test]
    fn a_small_reduction_takes_one_step_and_its_result_stays_in_the_cache() {
        let exchange = sum_of(&[1024]);
        assert_eq!((exchange.steps(), exchange.results.writing), (1, Writing::Cached));
    }

    #[test]
    fn a_large_reduction_is_shared_and_only_a_share_across_tensors_takes_two_passes() {
        let Exchange { method, chunk, stream, results, .. } = sum_of(&[600_000, 448_576]);
        assert!(matches!((method, results.writing), (Method::ReduceShares(_), Writing::Uncached)));
        let share = chunk / 4;
        let divided = (0..16).filter(|index| stream.whole(index * share, share).is_none());
        assert_eq!(divided.collect::<Vec<_>>(), [4 * 600_000 / share]);
    }
}

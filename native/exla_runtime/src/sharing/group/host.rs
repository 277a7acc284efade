//! One call of a group through host memory, as steps that can be taken up again on another thread.

use std::iter::once;

use exla_graph::TensorType;
use exla_graph::collective::Operation;
use exla_ipc::group::{Geometry, HEADER, Member};

use exla_kernels::Block;

use super::exchange::Exchange;
use super::header::{Header, PROTOCOL, Transport};
use crate::error::{Result, refuse};
use crate::memory::Tensor;

/// What a rank asks of its group.
pub struct Request {
    pub operation: Operation,
    /// A hash of how the tensors fit together, which the ranks must agree on too.
    pub structure: u32,
    pub tensors: Vec<Tensor>,
}

pub(super) struct HostCall {
    operation: Operation,
    structure: u32,
    exchange: Exchange,
    header: Header,
    stage: Stage,
}

#[derive(Clone, Copy)]
enum Stage {
    /// This rank has arrived at so many steps.
    Exchanging(usize),
    /// The digests differed, and the ranks have sent each other what they were asked to do.
    Comparing,
}

impl HostCall {
    pub fn new(
        Request { operation, structure, tensors }: Request,
        member: &Member,
    ) -> Result<Self> {
        let exchange = Exchange::new(operation, tensors, member.rank, member.geometry)?;
        let header = Header::new(Transport::Host, operation, structure, exchange.types());
        Ok(Self { operation, structure, exchange, header, stage: Stage::Exchanging(0) })
    }

    /// Does the work between two waits, and says whether that was the last. The member must be ready.
    pub fn advance(&mut self, member: &mut Member) -> Result<bool> {
        let Geometry { size, capacity } = member.geometry;
        let mut buffers = member.buffers();
        let header = |rank| Header::read(&buffers, rank);
        // A rank that began on its GPU starts again here, now that it has seen this one.
        if matches!(self.stage, Stage::Exchanging(1))
            && (0..size).any(|rank| header(rank).is_for_gpus())
        {
            self.stage = Stage::Exchanging(0);
        }
        let agrees = |rank| header(rank) == self.header;
        self.stage = match self.stage {
            Stage::Comparing => {
                let data = |rank| buffers.incoming(rank, HEADER..HEADER + capacity);
                refuse!("{}", first_difference((0..size).map(data)))
            }
            Stage::Exchanging(1) if !(0..size).all(agrees) => {
                let text = self.describe().into_bytes().into_iter().chain(once(0));
                let own = &mut buffers.outgoing()[HEADER..];
                own.iter_mut().zip(text).for_each(|(place, byte)| *place = byte);
                Stage::Comparing
            }
            Stage::Exchanging(step) => {
                if step == 0 {
                    self.header.write(&mut buffers);
                } else if let Err(error) = self.exchange.receive(step - 1, &mut buffers) {
                    // The others must not take this rank's next call for the rest of this one.
                    member.give_up();
                    return Err(error);
                }
                self.exchange.send(step, &mut buffers);
                if step == self.exchange.steps() {
                    return Ok(true);
                }
                Stage::Exchanging(step + 1)
            }
        };
        member.arrive();
        Ok(false)
    }

    pub fn into_results(self) -> Result<Vec<Tensor>> {
        self.exchange.into_results()
    }

    pub fn into_blocks(self) -> Vec<(TensorType, Block)> {
        self.exchange.into_blocks()
    }

    /// A line for each thing that the ranks must agree on, as it reads after "rank 0".
    fn describe(&self) -> String {
        let mut lines = vec![format!("called {}", self.operation)];
        lines.push(format!("gave {} tensors", self.exchange.types().count()));
        let each = self.exchange.types().enumerate();
        lines.extend(each.map(|(index, ty)| format!("gave {ty} as tensor {index}")));
        lines.push(format!(
            "gave a container whose keys and nesting have the hash {}",
            self.structure
        ));
        lines.push(format!("runs a release with protocol {PROTOCOL} for groups"));
        lines.join("\n")
    }
}

/// Every rank reads the same descriptions, and so says the same.
fn first_difference<'a>(buffers: impl Iterator<Item = &'a [u8]>) -> String {
    let text = |bytes: &'a [u8]| {
        String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default())
    };
    let texts: Vec<_> = buffers.map(text).collect();
    let difference = texts.iter().enumerate().find_map(|(rank, other)| {
        let (first, other) = texts[0].lines().zip(other.lines()).find(|(a, b)| a != b)?;
        Some(format!(": rank 0 {first}, but rank {rank} {other}"))
    });
    format!("the ranks of the group disagree{}", difference.unwrap_or_default())
}

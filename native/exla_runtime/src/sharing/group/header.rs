//! What a rank puts at the start of its first buffer, so that the others can tell that it makes their call.

use std::iter::once;

use exla_graph::TensorType;
use exla_graph::collective::{Operation, Phase};
use exla_ipc::group::Buffers;
use sha2::{Digest, Sha256};

/// How the buffers are used. Ranks that differ in it would misread each other, so they must agree on it.
pub(super) const PROTOCOL: u8 = 3;
const DIGEST: usize = 32;

#[derive(Clone, Copy)]
pub(super) enum Transport {
    Host,
    Gpu(Phase),
}

/// A digest of the call, and then its transport.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Header([u8; DIGEST + 1]);

impl Header {
    pub fn new<'a>(
        transport: Transport,
        operation: Operation,
        structure: u32,
        types: impl Iterator<Item = &'a TensorType>,
    ) -> Self {
        let mut hasher = Sha256::new_with_prefix(operation.to_string());
        hasher.update([PROTOCOL]);
        hasher.update(structure.to_le_bytes());
        for ty in types {
            hasher.update(ty.element().name());
            for &number in once(&ty.rank()).chain(ty.dims()) {
                hasher.update((number as u64).to_le_bytes());
            }
        }
        let mut bytes = [0; DIGEST + 1];
        bytes[..DIGEST].copy_from_slice(&hasher.finalize());
        if let Transport::Gpu(phase) = transport {
            bytes[DIGEST] = 1 + phase as u8;
        }
        Self(bytes)
    }

    pub fn read(buffers: &Buffers<'_>, rank: usize) -> Self {
        Self(buffers.incoming(rank, 0..DIGEST + 1).try_into().expect("it has that length"))
    }

    pub fn write(self, buffers: &mut Buffers<'_>) {
        buffers.outgoing()[..self.0.len()].copy_from_slice(&self.0);
    }

    pub fn is_for_gpus(self) -> bool {
        self.0[DIGEST] != 0
    }
}

use std::io;

use exla_graph::TensorType;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0:?} is not a valid name for shared memory")]
    InvalidName(String),
    #[error(
        "shared memory {0:?} does not exist: it was released, its lease ran out, or its node is gone"
    )]
    Missing(String),
    #[error("this user may not open shared memory {0:?}; see the :permissions option")]
    Forbidden(String),
    #[error("shared memory {name:?} holds {actual} bytes, but {needed} are needed")]
    Short { name: String, needed: usize, actual: usize },
    #[error("shared memory {name:?} is malformed: {cause}")]
    Malformed { name: String, cause: &'static str },
    #[error("shared memory {name:?} has format version {version}, which needs a newer EXLA")]
    Version { name: String, version: u32 },
    #[error("shared memory {name:?} holds {actual}, not {expected}")]
    WrongKind { name: String, expected: &'static str, actual: &'static str },
    #[error("shared memory {name:?} holds {actual}, but {expected} was asked for")]
    WrongType { name: String, expected: Box<TensorType>, actual: Box<TensorType> },
    #[error(
        "/dev/shm has no room for {needed} bytes ({available} are free). Enlarge it with \
         `mount -o remount,size=8G /dev/shm`, Docker's `--shm-size=8g`, or a memory-backed \
         emptyDir in Kubernetes"
    )]
    Full { needed: usize, available: u64 },
    #[error("{0} must be a directory that only this user can use; remove it and try again")]
    Unsafe(String),
    #[error("rank {rank} is out of range for a barrier of {parties}")]
    RankOutOfRange { rank: usize, parties: usize },
    #[error("rank {0} of the barrier is taken")]
    RankTaken(usize),
    #[error("cannot {action} shared memory: {source}")]
    System { action: &'static str, source: io::Error },
    #[error(transparent)]
    Type(#[from] exla_graph::Error),
    #[error(transparent)]
    Cuda(#[from] crate::cuda::Error),
}

impl Error {
    pub(crate) fn invalid_name(name: &[u8]) -> Self {
        Self::InvalidName(String::from_utf8_lossy(&name[..name.len().min(300)]).into())
    }
}

/// Names the action that a system call failed in.
pub(crate) fn failed_to<E: Into<io::Error>>(action: &'static str) -> impl Fn(E) -> Error {
    move |source| Error::System { action, source: source.into() }
}

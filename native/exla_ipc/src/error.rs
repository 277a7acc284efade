use std::io;
use std::path::{Path, PathBuf};

use exla_graph::TensorType;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What an error is about.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Subject {
    #[error("shared memory")]
    Memory,
    #[error("shared memory {0:?}")]
    Segment(String),
    #[error("the group {0}")]
    Group(String),
    #[error("the file {}", .0.display())]
    File(PathBuf),
}

impl From<&str> for Subject {
    fn from(name: &str) -> Self {
        Self::Segment(name.into())
    }
}

impl From<&Path> for Subject {
    fn from(path: &Path) -> Self {
        Self::File(path.into())
    }
}

/// Why there is nothing to open.
#[derive(Debug, thiserror::Error)]
pub enum Absent {
    #[error("{0} does not exist: it was released, its lease ran out, or its node is gone")]
    Segment(Subject),
    #[error("the name {0} does not exist: it was never published by this user on this host")]
    NeverPublished(String),
    #[error(
        "the name {name} does not exist any more: version {version} was its last, and was \
         unpublished or lost its last holder. The option `persist` keeps a version that nobody holds"
    )]
    Ended { name: String, version: u64 },
    #[error("the name {name} has no version {version}, or that is superseded and nobody holds it")]
    Version { name: String, version: u64 },
    #[error("the file {} does not exist", .0.display())]
    File(PathBuf),
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0:?} is not a valid name for shared memory")]
    InvalidName(String),
    #[error(transparent)]
    Missing(Absent),
    #[error("this user may not open {0}; see the :permissions option")]
    Forbidden(Subject),
    #[error("{subject} holds {actual} bytes, but {needed} are needed")]
    Short { subject: Subject, needed: usize, actual: usize },
    #[error("{subject} is malformed: {cause}")]
    Malformed { subject: Subject, cause: String },
    #[error("{0}. Its tensors are lost, so open it again")]
    Overwritten(String),
    #[error("{subject} has format version {version}, which needs a newer EXLA")]
    Version { subject: Subject, version: u32 },
    #[error("{subject} holds {actual}, not {expected}")]
    WrongKind { subject: Subject, expected: &'static str, actual: &'static str },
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
    #[error("the group {name} has members that joined with a size of {actual}, not {size}")]
    GroupSize { name: String, actual: usize, size: usize },
    #[error("there is no file {}{}", .0.display(), if .0.is_symlink() { ": it is a broken link" } else { "" })]
    NoSuchFile(PathBuf),
    #[error("cannot {action} {subject}: {source}")]
    System { action: &'static str, subject: Subject, source: io::Error },
    #[error(transparent)]
    Type(#[from] exla_graph::Error),
}

/// Only the calls on the links in the user's folder leave their errors to this, with no action named.
impl From<io::Error> for Error {
    fn from(source: io::Error) -> Self {
        failed_to("keep track of")(source)
    }
}

impl Error {
    pub fn malformed(subject: impl Into<Subject>, cause: impl Into<String>) -> Self {
        Self::Malformed { subject: subject.into(), cause: cause.into() }
    }

    pub(crate) fn invalid_name(name: &[u8]) -> Self {
        Self::InvalidName(String::from_utf8_lossy(&name[..name.len().min(300)]).into())
    }
}

/// Names the action that a system call failed in.
pub(crate) fn failed_to<E: Into<io::Error>>(action: &'static str) -> impl Fn(E) -> Error {
    move |source| Error::System { action, subject: Subject::Memory, source: source.into() }
}

/// Like [`failed_to`], for an ordinary file.
pub(crate) fn failed_on(action: &'static str, path: &Path) -> impl Fn(io::Error) -> Error {
    move |source| Error::System { action, subject: path.into(), source }
}

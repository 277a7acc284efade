use exla_graph::TensorType;
use exla_ipc::Label;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Argument(String),
    #[error("the buffer has been deallocated")]
    Deallocated,
    #[error("the buffer has been donated to a computation, and can no longer be used")]
    Donated,
    #[error(
        "expected a buffer of this node. If it is one, it was freed while only another node had it"
    )]
    NotABuffer,
    #[error("expected {what} to be {expected}, got {actual}")]
    WrongType { what: String, expected: Box<TensorType>, actual: Box<TensorType> },
    #[error("the pointer is stale: it was released, or its tensor is gone and its lease ran out")]
    StalePointer,
    #[error("this is not a valid dump of an executable: {0}")]
    InvalidDump(&'static str),
    #[error("a wait on slot {index:?} of a signal pad timed out after {} ms", waited.as_millis())]
    Timeout { index: Vec<i64>, waited: std::time::Duration },
    #[error(
        "this node is not rank {rank} of the group {group}: it has left, or the process that joined has exited"
    )]
    NotInGroup { group: Label, rank: usize },
    #[error("rank {rank} of the group {group} has died, left or given up waiting")]
    PeerDown { group: Label, rank: usize },
    #[error("the group {group} waited {} ms for rank {}", waited.as_millis(), listed(ranks))]
    LateRanks { group: Label, ranks: Vec<usize>, waited: std::time::Duration },
    #[error("the ranks of the group {0} fell out of step in the middle of a call")]
    OutOfStep(Label),
    #[error("the run was stopped, since nobody waits for it any more")]
    Abandoned,
    #[error("a wait was stopped, since the process that made the call has died")]
    Orphaned,
    /// The failure of a queued effect, which every result that depends on it shares.
    #[error("{0}")]
    Queued(std::sync::Arc<Error>),
    #[error("{0}")]
    Limit(String),
    #[error("the plugin is for CUDA {needed}, but the NVIDIA driver supports only CUDA {}.{}. Upgrade the driver, or build with XLA_TARGET=cuda{}", driver.0, driver.1, driver.0.max(12))]
    OldDriver { needed: i32, driver: (i32, i32) },
    #[error("this needs XLA, but there is no PJRT plugin at {}. Compile EXLA again with XLA_TARGET=cpu, where pip can download it, or set EXLA_CPU_PLUGIN to a CPU plugin of your own", .0.display())]
    NeedsXla(std::path::PathBuf),
    #[error("internal error in EXLA's native code: {0}")]
    Panic(String),
    #[error(transparent)]
    Graph(#[from] exla_graph::Error),
    #[error("{}{}", .0, limit_note(.0))]
    Kernel(#[from] exla_kernels::Error),
    #[error(transparent)]
    DlPack(#[from] exla_dlpack::Error),
    #[error(transparent)]
    Pjrt(#[from] exla_pjrt::Error),
    #[error(transparent)]
    Ipc(#[from] exla_ipc::Error),
    #[error(transparent)]
    Cuda(exla_cuda::Error),
    #[error(transparent)]
    Weights(exla_weights::Error),
}

fn listed(numbers: &[usize]) -> String {
    numbers.iter().map(usize::to_string).collect::<Vec<_>>().join(", ")
}

fn limit_note(error: &exla_kernels::Error) -> String {
    match (error, exla_kernels::memory_limit()) {
        (exla_kernels::Error::OutOfMemory(_), Some(limit)) => format!(
            ". The host's :memory_limit is {limit} bytes, of which {} are in use",
            exla_kernels::memory_in_use()
        ),
        _ => String::new(),
    }
}

impl From<exla_cuda::Error> for Error {
    fn from(error: exla_cuda::Error) -> Self {
        match error {
            exla_cuda::Error::Ipc(error) => Self::Ipc(error),
            error => Self::Cuda(error),
        }
    }
}

impl From<exla_weights::Error> for Error {
    fn from(error: exla_weights::Error) -> Self {
        match error {
            exla_weights::Error::File(error) => Self::Ipc(error),
            error => Self::Weights(error),
        }
    }
}

/// Returns early with an error that Elixir raises as an `ArgumentError`.
#[macro_export]
macro_rules! refuse {
    ($($message:tt)*) => { return Err($crate::error::Error::Argument(format!($($message)*))) };
}
pub use refuse;

impl Error {
    pub fn wrong_type(what: impl Into<String>, expected: &TensorType, actual: &TensorType) -> Self {
        Self::WrongType {
            what: what.into(),
            expected: expected.clone().into(),
            actual: actual.clone().into(),
        }
    }

    /// The `reason` of the `EXLA.Error`, or `argument` for a caller's mistake.
    pub fn reason(&self) -> &'static str {
        use exla_cuda::Error as Cuda;
        use exla_ipc::Error as Ipc;
        use exla_pjrt::{Code, Error as Pjrt};
        match self {
            Self::StalePointer | Self::Ipc(Ipc::Missing(_)) => "stale_pointer",
            Self::InvalidDump(_) => "invalid_dump",
            Self::Timeout { .. } | Self::LateRanks { .. } | Self::Abandoned | Self::Orphaned => {
                "timeout"
            }
            Self::Queued(error) => error.reason(),
            Self::PeerDown { .. } | Self::OutOfStep(_) => "peer_down",
            Self::NeedsXla(_) => "plugin",
            Self::Limit(_) => "limit",
            Self::Panic(_) => "internal",
            Self::Kernel(exla_kernels::Error::OutOfMemory(_))
            | Self::Pjrt(Pjrt::OutOfMemory(_) | Pjrt::DeviceFull { .. })
            | Self::Pjrt(Pjrt::Plugin { code: Code::ResourceExhausted, .. }) => "out_of_memory",
            // The second is the error of one of our kernels, which XLA has reduced to text.
            Self::Pjrt(Pjrt::Plugin { message, .. })
                if message.contains("Out of memory") || message.contains("cannot allocate") =>
            {
                "out_of_memory"
            }
            Self::Pjrt(
                Pjrt::PluginMissing { .. } | Pjrt::PluginUnusable { .. } | Pjrt::Unsupported(_),
            ) => "plugin",
            Self::Pjrt(Pjrt::Plugin { .. } | Pjrt::Crashed(_)) => "xla",
            Self::Ipc(Ipc::Forbidden(_) | Ipc::Unsafe(_)) => "forbidden",
            Self::Ipc(
                Ipc::Short { .. }
                | Ipc::Malformed { .. }
                | Ipc::Version { .. }
                | Ipc::Overwritten(_),
            ) => "invalid_segment",
            Self::Ipc(Ipc::Full { .. }) => "shared_memory_full",
            Self::Ipc(Ipc::System { source, .. })
                if source.kind() == std::io::ErrorKind::OutOfMemory =>
            {
                "out_of_memory"
            }
            Self::Ipc(Ipc::System { .. }) => "system",
            Self::OldDriver { .. } => "cuda",
            Self::Cuda(error) => match error {
                _ if error.is_out_of_memory() => "out_of_memory",
                Cuda::Gone => "stale_pointer",
                Cuda::NotOnGpu { .. } | Cuda::Short { .. } => "argument",
                Cuda::Handover(_) => "system",
                _ => "cuda",
            },
            _ => "argument",
        }
    }
}

/// Runs `body`, and turns a panic into an error.
#[inline]
pub fn catching<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let message = panic
            .downcast_ref::<String>()
            .map(String::as_str)
            .or(panic.downcast_ref::<&str>().copied());
        Err(Error::Panic(message.unwrap_or("a panic").into()))
    })
}

//! What a program asks of its plugin and its runner, beyond the usual.

use crate::{KERNEL_TARGET, Linalg, Module, Op, Result, Target, queueing};

#[derive(Clone, Copy, Default)]
pub struct Needs {
    /// It has linear algebra that only our kernels for the host can do.
    pub host_kernels: bool,
    /// It has a `map`, whose function may hold more than a GPU's kernel can.
    pub map: bool,
    /// It has a loop that might never end on the results of a failed run.
    pub valid_arguments: bool,
    /// It has effects, all of which a GPU's stream can queue.
    pub queued_effects: bool,
    /// It uses a slot after its last signal, so only the call's return says that it has.
    pub awaited: bool,
}

impl Needs {
    /// Of a graph that was written for `target`.
    pub fn of_graph(module: &Module, target: Target) -> Result<Self> {
        use Linalg::*;
        let on_host = target.has_host_kernels();
        let calls_kernel = |op: &Op| matches!(op, Op::Linalg(op) if on_host || !matches!(op, Cholesky | Eigh | QrReduced | QrComplete));
        let has_fold = || module.graph.entries().iter().any(|entry| entry.node.is_fold());
        Ok(Self {
            host_kernels: module.has_op(calls_kernel),
            map: on_host && has_fold(),
            valid_arguments: !on_host && queueing::has_open_loop(module),
            queued_effects: target == Target::Cuda && queueing::queues_effects(module)?,
            awaited: !on_host && !queueing::signals_last(module),
        })
    }

    /// Of a dump or an import, of which there is only the text.
    pub fn of_text(text: &str) -> Self {
        let host_kernels = text.contains(&format!("\"{KERNEL_TARGET}\""));
        let map = text.contains("\"stablehlo.map\"");
        Self { host_kernels, map, valid_arguments: true, queued_effects: false, awaited: false }
    }
}

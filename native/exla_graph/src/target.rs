//! What a program is compiled for, and which passes, guards and XLA options that gets.

use serde::{Deserialize, Serialize};

use crate::passes::lower::{
    all_reduce, cudnn, kernel_calls, key_prefixes, normalization, query_blocks, tiled_attention,
    unrolling,
};
use crate::passes::{decompose, encoded, guards, recognise, simplify};
use crate::rewrite::{self, Log};
use crate::trial::SPLIT_MATMUL;
use crate::{Module, Options, Precision, Result, Trial, cuda_graphs, queueing, stablehlo};

/// Switching this off leaves out what only a real GPU can run, and puts plain ops in the place of
/// cuDNN's call. Any plugin can then run the rest of what a GPU gets.
pub const GPU_LIBRARIES: &str = "gpu_libraries";

named_enum! {
    /// `Host` is a plan over our kernels, and `HostXla` is XLA's code that may call them. `Portable`
    /// is any other plugin.
    Target { Host = "host", HostXla = "host_xla", Cuda = "cuda", Portable = "portable" }
}

/// The value of one of XLA's debug options.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum XlaValue {
    Bool(bool),
    Int(i64),
    Float(f64),
    String(String),
}

/// XLA's debug options by name, as in `XLA_FLAGS`. The last entry for a name wins.
pub type XlaOptions = Vec<(String, XlaValue)>;

/// What a plugin gets.
pub struct Lowered {
    pub stablehlo: String,
    pub xla_options: XlaOptions,
    /// What must pass on the device before this text may be used.
    pub trials: Vec<Trial>,
}

impl Target {
    /// Whether the device computes in the host's memory, and can call our kernels.
    #[inline]
    pub fn has_host_kernels(self) -> bool {
        matches!(self, Self::Host | Self::HostXla)
    }

    /// Runs the passes. Only `Portable` leaves no fused ops in the result.
    pub fn optimize(self, module: &Module, log: &mut Log) -> Result<Module> {
        let module = recognise::apply(simplify::apply(module, self, log)?, log)?;
        let module =
            if self.has_host_kernels() { module } else { encoded::decompose::apply(module)? };
        match self {
            Self::Host => {
                let module = rewrite::apply_if_found(module, &[tiled_attention::rule()], log)?;
                decompose::apply(key_prefixes::apply(module, log)?)
            }
            Self::HostXla => {
                kernel_calls::apply(&decompose::apply(key_prefixes::apply(module, log)?)?, log)
            }
            Self::Cuda => {
                let module = all_reduce::apply(module, log)?;
                let module = rewrite::apply_if_found(module, &[normalization::rule()], log)?;
                let rules = [normalization::square(), unrolling::rule()];
                let module = rewrite::apply_if_found(module, &rules, log)?;
                let module = key_prefixes::apply(cudnn::apply(module, log)?, log)?;
                let module = query_blocks::apply(decompose::apply(module)?, log)?;
                if log.allows(GPU_LIBRARIES) { Ok(module) } else { decompose::flash_calls(module) }
            }
            Self::Portable => decompose::apply(module),
        }
    }

    /// Optimizes, guards and prints a program.
    pub fn lower(self, module: &Module, options: &Options, log: &mut Log) -> Result<Lowered> {
        let queue_effects = self == Self::Cuda && queueing::queues_effects(module)?;
        // XLA can split neither a custom call over devices, nor an axis that a pass has regrouped.
        let optimized =
            options.sharding.is_none().then(|| self.optimize(module, log)).transpose()?;
        let module = optimized.as_ref().unwrap_or(module);
        let module = guards::apply(module, self, log)?;
        let (mut xla_options, mut trials, mut options) =
            (Vec::new(), Vec::new(), Options { queue_effects, ..options.clone() });
        if self == Self::Cuda && log.allows(GPU_LIBRARIES) {
            // For a matmul of one row, this pass writes out a product as large as the weights.
            let pass = XlaValue::String("dot-strength-reduction".into());
            xla_options.push(("xla_disable_hlo_passes".into(), pass));
            xla_options.extend(cuda_graphs::option(&module, &mut trials, log)?);
            for trial in module.live().filter_map(|entry| Trial::of(&module.graph, entry)) {
                if trial == Trial::SplitMatmul {
                    if options.precision != Precision::Highest || !log.allows(SPLIT_MATMUL) {
                        continue;
                    }
                    log.record(SPLIT_MATMUL);
                    options.split_matmuls = true;
                }
                trials.extend((!trials.contains(&trial)).then_some(trial));
            }
        }
        Ok(Lowered { stablehlo: stablehlo::print(&module, &options)?, xla_options, trials })
    }
}

/// StableHLO that suits any plugin, as dumps hold it. No pass has changed it but the guards.
pub fn portable_text(module: &Module, options: &Options, log: &mut Log) -> Result<String> {
    let has_blocks = module.has_op(encoded::decompose::is_on_blocks);
    let plain = has_blocks.then(|| encoded::decompose::apply(module.clone())).transpose()?;
    stablehlo::print(
        &guards::apply(plain.as_ref().unwrap_or(module), Target::Portable, log)?,
        options,
    )
}

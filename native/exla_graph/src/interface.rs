//! What a program takes and gives, and how its caller wants it run.

use std::collections::HashSet;

use crate::scopes::{self, MAIN};
use crate::{Error, Module, Result, Sharding, Target, TensorType};

named_enum! {
    /// How exactly an accelerator multiplies floats in dot products and convolutions.
    Precision { Default = "default", High = "high", Highest = "highest" }
}

#[derive(Clone, Debug)]
pub struct Options {
    pub precision: Precision,
    /// Pairs of a parameter and the result that may take its memory.
    pub aliases: Vec<(usize, usize)>,
    pub sharding: Option<Sharding>,
    /// The device that it was written for. On the host, its engine is chosen later.
    pub target: Target,
    /// Whether large `f32` matmuls run on tensor cores, with each factor split into three of `bf16`.
    /// The target decides this.
    pub split_matmuls: bool,
    /// Whether effects are queued on a GPU's stream. The target decides this.
    pub queue_effects: bool,
    /// Whether an index out of range is an error. StableHLO then returns an
    /// [`IndexFault`](crate::IndexFault) last.
    pub check_indices: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            precision: Precision::Highest,
            aliases: Vec::new(),
            sharding: None,
            target: Target::Host,
            split_matmuls: false,
            queue_effects: false,
            check_indices: false,
        }
    }
}

pub struct Interface {
    /// What each device must be given.
    pub parameters: Vec<TensorType>,
    /// Whether the program has effects. Its StableHLO then takes the run's id last, as a `u64`.
    pub ordered: bool,
}

impl Interface {
    /// Checks what pushing nodes cannot: that every value is used in scope, and the options.
    pub fn of(module: &Module, options: &Options) -> Result<Self> {
        let Module { graph, main } = module;
        let ordered = scopes::assign(module)?.all[MAIN].ordered;
        let (mut parameters, results) =
            (graph.types_of(&main.parameters)?, graph.types_of(&main.results)?);

        let (mut givers, mut takers) = (HashSet::new(), HashSet::new());
        for &(parameter, result) in &options.aliases {
            let same = parameters.get(parameter).is_some_and(|ty| results.get(result) == Some(ty));
            if !same || !givers.insert(parameter) || !takers.insert(result) {
                return Err(Error::Alias { parameter, result });
            }
        }

        if let Some(sharding) = &options.sharding {
            let refuse = |cause: &str| Err(Error::Sharding(cause.into()));
            if sharding.partitions() > 1024 {
                return refuse("a mesh may have at most 1024 devices");
            }
            if ordered {
                return refuse("a sharded program cannot have callbacks or signals");
            }
            for (index, ty) in parameters.iter_mut().enumerate() {
                *ty = sharding.shard(index, ty)?;
            }
        }
        Ok(Self { parameters, ordered })
    }
}

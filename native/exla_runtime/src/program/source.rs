//! A program before it is compiled.

use std::borrow::Cow;

use exla_graph::passes::stopping;
use exla_graph::rewrite::Log;
use exla_graph::{
    IndexChecks, Interface, Lowered, Module, Needs, Options, Target, TensorType, XlaOptions,
    portable_text,
};

use super::kept_graph::{KeptGraph, NODE_BYTES};
use crate::error::Result;
use crate::memory::require_headroom;

/// The most work for XLA to do on a scheduler. It is slower than the kernels on some ops.
const SHORT_PROGRAM: u64 = 1 << 17;

/// What a program may do to the memory of the parameters that it aliases to results.
#[derive(Clone, Copy, PartialEq)]
pub enum Aliasing {
    /// Reuse it, if nothing else refers to it.
    Donate,
    /// They are slots, and the results must end up in them.
    Fill,
}

/// Work that copies a program's constants with allocations that cannot fail softly, XLA's among them.
#[derive(Clone, Copy)]
pub(super) enum Stage {
    /// Printing it as text, and compiling that.
    Compiling,
    /// All that goes into writing or reading a dump, or a file of the cache.
    Dumping,
}

impl Stage {
    /// The most bytes that it was seen to take for each byte of constants, with some to spare.
    fn copies(self) -> usize {
        match self {
            Self::Compiling => 8,
            Self::Dumping => 16,
        }
    }
}

pub(super) enum Form {
    Graph { graph: KeptGraph, options: Options, disabled_rules: Vec<String> },
    Text(String),
}

/// A graph or StableHLO text, and what we know about it.
pub struct Source {
    pub(super) form: Form,
    pub parameters: Vec<TensorType>,
    /// Pairs of a parameter and the result that may take its memory.
    pub aliases: Vec<(usize, usize)>,
    pub partitions: usize,
    /// Whether it has effects, and so needs a registered run.
    pub ordered: bool,
    /// Whether XLA runs it in little enough time for a scheduler.
    pub(super) short: bool,
    /// Whether it was written elsewhere, so that nothing has kept it clear of XLA's crashes.
    pub(super) foreign: bool,
    /// Whether XLA's code for the host takes a table through which its loops are [stopped](stopping).
    pub(super) stoppable: bool,
    /// Whether it checks indices, so that XLA's code returns a fault last.
    pub(super) checked: bool,
    pub(super) needs: Needs,
    /// The caller's own, which override the target's.
    pub xla_options: XlaOptions,
}

impl Source {
    /// Only tests disable rules.
    pub fn of_graph(
        module: Module,
        mut options: Options,
        disabled_rules: Vec<String>,
    ) -> Result<Self> {
        let Interface { parameters, ordered } = Interface::of(&module, &options)?;
        let partitions = options.sharding.as_ref().map_or(1, |sharding| sharding.partitions());
        let short = partitions == 1
            && exla_graph::work_of_module(&module).is_some_and(|work| work <= SHORT_PROGRAM)
            && parameters.len() <= 1024;
        // If one part of a sharded run stopped, the others would wait for it.
        let stoppable = options.sharding.is_none()
            && disabled_rules.iter().all(|rule| rule != stopping::NAME)
            && stopping::is_needed(&module)?;
        options.check_indices = options.check_indices && IndexChecks::find(&module)?.any();
        let (aliases, checked) = (options.aliases.clone(), options.check_indices);
        let needs = Needs::of_graph(&module, options.target)?;
        let form = Form::Graph { graph: KeptGraph::new(module), options, disabled_rules };
        Ok(Self {
            form,
            parameters,
            aliases,
            partitions,
            ordered,
            short,
            foreign: false,
            stoppable,
            checked,
            needs,
            xla_options: Vec::new(),
        })
    }

    pub fn parse(text: &[u8]) -> Result<Self> {
        require_headroom(2 * text.len())?;
        let signature = exla_graph::parse_signature(text)?;
        Ok(Self {
            needs: Needs::of_text(&signature.text),
            xla_options: Vec::new(),
            form: Form::Text(signature.text),
            parameters: signature.parameters,
            aliases: Vec::new(),
            partitions: 1,
            ordered: false,
            short: false,
            foreign: true,
            stoppable: false,
            checked: false,
        })
    }

    /// Roughly the bytes that it takes: those of its constants or its text, and all the rest.
    pub(super) fn size(&self) -> [usize; 2] {
        match &self.form {
            Form::Text(text) => [text.len(), 0],
            Form::Graph { graph, .. } => [graph.constant_bytes, NODE_BYTES * graph.nodes],
        }
    }

    /// Fails where a limit on the address space would end the node during this stage.
    pub(super) fn check_room(&self, stage: Stage) -> Result<()> {
        let constants = match &self.form {
            Form::Text(text) => text.len() / 2,
            Form::Graph { graph, .. } => graph.printed_constants,
        };
        require_headroom(stage.copies() * constants)
    }

    /// A log for the passes to write in.
    pub(super) fn log(&self) -> Log {
        match &self.form {
            Form::Graph { disabled_rules, .. } => Log::without(disabled_rules.clone()),
            Form::Text(_) => Log::default(),
        }
    }

    /// The target that it was written for.
    pub(super) fn target(&self) -> Target {
        if let Form::Graph { options, .. } = &self.form { options.target } else { Target::Portable }
    }

    /// StableHLO that suits any plugin. It is printed on demand, since it is larger than the graph.
    pub fn text(&self) -> Result<Cow<'_, str>> {
        self.check_room(Stage::Compiling)?;
        Ok(match &self.form {
            Form::Graph { graph, options, .. } => {
                portable_text(&graph.get(), options, &mut self.log())?.into()
            }
            Form::Text(text) => text.into(),
        })
    }

    /// What the plugin of its own target would get, if every trial passed.
    pub fn lowered(&self) -> Result<Lowered> {
        self.check_room(Stage::Compiling)?;
        let mut lowered = self.lower(self.target(), &mut self.log())?;
        lowered.xla_options.retain(|ours| self.xla_options.iter().all(|given| given.0 != ours.0));
        lowered.xla_options.extend(self.xla_options.iter().cloned());
        Ok(lowered)
    }

    pub(super) fn lower(&self, target: Target, log: &mut Log) -> Result<Lowered> {
        let (module, options) = match &self.form {
            Form::Graph { graph, options, .. } => (graph.get(), options),
            Form::Text(text) => {
                let stablehlo = text.clone();
                return Ok(Lowered { stablehlo, xla_options: Vec::new(), trials: Vec::new() });
            }
        };
        let is_watched = target == Target::HostXla && self.stoppable;
        let watched = is_watched.then(|| stopping::apply(&module, log)).transpose()?;
        Ok(target.lower(watched.as_ref().unwrap_or(&module), options, log)?)
    }
}

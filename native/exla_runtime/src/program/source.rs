//! A program before it is compiled.

use std::borrow::Cow;

use exla_graph::rewrite::Log;
use exla_graph::{Interface, Module, Node, Options, TensorType, guards, stablehlo};
use exla_host::fusions::stopping;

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

#[expect(clippy::large_enum_variant, reason = "a source is made once, and lives behind an `Arc`")]
pub(super) enum Form {
    Graph { module: Module, options: Options, disabled_rules: Vec<String> },
    Text(String),
}

/// A graph or StableHLO text, and what we know about it.
pub struct Source {
    pub(super) form: Form,
    pub parameters: Vec<TensorType>,
    /// Pairs of a parameter and the result that may take its memory.
    pub aliases: Vec<(usize, usize)>,
    pub partitions: usize,
    /// Whether it has ordered calls, and so needs a registered run.
    pub ordered: bool,
    /// Whether XLA runs it in little enough time for a scheduler.
    pub(super) short: bool,
    /// Whether it was written elsewhere, so that nothing has kept it clear of XLA's crashes.
    pub(super) foreign: bool,
    /// Whether XLA's code for the host takes a table through which its loops are [stopped](stopping).
    pub(super) stoppable: bool,
}

impl Source {
    /// Only tests disable rules.
    pub fn of_graph(module: Module, options: Options, disabled_rules: Vec<String>) -> Result<Self> {
        let Interface { parameters, ordered } = Interface::of(&module, &options)?;
        let partitions = options.sharding.as_ref().map_or(1, |sharding| sharding.partitions());
        let short = partitions == 1
            && exla_graph::work_of_module(&module).is_some_and(|work| work <= SHORT_PROGRAM)
            && parameters.len() <= 1024;
        // If one part of a sharded run stopped, the others would wait for it.
        let stoppable = options.sharding.is_none()
            && disabled_rules.iter().all(|rule| rule != stopping::NAME)
            && stopping::is_needed(&module)?;
        let aliases = options.aliases.clone();
        let form = Form::Graph { module, options, disabled_rules };
        Ok(Self {
            form,
            parameters,
            aliases,
            partitions,
            ordered,
            short,
            foreign: false,
            stoppable,
        })
    }

    pub fn parse(text: &[u8]) -> Result<Self> {
        require_headroom(2 * text.len())?;
        let signature = exla_graph::parse_signature(text)?;
        Ok(Self {
            form: Form::Text(signature.text),
            parameters: signature.parameters,
            aliases: Vec::new(),
            partitions: 1,
            ordered: false,
            short: false,
            foreign: true,
            stoppable: false,
        })
    }

    /// Roughly the bytes that it takes: those of its constants or its text, and all the rest.
    pub(super) fn size(&self) -> [usize; 2] {
        const NODE: usize = 512;
        match &self.form {
            Form::Text(text) => [text.len(), 0],
            Form::Graph { module, .. } => {
                let entries = module.graph.entries();
                let constants = entries.iter().map(|entry| match &entry.node {
                    Node::Constant(_, bytes) => bytes.len(),
                    _ => 0,
                });
                [constants.sum(), NODE * entries.len()]
            }
        }
    }

    /// Fails where a limit on the address space would end the node during this stage.
    pub(super) fn check_room(&self, stage: Stage) -> Result<()> {
        // Text has two digits for each byte, or for each element that is smaller.
        let printed = |node: &Node| match node {
            Node::Constant(ty, bytes) if bytes.len() == ty.byte_size() => {
                bytes.len().max(ty.count())
            }
            _ => 0,
        };
        let constants = match &self.form {
            Form::Text(text) => text.len() / 2,
            Form::Graph { module, .. } => {
                module.graph.entries().iter().map(|entry| printed(&entry.node)).sum()
            }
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

    /// StableHLO that suits any plugin. It is printed on demand, since it is larger than the graph.
    pub fn text(&self) -> Result<Cow<'_, str>> {
        self.check_room(Stage::Compiling)?;
        self.text_to_compile(false, &mut self.log())
    }

    /// With `host_kernels`, the text calls our kernels where they are faster than XLA's code.
    pub(super) fn text_to_compile(
        &self,
        host_kernels: bool,
        log: &mut Log,
    ) -> Result<Cow<'_, str>> {
        let (module, options) = match &self.form {
            Form::Graph { module, options, .. } => (module, options),
            Form::Text(text) => return Ok(text.into()),
        };
        let watched =
            (host_kernels && self.stoppable).then(|| stopping::apply(module, log)).transpose()?;
        let module = watched.as_ref().unwrap_or(module);
        // XLA cannot split a custom call over devices.
        let fused = (host_kernels && options.sharding.is_none())
            .then(|| exla_host::fusions::for_xla(module, log))
            .transpose()?;
        let guarded = guards::apply(fused.as_ref().unwrap_or(module), log)?;
        Ok(stablehlo::print(&guarded, options)?.into())
    }
}

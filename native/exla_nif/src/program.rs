//! Programs, before and after compilation.

use std::borrow::Cow;
use std::sync::Arc;

use exla_graph::{Graph, HostEdit, LowerOptions, Region, Steps, TensorType};
use exla_kernels::Sequence;
use exla_pjrt::{CompileOptions, Executable, probe};
use parking_lot::Mutex;

use crate::client::Client;
use crate::error::Result;

/// The most work for a program to do on a scheduler. XLA is slower than the kernels on some ops.
const SHORT_PROGRAM: u64 = 1 << 17;

/// Faster ways to run a program on the host. They are not dumped, so a dump suits any plugin.
#[derive(Clone, Default)]
pub struct Shortcuts {
    edits: Vec<HostEdit>,
    pub sequence: Option<Arc<Sequence>>,
}

/// StableHLO, and what we know about it.
#[derive(Clone)]
pub struct Source {
    pub text: String,
    pub on_host: Shortcuts,
    pub parameters: Vec<TensorType>,
    /// Pairs of a parameter and the result that may take its memory.
    pub aliases: Vec<(usize, usize)>,
    pub partitions: usize,
    /// Whether it has ordered calls, and so takes the run's id last.
    pub ordered: bool,
    pub short: bool,
    /// Whether it was written elsewhere, so that nothing has kept it clear of XLA's crashes.
    pub foreign: bool,
}

impl Source {
    pub fn lower(graph: &Graph, main: &Region, options: LowerOptions) -> Result<Self> {
        let program = exla_graph::lower(graph, main, &options)?;
        let partitions = options.sharding.map_or(1, |sharding| sharding.partitions());
        let short = partitions == 1
            && program.work.is_some_and(|work| work <= SHORT_PROGRAM)
            && program.parameters.len() <= 1024;
        let (text, parameters, ordered) = (program.text, program.parameters, program.ordered);
        let steps = (short && options.aliases.is_empty()).then(|| Steps::of(graph, main)).flatten();
        let sequence = steps.and_then(|steps| Sequence::new(&parameters, steps)).map(Arc::new);
        Ok(Self {
            text,
            parameters,
            on_host: Shortcuts { edits: program.host_edits, sequence },
            aliases: options.aliases,
            partitions,
            ordered,
            short,
            foreign: false,
        })
    }

    pub fn parse(text: &[u8]) -> Result<Self> {
        let exla_graph::Signature { text, parameters } = exla_graph::parse_signature(text)?;
        Ok(Self {
            text,
            parameters,
            on_host: Shortcuts::default(),
            aliases: Vec::new(),
            partitions: 1,
            ordered: false,
            short: false,
            foreign: true,
        })
    }

    pub fn is_same_program(&self, other: &Self) -> bool {
        let traits =
            |source: &Self| (source.partitions, source.ordered, source.short, source.foreign);
        (&self.text, &self.parameters, &self.aliases, traits(self))
            == (&other.text, &other.parameters, &other.aliases, traits(other))
    }

    fn text_for(&self, client: &Client) -> Cow<'_, str> {
        match client.is_host()
            && client.main.plugin().takes_handlers()
            && !self.on_host.edits.is_empty()
        {
            true => exla_graph::apply_host_edits(&self.text, &self.on_host.edits).into(),
            false => Cow::Borrowed(&self.text),
        }
    }

    /// The PJRT client to compile for.
    fn home(&self, client: &Client) -> Result<exla_pjrt::Client> {
        match client.is_host() {
            true if self.short => client.lanes.quick().cloned(),
            true if self.ordered => client.lanes.first(),
            _ => Ok(client.main.clone()),
        }
    }
}

pub struct Program {
    pub client: &'static Client,
    pub source: Arc<Source>,
    pub executable: Arc<Executable>,
    /// What it was loaded from. XLA serializes a loaded executable without its machine code.
    loaded_from: Option<Vec<u8>>,
    /// The same code, loaded on other lanes.
    copies: Mutex<Vec<Arc<Executable>>>,
}

impl Program {
    pub fn compile(client: &'static Client, source: Arc<Source>) -> Result<Self> {
        if source.foreign
            && let Some(code) = probe::compile(&client.config.probe, &client.config.plugin, &source.text)?
            // SAFETY: the same plugin has just compiled it, on this machine.
            && let Ok(program) = unsafe { Self::load(client, source.clone(), &code) }
        {
            return Ok(program);
        }
        let options = CompileOptions { partitions: source.partitions, ..CompileOptions::default() };
        let executable = source.home(client)?.compile(&source.text_for(client), &options);
        Ok(Self {
            client,
            source,
            executable: executable?.into(),
            loaded_from: None,
            copies: Mutex::default(),
        })
    }

    /// # Safety
    /// `code` must be `source` as a client of the same identity compiled and serialized it.
    pub unsafe fn load(client: &'static Client, source: Arc<Source>, code: &[u8]) -> Result<Self> {
        // SAFETY: the caller's promise.
        let executable = unsafe { source.home(client)?.deserialize(code) };
        Ok(Self {
            client,
            source,
            executable: executable?.into(),
            loaded_from: Some(code.into()),
            copies: Mutex::default(),
        })
    }

    pub fn code(&self) -> Result<Vec<u8>> {
        Ok(self.loaded_from.clone().map_or_else(|| self.executable.serialize(), Ok)?)
    }

    pub fn loaded_on(&self, lane: &exla_pjrt::Client) -> Result<Arc<Executable>> {
        if self.executable.client() == lane {
            return Ok(self.executable.clone());
        }
        let mut copies = self.copies.lock();
        if let Some(copy) = copies.iter().find(|copy| copy.client() == lane) {
            return Ok(copy.clone());
        }
        // SAFETY: the code comes straight from the same plugin.
        copies.push(unsafe { lane.deserialize(&self.code()?) }?.into());
        Ok(copies[copies.len() - 1].clone())
    }
}

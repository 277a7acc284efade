//! A program that is ready to run, on whichever engine was chosen for it.

use std::path::Path;
use std::sync::Arc;

use exla_graph::rewrite::Log;
use exla_graph::{Encoding, Module, Target, TensorType};
use exla_kernels::thread_count;

use super::callback::Run;
use super::disk_cache::{self, Location, Outcome};
use super::engine::{Choice, Engine};
use super::kept_graph::KeptGraph;
use super::native::NativeProgram;
use super::source::{Aliasing, Form, Source};
use super::variants::{Encodings, Specialized, Variants, in_callers_terms};
use super::xla::XlaProgram;
use crate::admission::Line;
use crate::device::{Client, Place};
use crate::error::{Error, Result, refuse};
use crate::memory::Tensor;
use crate::os::process::with_trimming;
use crate::sharing::state;

enum Code {
    Native(Box<NativeProgram>),
    Xla(XlaProgram),
    /// It was compiled for encoded arguments, so even dense ones get a variant.
    Variants {
        first: Arc<Variant>,
        results: Vec<TensorType>,
    },
}

pub struct Program {
    pub client: &'static Client,
    pub source: Arc<Source>,
    pub choice: Choice,
    /// What the passes did.
    pub log: Log,
    code: Code,
    variants: Variants<Variant>,
    /// Where XLA's code for the variants is kept.
    pub(super) cache: Option<Location>,
}

struct Variant {
    program: Program,
    passed_on: Vec<(usize, usize)>,
}

impl Program {
    pub fn compile(
        client: &'static Client,
        source: Arc<Source>,
        engine: Option<Engine>,
    ) -> Result<Self> {
        let choice = Choice::new(client, &source, engine);
        Self::build(client, source, choice, None)
    }

    /// Compiles for arguments that are expected to have these encodings. Any others work too.
    pub fn compile_for(
        client: &'static Client,
        source: Arc<Source>,
        engine: Option<Engine>,
        encodings: &Encodings,
        cache: Option<Location>,
    ) -> Result<(Self, Outcome)> {
        let (true, Form::Graph { graph, .. }) =
            (encodings.iter().any(Option::is_some) && source.accepts(encodings), &source.form)
        else {
            return tidily(&source, || {
                Self::cached(client, source.clone(), engine, cache.as_ref())
            });
        };
        let results = {
            let module = graph.get();
            module.graph.types_of(&module.main.results)?
        };
        let choice = Choice::new(client, &source, engine);
        let (variant, outcome) = Variant::new(client, &source, choice, encodings, cache.as_ref())?;
        let (first, variants) = (Arc::new(variant), Variants::default());
        variants.insert(encodings, first.clone());
        let (log, code) = (first.program.log.clone(), Code::Variants { first, results });
        Ok((Self { client, source, choice, log, code, variants, cache }, outcome))
    }

    fn cached(
        client: &'static Client,
        source: Arc<Source>,
        engine: Option<Engine>,
        cache: Option<&Location>,
    ) -> Result<(Self, Outcome)> {
        match cache {
            Some(location) => disk_cache::load_or_compile(client, source, engine, location),
            None => Ok((Self::compile(client, source, engine)?, Outcome::Compiled)),
        }
    }

    pub(super) fn build(
        client: &'static Client,
        source: Arc<Source>,
        choice: Choice,
        cache_dir: Option<&Path>,
    ) -> Result<Self> {
        let mut log = source.log();
        let code = match (&source.form, choice.engine) {
            (Form::Graph { graph, options, .. }, Engine::Native) => {
                Code::Native(NativeProgram::build(client, &graph.get(), options, &mut log)?.into())
            }
            _ => Code::Xla(XlaProgram::compile(client, source.clone(), cache_dir, &mut log)?),
        };
        Ok(Self { client, source, choice, log, code, variants: Variants::default(), cache: None })
    }

    /// # Safety
    /// `code` must be `source` as XLA compiled and serialized it, for a client of the same identity.
    pub(super) unsafe fn load(
        client: &'static Client,
        source: Arc<Source>,
        choice: Choice,
        code: &[u8],
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        let code = Code::Xla(unsafe { XlaProgram::load(client, source.clone(), code) }?);
        Ok(Self {
            client,
            source,
            choice,
            log: Log::default(),
            code,
            variants: Variants::default(),
            cache: None,
        })
    }

    /// What to store besides the text: XLA's machine code, or the graph that a plan is built from.
    pub(super) fn code(&self) -> Result<Vec<u8>> {
        match (&self.code, &self.source.form) {
            (Code::Xla(program), _) => program.serialize(),
            _ if self.choice.engine == Engine::Xla => Ok(Vec::new()),
            (_, Form::Graph { graph, .. }) => Ok(graph.get().to_bytes()),
            (_, Form::Text(_)) => unreachable!("a plan is built from a graph"),
        }
    }

    pub fn result_types(&self) -> &[TensorType] {
        match &self.code {
            Code::Native(program) => &program.plan.results,
            Code::Xla(program) => program.result_types(),
            Code::Variants { results, .. } => results,
        }
    }

    /// A line for each step of the plan, or none for XLA's code.
    pub fn listing(&self) -> Vec<String> {
        match &self.code {
            Code::Native(program) => program.plan.listing(),
            Code::Xla(_) => Vec::new(),
            Code::Variants { first, .. } => first.program.listing(),
        }
    }

    /// An estimate of the memory that it keeps.
    pub fn size(&self) -> usize {
        /// What XLA keeps for the least of programs.
        const EXECUTABLE: usize = 256 << 10;
        let [constants, nodes] = self.source.size();
        match &self.code {
            Code::Native(program) => constants + program.plan.constant_bytes() + 2 * nodes,
            Code::Xla(_) => 4 * constants + 16 * nodes + EXECUTABLE,
            Code::Variants { first, .. } => constants + 2 * nodes + first.program.size(),
        }
    }

    /// Where a run waits until it may start. It is `nested` if a callback asks for it.
    pub fn line(&self, place: Place, nested: bool) -> Line {
        let width = match self.choice.engine {
            _ if self.source.ordered => return if nested { Line::Nested } else { Line::Calling },
            // More runs than cores, so that one that is unusually long does not hold up the rest.
            Engine::Native => thread_count() + 2,
            // XLA spreads one run over all cores.
            Engine::Xla if self.client.target() == Target::Host || self.source.partitions > 1 => 1,
            // The next runs are prepared while the device works.
            Engine::Xla => 4,
        };
        Line::Program { address: std::ptr::from_ref(self).addr(), device: place.device, width }
    }

    pub fn check_arguments(&self, arguments: &[Tensor], place: Place) -> Result<()> {
        let expected = &self.source.parameters;
        if arguments.len() != expected.len() {
            refuse!("the program takes {} arguments, got {}", expected.len(), arguments.len());
        }
        for (index, (argument, expected)) in arguments.iter().zip(expected).enumerate() {
            if argument.ty != *expected {
                return Err(Error::wrong_type(format!("argument {index}"), expected, &argument.ty));
            }
            argument.check_usable_on(place)?;
        }
        Ok(())
    }

    /// Whether a run on these is known to be short.
    pub fn is_short(&self, arguments: &[Tensor]) -> bool {
        let is_plain = arguments.iter().all(|x| x.memory.encoded().is_none());
        match &self.code {
            Code::Native(program) if is_plain => program.is_short(arguments),
            Code::Xla(program) if is_plain => program.is_short(arguments),
            _ => {
                let stored = || arguments.iter().map(|x| x.stored().clone()).collect::<Vec<_>>();
                let variant = self.variants.get(arguments);
                variant.is_some_and(|variant| variant.program.is_short(&stored()))
            }
        }
    }

    /// What to charge a scheduler for a short run.
    pub fn short_work(&self) -> u64 {
        match &self.code {
            Code::Native(program) => program.plan.work,
            Code::Xla(_) => None,
            Code::Variants { first, .. } => Some(first.program.short_work()),
        }
        .unwrap_or(crate::queues::SHORT_WORK / 50)
    }

    /// Runs on checked arguments. An ordered program needs a `run`, and any can be stopped through one.
    /// If it fails, it leaves the arguments as they were, or removes them if it may have changed any.
    pub fn run(
        &self,
        place: Place,
        arguments: &mut Vec<Tensor>,
        aliasing: Aliasing,
        run: Option<&Arc<Run>>,
    ) -> Result<Vec<Tensor>> {
        run.map_or(Ok(()), |run| run.check())?;
        let is_plain = |x: &Tensor| x.memory.encoded().is_none();
        let fills_encoded = || {
            aliasing == Aliasing::Fill
                && !self.source.aliases.iter().all(|alias| is_plain(&arguments[alias.0]))
        };
        if !arguments.iter().all(is_plain) && self.source.has_variants() && !fills_encoded() {
            return self.variant(arguments)?.run(place, arguments, aliasing, run);
        }
        arguments.iter_mut().try_for_each(Tensor::write_out)?;
        if aliasing == Aliasing::Fill {
            self.separate_slots(arguments, place)?;
        }
        match &self.code {
            Code::Native(program) => {
                program.run(place, arguments, (&self.source.aliases, aliasing), run)
            }
            Code::Xla(program) => program.run(place, arguments, aliasing, run),
            Code::Variants { .. } => self.variant(arguments)?.run(place, arguments, aliasing, run),
        }
    }

    fn variant(&self, arguments: &[Tensor]) -> Result<Arc<Variant>> {
        // A plan builds as quickly as it loads.
        let cache = self.cache.as_ref().filter(|_| self.choice.engine == Engine::Xla);
        self.variants.get_or_make(arguments, |encodings| {
            Ok(Variant::new(self.client, &self.source, self.choice, encodings, cache)?.0)
        })
    }

    /// Runs a partitioned program on checked arguments, a list for each device.
    pub fn run_sharded(&self, arguments: &[Vec<Tensor>], run: &Run) -> Result<Vec<Vec<Tensor>>> {
        match &self.code {
            Code::Xla(program) => program.run_sharded(arguments, run),
            _ => refuse!("the program is not sharded"),
        }
    }

    /// Checks the slots, and copies any argument that the program would read while writing it.
    fn separate_slots(&self, arguments: &mut [Tensor], place: Place) -> Result<()> {
        let is_slot = |index: usize| self.source.aliases.iter().any(|alias| alias.0 == index);
        for &(slot, _) in &self.source.aliases {
            state::check_slot(&arguments[slot], &self.source.parameters[slot])?;
            let Tensor { memory, place: home, .. } = &arguments[slot];
            if memory.allocation().is_some() && place.client.has_host_memory() {
                refuse!("a program on {place} cannot fill a slot on {home}. Run it on that client");
            }
            let segment = memory.slot_segment().expect("it is a slot").clone();
            for (index, other) in
                arguments.iter_mut().enumerate().filter(|(index, _)| *index != slot)
            {
                let shared = other.memory.segment().or_else(|| other.memory.slot_segment());
                if shared.is_some_and(|other| other.is_same_memory(&segment)) {
                    if is_slot(index) {
                        refuse!("two results cannot go into one slot");
                    }
                    *other = other.copy_to(other.place)?;
                }
            }
        }
        Ok(())
    }
}

impl Variant {
    fn new(
        client: &'static Client,
        source: &Source,
        choice: Choice,
        encodings: &[Option<Encoding>],
        cache: Option<&Location>,
    ) -> Result<(Self, Outcome)> {
        tidily(source, || {
            let Specialized { source: own, passed_on, log } = source.specialize(encodings)?;
            let (mut program, outcome) =
                Program::cached(client, own.into(), Some(choice.engine), cache)?;
            program.log.absorb(log);
            // A variant is never dumped, and a plan does not look at its graph again.
            if let (Code::Native(_), Some(Source { form: Form::Graph { graph, .. }, .. })) =
                (&program.code, Arc::get_mut(&mut program.source))
            {
                *graph = KeptGraph::new(Module::default());
            }
            Ok((Self { program, passed_on }, outcome))
        })
    }

    fn run(
        &self,
        place: Place,
        arguments: &mut Vec<Tensor>,
        aliasing: Aliasing,
        run: Option<&Arc<Run>>,
    ) -> Result<Vec<Tensor>> {
        let swap = |x: &mut Tensor| {
            let stored = x.memory.encoded()?.stored.clone();
            Some(std::mem::replace(x, stored))
        };
        let encoded: Vec<_> = arguments.iter_mut().map(swap).collect();
        let outcome = self.program.run(place, arguments, aliasing, run);
        let mut results = outcome.map_err(|error| in_callers_terms(error, &encoded))?;
        for &(result, argument) in &self.passed_on {
            let value = encoded[argument].as_ref().expect("it is encoded");
            results[result] =
                if value.place == place { value.clone() } else { value.copy_to(place)? };
        }
        Ok(results)
    }
}

/// Runs `build`, and then gives back the megabytes that a large graph and its planning have taken.
fn tidily<T>(source: &Source, build: impl FnOnce() -> T) -> T {
    match &source.form {
        Form::Graph { graph, .. } if graph.is_large() => with_trimming(|| {
            let built = build();
            graph.shrink();
            built
        }),
        _ => build(),
    }
}

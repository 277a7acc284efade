use std::path::PathBuf;
use std::sync::Arc;

use exla_graph::{Module, Region, TensorType};
use exla_runtime::device::Client;
use exla_runtime::error::Result;
use exla_runtime::program::disk_cache::{self, Location, Outcome};
use exla_runtime::program::{Engine, Program, Source, dump};
use exla_runtime::queues::{COMPILE, Reaped};
use rustler::{Atom, Binary, Term};

use crate::reply::{Kept, Reply};
use crate::resource::{Handle, Resource};
use crate::terms::{
    Bytes, FromTerm, IntoTerm, Plain, atoms, decode, decode_graph, decode_options, named,
};

struct SourceRef(Arc<Source>);

impl Resource for SourceRef {}

pub struct ProgramRef(pub Reaped<Arc<Program>>);

impl Resource for ProgramRef {}

/// `{:file, path}` or `{:directory, path}`.
impl<'a> FromTerm<'a> for Location {
    fn from_term(term: Term<'a>) -> Result<Self> {
        let (kind, path): (Term<'_>, PathBuf) = decode(term)?;
        Ok(if kind.atom_to_string().is_ok_and(|kind| kind == "file") {
            Self::File(path)
        } else {
            Self::Directory(path)
        })
    }
}

/// `{{program, partitions}, {parameter_types, result_types}}`.
fn describe(program: Program) -> impl IntoTerm {
    let types: (Vec<TensorType>, Vec<TensorType>) =
        (program.source.parameters.clone(), program.result_types().into());
    let partitions = program.source.partitions;
    (Plain((Handle::new(ProgramRef(Reaped::new(program.into()))), partitions)), types)
}

pub fn engine_name(engine: Engine) -> Atom {
    match engine {
        Engine::Native => atoms::native(),
        Engine::Xla => atoms::xla(),
    }
}

fn wrap(source: Source) -> impl IntoTerm {
    Plain(Handle::new(SourceRef(source.into())))
}

nifs! {
    /// Decoding a graph is long but flat. Checking it recurses, so it needs one of our stacks.
    dirty "DirtyCpu" fn source_from_graph<'a>(reply: Reply<'a>, nodes: Term<'a>, main: Region, options: Term<'a>, disabled_rules: Vec<String>) {
        let (graph, options) = (decode_graph(nodes)?, decode_options(options)?);
        reply.later(&COMPILE, move || Source::of_graph(Module { graph, main }, options, disabled_rules).map(wrap))
    }

    fn source_from_text<'a>(reply: Reply<'a>, text: Term<'a>) {
        decode::<Binary<'_>>(text)?;
        let text = Kept::new(text);
        reply.later(&COMPILE, move || text.with(|text| Source::parse(&decode::<Binary<'_>>(text)?)).map(wrap))
    }

    fn source_text<'a>(reply: Reply<'a>, source: Handle<SourceRef>) {
        reply.later(&COMPILE, move || Ok(Plain(source.0.text()?.into_owned())))
    }

    /// Gives the program and `:compiled`, `:loaded` or `{:not_saved, why}`.
    fn program_compile<'a>(reply: Reply<'a>, client: &'static Client, source: Handle<SourceRef>, engine: Term<'a>, cache: Option<Location>) {
        let engine = named(engine, ":engine to be :auto, :native or :xla", |name| match name {
            "auto" => Some(None),
            "native" => Some(Some(Engine::Native)),
            "xla" => Some(Some(Engine::Xla)),
            _ => None,
        })?;
        reply.later(&COMPILE, move || {
            let (program, outcome) = match &cache {
                Some(location) => disk_cache::load_or_compile(client, source.0.clone(), engine, location)?,
                None => (Program::compile(client, source.0.clone(), engine)?, Outcome::Compiled),
            };
            Ok((describe(program), outcome))
        })
    }

    /// Gives `{engine, reason, rules}`, each rule as its name and how often it fired.
    fn program_report<'a>(program: Handle<ProgramRef>) {
        let choice = program.0.choice;
        Plain((engine_name(choice.engine), choice.reason, program.0.rules.clone()))
    }

    fn program_size<'a>(reply: Reply<'a>, program: Handle<ProgramRef>) {
        reply.later(&COMPILE, move || Ok(Plain(program.0.size())))
    }

    fn program_listing<'a>(reply: Reply<'a>, program: Handle<ProgramRef>) {
        reply.later(&COMPILE, move || Ok(Plain(program.0.listing())))
    }

    fn program_dump<'a>(reply: Reply<'a>, program: Handle<ProgramRef>) {
        reply.later(&COMPILE, move || dump::encode(&program.0).map(Bytes))
    }

    fn program_load<'a>(reply: Reply<'a>, client: &'static Client, bytes: Term<'a>) {
        decode::<Binary<'_>>(bytes)?;
        let bytes = Kept::new(bytes);
        reply.later(&COMPILE, move || {
            let (program, loaded) = bytes.with(|bytes| dump::load(client, &decode::<Binary<'_>>(bytes)?))?;
            Ok((describe(program), if loaded { Outcome::Loaded } else { Outcome::Compiled }))
        })
    }
}

impl IntoTerm for Outcome {
    fn into_term(self, env: rustler::Env<'_>) -> Term<'_> {
        match self {
            Self::Loaded => atoms::loaded().to_term(env),
            Self::Compiled => atoms::compiled().to_term(env),
            Self::NotSaved(why) => Plain((atoms::not_saved(), why)).into_term(env),
        }
    }
}

use std::path::PathBuf;
use std::sync::Arc;

use exla_graph::{Encoding, Module, Region, TensorType, XlaOptions, XlaValue};
use exla_runtime::device::Client;
use exla_runtime::error::Result;
use exla_runtime::program::disk_cache::{Location, Outcome};
use exla_runtime::program::{Engine, Program, Source, dump};
use exla_runtime::queues::{COMPILE, Reaped};
use rustler::{Atom, Binary, Encoder, Term};
use sha2::{Digest, Sha256};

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

fn wrap(mut source: Source, xla_options: XlaOptions) -> impl IntoTerm {
    source.xla_options = xla_options;
    Plain(Handle::new(SourceRef(source.into())))
}

nifs! {
    /// Decoding a graph is long but flat. Checking it recurses, so it needs one of our stacks.
    dirty "DirtyCpu" fn source_from_graph<'a>(reply: Reply<'a>, nodes: Term<'a>, main: Region, options: Term<'a>, xla_options: XlaOptions, disabled_rules: Vec<String>) {
        let (graph, options) = (decode_graph(nodes)?, decode_options(options)?);
        reply.later(&COMPILE, move || Source::of_graph(Module { graph, main }, options, disabled_rules).map(|source| wrap(source, xla_options)))
    }

    /// SHA-256, for the keys of programs. The BEAM's own MD5 takes several times as long.
    dirty "DirtyCpu" fn digest<'a>(parts: Vec<Binary<'a>>) {
        Bytes(parts.iter().fold(Sha256::new(), |sum, part| sum.chain_update(part.as_slice())).finalize().to_vec())
    }

    fn source_from_text<'a>(reply: Reply<'a>, text: Term<'a>, xla_options: XlaOptions) {
        decode::<Binary<'_>>(text)?;
        let text = Kept::new(text);
        reply.later(&COMPILE, move || text.with(|text| Source::parse(&decode::<Binary<'_>>(text)?)).map(|source| wrap(source, xla_options)))
    }

    fn source_text<'a>(reply: Reply<'a>, source: Handle<SourceRef>) {
        reply.later(&COMPILE, move || Ok(Plain(source.0.text()?.into_owned())))
    }

    /// Gives `{text, xla_options}`, as the plugin of the source's target would get them for arguments
    /// with these encodings.
    fn source_lowered<'a>(reply: Reply<'a>, source: Handle<SourceRef>, encodings: Vec<Option<Encoding>>) {
        reply.later(&COMPILE, move || {
            let lowered = match encodings.iter().any(Option::is_some) {
                true => source.0.specialize(&encodings)?.source.lowered()?,
                false => source.0.lowered()?,
            };
            let options = lowered.xla_options.into_iter().map(|(name, value)| (name, OptionValue(value)));
            Ok(Plain((lowered.stablehlo, options.collect::<Vec<_>>())))
        })
    }

    /// Gives the program and `:compiled`, `:loaded` or `{:not_saved, why}`.
    fn program_compile<'a>(reply: Reply<'a>, client: &'static Client, source: Handle<SourceRef>, engine: Term<'a>, encodings: Vec<Option<Encoding>>, cache: Option<Location>) {
        let engine = named(engine, ":engine to be :auto, :native or :xla", |name| match name {
            "auto" => Some(None),
            "native" => Some(Some(Engine::Native)),
            "xla" => Some(Some(Engine::Xla)),
            _ => None,
        })?;
        reply.later(&COMPILE, move || {
            let (program, outcome) = Program::compile_for(client, source.0.clone(), engine, &encodings, cache)?;
            Ok((describe(program), outcome))
        })
    }

    /// Gives `{engine, reason, fired, declined, warnings}`. A rule that fired is `{name, count}`, and
    /// one that declined is `{{name, reason}, count}`.
    fn program_report<'a>(program: Handle<ProgramRef>) {
        let (choice, log) = (program.0.choice, program.0.log.clone());
        Plain((engine_name(choice.engine), choice.reason, Vec::from_iter(log.fired), Vec::from_iter(log.declined), log.warnings))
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

struct OptionValue(XlaValue);

impl Encoder for OptionValue {
    fn encode<'a>(&self, env: rustler::Env<'a>) -> Term<'a> {
        match &self.0 {
            XlaValue::Bool(flag) => flag.encode(env),
            XlaValue::Int(int) => int.encode(env),
            XlaValue::Float(float) => float.encode(env),
            XlaValue::String(text) => text.encode(env),
        }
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

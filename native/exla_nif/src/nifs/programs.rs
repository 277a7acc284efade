use std::path::PathBuf;
use std::sync::Arc;

use exla_graph::{Region, TensorType};
use rustler::{Binary, Term};

use crate::callback::{Caller, Registration};
use crate::client::{Client, Place};
use crate::disk_cache::{self, Location, Outcome};
use crate::dump::{self, Dump};
use crate::eager::preferred_place;
use crate::error::{Result, refuse};
use crate::program::{Program, Source};
use crate::resource::{Handle, Resource};
use crate::run::Aliasing;
use crate::schedule::{CALLING, COMPILE, Kept, NESTED, RUN, Reaped, Reply, SHORT_WORK};
use crate::terms::{
    Bytes, FromTerm, IntoTerm, Operand, Plain, atoms, decode, decode_graph, decode_lower_options,
    decode_tensors,
};

struct SourceRef(Arc<Source>);

impl Resource for SourceRef {}

struct ProgramRef(Reaped<Arc<Program>>);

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
        (program.source.parameters.clone(), program.executable.result_types().into());
    let partitions = program.source.partitions;
    (Plain((Handle::new(ProgramRef(Reaped::new(program.into()))), partitions)), types)
}

fn wrap(source: Source) -> impl IntoTerm {
    Plain(Handle::new(SourceRef(source.into())))
}

nifs! {
    /// Decoding a graph is long but flat. Lowering recurses, so it needs one of our stacks.
    dirty "DirtyCpu" fn source_from_graph<'a>(reply: Reply<'a>, nodes: Term<'a>, main: Region, options: Term<'a>) {
        let (graph, options) = (decode_graph(nodes)?, decode_lower_options(options)?);
        reply.later(&COMPILE, move || Source::lower(&graph, &main, options).map(wrap))
    }

    fn source_from_text<'a>(reply: Reply<'a>, text: Term<'a>) {
        decode::<Binary<'_>>(text)?;
        let text = Kept::new(text);
        reply.later(&COMPILE, move || text.with(|text| Source::parse(&decode::<Binary<'_>>(text)?)).map(wrap))
    }

    fn source_text<'a>(reply: Reply<'a>, source: Handle<SourceRef>) {
        reply.later(&RUN, move || Ok(Plain(source.0.text.clone())))
    }

    /// Gives the program and `:compiled`, `:loaded` or `{:not_saved, why}`.
    fn program_compile<'a>(reply: Reply<'a>, client: &'static Client, source: Handle<SourceRef>, cache: Option<Location>) {
        reply.later(&COMPILE, move || {
            let (program, outcome) = match &cache {
                Some(location) => disk_cache::load_or_compile(client, source.0.clone(), location)?,
                None => (Program::compile(client, source.0.clone())?, Outcome::Compiled),
            };
            Ok((describe(program), outcome))
        })
    }

    fn program_dump<'a>(reply: Reply<'a>, program: Handle<ProgramRef>) {
        reply.later(&COMPILE, move || dump::encode(&program.0).map(Bytes))
    }

    fn program_load<'a>(reply: Reply<'a>, client: &'static Client, bytes: Term<'a>) {
        decode::<Binary<'_>>(bytes)?;
        let bytes = Kept::new(bytes);
        reply.later(&COMPILE, move || {
            let dump = bytes.with(|bytes| Dump::decode(&decode::<Binary<'_>>(bytes)?))?;
            let source = Arc::new(dump.source.clone());
            Ok(match dump.load_code(client, &source) {
                Some(program) => (describe(program), Outcome::Loaded),
                None => (describe(Program::compile(client, source)?), Outcome::Compiled),
            })
        })
    }

    /// `device` is `{id, follow?}`: with `follow?`, arguments on another of the client's devices
    /// move the run there. `flags` is `{fill_slots?, inside_callback?, host}`. The callbacks of a
    /// program on an accelerator get their tensors at `host`.
    fn program_run<'a>(reply: Reply<'a>, program: Handle<ProgramRef>, arguments: Term<'a>, device: (usize, bool), flags: (bool, bool, Option<Place>)) {
        let (program, given): (_, Vec<Operand<'_>>) = (program.0.clone(), decode(arguments)?);
        let own = given.iter().filter_map(Operand::placement);
        let own = own.filter(|(place, committed)| device.1 && *committed && std::ptr::eq(place.client, program.client));
        let place = preferred_place(own).map_or_else(|| program.client.place(device.0), |(place, _)| Ok(place))?;
        let mut tensors = Vec::with_capacity(given.len());
        for operand in &given {
            tensors.push(operand.tensor(place)?);
        }
        program.check_arguments(&tensors, place)?;

        let (short, aliasing) = (program.is_short(&tensors), if flags.0 { Aliasing::Fill } else { Aliasing::Donate });
        if aliasing == Aliasing::Donate && (short || reply.may_wait()) {
            for &(parameter, _) in &program.source.aliases {
                if let Operand::Buffer(buffer) = given[parameter] {
                    buffer.donate();
                }
            }
        }
        if short {
            reply.now(SHORT_WORK / 50, program.run(place, tensors, aliasing, None)?)
        } else if program.source.ordered && reply.may_wait() {
            let run = Registration::new(reply.0, flags.2.filter(|_| !place.client.is_host()).unwrap_or(place));
            reply.later(if flags.1 { &NESTED } else { &CALLING }, move || {
                let outcome = program.run(place, tensors, aliasing, Some(run.id));
                outcome.map_err(|error| run.take_failure().unwrap_or(error))
            })
        } else {
            reply.later(&RUN, move || program.run(place, tensors, aliasing, None))
        }
    }

    fn program_run_sharded<'a>(reply: Reply<'a>, program: Handle<ProgramRef>, shards: Vec<Term<'a>>) {
        let program = program.0.clone();
        if shards.len() != program.source.partitions {
            refuse!("the program runs on {} devices, but got arguments for {}", program.source.partitions, shards.len());
        }
        let check = |(device, &shard)| {
            let place: Place = program.client.place(device)?;
            let tensors = decode_tensors(shard, place)?;
            program.check_arguments(&tensors, place).map(|()| tensors)
        };
        let arguments = shards.iter().enumerate().map(check).collect::<Result<Vec<_>>>()?;
        reply.later(&RUN, move || program.run_sharded(&arguments))
    }

    /// Answers a callback with its results, or with `nil` if it failed.
    fn callback_answer<'a>(caller: Handle<Caller>, results: Option<Term<'a>>) {
        caller.answer(results.map(|results| decode_tensors(results, caller.place)).transpose()?)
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

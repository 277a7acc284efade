//! Programs that run as a plan over our own kernels.

use std::sync::Arc;

use exla_graph::rewrite::Log;
use exla_graph::{Module, Node, Options};
use exla_host::{Argument, Callee, Host, Outcome, Plan, Profile};
use exla_kernels::{
    Block, check_room, copy_bytes, share_core, with_core, with_meter, without_core,
};
use smallvec::SmallVec;

use super::callback::Run;
use super::handlers::effect_in_plan;
use super::source::{Aliasing, Source};
use super::temporaries::Temporaries;
use super::xla::XlaProgram;
use crate::device::{Client, Place};
use crate::error::{Error, Result, refuse};
use crate::memory::{Memory, Tensor};
use crate::queues::{SHORT_COPY, SHORT_WORK};

pub struct NativeProgram {
    pub plan: Plan,
    /// For each call of a native handler, which only XLA can make, a program of that one call.
    handlers: Vec<Option<XlaProgram>>,
}

struct Surroundings<'a> {
    program: &'a NativeProgram,
    place: Place,
    run: Option<&'a Arc<Run>>,
}

impl NativeProgram {
    pub fn build(
        client: &'static Client,
        module: &Module,
        options: &Options,
        log: &mut Log,
    ) -> Result<Self> {
        let plan = Plan::build::<Error>(module, options, log)?;
        let mut compile = |call: &exla_host::ExternalCall| {
            let Callee::Handler(handler) = &call.callee else { return Ok(None) };
            let module = Module::of_node(Node::CustomCall(handler.clone()), &call.operands)?;
            let source = Source::of_graph(module, Options::default(), Vec::new())?;
            XlaProgram::compile(client, source.into(), None, log).map(Some)
        };
        let handlers = plan.calls.iter().map(&mut compile);
        Ok(Self { handlers: handlers.collect::<Result<_>>()?, plan })
    }

    /// Touching fresh pages can take a millisecond for each MiB. So a plan that may need many gets
    /// only a quarter of the work that a single op may take.
    pub fn is_short(&self, arguments: &[Tensor]) -> bool {
        let reuses_memory = || {
            let first = self.plan.results.first().map_or(0, |ty| ty.byte_size());
            let reused = if first > SHORT_COPY / 2 && Block::is_cached(first) { first } else { 0 };
            self.plan.bytes_made <= SHORT_COPY + reused
        };
        let is_little = |work| work <= SHORT_WORK / 4 || (work <= SHORT_WORK && reuses_memory());
        self.plan.work.is_some_and(is_little)
            && arguments.len() <= 4096
            && arguments.iter().all(|tensor| tensor.memory.bytes().is_some())
    }

    pub fn run(
        &self,
        place: Place,
        arguments: &mut Vec<Tensor>,
        (aliases, aliasing): (&[(usize, usize)], Aliasing),
        run: Option<&Arc<Run>>,
    ) -> Result<Vec<Tensor>> {
        for tensor in arguments.iter_mut().filter(|tensor| tensor.memory.bytes().is_none()) {
            *tensor = tensor.copy_to(place)?;
        }
        let mut lent: SmallVec<[_; 8]> = arguments
            .iter()
            .map(|tensor| Argument::read_only(tensor.memory.bytes().expect("it is on the host")))
            .collect();
        for &(parameter, _) in aliases {
            let Tensor { memory, ty, .. } = &arguments[parameter];
            if aliasing == Aliasing::Fill || (memory.is_private() && Arc::strong_count(memory) == 1)
            {
                // SAFETY: it is a writable slot that no other argument overlaps, or memory that
                // nothing else refers to.
                lent[parameter] = unsafe { Argument::lent(memory.host_address(), ty.byte_size()) };
            }
        }
        // Memory that runs out halfway would leave a donated argument half overwritten.
        if !aliases.is_empty() && self.plan.least_memory > SHORT_COPY {
            check_room(self.plan.least_memory)?;
        }
        let host = Surroundings { program: self, place, run };
        let outcomes = match run {
            None => self.plan.run(&lent, &host, None),
            Some(run) => with_core(|| self.run_counted(&lent, &host, run)),
        };
        let is_spoiled = outcomes.is_err() && lent.iter().any(Argument::is_overwritten);
        drop(lent);
        if is_spoiled {
            arguments.clear();
        }
        let each = outcomes?.into_iter().zip(&self.plan.results).map(|(outcome, ty)| {
            let memory = match outcome {
                Outcome::Fresh(block) => Memory::heap(block, place),
                Outcome::InArgument(position) => arguments[position].memory.clone(),
            };
            Tensor::committed(ty.clone(), place, memory)
        });
        Ok(each.collect())
    }

    fn run_counted(
        &self,
        arguments: &[Argument<'_>],
        host: &Surroundings<'_>,
        run: &Run,
    ) -> Result<Vec<Outcome>> {
        run.check()?;
        run.note_start();
        let temporaries = Temporaries::new(host.place, run);
        let mut profile = run.account.lock().profile.take().map(|_| Profile::default());
        let outcomes = with_meter(Some(&|change| temporaries.change(change)), || {
            self.plan.run(arguments, host, profile.as_mut())
        });
        run.account.lock().profile = profile;
        outcomes
    }
}

impl Surroundings<'_> {
    fn call_out(&self, index: usize, inputs: &[&[u8]], outputs: &mut [&mut [u8]]) -> Result<()> {
        let call = &self.program.plan.calls[index];
        if let Callee::Effect(effect) = call.callee {
            let Some(run) = self.run else {
                refuse!("the program calls back, and has nobody to call")
            };
            return effect_in_plan(run, effect, call, inputs, outputs);
        }
        let handler = self.program.handlers[index].as_ref().expect("it was compiled with the plan");
        let copies = call
            .operands
            .iter()
            .zip(inputs)
            .map(|(ty, bytes)| Tensor::from_bytes(ty.clone(), bytes, self.place));
        let copies = &mut copies.collect::<Result<_>>()?;
        let results = without_core(|| handler.run(self.place, copies, Aliasing::Donate, None))?;
        results
            .iter()
            .zip(outputs)
            .try_for_each(|(result, out)| result.all_bytes().map(|bytes| copy_bytes(&bytes, out)))
    }
}

impl Host for Surroundings<'_> {
    type Error = Error;

    /// What a call allocates becomes tensors, which are counted as such.
    fn call(&self, index: usize, inputs: &[&[u8]], outputs: &mut [&mut [u8]]) -> Result<()> {
        with_meter(None, || self.call_out(index, inputs, outputs))
    }

    #[inline]
    fn proceed(&self) -> Result<()> {
        let Some(run) = self.run else { return Ok(()) };
        share_core();
        run.check()
    }
}

//! From a graph to a plan.

use std::collections::{HashMap, HashSet};

use exla_graph::rewrite::Log;
use exla_graph::scopes::MAIN;
use exla_graph::{IndexChecks, Module, Options, Target};

use super::builder::Builder;
use super::steps::{Action, Plan};
use super::{attention, control, epilogues, fold_loops, lifetimes, placement, rewrites};

impl Plan {
    /// [`Interface::of`](exla_graph::Interface::of) must have accepted the program and its options.
    pub fn build<E>(module: &Module, options: &Options, log: &mut Log) -> Result<Self, E>
    where
        E: From<exla_graph::Error> + From<exla_kernels::Error>,
    {
        let module = rewrites::apply(&Target::Host.optimize(module, log)?, log)?;
        let module = fold_loops::apply(module, log)?;
        let (Module { graph, main: region }, aliases) = (&module, &options.aliases[..]);
        let checks = if options.check_indices {
            IndexChecks::find(&module)?
        } else {
            IndexChecks::default()
        };
        let scopes = placement::assign(&module, &checks, log)?;
        let mut builder = Builder::new(graph, &checks, module.use_counts(), log);
        let parameters: Vec<_> =
            region.parameters.iter().map(|&id| builder.fresh(graph.ty(id))).collect();
        let mut main = control::plan_block(
            &mut builder,
            &scopes,
            (MAIN, region),
            &parameters,
            control::as_it_is,
        )?;

        log.absorb(std::mem::take(&mut builder.log));
        (0..builder.epilogues).for_each(|_| log.record(epilogues::NAME));
        attention::join(&mut main, &builder.origins, log);

        let (owned, lent) = (
            main.parameters.clone(),
            aliases.iter().map(|alias| parameters[alias.0].local).collect(),
        );
        lifetimes::assign(&mut main, &owned, &lent);
        let wanted: HashMap<_, _> =
            aliases.iter().map(|&(parameter, result)| (main.results[result], parameter)).collect();
        for step in &mut main.steps {
            if let Action::Kernel(kernel) = &mut step.action {
                let each = step.outputs.iter().enumerate();
                kernel.destinations = each
                    .filter_map(|(output, local)| Some((output, *wanted.get(local)?)))
                    .collect();
            }
        }

        let mut read = HashSet::new();
        lifetimes::collect_reads(&main, &mut read);
        let results = graph.types_of(&region.results)?;
        // A result is copied unless a step has made it for that place alone.
        let mut made: HashSet<_> =
            main.steps.iter().flat_map(|step| step.outputs.clone()).collect();
        let copied = (results.iter().zip(&main.results))
            .filter(|(_, local)| !made.remove(local) || !aliases.is_empty())
            .fold(0u64, |sum, (ty, _)| sum.saturating_add(ty.byte_size() as u64 / 4));
        Ok(Self {
            least_memory: lifetimes::least_memory(&main),
            main,
            local_count: builder.locals.len(),
            constants: builder
                .constants
                .into_iter()
                .filter(|(local, _)| read.contains(local))
                .collect(),
            aliases: aliases.into(),
            calls: builder.calls,
            results,
            bytes_made: builder.bytes_made.saturating_add(4 * copied as usize),
            work: builder.work.map(|work| work.saturating_add(copied)),
        })
    }
}

//! Which programs a GPU can be given whole, so that their calls return before they have run.
//!
//! A queued wait that fails cannot stop the program. Later effects are skipped, but the ops between
//! them run on, with data that means nothing.

use crate::passes::counting::counter;
use crate::{Change, Effect, Module, Node, Result, scopes};

/// How many rounds with effects a failed program may have to run through.
const MOST_ROUNDS: usize = 1 << 16;

/// Whether it has a loop that might never end on meaningless data.
pub fn has_open_loop(module: &Module) -> bool {
    let is_open = |entry| counter(&module.graph, entry).is_none();
    module.live().any(|entry| matches!(entry.node, Node::While(_)) && is_open(entry))
}

/// Whether a signal follows its last use of a slot. If none does, whoever else uses the slot must be
/// relying on the call's return.
pub fn signals_last(module: &Module) -> bool {
    let is_signal = module.live().filter_map(|entry| match entry.node {
        Node::Effect(Effect::Signal { change, .. }, _) if change != Change::None => Some(true),
        Node::Effect(Effect::Store { .. } | Effect::Load { .. }, _) => Some(false),
        _ => None,
    });
    is_signal.last().unwrap_or(true)
}

/// Whether it has effects, and all of them can be queued on the stream.
pub fn queues_effects(module: &Module) -> Result<bool> {
    let fits = module.live().filter_map(|entry| match entry.node {
        Node::Effect(Effect::Signal { .. }, _) => Some(true),
        Node::Effect(Effect::Store { on_gpu } | Effect::Load { on_gpu }, _) => Some(on_gpu),
        Node::Effect(..) => Some(false),
        _ => None,
    });
    if fits.min() != Some(true) || has_open_loop(module) {
        return Ok(false);
    }
    let (graph, scopes) = (&module.graph, scopes::assign(module)?);
    let rounds = scopes.all.iter().flat_map(|scope| &scope.entries).filter_map(|&index| {
        let rounds = counter(graph, &graph.entries()[index])?.rounds.max(1);
        scopes.all[scopes.first_child[index]..][..2].iter().any(|x| x.ordered).then_some(rounds)
    });
    Ok(rounds.fold(1, usize::saturating_mul) <= MOST_ROUNDS)
}

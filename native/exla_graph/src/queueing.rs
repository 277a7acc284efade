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

/// Whether it has effects, and all of them can be queued on the stream.
pub fn queues_effects(module: &Module) -> Result<bool> {
    // Whoever does not signal after using a slot relies on the call's return instead.
    let (mut any, mut is_unannounced) = (false, false);
    for entry in module.live() {
        match entry.node {
            Node::Effect(Effect::Signal { change, .. }, _) => {
                any = true;
                is_unannounced &= change == Change::None;
            }
            Node::Effect(Effect::Store { on_gpu: true } | Effect::Load { on_gpu: true }, _) => {
                is_unannounced = true
            }
            Node::Effect(..) => return Ok(false),
            _ => {}
        }
    }
    if !any || is_unannounced || has_open_loop(module) {
        return Ok(false);
    }
    let (graph, scopes) = (&module.graph, scopes::assign(module)?);
    let rounds = scopes.all.iter().flat_map(|scope| &scope.entries).filter_map(|&index| {
        let rounds = counter(graph, &graph.entries()[index])?.rounds.max(1);
        scopes.all[scopes.first_child[index]..][..2].iter().any(|x| x.ordered).then_some(rounds)
    });
    Ok(rounds.fold(1, usize::saturating_mul) <= MOST_ROUNDS)
}

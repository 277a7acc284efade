//! Finds the step at which each local is last needed, and so which steps may work in place.

use std::collections::{HashMap, HashSet};

use super::steps::{Action, Block, Local, Locals, Step};

/// Below this size, a fresh block from the cache is as good as working in place.
const IN_PLACE_FROM: usize = 32 << 10;

/// Adds the locals that a block reads, at any depth.
pub fn collect_reads(block: &Block, reads: &mut HashSet<Local>) {
    reads.extend(&block.results);
    for step in &block.steps {
        reads.extend(&step.inputs);
        step.action.blocks().iter().for_each(|inner| collect_reads(inner, reads));
    }
}

/// A block empties the locals that its steps fill, and those in `owned`. Any other outlives it.
/// Parameters in `lent` are worth overwriting at any size, since a result should end up in them.
pub fn assign(block: &mut Block, owned: &[Local], lent: &HashSet<Local>) {
    let filled = block.steps.iter().flat_map(|step| &step.outputs);
    let mut unneeded: HashSet<Local> = owned.iter().chain(filled).copied().collect();
    block.ending = block.results.iter().copied().filter(|local| unneeded.remove(local)).collect();

    for Step { action, inputs, outputs, dying } in block.steps.iter_mut().rev() {
        let mut inside = HashSet::new();
        action.blocks().iter().for_each(|inner| collect_reads(inner, &mut inside));
        *dying = outputs
            .iter()
            .chain(&*inputs)
            .chain(&inside)
            .copied()
            .filter(|local| unneeded.remove(local))
            .collect();
        dying.sort_unstable();
        let is_last_use = |local: &Local| dying.binary_search(local).is_ok();

        match action {
            Action::Kernel(step) => {
                let pays = |local| {
                    step.kernel.copies_otherwise()
                        || step.sizes[0] >= IN_PLACE_FROM
                        || lent.contains(local)
                };
                let is_single = |local| inputs.iter().filter(|&other| other == local).count() == 1;
                let each = inputs.iter().enumerate();
                let free = each.filter(|&(i, local)| {
                    step.kernel.may_overwrite(i)
                        && is_last_use(local)
                        && is_single(local)
                        && pays(local)
                });
                let mut free: Vec<_> = free.collect();
                free.sort_by_key(|(_, local)| !lent.contains(local));
                step.overwrites = free.into_iter().map(|(i, _)| i).collect();
            }
            // Only one branch runs, so each may use up whatever dies here.
            Action::Branch(_) | Action::Switch(_) => {
                let spent: Locals =
                    dying.iter().copied().filter(|local| !outputs.contains(local)).collect();
                action.blocks_mut().iter_mut().for_each(|inner| assign(inner, &spent, lent));
            }
            Action::Loop { blocks, handed_over } => {
                *handed_over = inputs
                    .iter()
                    .copied()
                    .filter(|local| is_last_use(local) && !inside.contains(local))
                    .collect();
                assign(&mut blocks[0], &[], lent);
                assign(&mut blocks[1], outputs, lent);
            }
            Action::Compiled { handed_over, .. } => {
                let (state, captures) = inputs.split_at(outputs.len());
                let spent =
                    state.iter().filter(|local| is_last_use(local) && !captures.contains(local));
                *handed_over = spent.copied().collect();
            }
            Action::Fold(fold) => {
                let parameters = fold.body.parameters.clone();
                assign(&mut fold.body, &parameters, lent);
            }
            Action::Shift(_) | Action::Zeros(_) | Action::Call(_) => {}
        }
    }
    block.unused = owned.iter().copied().filter(|local| unneeded.contains(local)).collect();
}

/// The most bytes that a block's own kernels hold at once, if each works in place where it may.
pub fn least_memory(block: &Block) -> usize {
    let (mut held, mut total, mut peak) = (HashMap::new(), 0usize, 0);
    for Step { action, outputs, dying, .. } in &block.steps {
        if let Action::Kernel(step) = action {
            for (output, (&local, &size)) in outputs.iter().zip(&step.sizes).enumerate() {
                let may_reuse = (output == 0 && !step.overwrites.is_empty())
                    || step.destinations.iter().any(|destination| destination.0 == output);
                if !may_reuse {
                    held.insert(local, size);
                    total = total.saturating_add(size);
                }
            }
        }
        peak = peak.max(total);
        total =
            dying.iter().filter_map(|local| held.remove(local)).fold(total, usize::saturating_sub);
    }
    peak
}

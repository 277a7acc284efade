//! The custom calls that compiled programs make. StableHLO text may name them too, so each checks
//! what it is given.

mod access;
mod linalg;
mod ordered;

use exla_graph::LINALG_TARGET;
use exla_pjrt::Plugin;

use self::linalg::Decompose;
use self::ordered::Ordered;
use crate::error::Result;

const ORDERED_TARGET: &str = "exla_ordered";

pub fn register(plugin: &Plugin) -> Result<()> {
    let outcome = match plugin.is_for_gpus() {
        true => plugin.register::<Ordered<true>>(ORDERED_TARGET),
        false => (plugin.register::<Ordered<false>>(ORDERED_TARGET))
            .and_then(|()| plugin.register::<Decompose>(LINALG_TARGET)),
    };
    match outcome {
        // Such a plugin still runs every program that makes no custom call.
        Err(exla_pjrt::Error::Unsupported(_)) => Ok(()),
        outcome => Ok(outcome?),
    }
}

//! The custom calls that compiled programs make. StableHLO text may name them too, so each checks
//! what it is given.

mod access;
mod collective;
mod effects;
mod kernel;
mod ordered;
mod relay;
mod signal;

use exla_graph::{EFFECT_TARGET, KERNEL_TARGET};
use exla_pjrt::Plugin;

use self::kernel::Kernel;
use self::ordered::Ordered;
pub(super) use self::ordered::effect_in_plan;
use crate::error::Result;

pub fn register(plugin: &Plugin) -> Result<()> {
    if plugin.is_for_gpus() {
        plugin.register::<Ordered<true>>(EFFECT_TARGET)?;
    } else if plugin.takes_handlers() {
        plugin.register::<Ordered<false>>(EFFECT_TARGET)?;
        plugin.register::<Kernel>(KERNEL_TARGET)?;
    }
    Ok(())
}

//! The NIF behind EXLA. `nifs` holds the entry points and `terms` their arguments. The other
//! modules put the sibling crates together into tensors, programs and pointers.

mod buffer;
mod callback;
mod client;
mod disk_cache;
mod dump;
mod eager;
mod error;
mod exit;
mod export;
mod gpu;
mod handlers;
mod import;
mod lanes;
mod memory;
mod nifs;
mod process;
mod program;
mod publication;
mod resource;
mod run;
mod schedule;
mod share;
mod state;
mod tensor;
mod terms;

use rustler::{Env, Term};

fn load(env: Env<'_>, _: Term<'_>) -> bool {
    process::prepare();
    exit::wait_for_loads_at_halt(env);
    resource::open_type(env)
}

rustler::init!("Elixir.EXLA.NIF", load = load);

//! Compiles a program with the plugin named on the command line. See `exla_pjrt::probe`.

use std::io;

fn main() -> io::Result<()> {
    let usage = || io::Error::other("usage: exla_probe PLUGIN < PROGRAM");
    let plugin = std::env::args_os().nth(1).ok_or_else(usage)?;
    let thread = std::thread::Builder::new().stack_size(64 << 20);
    let outcome = thread.spawn(move || exla_pjrt::probe::serve(plugin.as_ref()))?.join();
    outcome.unwrap_or_else(|_| Err(io::Error::other("the probe panicked")))
}

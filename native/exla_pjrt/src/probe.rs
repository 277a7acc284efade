//! Trying a plugin in a process of its own.
//!
//! A damaged library, or a mistake in `XLA_FLAGS`, makes XLA end the process that loaded it.

use std::path::Path;
use std::process::{Command, Stdio};

use crate::{Client, CompileOptions, Error, Plugin, Result, Value};

/// What the probe prints last if it survives. Its exit status is of no use to a parent that
/// ignores `SIGCHLD`, as the BEAM does.
pub const SURVIVED: &str = "exla_probe survived";

const PROGRAM: &str = "func.func @main(%x: tensor<f32>) -> tensor<f32> {
  %y = stablehlo.add %x, %x : tensor<f32>
  return %y : tensor<f32>
}";

/// Runs the `exla_probe` executable on `plugin`, and fails if that kills it.
/// Errors that the plugin reports in an orderly way are left for the real load to meet.
pub fn check(probe: &Path, plugin: &Path) -> Result<()> {
    let path = Plugin::check_file(plugin)?;
    let unusable = |cause| Error::PluginUnusable { path: plugin.into(), cause };
    let cannot_run = |error| unusable(format!("cannot run {}: {error}", probe.display()));
    let mut command = Command::new(probe);
    let (mut output, writer) = std::io::pipe().map_err(cannot_run)?;
    command.arg(path).stdin(Stdio::null());
    command.stdout(writer.try_clone().map_err(cannot_run)?).stderr(writer);
    let mut child = command.spawn().map_err(cannot_run)?;
    drop(command);

    let mut bytes = Vec::new();
    let _ = std::io::Read::read_to_end(&mut output, &mut bytes);
    let _ = child.wait();
    let printed = String::from_utf8_lossy(&bytes);
    if printed.contains(SURVIVED) {
        return Ok(());
    }
    let flags = std::env::var("XLA_FLAGS").map(|flags| format!(" with XLA_FLAGS={flags:?}"));
    let first_lines: Vec<_> = printed.lines().take(4).collect();
    Err(unusable(format!(
        "it crashed in a trial run{}. {}",
        flags.unwrap_or_default(),
        first_lines.join(" ")
    )))
}

/// What the probe does: load the plugin, then compile and run a small program.
pub fn exercise(plugin: &Path) -> Result<()> {
    let plugin = Plugin::load(plugin)?;
    // The trial must not take most of a GPU's memory. The CPU plugin ignores the option.
    let client = Client::new(plugin, &[("preallocate".into(), Value::Bool(false))])?;
    let device = client.device(0)?;
    let executable = client.compile(PROGRAM, &CompileOptions::default())?;
    executable.run(&device, &[&device.buffer_from_slice(&[1.0f32], &[])?]).map(drop)
}

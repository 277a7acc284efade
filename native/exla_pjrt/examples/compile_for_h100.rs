//! Has the real CUDA plugin compile StableHLO for an H100, which takes no GPU and no driver.
//! `make test-cuda-compile` and `make gpu-report` run it, and read what XLA made of the program
//! from the folder that the option `xla_dump_to` names.

use std::error::Error;
use std::fs::File;
use std::io::{BufRead, BufReader};

use exla_pjrt::handler::{Handler, Invocation};
use exla_pjrt::{CompileOptions, Plugin, Topology, Value};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const USAGE: &str = "usage: compile_for_h100 PLUGIN PROGRAM PARTITIONS [OPTION=TYPE:VALUE...]";

/// XLA refuses a custom call that has no handler.
struct NeverRun;

impl Handler for NeverRun {
    fn call(_: Invocation<'_>) -> std::result::Result<(), String> {
        Err("there is no GPU to run on".into())
    }
}

/// The plugin's file holds the descriptions of several GPUs, each as a C string.
fn description_of_h100(plugin: &str) -> Result<String> {
    for string in BufReader::with_capacity(1 << 20, File::open(plugin)?).split(0) {
        let string = string?;
        if string.len() > 500
            && let Ok(text) = std::str::from_utf8(&string)
            && let Some(name) = text.find("device_description_str: \"NVIDIA H100 80GB HBM3\"")
            && let Some(start) = text[..name].rfind("gpu_device_info {")
        {
            return Ok(text[start..].into());
        }
    }
    Err(format!("{plugin} does not describe an H100").into())
}

/// One of XLA's options for this compilation, such as `xla_gpu_autotune_level=int:0`.
fn xla_option(argument: &str) -> Result<(String, Value)> {
    let (name, typed) = argument.split_once('=').ok_or(USAGE)?;
    let value = match typed.split_once(':').ok_or(USAGE)? {
        ("bool", text) => Value::Bool(text.parse()?),
        ("int", text) => Value::Int(text.parse()?),
        ("float", text) => Value::Float(text.parse()?),
        ("string", text) => Value::String(text.into()),
        _ => return Err("the type must be bool, int, float or string".into()),
    };
    Ok((name.into(), value))
}

fn compile() -> Result<()> {
    let arguments: Vec<_> = std::env::args().collect();
    let [_, path, program, partitions, overrides @ ..] = &arguments[..] else {
        return Err(USAGE.into());
    };
    let mut options = CompileOptions { partitions: partitions.parse()?, ..Default::default() };
    for argument in overrides {
        options.flags.push(xla_option(argument).map_err(|error| format!("{argument}: {error}"))?);
    }
    let plugin = Plugin::load(path)?;
    plugin.register::<NeverRun>("exla_ordered")?;
    let devices = [
        ("target_config".into(), Value::String(description_of_h100(path)?)),
        ("topology".into(), Value::String(format!("1x1x{partitions}"))),
    ];
    let topology = Topology::new(plugin, "cuda", &devices)?;
    Ok(topology.check(&std::fs::read_to_string(program)?, &options)?)
}

fn main() -> Result<()> {
    let thread = std::thread::Builder::new().stack_size(64 << 20).spawn(compile)?;
    thread.join().unwrap_or_else(|_| Err("compiling panicked".into()))
}

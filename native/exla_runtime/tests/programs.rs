//! The runtime with no BEAM: clients, both engines, callbacks, dumps, sharing and queues.

use std::io::Write;
use std::sync::{Arc, mpsc};

use exla_graph::ElementType::F32;
use exla_graph::{Binary, Effect, Module, Node, Op, Options, TensorType};
use exla_pjrt::Value;
use exla_runtime::buffer::Buffer;
use exla_runtime::buffer::share;
use exla_runtime::device::{Client, Config, Destination, Place, PluginSpec};
use exla_runtime::memory::Tensor;
use exla_runtime::program::callback::{Caller, Run};
use exla_runtime::program::{Aliasing, Engine, Program, Source, dump, eager, handlers};
use exla_runtime::queues::{COMPUTE, REAP, reap};
use exla_runtime::sharing::{import, opening};

fn open(name: &str, plugin: &str) -> Place {
    // Cargo has built the probe beside the folder of the tests.
    let probe = std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join("exla_probe");
    let config = Config {
        name: name.into(),
        label: Box::new(()),
        target: exla_graph::Target::Host,
        plugin: PluginSpec { path: plugin.into(), probe, register: handlers::register },
        options: vec![("cpu_device_count".into(), Value::Int(1))],
        automatic_transfers: true,
        defer_plugin: true,
    };
    Client::open(config).unwrap().place(0).unwrap()
}

fn with_plugin() -> Place {
    open("host", &std::env::var("EXLA_CPU_PLUGIN").expect("`make test` sets EXLA_CPU_PLUGIN"))
}

fn pair() -> TensorType {
    TensorType::new(F32, [2]).unwrap()
}

fn tensor(values: [f32; 2], place: Place) -> Tensor {
    Tensor::from_bytes(pair(), bytemuck::cast_slice(&values), place).unwrap()
}

fn values(tensor: &Tensor) -> Vec<f32> {
    bytemuck::cast_slice(&tensor.all_bytes().unwrap()).to_vec()
}

fn compile(module: Module, place: Place, engine: Engine) -> exla_runtime::Result<Program> {
    Program::compile(
        place.client,
        Source::of_graph(module, Options::default(), Vec::new())?.into(),
        Some(engine),
    )
}

fn product() -> Module {
    Module::of_node(Node::Op(Op::Binary(Binary::Multiply), None), &[pair(), pair()]).unwrap()
}

fn multiply(program: &Program, place: Place) -> Vec<f32> {
    let arguments = vec![tensor([1.0, 2.0], place), tensor([3.0, 4.0], place)];
    values(&program.run(place, &mut { arguments }, Aliasing::Donate, None).unwrap()[0])
}

#[test]
fn a_program_runs_on_each_engine_and_keeps_it_through_a_dump() {
    let place = with_plugin();
    for engine in [Engine::Native, Engine::Xla] {
        let program = compile(product(), place, engine).unwrap();
        let (loaded, had_code) =
            dump::load(place.client, &dump::encode(&program).unwrap()).unwrap();
        assert!(had_code && program.choice.engine == engine && loaded.choice.engine == engine);
        assert_eq!([multiply(&program, place), multiply(&loaded, place)], [[3.0, 8.0]; 2]);
    }
}

#[test]
fn with_no_plugin_ops_and_plans_run_and_only_xla_is_refused() {
    let place = open("bare", "/no/such/plugin.so");
    let operands = [tensor([1.0, 2.0], place), tensor([3.0, 4.0], place)].into();
    let call = eager::EagerOp::new(Op::Binary(Binary::Add), operands, None, place, true).unwrap();
    assert_eq!(values(&call.run().unwrap()[0]), [4.0, 6.0]);
    assert_eq!(multiply(&compile(product(), place, Engine::Native).unwrap(), place), [3.0, 8.0]);
    assert_eq!(compile(product(), place, Engine::Xla).err().unwrap().reason(), "plugin");
}

#[test]
fn a_callback_gets_the_operands_and_its_answer_is_the_result() {
    struct Reverses;
    impl Caller for Reverses {
        fn request(&self, run: &Arc<Run>, index: usize, arguments: Vec<Tensor>) {
            let given = values(&arguments[0]);
            run.answer(Some(vec![tensor([given[1], given[0] + index as f32], run.place)]));
        }
    }
    let call = Node::Effect(Effect::Call { callback: 7 }, vec![pair()]);
    let place = with_plugin();
    for engine in [Engine::Native, Engine::Xla] {
        let program =
            compile(Module::of_node(call.clone(), &[pair()]).unwrap(), place, engine).unwrap();
        let run = Run::new(Reverses, place);
        let start = || {
            program.run(place, &mut vec![tensor([1.0, 2.0], place)], Aliasing::Donate, Some(&run))
        };
        assert_eq!(values(&start().unwrap()[0]), [2.0, 8.0]);
        run.abandon();
        assert!(start().is_err());
    }
}

#[test]
fn a_tensor_is_charged_to_its_device_until_it_is_freed() {
    let place = open("counted", "/no/such/plugin.so");
    let used = || place.client.usage[0].load(std::sync::atomic::Ordering::Relaxed);
    let buffer = Buffer::new(tensor([1.0, 2.0], place));
    assert_eq!(used(), 8);
    assert!(buffer.deallocate() && buffer.tensor().is_err());
    assert_eq!(used(), 0);
}

#[test]
fn an_export_opens_by_its_handle_until_it_is_released() {
    let place = open("shared", "/no/such/plugin.so");
    let buffer = Buffer::new(tensor([5.0, 6.0], place));
    let export = share::on_host(&buffer, 0o400).unwrap();
    let to = Destination { place, follow: false };
    // SAFETY: nothing shortens the segment.
    let open = || unsafe { import::shared(&export.handle, pair(), to) };
    let view = open().unwrap();
    export.release();
    assert_eq!(open().err().unwrap().reason(), "stale_pointer");
    assert_eq!(values(&view), [5.0, 6.0]);
}

/// Maps a safetensors file of one tensor, whose `size` bytes lie at an odd offset and start as `data`.
fn map_one(
    dtype: &str,
    count: u64,
    size: u64,
    data: &[u8],
    place: Place,
) -> exla_runtime::Result<Tensor> {
    let header =
        format!(r#"{{"x":{{"dtype":"{dtype}","shape":[{count}],"data_offsets":[0,{size}]}}}}"#);
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(&[&121u64.to_le_bytes(), format!("{header:121}").as_bytes(), data].concat())
        .unwrap();
    file.as_file().set_len(8 + 121 + size).unwrap();
    // A file that is open for writing would be copied.
    let path = file.into_temp_path();
    Ok(opening::map_checkpoint(&path, place)?.remove(0).1)
}

#[test]
fn a_pointer_that_is_imported_as_a_wider_type_is_aligned_for_that() {
    let place = open("mapped", "/no/such/plugin.so");
    let buffer =
        Buffer::new(map_one("U8", 8, 8, bytemuck::cast_slice(&[1f32, 2.0]), place).unwrap());
    let address = buffer.tensor().unwrap().memory.host_address().addr();
    assert_eq!(address % 2, 1);
    let export = share::local(&buffer).unwrap();
    let import = |ty| {
        import::issued(&export.handle, address, ty, Destination { place, follow: false }).unwrap()
    };
    assert_eq!(import(buffer.ty.clone()).memory.host_address().addr(), address);

    let operands = [import(pair()), tensor([3.0, 4.0], place)].into();
    let call = eager::EagerOp::new(Op::Binary(Binary::Add), operands, None, place, true).unwrap();
    assert_eq!(values(&call.run().unwrap()[0]), [4.0, 6.0]);
}

#[test]
fn a_checkpoints_narrow_tensor_is_widened_within_the_memory_limit() {
    let place = open("mapped", "/no/such/plugin.so");
    let widened = map_one("F4", 4, 2, &[0x21, 0xF7], place).unwrap();
    let expected = [0.5f32, 1.0, 6.0, -6.0].map(|value| (value.to_bits() >> 16) as u16);
    assert_eq!(bytemuck::cast_slice::<u8, u16>(&widened.all_bytes().unwrap()), expected);

    // The limit is far above what the other tests use. The file is sparse, and is never read.
    exla_kernels::limit_memory(1 << 30);
    let refused = map_one("F4", 1 << 36, 1 << 35, &[], place);
    assert_eq!(refused.err().unwrap().reason(), "out_of_memory");
}

#[test]
fn xla_is_given_its_defaults_and_the_environment_is_left_as_it_was() {
    use exla_graph::Target;
    use exla_runtime::os::environment::with_defaults;
    let read = || std::env::var("PJRT_NPROC").ok();
    assert_eq!(with_defaults(Target::Host, read), Some(exla_kernels::thread_count().to_string()));
    let divides_exactly = || std::env::var("XLA_FLAGS").is_ok_and(|it| it.contains("divf32=2"));
    assert!(with_defaults(Target::Cuda, divides_exactly));
    assert!(!with_defaults(Target::Host, divides_exactly));
    // Another test may be loading a plugin at this moment, but not for ever.
    while read().is_some() {
        std::thread::yield_now();
    }
}

#[test]
fn a_pool_outlives_a_job_that_panics_and_the_reaper_drops_what_it_is_given() {
    let (sender, receiver) = mpsc::channel();
    for number in 0..64 {
        let sender = sender.clone();
        let job = move || {
            if number % 2 == 0 {
                sender.send(number).unwrap()
            } else {
                std::panic::resume_unwind(Box::new(()))
            }
        };
        COMPUTE.spawn(job).unwrap();
    }
    drop(sender);
    assert_eq!(receiver.iter().count(), 32);

    let held = Arc::new(());
    reap(held.clone());
    REAP.drain().unwrap();
    assert_eq!(Arc::strong_count(&held), 1);
}

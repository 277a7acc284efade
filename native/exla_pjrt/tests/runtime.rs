use std::sync::Arc;

use exla_pjrt::handler::{Handler, Invocation};
use exla_pjrt::{Client, CompileOptions, ElementType, Error, Plugin, TensorType, Value};

fn plugin_path() -> String {
    std::env::var("EXLA_CPU_PLUGIN").expect("`make test` sets EXLA_CPU_PLUGIN")
}

fn client() -> Client {
    let plugin = Plugin::load(plugin_path()).unwrap();
    Client::new(plugin, &[("cpu_device_count".into(), Value::Int(2))]).unwrap()
}

const DOUBLE: &str = "func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
  %y = stablehlo.add %x, %x : tensor<2xf32>
  return %y : tensor<2xf32>
}";

#[test]
fn a_buffer_names_its_client_type_and_shape() {
    let client = client();
    let buffer = client.device(1).unwrap().buffer_from_slice(&[0i16; 6], &[2, 3]).unwrap();
    assert!(buffer.client() == &client);
    assert_eq!(buffer.device().id(), 1);
    assert_eq!(*buffer.tensor_type(), TensorType::new(ElementType::S16, [2, 3]).unwrap());
}

#[test]
fn a_buffer_copies_to_its_own_device_another_device_and_another_client() {
    let (first, second) = (client(), client());
    let buffer = first.device(0).unwrap().buffer_from_slice(&[1u64, 2], &[2]).unwrap();
    for target in [first.device(0), first.device(1), second.device(0)].map(Result::unwrap) {
        let copy = buffer.copy_to(&target).unwrap();
        assert!(copy.device() == &target);
        assert_ne!(copy.address().unwrap(), buffer.address().unwrap());
        assert_eq!(copy.to_vec::<u64>().unwrap(), [1, 2]);
    }
}

#[test]
fn a_wrong_type_and_a_range_past_the_end_are_distinct_errors() {
    let buffer = client().device(0).unwrap().buffer_from_slice(&[1i32, 2, 3], &[3]).unwrap();
    assert!(matches!(
        buffer.copy_to_slice(0, &mut [0f32; 1]),
        Err(Error::ElementType { actual: ElementType::S32, requested: ElementType::F32 })
    ));
    assert!(matches!(
        buffer.copy_to_slice(2, &mut [0i32; 2]),
        Err(Error::OutOfRange { offset: 2, count: 2, available: 3 })
    ));
    assert!(matches!(
        buffer.copy_to_slice(usize::MAX, &mut [0i32; 2]),
        Err(Error::OutOfRange { .. })
    ));
}

#[test]
fn sub_byte_integers_stay_packed() {
    let ty = TensorType::new(ElementType::S2, [5]).unwrap();
    let buffer = client().device(0).unwrap().buffer_from_bytes(&[0b1100_1001, 0b10], &ty).unwrap();
    let mut bytes = [0; 2];
    buffer.copy_to_bytes(0, &mut bytes).unwrap();
    assert_eq!((bytes[0], bytes[1] & 0b11), (0b1100_1001, 0b10));
}

#[test]
fn dropping_a_view_releases_its_owner() {
    #[repr(align(64))]
    struct Aligned([f32; 2]);

    let memory = Arc::new(Aligned([1.0, 2.0]));
    let (client, ty) = (client(), TensorType::new(ElementType::F32, [2]).unwrap());
    let device = client.device(0).unwrap();
    // SAFETY: the clone keeps the aligned memory alive.
    let view = unsafe { device.view(memory.0.as_ptr().cast(), &ty, memory.clone()) }.unwrap();
    let doubled =
        client.compile(DOUBLE, &CompileOptions::default()).unwrap().run(&device, &[&view]);
    assert_eq!(doubled.unwrap()[0].to_vec::<f32>().unwrap(), [2.0, 4.0]);
    assert_eq!(Arc::strong_count(&memory), 2);
    drop(view);
    assert_eq!(Arc::strong_count(&memory), 1);
}

#[test]
fn a_serialized_executable_runs_on_another_client_and_device() {
    let bytes = client().compile(DOUBLE, &CompileOptions::default()).unwrap().serialize().unwrap();
    let device = client().device(1).unwrap();
    // SAFETY: the bytes come straight from the same plugin.
    let executable = unsafe { device.client().deserialize(&bytes) }.unwrap();
    let x = device.buffer_from_slice(&[3f32, 4.0], &[2]).unwrap();
    assert_eq!(executable.run(&device, &[&x]).unwrap()[0].to_vec::<f32>().unwrap(), [6.0, 8.0]);
}

#[test]
fn an_argument_of_another_client_is_refused() {
    let device = client().device(0).unwrap();
    let executable = device.client().compile(DOUBLE, &CompileOptions::default()).unwrap();
    let foreign = client().device(0).unwrap().buffer_from_slice(&[3f32, 4.0], &[2]).unwrap();
    assert!(matches!(executable.run(&device, &[&foreign]), Err(Error::ForeignArgument)));
}

#[test]
fn a_panic_in_a_handler_fails_the_program() {
    struct Panics;
    impl Handler for Panics {
        fn call(_: Invocation<'_>) -> Result<(), String> {
            panic!("on purpose")
        }
    }

    let client = client();
    client.plugin().register::<Panics>("panics").unwrap();
    let program = "func.func @main() -> tensor<f32> {
      %y = stablehlo.custom_call @panics() {api_version = 4 : i32, backend_config = {}} : () -> tensor<f32>
      return %y : tensor<f32>
    }";
    let executable = client.compile(program, &CompileOptions::default()).unwrap();
    let error = executable.run(&client.device(0).unwrap(), &[]).err().unwrap();
    assert!(error.to_string().contains("a native handler panicked"), "{error}");
}

#[test]
fn missing_and_truncated_plugins_are_errors() {
    assert!(matches!(Plugin::load("/no/such/plugin.so"), Err(Error::PluginMissing { .. })));

    let mut head = vec![0; 1 << 16];
    std::io::Read::read_exact(&mut std::fs::File::open(plugin_path()).unwrap(), &mut head).unwrap();
    let path = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("truncated.so");
    std::fs::write(&path, head).unwrap();
    let error = Plugin::load(&path).err().unwrap();
    assert!(error.to_string().contains("truncated to 65536"), "{error}");
}

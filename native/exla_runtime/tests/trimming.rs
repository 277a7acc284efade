//! It measures the whole process's memory, and so has a process to itself.
#![cfg(all(target_os = "linux", target_env = "gnu"))]

use exla_graph::{ElementType::F32, Module, Node, Op, Options, Target, TensorType, Unary};
use exla_runtime::device::{Client, Config, PluginSpec};
use exla_runtime::os::process::keep_freed_memory;
use exla_runtime::program::{Engine, Program, Source, handlers};

fn resident_mebibytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with("RssAnon")).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() >> 10
}

fn sines(count: usize) -> Module {
    let sine = Node::Op(Op::Unary(Unary::Sin), None);
    let mut module = Module::of_node(sine.clone(), &[TensorType::scalar(F32)]).unwrap();
    for _ in 1..count {
        let operands = module.main.results.clone();
        module.main.results = module.graph.push(sine.clone(), operands).unwrap().collect();
    }
    module
}

#[test]
fn only_a_large_build_gives_freed_memory_back() {
    keep_freed_memory();
    let client = Client::open(Config {
        name: "host".into(),
        label: Box::new(()),
        target: Target::Host,
        plugin: PluginSpec {
            path: "none".into(),
            probe: "none".into(),
            register: handlers::register,
        },
        options: vec![("cpu_device_count".into(), exla_pjrt::Value::Int(1))],
        automatic_transfers: true,
        defer_plugin: true,
    });
    let (client, idle) = (client.unwrap(), resident_mebibytes());
    let is_given_back = |nodes| {
        drop(std::hint::black_box(vec![vec![1u8; 1 << 16]; 512]));
        let source = Source::of_graph(sines(nodes), Options::default(), Vec::new()).unwrap();
        Program::compile_for(client, source.into(), Some(Engine::Native), &vec![None], None)
            .unwrap();
        resident_mebibytes() < idle + 16
    };
    assert_eq!([10, 2000].map(is_given_back), [false, true]);
}

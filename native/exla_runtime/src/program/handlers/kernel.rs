//! Host kernels, called from XLA's code.

use exla_graph::{KernelCall, Linalg, Op};
use exla_kernels::{Input, Output};
use exla_pjrt::handler::{Handler, Invocation};

use super::access::{host_slice, host_slice_mut};
use crate::error::{Result, refuse};

pub struct Kernel;

impl Handler for Kernel {
    fn call(call: Invocation<'_>) -> Result<(), String> {
        run(&call).map_err(|error| error.to_string())
    }
}

fn run(call: &Invocation<'_>) -> Result<()> {
    let typed = call.string_attribute(KernelCall::ATTRIBUTE).and_then(KernelCall::from_bytes);
    let name = call.string_attribute(KernelCall::LINALG_ATTRIBUTE).map(String::from_utf8_lossy);
    let (op, element) = match (typed, name.as_deref().and_then(Linalg::from_name)) {
        (Some(KernelCall { op, element }), _) => (op, Some(element)),
        (None, Some(op)) => (Op::Linalg(op), None),
        (None, None) => refuse!("there is no kernel {:?}", name.unwrap_or_default()),
    };
    let types: Vec<_> = call.arguments.iter().map(|operand| &operand.ty).collect();
    let results = exla_graph::infer(&op, &types, element)?;
    if !results.iter().eq(call.results.iter().map(|result| &result.ty)) {
        refuse!("the operands and results do not suit {}", op.name());
    }
    // SAFETY: XLA keeps the operands until the handler returns, and results overlap nothing.
    let (inputs, mut outputs): (Vec<_>, Vec<_>) = unsafe {
        let inputs = call
            .arguments
            .iter()
            .map(|operand| Input { ty: &operand.ty, bytes: host_slice(operand) });
        let outputs = call
            .results
            .iter()
            .map(|result| Output { ty: &result.ty, bytes: host_slice_mut(result) });
        (inputs.collect(), outputs.collect())
    };
    let kernel = || exla_kernels::run(&op, &inputs, &mut outputs);
    match exla_kernels::with_helpers(&|task| call.offer(task), kernel) {
        // Compiled code does not raise for this. The solution is not finite.
        Err(exla_kernels::Error::Singular) => Ok(()),
        outcome => Ok(outcome?),
    }
}

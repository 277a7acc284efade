//! Host kernels, called from compiled code.

use exla_graph::{ElementType::F32, SOFTMAX, parse_host_op};
use exla_kernels::{Input, Output};
use exla_pjrt::handler::{Call, Handler};

use super::access::{Access, host_slice, host_slice_mut};
use crate::error::{Result, refuse};

pub struct Kernel;

impl Handler for Kernel {
    fn call(call: Call<'_>) -> Result<(), String> {
        run(&call).map_err(|error| error.to_string())
    }
}

fn run(call: &Call<'_>) -> Result<()> {
    let name = Access::on_host(call).text("op")?;
    let types: Vec<_> = call.arguments.iter().map(|operand| &operand.ty).collect();
    let (op, results) = match (parse_host_op(name), &types[..]) {
        (Some(op), _) => {
            let results = exla_graph::infer(&op, &types, None)?;
            let supported = exla_kernels::supports(&op, &types, &results);
            (Some(op), supported.then_some(results))
        }
        (None, &[x]) if name == SOFTMAX => {
            let supported = x.element() == F32 && x.rank() > 0 && x.count() > 0;
            (None, supported.then(|| [x.clone()].into()))
        }
        _ => refuse!("there is no kernel {name:?} of {} operands", types.len()),
    };
    if !results.is_some_and(|all| all.iter().eq(call.results.iter().map(|result| &result.ty))) {
        refuse!("the operands and results do not suit {name}");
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
    let kernel = || match &op {
        Some(op) => exla_kernels::run(op, &inputs, &mut outputs),
        None => {
            exla_kernels::softmax(inputs[0], &mut outputs[0]);
            Ok(())
        }
    };
    match exla_kernels::with_helpers(&|task| call.offer(task), kernel) {
        // Compiled code raises for no value. The solution is not finite.
        Err(exla_kernels::Error::Singular) => Ok(()),
        outcome => Ok(outcome?),
    }
}

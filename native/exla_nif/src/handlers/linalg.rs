use exla_graph::{Linalg, Op};
use exla_kernels::{Input, Output};
use exla_pjrt::handler::{Call, Handler};

use super::access::{Access, host_slice, host_slice_mut};
use crate::error::{Result, refuse};

/// Dense linear algebra, on the host.
pub struct Decompose;

impl Handler for Decompose {
    fn call(call: Call<'_>) -> Result<(), String> {
        let run = || -> Result<()> {
            let Some(op) = Linalg::from_name(Access::on_host(&call).text("op")?) else {
                refuse!("unknown linear algebra op")
            };
            let types: Vec<_> = call.arguments.iter().map(|operand| &operand.ty).collect();
            if !exla_graph::infer(&Op::Linalg(op), &types, None)?
                .iter()
                .eq(call.results.iter().map(|result| &result.ty))
            {
                refuse!("the results do not suit {}", op.name());
            }
            // SAFETY: XLA keeps the operands until the handler returns, and results overlap nothing.
            let (inputs, mut outputs): (Vec<_>, Vec<_>) = unsafe {
                (
                    call.arguments
                        .iter()
                        .map(|operand| Input { ty: &operand.ty, bytes: host_slice(operand) })
                        .collect(),
                    call.results
                        .iter()
                        .map(|result| Output { ty: &result.ty, bytes: host_slice_mut(result) })
                        .collect(),
                )
            };
            Ok(exla_kernels::run_linalg(op, &inputs, &mut outputs).map(drop)?)
        };
        run().map_err(|error| error.to_string())
    }
}

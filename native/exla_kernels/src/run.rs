//! One op on dense tensors.

use bytemuck::{cast_slice, cast_slice_mut};
use exla_graph::{Fused, Op};

use crate::Result;
use crate::context::threads::copy_bytes;
use crate::elementwise::convert::convert;
use crate::elementwise::single;
use crate::kernel::{Kernel, Strided};
use crate::movement::update::{PutSlice, scatter};
use crate::movement::{indexing, shape};
use crate::quantized::{QuantizedMatmul, dequantize};
use crate::reduce::{axes, extreme, scan, window};
use crate::tensor::{Input, Output};
use crate::view::View;
use crate::{fft, linalg, matmul, nn, sort};

/// Runs an op whose types have been inferred. The data must be aligned for its type.
#[inline]
pub fn run(op: &Op, inputs: &[Input<'_>], outputs: &mut [Output<'_>]) -> Result<()> {
    if op.is_elementwise() {
        single::run(op, inputs, &mut outputs[0])
    } else {
        run_other(op, inputs, outputs)
    }
}

fn run_other(op: &Op, inputs: &[Input<'_>], outputs: &mut [Output<'_>]) -> Result<()> {
    let [out, others @ ..] = outputs else { unreachable!("every op has a result") };
    let x = || inputs[0];
    match op {
        Op::Iota { axis, .. } => shape::iota(*axis, out),
        Op::Eye { .. } => shape::eye(out),
        Op::Reshape { .. } => {
            copy_bytes(x().bytes, out.bytes);
            Ok(())
        }
        Op::Broadcast { dims, axes } => {
            shape::read_view(x(), &View::dense(x().ty.dims()).broadcast(dims, axes), out)
        }
        Op::Transpose { axes } => shape::transpose(x(), axes, out),
        Op::Reverse { axes } => {
            shape::read_view(x(), &View::dense(x().ty.dims()).reversed(axes), out)
        }
        Op::Pad { padding } => shape::pad(inputs, padding, out),
        Op::Concatenate { axis } | Op::Stack { axis } => shape::concatenate(inputs, *axis, out),
        Op::Slice { lengths, strides } => indexing::slice(inputs, lengths, strides, out),
        Op::PutSlice => put_slice(inputs, out),
        Op::Gather { axes } => indexing::gather(inputs, axes, out),
        Op::Take { axis } => indexing::take(inputs, *axis, out),
        Op::TakeAlongAxis { axis } => indexing::take_along_axis(inputs, *axis, out),
        Op::Scatter { axes, add } => {
            let element =
                if *add { out.ty.element().working() } else { out.ty.element().unpacked() };
            out.via(element, |out| {
                convert(x(), out)?;
                scatter(inputs[1], inputs[2].to(element)?.input(), axes, *add, out)
            })
        }
        Op::Reduce { reducer, axes, .. } => axes::run(*reducer, x(), axes, out),
        Op::ArgReduce { extreme, axis, last_tie, .. } => {
            extreme::run(*extreme, x(), *axis, *last_tie, out)
        }
        Op::Cumulative { reducer, axis, reverse } => {
            scan::cumulative(*reducer, x(), *axis, *reverse, out)
        }
        Op::Window { reducer, window } => window::reduce(*reducer, x(), window, out),
        Op::WindowScatter { extreme, window } => window::scatter(*extreme, inputs, window, out),
        Op::Sort { axis, descending } => sort::run(x(), *axis, *descending, Some(out), None),
        Op::Argsort { axis, descending } => sort::run(x(), *axis, *descending, None, Some(out)),
        Op::TopK { .. } => sort::run(x(), out.ty.rank() - 1, true, Some(out), others.first_mut()),
        Op::Dot(dot) => matmul::of_dense(dot, [x().ty, inputs[1].ty, out.ty])
            .run(&[x().bytes, inputs[1].bytes], &mut [out.bytes]),
        Op::Conv(conv) => {
            let x = x().to(x().ty.element().unpacked())?;
            let [input, kernel] = [x.input().ty, inputs[1].ty].map(Strided::dense);
            crate::conv::prepare(conv, &input, &kernel, out.ty)
                .run(&[x.input().bytes, inputs[1].bytes], &mut [out.bytes])
        }
        Op::Fft { inverse, axis, epsilon, .. } => {
            fft::run(x(), *inverse, *axis, epsilon.get(), out)
        }
        Op::TriangularSolve { lower, left_side, transform } => {
            linalg::triangular_solve(*lower, *left_side, *transform, inputs, out)
        }
        Op::Linalg(op) => linalg::run(*op, inputs, outputs),
        Op::Fused(Fused::Softmax) => {
            nn::softmax::softmax(x(), out);
            Ok(())
        }
        Op::Fused(Fused::Dequantize(format)) => {
            dequantize(*format, x().bytes, cast_slice_mut(out.bytes));
            Ok(())
        }
        Op::Fused(Fused::QuantizedDot(op)) => QuantizedMatmul::new(*op, x().ty, inputs[1].ty).run(
            cast_slice(x().bytes),
            inputs[1].bytes,
            cast_slice_mut(out.bytes),
        ),
        _ => unreachable!("{} is elementwise", op.name()),
    }
}

fn put_slice(inputs: &[Input<'_>], out: &mut Output<'_>) -> Result<()> {
    let element = out.ty.element();
    let (x, update) = (inputs[0].to_unpacked(element)?, inputs[1].to_unpacked(element)?);
    let (types, starts): (Vec<_>, Vec<_>) =
        inputs[2..].iter().map(|start| (Strided::dense(start.ty), start.bytes)).unzip();
    out.via(element.unpacked(), |out| {
        copy_bytes(x.input().bytes, out.bytes);
        let put = PutSlice::new(out.ty.dims(), &Strided::dense(update.input().ty), &types);
        put.write(update.input().bytes, &starts, out.bytes);
        Ok(())
    })
}

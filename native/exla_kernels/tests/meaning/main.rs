//! Each family of kernels against a plain loop.

mod attention;
mod collective;
mod math;
mod matmul;
mod movement;
mod ordering;
mod quantized;
mod support;
mod winograd;

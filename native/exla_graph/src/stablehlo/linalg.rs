//! Matmuls, convolutions, Fourier transforms and linear systems.

use super::writer::{Value, Writer, array, edges, join};
use crate::ElementType::{self, BF16, F32};
use crate::{
    Attribute, Conv, Dot, KERNEL_TARGET, KernelCall, Linalg, Precision, TensorType, Transform,
};

/// Products of bf16 are added up in f32 even if their result is bf16. With an f32 result, a GPU
/// widens the operands of a convolution, and the CPU plugin fails to run some dot products.
fn product_type(factor: &Value) -> ElementType {
    if factor.element == BF16 { BF16 } else { factor.element.working() }
}

/// Three `bf16` parts hold all 24 bits of an `f32`, and the six largest of their products give its
/// accuracy.
const SIX_BF16_MATMULS: &str = "algorithm = #stablehlo.dot_algorithm<lhs_precision_type = bf16, \
    rhs_precision_type = bf16, accumulation_type = f32, lhs_component_count = 1, \
    rhs_component_count = 1, num_primitive_operations = 6, allow_imprecise_accumulation = false>";

impl Writer {
    /// Two-byte floats are multiplied exactly, and asking for more would keep XLA from its own kernels.
    fn precision_config(&self, factor: &Value) -> String {
        let precision =
            if factor.element.bits() == 16 { Precision::Default } else { self.precision };
        format!(
            "precision_config = [#stablehlo<precision {0}>, #stablehlo<precision {0}>]",
            precision.name().to_uppercase()
        )
    }

    /// Two-byte floats are multiplied as they are, which accelerators do fastest.
    fn factors(&mut self, operands: &[Value], out: &TensorType) -> [Value; 2] {
        let result = out.element();
        let native = result.is_float()
            && result.bits() == 16
            && operands.iter().all(|x| x.element == result);
        [0, 1].map(|i| self.convert(&operands[i], if native { result } else { result.working() }))
    }

    pub fn dot(&mut self, dot: &Dot, operands: &[Value], out: &TensorType) -> Value {
        let [left, right] = self.factors(operands, out);
        let splits = self.split_matmuls
            && left.element == F32
            && dot.is_compute_bound(&left.dims, &right.dims);
        let attributes = format!(
            "dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = [{}], rhs_batching_dimensions = [{}], \
             lhs_contracting_dimensions = [{}], rhs_contracting_dimensions = [{}]>, {}",
            join(&dot.left_batch),
            join(&dot.right_batch),
            join(&dot.left_contract),
            join(&dot.right_contract),
            if splits { SIX_BF16_MATMULS.into() } else { self.precision_config(&left) }
        );
        self.emit("dot_general", &[&left, &right], &attributes, product_type(&left), out.dims())
    }

    pub fn conv(&mut self, conv: &Conv, operands: &[Value], out: &TensorType) -> Value {
        let [input, kernel] = self.factors(operands, out);
        let layout = |positions: &[usize], [first, second]: [&str; 2]| {
            let mut labels = vec![String::new(); positions.len()];
            let names = [first.into(), second.into()]
                .into_iter()
                .chain((0..).map(|i: usize| i.to_string()));
            positions.iter().zip(names).for_each(|(&position, name)| labels[position] = name);
            format!("[{}]", join(&labels))
        };
        let attributes = format!(
            "dimension_numbers = #stablehlo.conv<{}x{}->{}>, window_strides = {}, padding = {}, lhs_dilation = {}, \
             rhs_dilation = {}, feature_group_count = {} : i64, batch_group_count = {} : i64, {}",
            layout(&conv.input_permutation, ["b", "f"]),
            layout(&conv.kernel_permutation, ["o", "i"]),
            layout(&conv.output_permutation, ["b", "f"]),
            array(&conv.strides),
            edges(&conv.padding),
            array(&conv.input_dilation),
            array(&conv.kernel_dilation),
            conv.feature_groups,
            conv.batch_groups,
            self.precision_config(&input)
        );
        let element = product_type(&input).component();
        let convolve = |w: &mut Self, input: &Value, kernel: &Value| {
            w.emit("convolution", &[input, kernel], &attributes, element, out.dims())
        };
        if !input.element.is_complex() {
            return convolve(self, &input, &kernel);
        }
        // GPUs have no complex convolution.
        let [[a, b], [c, d]] =
            [&input, &kernel].map(|x| ["real", "imag"].map(|part| self.component(part, x)));
        let [ac, bd, ad, bc] =
            [(&a, &c), (&b, &d), (&a, &d), (&b, &c)].map(|(x, y)| convolve(self, x, y));
        let (real, imag) = (self.map("subtract", &[&ac, &bd]), self.map("add", &[&ad, &bc]));
        self.emit("complex", &[&real, &imag], "", out.element(), out.dims())
    }

    pub fn fft(
        &mut self,
        x: &Value,
        inverse: bool,
        axis: usize,
        epsilon: f64,
        out: &TensorType,
    ) -> Value {
        let length = out.dims()[axis];
        let complex = self.convert(x, out.element());
        let (rows, zero) =
            (self.swap_with_last(&complex, axis), self.scalar_integer(0, out.element()));
        let rows = self.pad_last(&rows, &zero, 0, length as i64 - x.dims[axis] as i64);
        let kind = if inverse { "IFFT" } else { "FFT" };
        let attributes =
            format!("fft_type = #stablehlo<fft_type {kind}>, fft_length = {}", array(&[length]));
        let spectrum = self.emit("fft", &[&rows], &attributes, rows.element, &rows.dims);
        let [real, imag] = ["real", "imag"].map(|part| {
            let part = self.component(part, &spectrum);
            let (magnitude, limit, zero) =
                (self.map("abs", &[&part]), self.float(epsilon, &part), self.float(0.0, &part));
            let negligible = self.compare("LE", &magnitude, &limit);
            self.select(&negligible, &zero, &part)
        });
        let cleaned = self.emit("complex", &[&real, &imag], "", rows.element, &rows.dims);
        self.swap_with_last(&cleaned, axis)
    }

    pub fn triangular_solve(
        &mut self,
        operands: &[Value],
        lower: bool,
        left_side: bool,
        transform: Transform,
        out: &TensorType,
    ) -> Value {
        let [mut a, b] = [0, 1].map(|i| self.convert(&operands[i], out.element().working()));
        if transform == Transform::Conjugate && a.element.is_complex() {
            a = self.conjugate(&a);
        }
        let mut dims = b.dims.clone();
        if b.rank() < a.rank() {
            dims.insert(if left_side { b.rank() } else { b.rank() - 1 }, 1);
        }
        let b = self.reshape(&b, &dims);
        let attributes = format!(
            "left_side = {left_side}, lower = {lower}, unit_diagonal = false, transpose_a = #stablehlo<transpose {}>",
            if transform == Transform::Transpose { "TRANSPOSE" } else { "NO_TRANSPOSE" }
        );
        let x = self.emit("triangular_solve", &[&a, &b], &attributes, b.element, &dims);
        self.reshape(&x, out.dims())
    }

    pub fn linalg(&mut self, op: Linalg, operands: &[Value], results: &[TensorType]) -> Vec<Value> {
        let element = results[results.len() - 1].element().working();
        let operands: Vec<_> = operands.iter().map(|x| self.convert(x, element)).collect();
        let values = match op {
            Linalg::Cholesky if !self.target.has_host_kernels() => {
                vec![self.cholesky(&operands[0])]
            }
            Linalg::Eigh if !self.target.has_host_kernels() => self.eigh(&operands[0]).into(),
            Linalg::QrReduced | Linalg::QrComplete if !self.target.has_host_kernels() => {
                self.qr(&operands[0], results[0].dims()[results[0].rank() - 1]).into()
            }
            _ => {
                let values: Vec<_> =
                    results.iter().map(|ty| self.fresh(element, ty.dims())).collect();
                let attributes =
                    [(KernelCall::LINALG_ATTRIBUTE.into(), Attribute::String(op.name().into()))];
                self.custom_call(KERNEL_TARGET, &attributes, false, &operands, &values);
                values
            }
        };
        values.iter().zip(results).map(|(value, ty)| self.store(value, ty.element())).collect()
    }
}

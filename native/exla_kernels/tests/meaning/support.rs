use exla_graph::ElementType::{self, F64};
use exla_graph::{Op, TensorType, infer};
use exla_kernels::{Block, Input, Output};

pub struct Tensor {
    pub ty: TensorType,
    pub data: Block,
}

impl Tensor {
    pub fn new(element: ElementType, dims: &[usize], value: impl Fn(usize) -> f64) -> Self {
        let ty = TensorType::new(F64, dims.iter().copied()).unwrap();
        let mut data = Block::new(ty.byte_size()).unwrap();
        bytemuck::cast_slice_mut(&mut data).iter_mut().enumerate().for_each(|(i, x)| *x = value(i));
        apply_as(&Op::Convert, &[&Self { ty, data }], Some(element))
    }

    /// Whole numbers from -6 to 6, which every type holds and whose sums are exact in any order.
    pub fn small(element: ElementType, dims: &[usize], seed: usize) -> Self {
        Self::new(element, dims, |i| (((i + seed) * 7919 + i * i) % 13) as f64 - 6.0)
    }

    pub fn values(&self) -> Vec<f64> {
        bytemuck::cast_slice(&apply_as(&Op::Convert, &[self], Some(F64)).data).to_vec()
    }
}

pub fn apply_all(op: &Op, operands: &[&Tensor], element: Option<ElementType>) -> Vec<Tensor> {
    let types = infer(op, &operands.iter().map(|x| &x.ty).collect::<Vec<_>>(), element).unwrap();
    let mut results: Vec<_> = types
        .into_iter()
        .map(|ty| Tensor { data: Block::new(ty.byte_size()).unwrap(), ty })
        .collect();
    // A reused block could hide an element that is never written.
    results.iter_mut().for_each(|result| result.data.fill(0xA5));
    let inputs: Vec<_> = operands.iter().map(|x| Input { ty: &x.ty, bytes: &x.data }).collect();
    let mut outputs: Vec<_> =
        results.iter_mut().map(|x| Output { ty: &x.ty, bytes: &mut x.data }).collect();
    exla_kernels::run(op, &inputs, &mut outputs).unwrap();
    results
}

pub fn apply_as(op: &Op, operands: &[&Tensor], element: Option<ElementType>) -> Tensor {
    apply_all(op, operands, element).remove(0)
}

pub fn apply(op: &Op, operands: &[&Tensor]) -> Tensor {
    apply_as(op, operands, None)
}

/// The indices of the element with this row-major number.
pub fn indices(dims: &[usize], mut number: usize) -> Vec<usize> {
    let mut all = vec![0; dims.len()];
    for (index, dim) in all.iter_mut().zip(dims).rev() {
        (*index, number) = (number % dim, number / dim);
    }
    all
}

pub fn number(dims: &[usize], indices: &[usize]) -> usize {
    dims.iter().zip(indices).fold(0, |number, (dim, index)| number * dim + index)
}

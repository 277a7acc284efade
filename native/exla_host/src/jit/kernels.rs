//! Ops that call a kernel, with their results in the workspace unless they are small.

use cranelift_codegen::ir::Value;
use exla_graph::{Entry, Fused, Op, TensorType, ValueId};
use exla_kernels::{
    Attention, ChainBuilder, Function, Kernel, Strided, View, prepare, prepare_copy, recipe,
};

use super::Result;
use super::calls::Routine;
use super::emitter::{Emitter, Span, Tensor};
use super::survey::is_medium;

impl Emitter<'_> {
    pub fn span_of(&mut self, id: ValueId) -> Result<Span> {
        let tensor = self.tensor(id)?;
        Ok((self.address(&tensor), self.ty(id).byte_size()))
    }

    fn spans_of(&mut self, ids: &[ValueId]) -> Result<Vec<Span>> {
        ids.iter().map(|&id| self.span_of(id)).collect()
    }

    fn prepared(&self, op: &Op, entry: &Entry) -> (Box<dyn Kernel>, Vec<TensorType>) {
        let types: Vec<_> = entry.operands.iter().map(|&id| self.ty(id)).collect();
        let results: Vec<_> = entry.values.clone().map(|id| self.ty(id).clone()).collect();
        let views: Vec<_> = types.iter().map(|ty| Strided::dense(ty)).collect();
        (prepare(op, &views, &types, &results), results)
    }

    pub fn by_kernel(&mut self, op: &Op, entry: &Entry) -> Result<Vec<Tensor>> {
        let (operands, result) = (&entry.operands[..], self.ty(entry.values.start));
        let dense = || View::dense(self.ty(operands[0]).dims());
        let view = match op {
            _ if op.is_elementwise() => return self.large_elementwise(op, operands, result),
            &Op::Fused(Fused::TiledAttention { softmax, .. }) => {
                let views: Vec<_> =
                    operands.iter().map(|&id| Strided::dense(self.ty(id))).collect();
                let (kernel, inputs) =
                    (Attention::new(&views, softmax, None), self.spans_of(operands)?);
                let (view, routine) = (kernel.result(), Routine::Kernel(Box::new(kernel)));
                let heads = self.call(routine, &inputs, std::slice::from_ref(result))?.remove(0);
                let address = self.address(&heads);
                return self.read_view(address, view, result).map(|x| vec![x]);
            }
            Op::Broadcast { dims, axes } => dense().broadcast(dims, axes),
            Op::Transpose { axes } => dense().permuted(axes),
            Op::Reverse { axes } => dense().reversed(axes),
            _ => {
                let ((kernel, results), inputs) =
                    (self.prepared(op, entry), self.spans_of(operands)?);
                return self.call(Routine::Kernel(kernel), &inputs, &results);
            }
        };
        let (address, _) = self.span_of(operands[0])?;
        self.read_view(address, view, result).map(|x| vec![x])
    }

    /// Copies a view on the memory at `address`.
    pub fn read_view(&mut self, address: Value, view: View, ty: &TensorType) -> Result<Tensor> {
        let (element, end) = (ty.element(), view.span().end as usize);
        let routine = match view.is_contiguous() && view.offset == 0 {
            true => Routine::Elementwise(Function::Same),
            false => Routine::Kernel(prepare_copy(&Strided { element, view })),
        };
        Ok(self
            .call(routine, &[(address, end * element.bits() / 8)], std::slice::from_ref(ty))?
            .remove(0))
    }

    fn large_elementwise(
        &mut self,
        op: &Op,
        operands: &[ValueId],
        result: &TensorType,
    ) -> Result<Vec<Tensor>> {
        let (recipe, results) =
            (recipe(op, |i| self.ty(operands[i]).element(), result), std::slice::from_ref(result));
        let lies_ready = |(&id, element): (&ValueId, _)| {
            let ty = self.ty(id);
            ty.count() == 1 || (ty.count() == result.count() && ty.element() == element)
        };
        if recipe.result == result.element() && operands.iter().zip(recipe.operands).all(lies_ready)
        {
            let mut inputs = Vec::new();
            for (&id, element) in operands.iter().zip(recipe.operands) {
                inputs.push(match self.ty(id).count() {
                    1 => {
                        let scalar = Tensor::Small(self.converted(id, element)?);
                        (self.address(&scalar), element.bits() / 8)
                    }
                    _ => self.span_of(id)?,
                });
            }
            return self.call(Routine::Elementwise(recipe.function), &inputs, results);
        }
        let mut chain = ChainBuilder::new(result.dims());
        let sources: Vec<_> =
            operands.iter().map(|&id| chain.input(&Strided::dense(self.ty(id)))).collect();
        let made = chain.op(op, &sources, result);
        chain.output(made);
        let inputs = self.spans_of(operands)?;
        self.call(Routine::Kernel(Box::new(chain.finish())), &inputs, results)
    }

    /// Whether an update may write to the buffer of its first operand.
    pub fn may_update(&mut self, entry: &Entry) -> Result<bool> {
        let (target, result) = (entry.operands[0], self.ty(entry.values.start));
        let Tensor::Large(version) = self.tensor(target)? else { return Ok(false) };
        let is_read_too =
            |id: &ValueId| self.tensors.get(id).and_then(Tensor::buffer) == Some(version.buffer);
        Ok(version.number >= self.first_local
            && self.ty(target) == result
            && !(self.copies_medium && is_medium(result))
            && !entry.operands[1..].iter().any(is_read_too))
    }

    /// An update that is too large for registers, or that cannot be done in place.
    pub fn update_by_kernel(&mut self, op: &Op, entry: &Entry) -> Result<Vec<Tensor>> {
        let (kernel, results) = self.prepared(op, entry);
        if !self.may_update(entry)? || !kernel.may_overwrite(0) {
            return match is_medium(&results[0]) {
                true => self.by_kernel(op, entry),
                false => Err("it updates a copy of a large tensor"),
            };
        }
        let mut inputs = self.spans_of(&entry.operands)?;
        let (target, buffer) = (inputs[0], self.tensor(entry.operands[0])?.buffer());
        inputs[0].1 = 0;
        self.call_into(Routine::Kernel(kernel), &inputs, &[target]);
        Ok(vec![self.renew(buffer.expect("it is large"))])
    }
}

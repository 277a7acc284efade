//! Kernels that are prepared once, and then run on any data.

use exla_graph::{Binary, ElementType, TensorType};

use crate::Result;
use crate::view::View;

/// What a kernel knows of an operand beforehand.
#[derive(Clone, Debug)]
pub struct Strided {
    pub element: ElementType,
    pub view: View,
}

impl Strided {
    pub fn dense(ty: &TensorType) -> Self {
        Self { element: ty.element(), view: View::dense(ty.dims()) }
    }

    /// Panics unless `bytes` has every element, aligned. Kernels call it before they use addresses.
    #[inline]
    pub(crate) fn check(element: ElementType, span: &std::ops::Range<isize>, bytes: &[u8]) {
        let alignment = (element.component().bits() / 8).max(1);
        let fits = span.start >= 0 && span.end as usize * element.bits() <= bytes.len() * 8;
        assert!(fits && bytes.as_ptr().addr() & (alignment - 1) == 0, "an operand lacks its data");
    }
}

/// An `f32` op between a kernel's result and something else, which gives as many elements.
pub struct Following<'a> {
    pub op: Binary,
    pub result_is_left: bool,
    pub operand: Operand<'a>,
}

#[derive(Clone, Copy)]
pub enum Operand<'a> {
    Number(f32),
    /// It has been broadcast to the result's dimensions, and becomes the kernel's next input.
    Input(&'a Strided),
}

pub trait Kernel: Send + Sync {
    /// Each input is the memory that its view is on. Outputs are dense.
    fn run(&self, inputs: &[&[u8]], outputs: &mut [&mut [u8]]) -> Result<()>;

    /// What to call it in a listing of a plan.
    fn name(&self) -> String;

    /// Whether the first output may start out as this input, which is then passed as an empty slice.
    fn may_overwrite(&self, _input: usize) -> bool {
        false
    }

    /// Whether there are ops that it would [absorb](Self::absorb).
    fn absorbs(&self) -> bool {
        false
    }

    /// Makes an op on its result part of itself, if it can, and says whether it has.
    fn absorb(&mut self, _following: &Following<'_>) -> bool {
        false
    }

    /// Whether it starts by copying an input that it may not overwrite.
    fn copies_otherwise(&self) -> bool {
        true
    }
}

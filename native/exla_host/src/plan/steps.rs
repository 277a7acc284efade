//! What a plan is made of.

use exla_graph::{CustomCall, Effect, TensorType};
use exla_kernels::{Kernel, Strided, View};
use smallvec::SmallVec;

use crate::jit::CompiledLoop;

pub type Local = usize;
pub type Locals = SmallVec<[Local; 4]>;

pub struct Plan {
    pub(crate) main: Block,
    pub(crate) local_count: usize,
    pub(crate) constants: Vec<(Local, exla_kernels::Block)>,
    /// Pairs of a parameter and the result that may take its memory.
    pub(crate) aliases: Vec<(usize, usize)>,
    pub calls: Vec<ExternalCall>,
    pub results: Vec<TensorType>,
    /// A bound on the [work](exla_graph::work) of one run, unless it has loops or calls.
    pub work: Option<u64>,
    /// The bytes of all the values that its kernels make.
    pub bytes_made: usize,
    /// The bytes that a run surely needs at once, beside its arguments.
    pub least_memory: usize,
}

/// A step that whoever runs the plan has to carry out.
pub struct ExternalCall {
    pub callee: Callee,
    pub operands: Vec<TensorType>,
    pub results: Vec<TensorType>,
}

pub enum Callee {
    Effect(Effect),
    Handler(CustomCall),
}

/// The steps of a function. Each result is a local that holds a whole dense tensor.
#[derive(Default)]
pub struct Block {
    pub parameters: Vec<Local>,
    pub steps: Vec<Step>,
    pub results: Vec<Local>,
    /// The locals to empty before the first step, and once the results have been taken.
    pub unused: Locals,
    pub ending: Locals,
}

pub struct Step {
    pub action: Action,
    pub inputs: Locals,
    pub outputs: Locals,
    /// The locals that nothing needs after this step.
    pub dying: Locals,
}

pub enum Action {
    Kernel(KernelStep),
    /// A slice whose starts are known only at run time. It is the first input from further on.
    Shift(Vec<Shift>),
    /// So many bytes of zeros, in pages that have not been touched.
    Zeros(usize),
    /// The input is one byte, which chooses the first block unless it is zero.
    Branch(Box<[Block; 2]>),
    /// The input is an `s32`, which chooses a block. Any number out of range chooses the last.
    Switch(Vec<Block>),
    /// The condition and the body. The state is in the outputs, which are the parameters of both.
    /// The inputs in `handed_over` are emptied first, so that the body can update them in place.
    Loop {
        blocks: Box<[Block; 2]>,
        handed_over: Locals,
    },
    /// A loop as machine code. Its inputs are the initial state, and then its captures.
    Compiled {
        code: Box<CompiledLoop>,
        handed_over: Locals,
    },
    Fold(Box<Fold>),
    /// The position of a call among the plan's.
    Call(usize),
}

pub struct KernelStep {
    pub kernel: Box<dyn Kernel>,
    /// The bytes of each output.
    pub sizes: SmallVec<[usize; 2]>,
    /// The inputs whose memory the first output may take, if nothing else refers to it.
    pub overwrites: SmallVec<[usize; 2]>,
    /// For outputs that are results of the program, the parameter whose memory each may have.
    pub destinations: SmallVec<[(usize, usize); 1]>,
}

/// How one start of a slice moves it.
pub struct Shift {
    pub start: Strided,
    /// The largest start that fits.
    pub last: usize,
    /// The bytes that it moves for each. If they are negative, the view is that of the last start.
    pub stride: isize,
}

/// Inputs: the elements, and the initial value. The body takes an element and the accumulator.
pub struct Fold {
    pub body: Block,
    /// Where each run of the fold starts, and each step within one, in bytes.
    pub runs: View,
    pub steps: View,
    /// The bytes of the accumulator.
    pub size: usize,
}

impl Action {
    pub fn blocks(&self) -> &[Block] {
        match self {
            Self::Branch(blocks) | Self::Loop { blocks, .. } => &blocks[..],
            Self::Switch(blocks) => blocks,
            Self::Fold(fold) => std::slice::from_ref(&fold.body),
            _ => &[],
        }
    }

    pub fn blocks_mut(&mut self) -> &mut [Block] {
        match self {
            Self::Branch(blocks) | Self::Loop { blocks, .. } => &mut blocks[..],
            Self::Switch(blocks) => blocks,
            Self::Fold(fold) => std::slice::from_mut(&mut fold.body),
            _ => &mut [],
        }
    }
}

impl Plan {
    /// A line for each step, indented by its depth in loops and branches.
    pub fn listing(&self) -> Vec<String> {
        fn list(block: &Block, depth: usize, lines: &mut Vec<String>) {
            for Step { action, .. } in &block.steps {
                let name = match action {
                    Action::Kernel(step) if step.overwrites.is_empty() => step.kernel.name(),
                    Action::Kernel(step) => format!("{}, in place", step.kernel.name()),
                    Action::Shift(_) => "view".into(),
                    Action::Zeros(_) => "untouched zeros".into(),
                    Action::Branch(_) => "if".into(),
                    Action::Switch(_) => "switch".into(),
                    Action::Loop { .. } => "while".into(),
                    Action::Compiled { .. } => "compiled loop".into(),
                    Action::Fold(_) => "fold".into(),
                    Action::Call(_) => "call".into(),
                };
                lines.push("  ".repeat(depth) + &name);
                action.blocks().iter().for_each(|inner| list(inner, depth + 1, lines));
            }
        }
        let mut lines = Vec::new();
        list(&self.main, 0, &mut lines);
        lines
    }
}

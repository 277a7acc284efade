//! Goes through a plan's steps.

use std::time::Instant;

use exla_kernels::index_of;
use smallvec::SmallVec;

use super::profile::Profile;
use super::values::{Argument, Outcome, Value, Values};
use crate::jit::CompiledLoop;
use crate::plan::{Action, Block, Fold, KernelStep, Plan, Shift, Step};

/// What a running plan needs from whoever runs it.
pub trait Host {
    type Error: From<exla_kernels::Error>;

    /// Makes the call at this position among the plan's.
    fn call(
        &self,
        call: usize,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
    ) -> Result<(), Self::Error>;

    /// It is asked before each step, and ends the run by failing.
    fn proceed(&self) -> Result<(), Self::Error>;
}

type Results = SmallVec<[Value; 4]>;

struct Machine<'a, H> {
    plan: &'a Plan,
    host: &'a H,
    values: Values<'a>,
    profile: Option<&'a mut Profile>,
}

impl Plan {
    /// The arguments must have the sizes of the parameters, and be aligned for their types.
    pub fn run<H: Host>(
        &self,
        arguments: &[Argument<'_>],
        host: &H,
        profile: Option<&mut Profile>,
    ) -> Result<Vec<Outcome>, H::Error> {
        let _awake =
            (self.main.steps.len() > 1 || self.work.is_none()).then(exla_kernels::keep_awake);
        let values =
            Values::new(self.local_count, &self.constants, &self.main.parameters, arguments);
        let mut machine = Machine { plan: self, host, values, profile };
        let results = machine.block(&self.main)?;
        Ok(machine.values.finish(results.into_iter(), &self.aliases)?)
    }

    /// The bytes of the constants that it holds.
    pub fn constant_bytes(&self) -> usize {
        self.constants.iter().map(|(_, block)| block.len()).sum()
    }
}

impl<H: Host> Machine<'_, H> {
    fn block(&mut self, block: &Block) -> Result<Results, H::Error> {
        self.values.empty(&block.unused);
        for step in &block.steps {
            self.host.proceed()?;
            match &step.action {
                Action::Kernel(_) | Action::Compiled { .. } | Action::Fold(_) | Action::Call(_)
                    if self.profile.is_some() =>
                {
                    self.timed(step)?
                }
                Action::Kernel(kernel) => self.kernel(kernel, step)?,
                Action::Shift(shifts) => self.shift(shifts, step),
                Action::Zeros(size) => {
                    self.values.locals[step.outputs[0]] =
                        exla_kernels::Block::untouched(*size)?.into()
                }
                Action::Branch(blocks) => {
                    let chosen = usize::from(!self.is_true(&self.values.locals[step.inputs[0]]));
                    let results = self.block(&blocks[chosen])?;
                    self.fill(&step.outputs, results);
                }
                Action::Switch(blocks) => self.switch(blocks, step)?,
                Action::Loop { blocks, handed_over } => self.repeat(blocks, handed_over, step)?,
                Action::Compiled { code, handed_over } => self.compiled(code, handed_over, step)?,
                Action::Fold(fold) => self.fold(fold, step)?,
                Action::Call(call) => self.call(*call, step)?,
            }
            self.values.empty(&step.dying);
        }
        let results = self.copies(&block.results);
        self.values.empty(&block.ending);
        Ok(results)
    }

    #[cold]
    fn timed(&mut self, step: &Step) -> Result<(), H::Error> {
        let bytes = |values: &Values<'_>, locals: &[usize]| {
            locals.iter().map(|&local| values.locals[local].len() as u64).sum()
        };
        // It is taken out meanwhile, so that a fold counts as one step.
        let profile = self.profile.take().expect("the run is profiled");
        let (bytes_in, began) = (bytes(&self.values, &step.inputs), Instant::now());
        match &step.action {
            Action::Kernel(kernel) => self.kernel(kernel, step)?,
            Action::Compiled { code, handed_over } => self.compiled(code, handed_over, step)?,
            Action::Fold(fold) => self.fold(fold, step)?,
            Action::Call(call) => self.call(*call, step)?,
            _ => unreachable!("only the steps that do work of their own are timed"),
        }
        profile.record(self.plan, step, began, [bytes_in, bytes(&self.values, &step.outputs)]);
        self.profile = Some(profile);
        Ok(())
    }

    #[inline]
    fn copies(&self, locals: &[usize]) -> Results {
        locals.iter().map(|&local| self.values.locals[local].clone()).collect()
    }

    #[inline]
    fn fill(&mut self, locals: &[usize], values: Results) {
        locals.iter().zip(values).for_each(|(&local, value)| self.values.locals[local] = value);
    }

    fn is_true(&self, value: &Value) -> bool {
        // SAFETY: it is read at once.
        unsafe { value.bytes()[0] != 0 }
    }

    /// Lends a step its inputs, and its outputs, which must just have been given writable memory.
    #[inline(always)]
    fn with_memory<T>(&self, step: &Step, body: impl FnOnce(&[&[u8]], &mut [&mut [u8]]) -> T) -> T {
        let (mut inputs, mut outputs) = (SmallVec::<[_; 8]>::new(), SmallVec::<[_; 4]>::new());
        // SAFETY: the locals stay as they are meanwhile, and nothing else refers to the outputs.
        unsafe {
            step.inputs.iter().for_each(|&local| inputs.push(self.values.locals[local].bytes()));
            step.outputs
                .iter()
                .for_each(|&local| outputs.push(self.values.locals[local].bytes_mut()));
        }
        body(&inputs, &mut outputs)
    }

    #[inline(never)]
    fn kernel(&mut self, kernel: &KernelStep, step: &Step) -> exla_kernels::Result<()> {
        for (output, (&local, &size)) in step.outputs.iter().zip(&kernel.sizes).enumerate() {
            let destination =
                kernel.destinations.iter().find(|destination| destination.0 == output);
            let mut value =
                destination.and_then(|destination| self.values.take_vacant(destination.1));
            if output == 0 && value.is_none() {
                let mut candidates = kernel.overwrites.iter().map(|&input| step.inputs[input]);
                let spent = candidates.find(|&local| self.values.locals[local].is_writable(size));
                value = spent.map(|local| std::mem::take(&mut self.values.locals[local]));
            }
            self.values.locals[local] = value.map_or_else(|| self.values.allocate(size), Ok)?;
        }
        self.values.note_writes(&step.outputs);
        self.with_memory(step, |inputs, outputs| kernel.kernel.run(inputs, outputs))
    }

    fn shift(&mut self, shifts: &[Shift], step: &Step) {
        let locals = &mut self.values.locals;
        let offsets = shifts.iter().zip(&step.inputs[1..]).map(|(shift, &local)| {
            // SAFETY: it is read at once.
            let start = (index_of(&shift.start, unsafe { locals[local].bytes() }).max(0) as usize)
                .min(shift.last);
            shift.stride.unsigned_abs() * if shift.stride < 0 { shift.last - start } else { start }
        });
        locals[step.outputs[0]] = locals[step.inputs[0]].shifted(offsets.sum());
    }

    #[inline(never)]
    fn switch(&mut self, blocks: &[Block], step: &Step) -> Result<(), H::Error> {
        // SAFETY: it is read at once.
        let choice = unsafe { self.values.locals[step.inputs[0]].bytes() };
        let choice = u32::from_ne_bytes(choice.try_into().expect("it is an s32 scalar")) as usize;
        let results = self.block(&blocks[choice.min(blocks.len() - 1)])?;
        self.fill(&step.outputs, results);
        Ok(())
    }

    #[inline(never)]
    fn repeat(
        &mut self,
        [condition, body]: &[Block; 2],
        handed_over: &[usize],
        step: &Step,
    ) -> Result<(), H::Error> {
        self.fill(&step.outputs, self.copies(&step.inputs));
        self.values.empty(handed_over);
        loop {
            self.host.proceed()?;
            let verdict = self.block(condition)?.remove(0);
            let goes_on = self.is_true(&verdict);
            self.values.release(verdict);
            if !goes_on {
                return Ok(());
            }
            let state = self.block(body)?;
            self.fill(&step.outputs, state);
        }
    }

    #[inline(never)]
    fn compiled(
        &mut self,
        code: &CompiledLoop,
        handed_over: &[usize],
        step: &Step,
    ) -> Result<(), H::Error> {
        let (initial, captures) = step.inputs.split_at(step.outputs.len());
        self.fill(&step.outputs, self.copies(initial));
        self.values.empty(handed_over);
        for (&local, _) in step.outputs.iter().zip(&code.writes).filter(|(_, writes)| **writes) {
            self.values.make_writable(local)?;
            self.values.note_writes(&[local]);
        }
        let locals = step.outputs.iter().chain(captures);
        let addresses: SmallVec<[_; 16]> =
            locals.map(|&local| self.values.locals[local].address()).collect();
        let (workspace, mut outcome) = (self.values.allocate(code.workspace.max(1))?, Ok(()));
        let mut proceed = || {
            outcome = self.host.proceed();
            outcome.is_ok()
        };
        // SAFETY: each local holds a whole tensor, and nothing else refers to those that are written.
        unsafe { code.run(&addresses, workspace.bytes_mut(), &mut proceed) }?;
        self.values.release(workspace);
        outcome
    }

    #[inline(never)]
    fn fold(&mut self, fold: &Fold, step: &Step) -> Result<(), H::Error> {
        let (out, [x, initial]) = (
            self.values.allocate(fold.runs.count() * fold.size)?,
            [0, 1].map(|i| self.values.locals[step.inputs[i]].clone()),
        );
        // SAFETY: the memory has just been allocated.
        for (run, target) in unsafe { out.bytes_mut() }.chunks_exact_mut(fold.size).enumerate() {
            let (start, mut total) = (fold.runs.place(run), initial.clone());
            for index in 0..fold.steps.count() {
                self.host.proceed()?;
                let element = x.shifted((start + fold.steps.place(index)) as usize);
                self.fill(&fold.body.parameters, [element, total].into_iter().collect());
                total = self.block(&fold.body)?.remove(0);
            }
            // SAFETY: it is read at once.
            target.copy_from_slice(unsafe { total.bytes() });
            self.values.release(total);
        }
        self.values.locals[step.outputs[0]] = out;
        Ok(())
    }

    #[inline(never)]
    fn call(&mut self, call: usize, step: &Step) -> Result<(), H::Error> {
        for (&local, ty) in step.outputs.iter().zip(&self.plan.calls[call].results) {
            self.values.locals[local] = self.values.allocate(ty.byte_size())?;
        }
        self.with_memory(step, |inputs, outputs| self.host.call(call, inputs, outputs))
    }
}

//! A matmul for any element types: which type it is summed in, and what must be converted.

use std::ops::Range;

use bytemuck::cast_slice;
use exla_graph::ElementType::{self, *};

use super::contraction::{Axis, Contraction, size};
use super::epilogue::Epilogue;
use super::schedule::{Factor, Schedule};
use super::source::{Bf16, Byte, E4M3, E5M2, Half, Nibble, Same, Single};
use super::sum::Sum;
use super::thin;
use super::{inner, pairs};
use crate::Result;
use crate::context::block::Block;
use crate::context::threads::Shared;
use crate::elementwise::function::map;
use crate::kernel::{Following, Kernel, Strided};
use crate::tensor::{Input, Output, Scratch, intermediate};

/// From these depths on, `f32` is summed in `f64`. That is free where memory sets the speed.
const DEEP_FOR_THIN: usize = 1 << 15;
const DEEP: usize = 1 << 20;

/// A left factor of so many elements may be widened whole, even if it is the larger one.
const WIDENED_UP_TO: isize = 2 << 20;

enum Typed {
    Single(Schedule<f32>),
    Double(Schedule<f64>),
    Word(Schedule<i32>),
    Long(Schedule<i64>),
}

struct Side {
    stored: ElementType,
    /// The type that it is converted to first, which is its own if the kernel reads that.
    read_as: ElementType,
    span: Range<isize>,
}

pub struct Matmul {
    schedule: Typed,
    sides: [Side; 2],
    summed_in: ElementType,
    result: ElementType,
    count: usize,
    /// Whether it is one long sum of two runs of `f32`, which has a kernel of its own.
    is_inner: bool,
    /// It is there if the kernel can have one, and may be empty.
    epilogue: Option<Epilogue>,
}

fn single_factor(element: ElementType) -> Option<Factor<f32>> {
    Some(match element {
        F32 => Factor::of::<Same>(),
        BF16 => Factor::of::<Bf16>(),
        F16 => Factor::of::<Half>(),
        F8E5M2 => Factor::of::<E5M2>(),
        F8E4M3FN => Factor::of::<E4M3>(),
        S8 => Factor::of::<Byte>(),
        S4 => Factor::of::<Nibble>(),
        _ => return None,
    })
}

impl Matmul {
    pub fn new(mut shape: Contraction, factors: [ElementType; 2], result: ElementType) -> Self {
        shape.simplify();
        let (working, count) = (result.working(), shape.result_count());
        let is_thin = size(&shape.rows).min(size(&shape.columns)) <= thin::ROWS;
        let deep = size(&shape.depth) >= if is_thin { DEEP_FOR_THIN } else { DEEP };
        let summed_in = match working.component() {
            F32 if deep => F64,
            float @ (F32 | F64) => float,
            integer if integer.bits() <= 32 => S32,
            _ => S64,
        };
        // The packed kernel reads its left factor once for each block of columns. Where that is the
        // smaller one, as activations are beside weights, widening it beforehand is far less work.
        let is_reread = !is_thin && shape.columns.last().is_some_and(|axis| axis.out == 1);
        let is_smaller = shape.span(0).end <= shape.span(1).end.max(WIDENED_UP_TO);
        let is_reread = is_reread && size(&shape.columns) > 128 && is_smaller;
        let is_reread = is_reread && !(factors == [BF16; 2] && pairs::suit(&shape));
        let read_as = [0, 1].map(|i| (factors[i], i == 0 && is_reread));
        let read_as = read_as.map(|(stored, is_reread)| match (working, summed_in) {
            (C64 | C128, _) => working,
            (F32, F32) if is_reread => F32,
            (F32, F32) if single_factor(stored).is_some() => stored,
            (F64, _) if stored == F32 => F32,
            (F32 | F64, _) => working,
            // A float factor of an integer matmul becomes an integer of the result's type first.
            _ if !stored.is_integer() => working,
            _ => summed_in,
        });
        let sides =
            [0, 1].map(|i| Side { stored: factors[i], read_as: read_as[i], span: shape.span(i) });

        let is_inner = (factors, result, count, deep) == ([F32; 2], F32, 1, true)
            && matches!(shape.depth[..], [Axis { left: 1, right: 1, .. }]);
        let shape =
            if result.is_complex() { shape.of_parts(sides[1].span.end as usize) } else { shape };
        fn plain<T: Sum>(shape: Contraction) -> Schedule<T> {
            Schedule::new(shape, [Factor::of::<Same>(); 2])
        }
        let schedule = match summed_in {
            F32 => {
                let factor = |element: ElementType| {
                    single_factor(element.component()).expect("it was chosen so")
                };
                Typed::Single(Schedule::new(shape, read_as.map(factor)))
            }
            F64 => {
                let factor = |element: ElementType| match element.component() {
                    F32 => Factor::of::<Single>(),
                    _ => Factor::of::<Same>(),
                };
                Typed::Double(Schedule::new(shape, read_as.map(factor)))
            }
            S32 => Typed::Word(plain(shape)),
            _ => Typed::Long(plain(shape)),
        };
        let epilogue = match &schedule {
            Typed::Single(schedule) if result == F32 => {
                schedule.finished_width().map(Epilogue::new)
            }
            _ => None,
        };
        Self { schedule, sides, summed_in, result, count, is_inner, epilogue }
    }

    /// Which kernel runs it, and whether each factor is read where it lies.
    pub fn describe(&self) -> String {
        let method = match &self.schedule {
            _ if self.is_inner => "inner",
            Typed::Single(schedule) => schedule.method_name(),
            Typed::Double(schedule) => schedule.method_name(),
            Typed::Word(schedule) => schedule.method_name(),
            Typed::Long(schedule) => schedule.method_name(),
        };
        let [left, right] = [0, 1].map(|i| self.sides[i].read_as);
        let absorbed = self.epilogue.as_ref().map(Epilogue::describe).unwrap_or_default();
        format!("{left} by {right} in {}, {method}{absorbed}", self.summed_in)
    }

    fn multiply(&self, factors: [&[u8]; 2], out: &mut [u8]) -> Result<()> {
        let starts = factors.map(<[u8]>::as_ptr);
        // SAFETY: `run` has checked the spans, and a converted factor covers its own.
        unsafe {
            match &self.schedule {
                Typed::Single(schedule) => schedule.run(starts, out, None),
                Typed::Double(schedule) => schedule.run(starts, out, None),
                Typed::Word(schedule) => schedule.run(starts, out, None),
                Typed::Long(schedule) => schedule.run(starts, out, None),
            }
        }
    }

    fn multiply_complex(&self, [left, right]: [&[u8]; 2], out: &mut Output<'_>) -> Result<()> {
        let (element, count) = (self.sides[1].read_as, self.sides[1].span.end as usize);
        let size = count * element.bits() / 8;
        let mut both = Block::new(2 * size)?;
        let (same, turned) = both.split_at_mut(size);
        same.copy_from_slice(&right[..size]);
        with_float!(element.component(), T => {
            map([&right[..size]], turned, |[re, im]: [T; 2]| [-im, re])
        });
        out.via(self.summed_in.to_complex(), |out| self.multiply([left, &both], out.bytes))
    }
}

impl Side {
    /// The factor's memory in the type that the kernel reads, unless it has that already.
    fn converted(&self, bytes: &[u8], summed_in: ElementType) -> Result<Option<Scratch>> {
        Strided::check(self.stored, &self.span, bytes);
        let wanted = if self.read_as.is_integer() && summed_in.is_integer() {
            summed_in
        } else {
            self.read_as
        };
        if [self.read_as, wanted] == [self.stored; 2] {
            return Ok(None);
        }
        let ty = intermediate(self.stored, &[self.span.end as usize]);
        let stored = Input { ty: &ty, bytes: &bytes[..ty.byte_size()] };
        let first = if wanted == self.read_as { self.stored } else { self.read_as };
        stored.to(first)?.input().copy_as(wanted).map(Some)
    }
}

impl Kernel for Matmul {
    fn run(&self, inputs: &[&[u8]], outputs: &mut [&mut [u8]]) -> Result<()> {
        let converted = |i: usize| self.sides[i].converted(inputs[i], self.summed_in);
        let copies = [converted(0)?, converted(1)?];
        let factors =
            [0, 1].map(|i| copies[i].as_ref().map_or(inputs[i], |copy| copy.input().bytes));
        if let (Typed::Single(schedule), Some(epilogue)) = (&self.schedule, &self.epilogue)
            && epilogue.len() > 0
        {
            let (operands, start) = (&inputs[2..], Shared::new(outputs[0].as_mut_ptr()));
            epilogue.check(operands);
            // SAFETY: the schedule gives parts of its rows, and everything has been checked.
            return unsafe {
                let finish = |rows: &[*mut f32], length| {
                    epilogue.apply(operands, start.at(0).cast(), rows, length)
                };
                schedule.run(factors.map(<[u8]>::as_ptr), outputs[0], Some(&finish))
            };
        }
        if self.is_inner {
            let run = |i: usize| {
                let Range { start, end } = self.sides[i].span;
                cast_slice(&factors[i][4 * start as usize..4 * end as usize])
            };
            outputs[0].copy_from_slice(&inner::product(run(0), run(1)).to_ne_bytes());
            return Ok(());
        }
        if self.result == self.summed_in {
            return self.multiply(factors, outputs[0]);
        }
        let mut out = Output { ty: &intermediate(self.result, &[self.count]), bytes: outputs[0] };
        match self.result.is_complex() {
            true => self.multiply_complex(factors, &mut out),
            false => out.via(self.summed_in, |out| self.multiply(factors, out.bytes)),
        }
    }

    fn absorbs(&self) -> bool {
        self.epilogue.is_some()
    }

    fn absorb(&mut self, following: &Following<'_>) -> bool {
        self.epilogue.as_mut().and_then(|epilogue| epilogue.push(following)).is_some()
    }

    fn name(&self) -> String {
        format!("dot ({})", self.describe())
    }
}

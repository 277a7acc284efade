//! Arithmetic that follows a matmul, such as a bias, a batch norm, a residual and a ReLU. It is done
//! on a few rows at a time, as soon as their sums are complete and while they are in the cache.

use exla_graph::Binary;
use exla_graph::ElementType::F32;
use rten_simd::Isa;
use rten_simd::ops::{BitOps, FloatOps, NumOps};
use smallvec::SmallVec;

use super::tiles::ROWS;
use crate::kernel::{Following, Operand, Strided};
use crate::simd::{
    first_lanes, for_each_isa, has_many_registers, lanes, load, load_masked, prefetch, store,
};

#[derive(Clone, Copy)]
enum Arithmetic {
    Add,
    Subtract,
    SubtractFrom,
    Multiply,
    Divide,
    AtLeast,
    AtMost,
}

#[derive(Clone)]
enum Source {
    Number(f32),
    /// Result number `i` meets element `offset + i / repeats % count` of an input.
    Input {
        index: usize,
        offset: usize,
        repeats: usize,
        count: usize,
    },
}

#[derive(Clone)]
pub struct Epilogue {
    terms: Vec<(Arithmetic, Source)>,
    /// The results in a row of the matmul.
    width: usize,
}

/// A term on some runs of results.
#[derive(Clone, Copy)]
struct Term {
    arithmetic: Arithmetic,
    operands: [*const f32; ROWS],
    /// Whether there is an operand for each result, rather than one for all.
    varies: bool,
    /// How far on the operands of a later run are, if they need asking for.
    ahead: usize,
}

impl Epilogue {
    pub fn new(width: usize) -> Self {
        Self { terms: Vec::new(), width }
    }

    pub fn len(&self) -> usize {
        self.terms.len()
    }

    /// How it ends the name of a kernel.
    pub fn describe(&self) -> String {
        match self.len() {
            0 => String::new(),
            1 => ", and 1 op".into(),
            count => format!(", and {count} ops"),
        }
    }

    /// Adds the op if it can be done here with exactly the result that it has alone.
    pub fn push(&mut self, following: &Following<'_>) -> Option<()> {
        // A comparison keeps NaN, but cannot tell zeros apart, so the bound must win their tie.
        let is_bound = |loser: f32| matches!(following.operand, Operand::Number(bound) if !bound.is_nan() && bound.to_bits() != loser.to_bits());
        let arithmetic = match (following.op, following.result_is_left) {
            (Binary::Add, _) => Arithmetic::Add,
            (Binary::Multiply, _) => Arithmetic::Multiply,
            (Binary::Subtract, true) => Arithmetic::Subtract,
            (Binary::Subtract, false) => Arithmetic::SubtractFrom,
            (Binary::Divide, true) => Arithmetic::Divide,
            (Binary::Max, _) if is_bound(-0.0) => Arithmetic::AtLeast,
            (Binary::Min, _) if is_bound(0.0) => Arithmetic::AtMost,
            _ => return None,
        };
        let source = match following.operand {
            Operand::Number(number) => Source::Number(number),
            Operand::Input(x) => self.source(x)?,
        };
        self.terms.push((arithmetic, source));
        Some(())
    }

    /// Along a row of the matmul, the operand must be one element or a run of them.
    fn source(&self, x: &Strided) -> Option<Source> {
        let (count, repeats) = match x.view.merged().axes[..] {
            [(all, 0)] => (1, all),
            [(count, 1)] | [(_, 0), (count, 1)] => (count, 1),
            [(count, 1), (repeats, 0)] | [(_, 0), (count, 1), (repeats, 0)] => (count, repeats),
            _ => return None,
        };
        let suits = if repeats == 1 { count } else { repeats }.is_multiple_of(self.width);
        let index = self.terms.iter().filter(|term| matches!(term.1, Source::Input { .. })).count();
        let offset = x.view.offset as usize;
        (suits && x.element == F32).then_some(Source::Input { index, offset, repeats, count })
    }

    /// Panics unless the inputs have all of their elements.
    pub fn check(&self, inputs: &[&[u8]]) {
        for (_, source) in &self.terms {
            if let Source::Input { index, offset, count, .. } = *source {
                Strided::check(F32, &(0..(offset + count) as isize), inputs[index]);
            }
        }
    }

    /// Works on `length` results from each of `rows` on. `start` is the first of all results.
    ///
    /// # Safety
    /// The inputs must have been [checked](Self::check). Each run must be writable, and they must be
    /// the same columns of different rows of the matmul.
    pub unsafe fn apply(
        &self,
        inputs: &[&[u8]],
        start: *const f32,
        rows: &[*mut f32],
        length: usize,
    ) {
        let number = |row: *mut f32| (row.addr() - start.addr()) / size_of::<f32>();
        let column = number(rows[0]) % self.width;
        for rows in rows.chunks(ROWS) {
            // The last row stands in for any that are missing, and gets the same results again.
            let rows: [_; ROWS] = std::array::from_fn(|r| rows[r.min(rows.len() - 1)]);
            let mut terms = SmallVec::<[Term; 8]>::new();
            for &(arithmetic, ref source) in &self.terms {
                let (operands, varies, ahead) = match *source {
                    Source::Number(ref value) => ([std::ptr::from_ref(value); ROWS], false, 0),
                    Source::Input { index, offset, repeats, count } => {
                        let first = inputs[index].as_ptr().cast::<f32>().wrapping_add(offset);
                        if (repeats, count) == (1, self.width) {
                            ([first.wrapping_add(column); ROWS], true, 0)
                        } else {
                            let operand = |row| {
                                let at =
                                    if repeats > 1 { number(row) / repeats } else { number(row) };
                                first.wrapping_add(if at < count { at } else { at % count })
                            };
                            (rows.map(operand), repeats == 1, ROWS * self.width)
                        }
                    }
                };
                terms.push(Term { arithmetic, operands, varies, ahead });
            }
            // SAFETY: the caller's promise.
            unsafe { on_rows(&terms, &rows, length) }
        }
    }
}

for_each_isa! {
    unsafe fn on_rows<>(isa: I, terms: &'a [Term], rows: &'a [*mut f32; ROWS], length: usize) {
        let (lanes, mut at) = (lanes::<f32, I>(), 0);
        macro_rules! tiles {
            ($vectors:literal) => {
                while at + $vectors * lanes <= length {
                    on_tile::<I, $vectors, false>(isa, terms, rows, at, lanes);
                    at += $vectors * lanes;
                }
            };
        }
        match const { has_many_registers::<I>() } {
            true => tiles!(4),
            false => tiles!(2),
        }
        tiles!(1);
        if at < length {
            on_tile::<I, 1, true>(isa, terms, rows, at, length - at);
        }
    }
}

/// Takes `V` vectors of each row through all of the terms, in registers. If `IS_PART`, a vector has
/// only `count` results.
#[inline(always)]
unsafe fn on_tile<I: Isa, const V: usize, const IS_PART: bool>(
    isa: I,
    terms: &[Term],
    rows: &[*mut f32; ROWS],
    at: usize,
    count: usize,
) {
    let (ops, lanes) = (isa.f32(), lanes::<f32, I>());
    let (mask, mut values) = (first_lanes::<f32, I>(isa, count), [[ops.zero(); V]; ROWS]);
    // SAFETY: the caller has so many results there, and as many of each operand that varies.
    unsafe {
        macro_rules! read {
            ($address:expr) => {
                if IS_PART { load_masked(isa, $address, mask) } else { load::<f32, I>($address) }
            };
        }
        for r in 0..ROWS {
            for v in 0..V {
                values[r][v] = read!(rows[r].add(at + v * lanes));
            }
        }
        for term in terms {
            if term.varies && term.ahead > 0 {
                for operand in term.operands {
                    for line in (0..V * lanes).step_by(16) {
                        prefetch(isa, operand.wrapping_add(term.ahead + at + line));
                    }
                }
            }
            macro_rules! each {
                (|$x:ident, $y:ident| $result:expr) => {
                    if term.varies {
                        for r in 0..ROWS {
                            for v in 0..V {
                                let $y = read!(term.operands[r].add(at + v * lanes));
                                let $x = values[r][v];
                                values[r][v] = $result;
                            }
                        }
                    } else {
                        for r in 0..ROWS {
                            let $y = ops.splat(*term.operands[r]);
                            for v in 0..V {
                                let $x = values[r][v];
                                values[r][v] = $result;
                            }
                        }
                    }
                };
            }
            match term.arithmetic {
                Arithmetic::Add => each!(|x, y| ops.add(x, y)),
                Arithmetic::Subtract => each!(|x, y| ops.sub(x, y)),
                Arithmetic::SubtractFrom => each!(|x, y| ops.sub(y, x)),
                Arithmetic::Multiply => each!(|x, y| ops.mul(x, y)),
                Arithmetic::Divide => each!(|x, y| ops.div(x, y)),
                Arithmetic::AtLeast => each!(|x, y| ops.select(y, x, ops.le(x, y))),
                Arithmetic::AtMost => each!(|x, y| ops.select(y, x, ops.ge(x, y))),
            }
        }
        for r in 0..ROWS {
            for v in 0..V {
                match IS_PART {
                    true => ops.store_ptr_mask(values[r][v], rows[r].add(at), mask),
                    false => store::<f32, I>(values[r][v], rows[r].add(at + v * lanes)),
                }
            }
        }
    }
}

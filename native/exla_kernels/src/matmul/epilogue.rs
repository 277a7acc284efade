//! Arithmetic that follows a matmul, such as a bias, a batch norm, a residual and a ReLU. It is done
//! on a few rows at a time, as soon as their sums are complete and while they are in the cache.

use exla_graph::Binary;
use exla_graph::ElementType::F32;
use rten_simd::Isa;
use rten_simd::ops::{BitOps, FloatOps, NumOps};
use smallvec::SmallVec;

use super::tiles::ROWS;
use crate::kernel::{Following, Operand, Strided};
use crate::simd::{Vector, for_each_isa, lanes, load, prefetch, store};

/// How many vectors go through all of the terms together.
const GROUP: usize = 8;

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

pub struct Epilogue {
    terms: Vec<(Arithmetic, Source)>,
    /// The results in a row of the matmul.
    width: usize,
}

/// A term on one run of results.
#[derive(Clone, Copy)]
struct Term {
    arithmetic: Arithmetic,
    operand: *const f32,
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
    /// The inputs must have been [checked](Self::check), and each run must be writable, and inside
    /// one row of the matmul.
    pub unsafe fn apply(
        &self,
        inputs: &[&[u8]],
        start: *const f32,
        rows: &[*mut f32],
        length: usize,
    ) {
        let mut terms = SmallVec::<[Term; 64]>::new();
        for row in rows {
            let number = (row.addr() - start.addr()) / size_of::<f32>();
            for &(arithmetic, ref source) in &self.terms {
                let (operand, varies, ahead) = match *source {
                    Source::Number(ref value) => (std::ptr::from_ref(value), false, 0),
                    Source::Input { index, offset, repeats, count } => {
                        let at = if repeats == 1 { number } else { number / repeats };
                        let at = if at < count { at } else { at % count };
                        let ahead = if count > self.width { ROWS * self.width } else { 0 };
                        let first = inputs[index].as_ptr().cast::<f32>();
                        (first.wrapping_add(offset + at), repeats == 1, ahead)
                    }
                };
                terms.push(Term { arithmetic, operand, varies, ahead });
            }
        }
        // SAFETY: the caller's promise.
        unsafe { on_rows(&terms, rows, length) }
    }
}

for_each_isa! {
    /// `terms` has those of each row in turn.
    unsafe fn on_rows<>(isa: I, terms: &'a [Term], rows: &'a [*mut f32], length: usize) {
        let lanes = lanes::<f32, I>();
        for (&row, terms) in rows.iter().zip(terms.chunks_exact(terms.len() / rows.len())) {
            let mut at = 0;
            while at + GROUP * lanes <= length {
                on_vectors::<I, GROUP>(isa, terms, row, at);
                at += GROUP * lanes;
            }
            while at + 2 * lanes <= length {
                on_vectors::<I, 2>(isa, terms, row, at);
                at += 2 * lanes;
            }
            if at + lanes <= length {
                on_vectors::<I, 1>(isa, terms, row, at);
                at += lanes;
            }
            for term in terms {
                for at in at..length {
                    let operand = *term.operand.add(if term.varies { at } else { 0 });
                    *row.add(at) = on_one(term.arithmetic, *row.add(at), operand);
                }
            }
        }
    }
}

#[inline(always)]
fn on_one(arithmetic: Arithmetic, x: f32, y: f32) -> f32 {
    match arithmetic {
        Arithmetic::Add => x + y,
        Arithmetic::Subtract => x - y,
        Arithmetic::SubtractFrom => y - x,
        Arithmetic::Multiply => x * y,
        Arithmetic::Divide => x / y,
        Arithmetic::AtLeast => std::hint::select_unpredictable(x <= y, y, x),
        Arithmetic::AtMost => std::hint::select_unpredictable(x >= y, y, x),
    }
}

#[inline(always)]
unsafe fn on_vectors<I: Isa, const N: usize>(isa: I, terms: &[Term], row: *mut f32, at: usize) {
    let (ops, lanes) = (isa.f32(), lanes::<f32, I>());
    let mut values: [Vector<I>; N] = [ops.zero(); N];
    // SAFETY: the caller has `N` vectors of results there, and of each operand that varies.
    unsafe {
        for v in 0..N {
            values[v] = load::<f32, I>(row.add(at + v * lanes));
        }
        for term in terms {
            macro_rules! each {
                (|$x:ident, $y:ident| $result:expr) => {
                    if term.varies {
                        for v in 0..N {
                            let operand = term.operand.add(at + v * lanes);
                            if (v * lanes) % 16 == 0 && term.ahead > 0 {
                                prefetch(isa, operand.wrapping_add(term.ahead));
                            }
                            let ($x, $y) = (values[v], load::<f32, I>(operand));
                            values[v] = $result;
                        }
                    } else {
                        let $y = ops.splat(*term.operand);
                        for v in 0..N {
                            let $x = values[v];
                            values[v] = $result;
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
        for v in 0..N {
            store::<f32, I>(values[v], row.add(at + v * lanes));
        }
    }
}

//! One run of attention: its operands, and where its results go.

use bytemuck::cast_slice;
use exla_graph::ElementType::{self, F32};
use rten_simd::Isa;

use super::masks::{BLOCK, Masks};
use super::rows::Tensor;
use super::softmax::converter;
use crate::Result;
use crate::context::block::prefault;
use crate::context::threads::{Shared, for_ranges};
use crate::context::workspace::{Workspace, with_workspace};
use crate::simd::prefetch_far;

#[derive(Clone, Copy)]
pub struct Shape {
    pub batch: usize,
    pub key_heads: usize,
    /// The query heads for each key head.
    pub group: usize,
    pub queries: usize,
    pub keys: usize,
    /// The features of a query or a key, and of a value.
    pub depth: usize,
    pub width: usize,
}

impl Shape {
    /// The key heads of the whole batch. Each is a problem of its own.
    pub fn heads(self) -> usize {
        self.batch * self.key_heads
    }

    /// The queries that read one key head.
    pub fn rows(self) -> usize {
        self.queries * self.group
    }

    #[inline]
    pub fn key_head(self, head: usize) -> [usize; 2] {
        [head / self.key_heads, head % self.key_heads]
    }

    /// The batch entry, query head and position of a row. Neighbouring rows are near in position, and
    /// so have similar masks.
    #[inline]
    pub fn query(self, head: usize, row: usize) -> [usize; 3] {
        let [batch, key_head] = self.key_head(head);
        [batch, key_head * self.group + row % self.group, row / self.group]
    }
}

pub struct Problem<'a> {
    pub shape: Shape,
    pub query: Tensor<'a>,
    pub key: Tensor<'a>,
    pub value: Tensor<'a>,
    pub scale: f32,
    pub masks: Masks<'a>,
    pub softmax: ElementType,
    pub out: Shared<u8>,
}

impl Problem<'_> {
    /// Where the result of a query goes, and its bytes.
    #[inline(always)]
    fn result(&self, [batch, head, position]: [usize; 3]) -> (*mut u8, usize) {
        let Shape { key_heads, group, queries, width, .. } = self.shape;
        let row = (batch * queries + position) * key_heads * group + head;
        let size = width * self.query.element.bits() / 8;
        (self.out.at((row * size) as isize), size)
    }

    #[inline(always)]
    pub fn prefetch_result<I: Isa>(&self, isa: I, query: [usize; 3]) {
        let (first, size) = self.result(query);
        (0..size).step_by(64).for_each(|at| prefetch_far(isa, first.wrapping_add(at)));
    }

    /// # Safety
    /// The query must exist, and no other thread may be writing its result.
    #[inline]
    pub unsafe fn write(&self, query: [usize; 3], result: &[f32]) {
        let ((first, size), width, element) =
            (self.result(query), self.shape.width, self.query.element);
        // SAFETY: the caller's promise.
        let out = unsafe { std::slice::from_raw_parts_mut(first, size) };
        match element {
            F32 => out.copy_from_slice(cast_slice(&result[..width])),
            _ => converter(F32, element)([cast_slice(&result[..width])], out),
        }
    }

    /// A query with every key masked weighs them all alike, as the padding of a prompt does. So all
    /// such queries of a head share the mean of its values. Those after the `written` ones are zeros.
    pub fn write_swamped_rows(&self, written: Option<usize>) -> Result<()> {
        let (shape @ Shape { keys, width, .. }, masks) = (self.shape, &self.masks);
        if !masks.any_swamped() {
            return Ok(());
        }
        let written = written.unwrap_or_else(|| {
            prefault(self.value.bytes);
            keys
        });
        let size = Workspace::size_of::<f32>(BLOCK * width) + 2 * Workspace::size_of::<f32>(width);
        for_ranges(shape.heads(), written * width, &|heads| {
            with_workspace(size, |mut space| {
                let [values, mean, undefined] =
                    [BLOCK * width, width, width].map(|n| space.take(n));
                undefined.fill(f32::NAN);
                for head in heads {
                    let queries = (0..shape.rows()).map(|row| shape.query(head, row));
                    let swamped = |query| Some((query, masks.row(masks.index(query)).swamped?));
                    for (found, (query, score)) in queries.filter_map(swamped).enumerate() {
                        if found == 0 {
                            self.average_values(head, written, values, mean);
                        }
                        // SAFETY: each head goes to one task.
                        unsafe {
                            self.write(query, if score.is_finite() { mean } else { undefined })
                        };
                    }
                }
            })
        })
    }

    fn average_values(&self, head: usize, written: usize, values: &mut [f32], mean: &mut [f32]) {
        let shape @ Shape { keys, width, .. } = self.shape;
        mean.fill(0.0);
        for first in (0..written).step_by(BLOCK) {
            let block = first..written.min(first + BLOCK);
            self.value.read(shape.key_head(head), block.clone(), 0..width, (values, width));
            let (total, others) = values[..block.len() * width].split_at_mut(width);
            vectorized!({
                for row in others.chunks_exact(width) {
                    total.iter_mut().zip(row).for_each(|(total, value)| *total += value);
                }
                mean.iter_mut().zip(&*total).for_each(|(mean, total)| *mean += total / keys as f32);
            });
        }
    }
}

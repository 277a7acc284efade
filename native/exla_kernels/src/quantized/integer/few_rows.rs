//! A row or two times a quantized matrix, which is read once, as it lies. This is a token's work.

use std::ops::Range;

use super::Problem;
use super::activations::Activations;
use super::dots::Dots;
use super::weights::Weights;

/// The results that are computed together.
pub const COLUMNS: usize = 4;
/// How many bytes past the columns in hand the weights are asked for.
const AHEAD: usize = 4096;

/// # Safety
/// The problem's activations must have been rounded, and the groups of columns must be in its result.
#[inline(always)]
pub unsafe fn run<D: Dots, const F: usize>(problem: &Problem<'_>, groups: Range<usize>) {
    let Problem { rows, columns, chunks, row_bytes, .. } = *problem;
    let (bytes, per_block) = (Weights::<F>::BYTES, Weights::<F>::CHUNKS);
    for first in groups.map(|group| group * COLUMNS) {
        // A column past the last repeats the last.
        let weights: [_; COLUMNS] = std::array::from_fn(|i| {
            problem.blocks[(first + i).min(columns - 1) * row_bytes..].as_ptr()
        });
        let later = weights[0].wrapping_add(COLUMNS * row_bytes + AHEAD);
        for row in 0..rows {
            // SAFETY: the caller's promise.
            unsafe {
                let mut sums = [D::splat(0); COLUMNS];
                let mut terms = [D::splat(0); COLUMNS];
                for block in 0..chunks / per_block {
                    for line in 0..(COLUMNS * bytes).div_ceil(64) {
                        D::prefetch(later.wrapping_add(COLUMNS * bytes * block + 64 * line));
                    }
                    let at = row * chunks + block * per_block;
                    for i in 0..COLUMNS {
                        let block = weights[i].add(block * bytes);
                        add_block::<D, F>(
                            block,
                            &problem.activations,
                            at,
                            &mut sums[i],
                            &mut terms[i],
                        );
                    }
                }
                for i in 0..COLUMNS {
                    let mut sum = D::sum(sums[i]);
                    if Weights::<F>::HAS_MINIMUM {
                        sum += if per_block == 1 {
                            D::words::<f32>(terms[i])[0]
                        } else {
                            D::sum(terms[i])
                        };
                    }
                    *problem.out.at((row * columns + (first + i).min(columns - 1)) as isize) = sum;
                }
            }
        }
    }
}

/// Adds a block's products with the activations from chunk `at` on to `sum`, and what its minimums
/// contribute to `term`.
#[inline(always)]
unsafe fn add_block<D: Dots, const F: usize>(
    block: *const u8,
    x: &Activations,
    at: usize,
    sum: &mut D::V,
    term: &mut D::V,
) {
    let (per_block, groups) = (Weights::<F>::CHUNKS, Weights::<F>::GROUPS);
    // SAFETY: the promise made to `run`.
    unsafe {
        let factors = Weights::<F>::factors::<D>(block);
        let (scales, totals) = (x.scales.at((at * groups) as isize), x.totals.at(at as isize));
        if Weights::<F>::HAS_MINIMUM {
            let totals = if per_block == 1 { D::float(*totals) } else { D::load(totals.cast()) };
            *term = D::mul_add(factors[1], totals, *term);
        }
        if per_block == 1 {
            *sum = D::mul_add(
                products::<D, F>(block, 0, x, at),
                D::mul(factors[0], D::float(*scales)),
                *sum,
            );
            return;
        }
        let mut scaled = [D::splat(0); 2];
        for i in 0..groups {
            scaled[i] = D::mul(factors[i], D::load(scales.add(8 * i).cast()));
        }
        if let Some(wide) = D::add_wide::<F>(block, (x, at), scaled, *sum) {
            *sum = wide;
            return;
        }
        let mut both = [0.0; 16];
        for i in 0..groups {
            D::store(scaled[i], both[8 * i..].as_mut_ptr().cast());
        }
        // From memory, a broadcast takes no arithmetic unit.
        let both = std::hint::black_box(&both);
        macro_rules! each_chunk {
            ($($chunk:literal)*) => {$(
                let mut scale = D::float(both[$chunk * groups]);
                if groups == 2 {
                    scale = D::blend(scale, D::float(both[2 * $chunk + 1]));
                }
                *sum = D::mul_add(products::<D, F>(block, $chunk, x, at + $chunk), scale, *sum);
            )*};
        }
        each_chunk!(0 1 2 3 4 5 6 7);
    }
}

/// The products of one chunk's codes, as eight sums of four.
#[inline(always)]
unsafe fn products<D: Dots, const F: usize>(
    block: *const u8,
    chunk: usize,
    x: &Activations,
    at: usize,
) -> D::V {
    // SAFETY: the promise made to `run`.
    unsafe {
        let (codes, rounded) =
            (Weights::<F>::codes::<D>(block, chunk), D::load(x.codes.at(at as isize).cast()));
        if Weights::<F>::IS_BYTES {
            return D::dot_signed(codes, rounded);
        }
        let start = if Weights::<F>::ZERO == 0 {
            D::splat(0)
        } else {
            D::load(x.starts.at(8 * at as isize).cast())
        };
        D::finish(D::dot(start, codes, rounded))
    }
}

//! Transposition, in tiles that are turned in registers.

use bytemuck::Pod;

const TILE: usize = 8;
/// The rows that are filled together, so that each visit to a column reads a few whole cache lines.
const BAND: usize = 8 * TILE;

type Tile<T> = [[T; TILE]; TILE];

/// Sets element `j` of row `i` to `column(j)[i]`. The rows must be of one length.
pub fn transpose<'a, 'b, T: Pod>(
    rows: impl Iterator<Item = &'a mut [T]>,
    column: impl Fn(usize) -> &'b [T],
) {
    #[cfg(target_arch = "x86_64")]
    if let Some(simd) = pulp::x86::V3::try_new().filter(|_| size_of::<T>() <= 4) {
        return simd.vectorize(
            #[inline(always)]
            || {
                fill(
                    rows,
                    column,
                    #[inline(always)]
                    |tile| turn(simd, tile),
                )
            },
        );
    }
    fill(rows, column, |tile| std::array::from_fn(|i| std::array::from_fn(|j| tile[j][i])));
}

#[inline(always)]
fn fill<'a, 'b, T: Pod>(
    mut rows: impl Iterator<Item = &'a mut [T]>,
    column: impl Fn(usize) -> &'b [T],
    turn: impl Fn(Tile<T>) -> Tile<T>,
) {
    for top in (0..).step_by(BAND) {
        let mut band: [&mut [T]; BAND] = std::array::from_fn(|_| Default::default());
        let height = band.iter_mut().zip(&mut rows).map(|(slot, row)| *slot = row).count();
        let width = band[0].len();
        if height < TILE || width < TILE {
            for (i, row) in band[..height].iter_mut().enumerate() {
                row.iter_mut().enumerate().for_each(|(j, dst)| *dst = column(j)[top + i]);
            }
        } else {
            // The last tiles overlap those before them.
            for left in (0..width).step_by(TILE).map(|left| left.min(width - TILE)) {
                let mut columns: [&[T]; TILE] = Default::default();
                for (j, part) in columns.iter_mut().enumerate() {
                    *part = &column(left + j)[top..][..height];
                }
                for first in (0..height).step_by(TILE).map(|first| first.min(height - TILE)) {
                    let mut tile = [[T::zeroed(); TILE]; TILE];
                    for (line, part) in tile.iter_mut().zip(columns) {
                        line.copy_from_slice(&part[first..first + TILE]);
                    }
                    for (row, line) in band[first..first + TILE].iter_mut().zip(turn(tile)) {
                        row[left..left + TILE].copy_from_slice(&line);
                    }
                }
            }
        }
        if height < BAND {
            return;
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn turn<T: Pod>(simd: pulp::x86::V3, tile: Tile<T>) -> Tile<T> {
    use std::arch::x86_64::__m128i;

    use bytemuck::cast;

    // Interleaving the first half of a tile with the second, three times over, transposes it.
    macro_rules! shuffled {
        ($count:literal, $low:ident, $high:ident) => {{
            let mut lines: [__m128i; $count] = cast(tile);
            for _ in 0..3 {
                let old = lines;
                for i in 0..$count / 2 {
                    lines[2 * i] = simd.sse2.$low(old[i], old[i + $count / 2]);
                    lines[2 * i + 1] = simd.sse2.$high(old[i], old[i + $count / 2]);
                }
            }
            cast(lines)
        }};
    }
    match size_of::<T>() {
        1 => shuffled!(4, _mm_unpacklo_epi8, _mm_unpackhi_epi8),
        2 => shuffled!(8, _mm_unpacklo_epi16, _mm_unpackhi_epi16),
        _ => cast(turn_words(simd, cast(tile))),
    }
}

/// Interleaves words, then pairs of them, and then halves of registers.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn turn_words(
    simd: pulp::x86::V3,
    lines: [std::arch::x86_64::__m256; TILE],
) -> [std::arch::x86_64::__m256; TILE] {
    let (avx, mut quads, mut turned) = (simd.avx, lines, lines);
    for i in [0, 4] {
        let [a, b, c, d] = [lines[i], lines[i + 1], lines[i + 2], lines[i + 3]];
        let low = [avx._mm256_unpacklo_ps(a, b), avx._mm256_unpacklo_ps(c, d)];
        let high = [avx._mm256_unpackhi_ps(a, b), avx._mm256_unpackhi_ps(c, d)];
        for (at, [first, second]) in [(i, low), (i + 2, high)] {
            quads[at] = avx._mm256_shuffle_ps::<0x44>(first, second);
            quads[at + 1] = avx._mm256_shuffle_ps::<0xEE>(first, second);
        }
    }
    for i in 0..4 {
        turned[i] = avx._mm256_permute2f128_ps::<0x20>(quads[i], quads[i + 4]);
        turned[i + 4] = avx._mm256_permute2f128_ps::<0x31>(quads[i], quads[i + 4]);
    }
    turned
}

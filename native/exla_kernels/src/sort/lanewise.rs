//! Sorts many short rows of 32-bit keys at once, a row in each lane, with Batcher's merge exchange
//! (Knuth, The Art of Computer Programming, algorithm 5.2.2M). It needs no padding and no shuffles.

use bytemuck::cast_slice_mut;

/// The rows that are sorted together.
pub const LANES: usize = 16;
/// Longer rows are sorted faster one by one, and fewer would not repay listing the network.
const LONGEST: usize = 384;
const FEWEST_ROWS: usize = 32;

/// The pairs of positions to put in order, in turn.
pub struct Network {
    length: usize,
    pairs: Vec<[u16; 2]>,
}

impl Network {
    /// The network for these rows, if it pays.
    pub fn new(rows: usize, length: usize) -> Option<Self> {
        if rows < FEWEST_ROWS || length > LONGEST {
            return None;
        }
        let (top, mut pairs) = (length.next_power_of_two() / 2, Vec::new());
        let halves = |from: usize| std::iter::successors(Some(from), |n| Some(n / 2));
        for bit in halves(top).take_while(|&bit| bit > 0) {
            let merges = halves(top).take_while(|&span| span > bit).map(|span| (span - bit, bit));
            for (distance, wanted) in std::iter::once((bit, 0)).chain(merges) {
                let end = length - distance;
                let lows = (wanted..end).step_by(2 * bit).flat_map(|at| at..end.min(at + bit));
                lows.for_each(|low| pairs.push([low as u16, (low + distance) as u16]));
            }
        }
        Some(Self { length, pairs })
    }

    /// Sorts up to [`LANES`] rows. `spare` must have room for that many, and be aligned for vectors.
    pub fn sort(&self, rows: &mut [u32], spare: &mut [u32]) {
        mark!("sorting network");
        let (length, count) = (self.length, rows.len() / self.length);
        let columns: &mut [[u32; LANES]] = cast_slice_mut(&mut spare[..LANES * length]);
        let lanes = columns.iter_mut().map(|column| &mut column[..count]);
        exla_linalg::transpose(lanes, |row| &rows[row * length..]);
        vectorized!(widest if true, for &[low, high] in &self.pairs {
            let (a, b) = (columns[usize::from(low)], columns[usize::from(high)]);
            let (mut smaller, mut larger) = (a, b);
            for lane in 0..LANES {
                (smaller[lane], larger[lane]) = (a[lane].min(b[lane]), a[lane].max(b[lane]));
            }
            (columns[usize::from(low)], columns[usize::from(high)]) = (smaller, larger);
        });
        exla_linalg::transpose(rows.chunks_exact_mut(length), |at| &columns[at]);
    }
}

#[test]
fn the_network_has_no_padding() {
    let size = |rows, length| Network::new(rows, length).map(|network| network.pairs.len());
    // These are Knuth's counts.
    assert_eq!([8, 9, 16].map(|length| size(32, length)), [19, 26, 63].map(Some));
}

//! Reads a block's codes and scales into registers. `exla_graph::blocks` has the layouts.

use exla_graph::BlockFormat::{self, *};
use exla_graph::blocks::Field;

use super::CHUNK;
use super::dots::Dots;

/// Format number `F` of [`BlockFormat::ALL`].
pub struct Weights<const F: usize>;

impl<const F: usize> Weights<F> {
    const FORMAT: BlockFormat = BlockFormat::ALL[F];
    pub const BYTES: usize = Self::FORMAT.layout().bytes;
    /// The chunks in a block.
    pub const CHUNKS: usize = Self::FORMAT.layout().elements / CHUNK;
    /// The scales in a chunk.
    pub const GROUPS: usize = if matches!(Self::FORMAT, Q6_K) { 2 } else { 1 };
    pub const HAS_MINIMUM: bool = Self::FORMAT.layout().minimum.is_some();
    /// Whether the codes are signed bytes.
    pub const IS_BYTES: bool = matches!(Self::FORMAT, Q8_0);
    /// The code that counts as zero. Five-bit codes are centred even if they have a minimum, so that
    /// the sums over a chunk fit in 16 bits.
    pub const ZERO: u8 =
        if matches!(Self::FORMAT, Q5_1 | Q5_K) { 16 } else { Self::FORMAT.layout().codes.zero };

    /// The low bits of the codes, and then any high ones.
    pub const FIELDS: &[Field] = Self::FORMAT.layout().codes.parts[0].1;

    /// In a block of several chunks, the offset of a chunk's 32 bytes of a field, and its shift in them.
    #[inline(always)]
    pub fn locate(field: usize, chunk: usize) -> (usize, usize) {
        let field = Self::FIELDS[field];
        let (first, shift) = field.locate(chunk * CHUNK / field.run);
        (first + chunk * CHUNK % field.run, shift)
    }

    /// # Safety
    /// A block must be readable at `block`.
    #[inline(always)]
    pub unsafe fn codes<D: Dots>(block: *const u8, chunk: usize) -> D::V {
        let fields = Self::FIELDS;
        // SAFETY: the fields are inside the block.
        unsafe {
            if Self::IS_BYTES {
                return D::load(block.add(fields[0].offset));
            }
            if Self::CHUNKS == 1 {
                let low = D::nibbles(block.add(fields[0].offset));
                let Some(fifth) = fields.get(1) else { return low };
                return D::xor(
                    low,
                    D::sixteens(block.add(fifth.offset).cast::<u32>().read_unaligned()),
                );
            }
            let mut parts = [D::splat(0); 2];
            for i in 0..fields.len() {
                let (offset, shift) = Self::locate(i, chunk);
                parts[i] = D::bits(D::load(block.add(offset)), shift, fields[i].mask());
            }
            if fields.len() == 1 { parts[0] } else { D::join(parts[0], parts[1]) }
        }
    }

    /// The scale of each group and then, if there is one, the term that is added to its elements. A
    /// block of one chunk has them in every word.
    ///
    /// # Safety
    /// A block must be readable at `block`.
    #[inline(always)]
    pub unsafe fn factors<D: Dots>(block: *const u8) -> [D::V; 2] {
        // SAFETY: the fields are inside the block.
        unsafe {
            let scale = D::half(block.add(const { Self::FORMAT.layout().scale }));
            let [scales, terms] = match Self::FORMAT {
                Q6_K => {
                    let [low, high] = block.add(192).cast::<[u64; 2]>().read_unaligned();
                    return [D::mul(scale, D::floats(low)), D::mul(scale, D::floats(high))];
                }
                Q4_K | Q5_K => {
                    let [scales, minimums, rest] = block.add(4).cast::<[u32; 3]>().read_unaligned();
                    let minimum = D::xor(D::half(block.add(2)), D::float(-0.0));
                    [
                        D::mul(scale, D::floats(six_bits(scales, rest))),
                        D::mul(minimum, D::floats(six_bits(minimums, rest >> 4))),
                    ]
                }
                Q4_1 | Q5_1 => [scale, D::half(block.add(2))],
                _ => return [scale; 2],
            };
            let centred = D::mul_add(scales, D::float(Self::ZERO.into()), terms);
            [scales, if Self::ZERO == 0 { terms } else { centred }]
        }
    }
}

/// Eight numbers as bytes. The last four have their low bits in `rest`, and their high bits above
/// the first four.
#[inline(always)]
fn six_bits(first: u32, rest: u32) -> u64 {
    let last = (rest & 0x0F0F_0F0F) | ((first >> 2) & 0x3030_3030);
    u64::from(first & 0x3F3F_3F3F) | u64::from(last) << 32
}

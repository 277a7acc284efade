//! 2- and 4-bit integers, which are packed low bits first in memory.

use crate::ElementType;

/// Fills `target` with one element to a byte, sign-extended if the type is signed.
pub fn unpack(element: ElementType, packed: &[u8], target: &mut [u8]) {
    let (bits, signed) = (element.bits(), element.is_signed());
    for (values, &byte) in target.chunks_mut(8 / bits).zip(packed) {
        for (index, value) in values.iter_mut().enumerate() {
            let top = byte << (8 - bits * (index + 1));
            *value = if signed { (top as i8 >> (8 - bits)) as u8 } else { top >> (8 - bits) };
        }
    }
}

/// Packs the low bits of each of `values` into `target`.
pub fn pack(element: ElementType, values: &[u8], target: &mut [u8]) {
    let bits = element.bits();
    for (values, byte) in values.chunks(8 / bits).zip(target) {
        *byte = values.iter().rfold(0, |byte, value| byte << bits | value & ((1 << bits) - 1));
    }
}

/// Reverses the elements within each byte. Erlang's bitstrings put the first in the high bits.
pub fn flip_order(element: ElementType, bytes: &mut [u8]) {
    for byte in bytes {
        *byte = byte.rotate_left(4);
        if element.bits() == 2 {
            *byte = (*byte & 0x33) << 2 | (*byte & 0xCC) >> 2;
        }
    }
}

use std::fmt;

named_enum! {
    /// The type of a tensor's elements. `Pred` exists for programs written elsewhere: ops give
    /// truth values as `U8`, and accept `Pred` only to convert it.
    ElementType {
        Pred = "pred",
        S2 = "s2", S4 = "s4", S8 = "s8", S16 = "s16", S32 = "s32", S64 = "s64",
        U2 = "u2", U4 = "u4", U8 = "u8", U16 = "u16", U32 = "u32", U64 = "u64",
        F8E5M2 = "f8", F8E4M3FN = "f8_e4m3fn", F16 = "f16", BF16 = "bf16", F32 = "f32", F64 = "f64",
        C64 = "c64", C128 = "c128",
    }
}

/// Families of element types, in the order in which mixed operands are promoted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    Pred,
    Unsigned,
    Signed,
    Float,
    Complex,
}

use ElementType::*;

impl ElementType {
    #[inline]
    pub fn class(self) -> Class {
        match self {
            Pred => Class::Pred,
            U2 | U4 | U8 | U16 | U32 | U64 => Class::Unsigned,
            S2 | S4 | S8 | S16 | S32 | S64 => Class::Signed,
            F8E5M2 | F8E4M3FN | F16 | BF16 | F32 | F64 => Class::Float,
            C64 | C128 => Class::Complex,
        }
    }

    /// The bits that one element takes in memory.
    #[inline]
    pub fn bits(self) -> usize {
        match self {
            S2 | U2 => 2,
            S4 | U4 => 4,
            Pred | S8 | U8 | F8E5M2 | F8E4M3FN => 8,
            S16 | U16 | F16 | BF16 => 16,
            S32 | U32 | F32 => 32,
            S64 | U64 | F64 | C64 => 64,
            C128 => 128,
        }
    }

    pub fn is_integer(self) -> bool {
        matches!(self.class(), Class::Signed | Class::Unsigned)
    }

    pub fn is_signed(self) -> bool {
        self.class() == Class::Signed
    }

    pub fn is_float(self) -> bool {
        self.class() == Class::Float
    }

    pub fn is_complex(self) -> bool {
        self.class() == Class::Complex
    }

    /// Whether several elements share a byte.
    pub fn is_packed(self) -> bool {
        self.bits() < 8
    }

    /// The type that holds one element on its own.
    pub fn unpacked(self) -> Self {
        match self {
            S2 | S4 => S8,
            U2 | U4 => U8,
            other => other,
        }
    }

    /// The type in which arithmetic with a result of this type is done, to be rounded once.
    pub fn working(self) -> Self {
        match self {
            F8E5M2 | F8E4M3FN | F16 | BF16 => F32,
            other => other.unpacked(),
        }
    }

    /// The smallest and largest value of an integer type.
    pub fn integer_range(self) -> (i128, i128) {
        let span = 1i128 << self.bits().min(64);
        if self.is_signed() { (-span / 2, span / 2 - 1) } else { (0, span - 1) }
    }

    pub fn to_floating(self) -> Self {
        if self.class() >= Class::Float { self } else { F32 }
    }

    pub fn to_complex(self) -> Self {
        if matches!(self, F64 | C128) { C128 } else { C64 }
    }

    /// The type of each half of a complex type. Other types are their own.
    pub fn component(self) -> Self {
        match self {
            C64 => F32,
            C128 => F64,
            other => other,
        }
    }

    /// The type of a sum or product.
    pub fn to_aggregate(self) -> Self {
        match self {
            U64 | S64 => S64,
            _ if self.class() == Class::Unsigned => U32,
            _ if self.is_signed() => S32,
            other => other,
        }
    }

    /// The type of a result that mixes the two.
    pub fn merge(self, other: Self) -> Self {
        let order = |ty: Self| (ty.class(), ty != BF16, ty.bits());
        let (low, high) = if order(self) <= order(other) { (self, other) } else { (other, self) };
        match (low.class(), high.class()) {
            (Class::Unsigned, Class::Signed) => {
                let bits = (low.bits() * 2).max(high.bits());
                [S4, S8, S16, S32].into_iter().find(|ty| ty.bits() >= bits).unwrap_or(S64)
            }
            (Class::Float, Class::Complex) if low == F64 => C128,
            _ => high,
        }
    }

    /// The type in which the two are compared.
    pub fn comparing(self, other: Self) -> Self {
        self.working().merge(other.working())
    }

    pub(crate) fn mlir(self) -> &'static str {
        match self {
            Pred => "i1",
            S2 => "i2",
            S4 => "i4",
            S8 => "i8",
            S16 => "i16",
            S32 => "i32",
            S64 => "i64",
            U2 => "ui2",
            U4 => "ui4",
            U8 => "ui8",
            U16 => "ui16",
            U32 => "ui32",
            U64 => "ui64",
            F8E5M2 => "f8E5M2",
            F8E4M3FN => "f8E4M3FN",
            F16 | BF16 | F32 | F64 => self.name(),
            C64 => "complex<f32>",
            C128 => "complex<f64>",
        }
    }
}

impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

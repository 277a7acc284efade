use exla_graph::{ElementType, TensorType};

use crate::{Error, Result, sys};

/// A Rust type that is laid out like one of XLA's element types.
pub trait Element: bytemuck::Pod {
    const TYPE: ElementType;
}

macro_rules! elements {
    ($($rust:ty => $name:ident),*) => {
        $(impl Element for $rust { const TYPE: ElementType = ElementType::$name; })*
    };
}

elements!(
    i8 => S8, i16 => S16, i32 => S32, i64 => S64, u8 => U8, u16 => U16, u32 => U32, u64 => U64,
    half::f16 => F16, half::bf16 => BF16, f32 => F32, f64 => F64,
    num_complex::Complex32 => C64, num_complex::Complex64 => C128
);

/// Each element type with its number in PJRT and in XLA's FFI.
const CODES: [(ElementType, sys::PJRT_Buffer_Type, u32); 21] = [
    (ElementType::Pred, sys::PJRT_Buffer_Type_PRED, 1),
    (ElementType::S2, sys::PJRT_Buffer_Type_S2, 26),
    (ElementType::S4, sys::PJRT_Buffer_Type_S4, 21),
    (ElementType::S8, sys::PJRT_Buffer_Type_S8, 2),
    (ElementType::S16, sys::PJRT_Buffer_Type_S16, 3),
    (ElementType::S32, sys::PJRT_Buffer_Type_S32, 4),
    (ElementType::S64, sys::PJRT_Buffer_Type_S64, 5),
    (ElementType::U2, sys::PJRT_Buffer_Type_U2, 27),
    (ElementType::U4, sys::PJRT_Buffer_Type_U4, 22),
    (ElementType::U8, sys::PJRT_Buffer_Type_U8, 6),
    (ElementType::U16, sys::PJRT_Buffer_Type_U16, 7),
    (ElementType::U32, sys::PJRT_Buffer_Type_U32, 8),
    (ElementType::U64, sys::PJRT_Buffer_Type_U64, 9),
    (ElementType::F8E5M2, sys::PJRT_Buffer_Type_F8E5M2, 19),
    (ElementType::F8E4M3FN, sys::PJRT_Buffer_Type_F8E4M3FN, 20),
    (ElementType::F16, sys::PJRT_Buffer_Type_F16, 10),
    (ElementType::BF16, sys::PJRT_Buffer_Type_BF16, 16),
    (ElementType::F32, sys::PJRT_Buffer_Type_F32, 11),
    (ElementType::F64, sys::PJRT_Buffer_Type_F64, 12),
    (ElementType::C64, sys::PJRT_Buffer_Type_C64, 15),
    (ElementType::C128, sys::PJRT_Buffer_Type_C128, 18),
];

pub(crate) fn to_pjrt(element: ElementType) -> sys::PJRT_Buffer_Type {
    CODES.iter().find(|row| row.0 == element).expect("every element type has a code").1
}

pub(crate) fn type_from_pjrt(code: sys::PJRT_Buffer_Type, dims: &[i64]) -> Result<TensorType> {
    let row = CODES.iter().find(|row| row.1 == code).ok_or(Error::UnknownElementType(code))?;
    Ok(TensorType::new(row.0, dims.iter().map(|&dim| dim as usize))?)
}

pub(crate) fn type_from_ffi(code: u32, dims: &[i64]) -> Result<TensorType> {
    let row = CODES.iter().find(|row| row.2 == code).ok_or(Error::UnknownElementType(code))?;
    type_from_pjrt(row.1, dims)
}

/// A type's dimensions as PJRT takes them.
pub(crate) fn raw_dims(ty: &TensorType) -> &[i64] {
    // No dimension of a `TensorType` reaches 2^63.
    bytemuck::cast_slice(ty.dims())
}

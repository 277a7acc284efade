use crate::api::{slice, text};
use crate::sys;

/// The value of a client option, a compiler option or a plugin attribute.
#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    String(String),
    Int(i64),
    Ints(Vec<i64>),
    Float(f32),
    Bool(bool),
}

impl Value {
    /// The result borrows `name` and `self`.
    pub(crate) fn to_raw(&self, name: &str) -> sys::PJRT_NamedValue {
        let mut raw = sys::PJRT_NamedValue {
            struct_size: size_of::<sys::PJRT_NamedValue>(),
            name: name.as_ptr().cast(),
            name_size: name.len(),
            ..Default::default()
        };
        let value = &mut raw.__bindgen_anon_1;
        (raw.type_, raw.value_size) = match self {
            Self::String(string) => {
                value.string_value = string.as_ptr().cast();
                (sys::PJRT_NamedValue_kString, string.len())
            }
            Self::Ints(list) => {
                value.int64_array_value = list.as_ptr();
                (sys::PJRT_NamedValue_kInt64List, list.len())
            }
            Self::Int(int) => {
                value.int64_value = *int;
                (sys::PJRT_NamedValue_kInt64, 1)
            }
            Self::Float(float) => {
                value.float_value = *float;
                (sys::PJRT_NamedValue_kFloat, 1)
            }
            Self::Bool(flag) => {
                value.bool_value = *flag;
                (sys::PJRT_NamedValue_kBool, 1)
            }
        };
        raw
    }

    /// # Safety
    /// `raw` must be a live value from a plugin.
    pub(crate) unsafe fn from_raw(raw: &sys::PJRT_NamedValue) -> Option<(String, Self)> {
        let (value, size) = (&raw.__bindgen_anon_1, raw.value_size);
        // SAFETY: the tag names the union's member, and the sizes are those of its arrays.
        unsafe {
            let value = match raw.type_ {
                sys::PJRT_NamedValue_kString => Self::String(text(value.string_value, size)),
                sys::PJRT_NamedValue_kInt64 => Self::Int(value.int64_value),
                sys::PJRT_NamedValue_kInt64List => {
                    Self::Ints(slice(value.int64_array_value, size).to_vec())
                }
                sys::PJRT_NamedValue_kFloat => Self::Float(value.float_value),
                sys::PJRT_NamedValue_kBool => Self::Bool(value.bool_value),
                _ => return None,
            };
            Some((text(raw.name, raw.name_size), value))
        }
    }
}

impl std::fmt::Display for Value {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::String(string) => f.write_str(string),
            Self::Int(int) => write!(f, "{int}"),
            Self::Ints(list) => write!(f, "{list:?}"),
            Self::Float(float) => write!(f, "{float}"),
            Self::Bool(flag) => write!(f, "{flag}"),
        }
    }
}

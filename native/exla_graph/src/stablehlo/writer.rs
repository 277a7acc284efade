//! Writes MLIR operations in their generic form.

use std::fmt::{self, Display, Write};

use crate::ElementType::{self, BF16, F16, F64, Pred, S64, U64};
use crate::{Class, Dims, Options, Precision, Target, TensorType, packing};

/// An SSA value.
#[derive(Clone)]
pub struct Value {
    pub id: usize,
    /// The type in the text, which is never packed inside a function.
    pub element: ElementType,
    pub dims: Dims,
    /// The type whose range the value is known to be in.
    pub declared: ElementType,
}

impl Value {
    pub fn rank(&self) -> usize {
        self.dims.len()
    }

    pub fn ty(&self) -> impl Display + '_ {
        fmt::from_fn(|f| {
            f.write_str("tensor<")?;
            self.dims.iter().try_for_each(|dim| write!(f, "{dim}x"))?;
            write!(f, "{}>", self.element.mlir())
        })
    }
}

impl Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "%{}", self.id)
    }
}

/// Items separated by commas.
pub fn join<I: IntoIterator<Item: Display> + Clone>(items: I) -> impl Display {
    fmt::from_fn(move |f| {
        let mut each = items.clone().into_iter().enumerate();
        each.try_for_each(|(i, item)| write!(f, "{}{item}", if i == 0 { "" } else { ", " }))
    })
}

/// A dense array attribute.
pub fn array<T: Display>(items: &[T]) -> String {
    format!("array<i64{}{}>", if items.is_empty() { "" } else { ": " }, join(items))
}

/// The low and high padding of each axis.
pub fn edges(padding: &[(i64, i64)]) -> String {
    let rows: Vec<_> = padding.iter().map(|(low, high)| format!("[{low}, {high}]")).collect();
    let data = if rows.is_empty() { String::new() } else { format!("[{}]", join(&rows)) };
    format!("dense<{data}> : tensor<{}x2xi64>", rows.len())
}

/// A string literal in which no byte can end the string.
pub fn quoted(bytes: &[u8]) -> String {
    let mut text = String::from('"');
    for &byte in bytes {
        if byte.is_ascii_alphanumeric() || byte == b'_' {
            text.push(byte as char);
        } else {
            let _ = write!(text, "\\{byte:02X}");
        }
    }
    text + "\""
}

pub struct Writer {
    pub text: String,
    pub precision: Precision,
    pub target: Target,
    pub split_matmuls: bool,
    pub queue_effects: bool,
    /// The types for which the text calls an identity function.
    pub identities: Vec<String>,
    next_id: usize,
}

impl Writer {
    pub fn new(&Options { precision, target, split_matmuls, queue_effects, .. }: &Options) -> Self {
        Self {
            text: String::new(),
            precision,
            target,
            split_matmuls,
            queue_effects,
            identities: Vec::new(),
            next_id: 0,
        }
    }

    pub fn fresh(&mut self, element: ElementType, dims: &[usize]) -> Value {
        self.next_id += 1;
        Value { id: self.next_id - 1, element, dims: dims.into(), declared: element }
    }

    pub fn fresh_like(&mut self, value: &Value) -> Value {
        Value { declared: value.declared, ..self.fresh(value.element, &value.dims) }
    }

    /// A value that stands for a tensor of type `ty` inside a function.
    pub fn fresh_for(&mut self, ty: &TensorType) -> Value {
        Value { declared: ty.element(), ..self.fresh(ty.element().unpacked(), ty.dims()) }
    }

    pub fn write(&mut self, text: fmt::Arguments<'_>) {
        let _ = self.text.write_fmt(text);
    }

    /// Starts an operation. Its regions may follow, and then [`Self::close`].
    pub fn open(&mut self, name: &str, operands: &[&Value], results: &[Value]) {
        let dialect = if name.contains('.') { "" } else { "stablehlo." };
        let equals = if results.is_empty() { "" } else { " = " };
        self.write(format_args!(
            "    {}{equals}\"{dialect}{name}\"({})",
            join(results),
            join(operands)
        ));
    }

    pub fn close(&mut self, attributes: &str, operands: &[&Value], results: &[Value]) {
        if !attributes.is_empty() {
            self.write(format_args!(" {{{attributes}}}"));
        }
        let inputs = join(operands.iter().map(|value| value.ty()));
        self.write(format_args!(" : ({inputs}) -> ({})\n", join(results.iter().map(Value::ty))));
    }

    /// Starts region number `index` of an open operation.
    pub fn open_region(&mut self, index: usize, parameters: &[Value]) {
        let typed = parameters.iter().map(|value| format!("{value}: {}", value.ty()));
        self.write(format_args!(
            "{}{{\n    ^bb0({}):\n",
            if index == 0 { " (" } else { ", " },
            join(typed)
        ));
    }

    pub fn close_region(&mut self, results: &[Value], last: bool) {
        self.emit_into("return", &results.iter().collect::<Vec<_>>(), "", &[]);
        self.text.push_str(if last { "    })" } else { "    }" });
    }

    /// Writes an open operation's only region, a function of scalars.
    pub fn scalar_region(
        &mut self,
        elements: &[ElementType],
        body: impl FnOnce(&mut Self, &[Value]) -> Vec<Value>,
    ) {
        let parameters: Vec<_> = elements.iter().map(|&element| self.fresh(element, &[])).collect();
        self.open_region(0, &parameters);
        let results = body(self, &parameters);
        self.close_region(&results, true);
    }

    pub fn emit_into(
        &mut self,
        name: &str,
        operands: &[&Value],
        attributes: &str,
        results: &[Value],
    ) {
        self.open(name, operands, results);
        self.close(attributes, operands, results);
    }

    pub fn emit(
        &mut self,
        name: &str,
        operands: &[&Value],
        attributes: &str,
        element: ElementType,
        dims: &[usize],
    ) -> Value {
        let result = self.fresh(element, dims);
        self.emit_into(name, operands, attributes, std::slice::from_ref(&result));
        result
    }

    /// Emits an op that only moves the elements of its first operand.
    pub fn rearrange(
        &mut self,
        name: &str,
        operands: &[&Value],
        attributes: &str,
        dims: &[usize],
    ) -> Value {
        Value {
            declared: operands[0].declared,
            ..self.emit(name, operands, attributes, operands[0].element, dims)
        }
    }

    /// Emits an elementwise op whose result has its last operand's type.
    pub fn map(&mut self, name: &str, operands: &[&Value]) -> Value {
        let last = operands[operands.len() - 1];
        self.emit(name, operands, "", last.element, &last.dims)
    }

    /// A tensor from its data in memory, or from one element that fills it.
    pub fn constant(&mut self, ty: &TensorType, bytes: &[u8]) -> Value {
        let element = ty.element();
        let dims = if bytes.len() == ty.byte_size() { ty.dims() } else { &[] };
        let mut unpacked = Vec::new();
        if element.is_packed() {
            unpacked.resize(dims.iter().product(), 0);
            packing::unpack(element, bytes, &mut unpacked);
        }
        let bytes = if element.is_packed() { &unpacked } else { bytes };
        // MLIR packs `i1` data, so truth values go as bytes.
        let stored = if element == Pred { ElementType::U8 } else { element.unpacked() };
        let value = Value {
            declared: if element == Pred { stored } else { element },
            ..self.fresh(stored, dims)
        };
        self.write(format_args!("    {value} = stablehlo.constant dense<\"0x"));
        let digit = |nibble: u8| b"0123456789ABCDEF"[usize::from(nibble)] as char;
        self.text.extend(bytes.iter().flat_map(|byte| [digit(byte >> 4), digit(byte & 15)]));
        self.write(format_args!("\"> : {}\n", value.ty()));
        let value = self.store(&value, element);
        self.broadcast(&value, ty.dims())
    }

    /// An integer, or the nearest float, with the type and shape of `like`.
    pub fn integer(&mut self, number: i128, like: &Value) -> Value {
        let scalar = self.scalar_integer(number, like.element);
        self.broadcast(&scalar, &like.dims)
    }

    pub fn scalar_integer(&mut self, number: i128, element: ElementType) -> Value {
        let source = match element {
            _ if element.is_integer() => element,
            _ if number < 0 => S64,
            _ => U64,
        };
        let value =
            self.constant(&TensorType::scalar(source), &number.to_le_bytes()[..source.bits() / 8]);
        self.convert(&value, element)
    }

    pub fn float(&mut self, number: f64, like: &Value) -> Value {
        let scalar = self.scalar_float(number, like.element);
        self.broadcast(&scalar, &like.dims)
    }

    pub fn scalar_float(&mut self, number: f64, element: ElementType) -> Value {
        let value = match element.component() {
            // GPUs match patterns with these two, and would not see them through a conversion.
            F16 | BF16 if number.is_nan() || number.to_bits() == 0 => {
                let nan: u16 = if element == F16 { 0x7E00 } else { 0x7FC0 };
                let bits = if number.is_nan() { nan } else { 0 };
                self.constant(&TensorType::scalar(element), &bits.to_le_bytes())
            }
            F64 => self.constant(&TensorType::scalar(F64), &number.to_le_bytes()),
            _ => {
                self.constant(&TensorType::scalar(ElementType::F32), &(number as f32).to_le_bytes())
            }
        };
        self.convert(&value, element)
    }

    /// `direction` is one of `EQ`, `NE`, `LT`, `LE`, `GT` and `GE`.
    pub fn compare(&mut self, direction: &str, left: &Value, right: &Value) -> Value {
        // The type is optional, but without it XLA folds signed constants as unsigned ones.
        let kind = match left.element.class() {
            Class::Signed => "SIGNED",
            Class::Unsigned | Class::Pred => "UNSIGNED",
            Class::Float | Class::Complex => "FLOAT",
        };
        self.compare_as(kind, direction, left, right)
    }

    pub fn compare_as(
        &mut self,
        kind: &str,
        direction: &str,
        left: &Value,
        right: &Value,
    ) -> Value {
        let attributes = format!(
            "comparison_direction = #stablehlo<comparison_direction {direction}>, \
             compare_type = #stablehlo<comparison_type {kind}>"
        );
        self.emit("compare", &[left, right], &attributes, Pred, &left.dims)
    }

    pub fn select(&mut self, condition: &Value, on_true: &Value, on_false: &Value) -> Value {
        self.map("select", &[condition, on_true, on_false])
    }
}

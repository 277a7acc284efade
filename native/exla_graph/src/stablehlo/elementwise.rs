//! Conversion, arithmetic, mathematics, comparison and selection.

use super::writer::{Value, Writer};
use crate::ElementType::{self, Pred, S64, U64};
use crate::{Binary, Class, Compare, Logical, TensorType, Unary};

/// Whether `one` is a narrow float, so that converting between it and `other` goes through `f32`.
fn is_narrow(one: ElementType, other: ElementType) -> bool {
    one.is_float() && one.bits() < 32 && other != ElementType::F32
}

impl Writer {
    /// Converts to a type that is not packed. Complex numbers lose their imaginary part.
    pub fn convert(&mut self, x: &Value, element: ElementType) -> Value {
        if x.element == element {
            x.clone()
        } else if element == Pred {
            let zero = self.integer(0, x);
            self.compare("NE", x, &zero)
        } else if x.element.is_complex() && !element.is_complex() {
            let real = self.component("real", x);
            self.convert(&real, element)
        } else if element.is_complex() && !x.element.is_complex() {
            let real = self.convert(x, element.component());
            let zero = self.float(0.0, &real);
            self.emit("complex", &[&real, &zero], "", element, &x.dims)
        } else if element == ElementType::F8E4M3FN {
            // This type has no infinity. Nx saturates where XLA would give NaN.
            let wide = self.convert(x, ElementType::F32);
            let limits = [-448.0, 448.0].map(|limit| self.float(limit, &wide));
            let clamped = self.clamp(&wide, &limits);
            self.emit("convert", &[&clamped], "", element, &x.dims)
        } else if is_narrow(x.element, element) || is_narrow(element, x.element) {
            let wide = self.convert(x, ElementType::F32);
            self.convert(&wide, element)
        } else {
            self.emit("convert", &[x], "", element, &x.dims)
        }
    }

    /// Converts to any type. A sub-byte integer stays a byte, brought into its range.
    pub fn store(&mut self, x: &Value, element: ElementType) -> Value {
        if x.declared == element {
            return x.clone();
        }
        let mut value = self.convert(x, element.unpacked());
        if element.is_packed() && x.element.class() >= Class::Float {
            let (min, max) = element.integer_range();
            let limits = [min, max].map(|limit| self.integer(limit, &value));
            value = self.clamp(&value, &limits);
        } else if element.is_packed() {
            let spare = self.integer(8 - element.bits() as i128, &value);
            let raised = self.map("shift_left", &[&value, &spare]);
            value = self.combine(Binary::RightShift, &raised, &spare);
        }
        value.declared = element;
        value
    }

    fn clamp(&mut self, x: &Value, [min, max]: &[Value; 2]) -> Value {
        let raised = self.map("maximum", &[x, min]);
        self.map("minimum", &[&raised, max])
    }

    /// `name` is `real`, `imag` or `abs`.
    pub fn component(&mut self, name: &str, x: &Value) -> Value {
        self.emit(name, &[x], "", x.element.component(), &x.dims)
    }

    pub fn conjugate(&mut self, x: &Value) -> Value {
        let (real, imag) = (self.component("real", x), self.component("imag", x));
        let negated = self.map("negate", &[&imag]);
        self.emit("complex", &[&real, &negated], "", x.element, &x.dims)
    }

    pub fn is_nan(&mut self, x: &Value) -> Value {
        self.compare("NE", x, x)
    }

    fn is_infinity(&mut self, x: &Value) -> Value {
        if x.element.is_complex() {
            let [real, imag] = ["real", "imag"].map(|part| {
                let part = self.component(part, x);
                self.is_infinity(&part)
            });
            return self.map("or", &[&real, &imag]);
        }
        let x = self.convert(x, x.element.to_floating());
        let (magnitude, infinity) = (self.map("abs", &[&x]), self.float(f64::INFINITY, &x));
        self.compare("EQ", &magnitude, &infinity)
    }

    pub fn unary(&mut self, op: Unary, x: &Value, out: &TensorType) -> Value {
        use Unary::*;
        let keeps_input = matches!(op, IsNan | IsInfinity | Abs | Real | Imag);
        let x = &self.convert(x, if keeps_input { x.element } else { out.element() }.working());
        let (class, bits) = (x.element.class(), out.element().bits() as i128);
        let name = match op {
            IsNan => return self.is_nan(x),
            IsInfinity => return self.is_infinity(x),
            Conjugate => return self.conjugate(x),
            Abs | Real | Imag if class == Class::Complex => return self.component(op.name(), x),
            Imag => return self.integer(0, x),
            Real => return x.clone(),
            Abs if class == Class::Unsigned => return x.clone(),
            Ceil | Floor | Round if class != Class::Float => return x.clone(),
            Sign if class == Class::Unsigned => return self.convert(x, Pred),
            Cbrt if class == Class::Complex => {
                let third = self.float(1.0 / 3.0, x);
                return self.map("power", &[x, &third]);
            }
            CountLeadingZeros | PopulationCount if bits < 8 => {
                let mask = self.integer((1 << bits) - 1, x);
                let own_bits = self.map("and", &[x, &mask]);
                let count = self.unary(op, &own_bits, &out.with_element(x.element));
                let spare = self.integer(if op == PopulationCount { 0 } else { 8 - bits }, x);
                return self.map("subtract", &[&count, &spare]);
            }
            // XLA's constant folding counts the bits of a negative number after widening it.
            CountLeadingZeros if class == Class::Signed => {
                let (count, zero) = (self.map(op.name(), &[x]), self.integer(0, x));
                let negative = self.compare("LT", x, &zero);
                return self.select(&negative, &zero, &count);
            }
            Cosh | Sinh | Acos | Asin | Atan | Acosh | Asinh | Atanh | Erf | Erfc | ErfInv => {
                return self.map(&format!("chlo.{}", op.name()), &[x]);
            }
            Exp => "exponential",
            Expm1 => "exponential_minus_one",
            Log1p => "log_plus_one",
            Sigmoid => "logistic",
            Cos => "cosine",
            Sin => "sine",
            Round => "round_nearest_afz",
            BitwiseNot => "not",
            PopulationCount => "popcnt",
            Log | Tan | Tanh | Sqrt | Rsqrt | Cbrt | Abs | Negate | Sign | Ceil | Floor
            | CountLeadingZeros => op.name(),
        };
        self.map(name, &[x])
    }

    /// Converts to `element` and broadcasts to the result's shape.
    fn align(&mut self, x: &Value, element: ElementType, out: &TensorType) -> Value {
        let x = self.convert(x, element);
        self.broadcast(&x, out.dims())
    }

    pub fn binary(&mut self, op: Binary, left: &Value, right: &Value, out: &TensorType) -> Value {
        let [left, right] = [left, right].map(|x| self.align(x, out.element().working(), out));
        self.combine(op, &left, &right)
    }

    /// Applies `op` to two values of one type.
    pub fn combine(&mut self, op: Binary, left: &Value, right: &Value) -> Value {
        use Binary::*;
        let name = match op {
            Pow if left.element.is_integer() => return self.integer_power(left, right),
            Pow => "power",
            Quotient | Remainder if left.element.is_integer() => {
                return self.integer_division(op, left, right);
            }
            Quotient => "divide",
            Min => "minimum",
            Max => "maximum",
            BitwiseAnd => "and",
            BitwiseOr => "or",
            BitwiseXor => "xor",
            LeftShift => "shift_left",
            RightShift if left.element.is_signed() => "shift_right_arithmetic",
            RightShift => "shift_right_logical",
            Add | Subtract | Multiply | Divide | Remainder | Atan2 => op.name(),
        };
        self.map(name, &[left, right])
    }

    /// XLA defines division by zero, but dies of SIGFPE when it folds one between constants.
    fn integer_division(&mut self, op: Binary, left: &Value, right: &Value) -> Value {
        let (zero, one) = (self.integer(0, right), self.integer(1, right));
        let by_zero = self.compare("EQ", right, &zero);
        let divisor = self.select(&by_zero, &one, right);
        let (name, fallback) = match op {
            Binary::Quotient => ("divide", self.integer(-1, left)),
            _ => ("remainder", left.clone()),
        };
        let result = self.map(name, &[left, &divisor]);
        self.select(&by_zero, &fallback, &result)
    }

    /// XLA's own integer power reads only six bits of the exponent.
    fn integer_power(&mut self, base: &Value, exponent: &Value) -> Value {
        let (zero, one) = (self.integer(0, base), self.integer(1, base));
        let (mut result, mut square, mut rest) = (one.clone(), base.clone(), exponent.clone());
        for _ in 0..base.element.bits() {
            let low_bit = self.map("and", &[&rest, &one]);
            let is_odd = self.compare("NE", &low_bit, &zero);
            let factor = self.select(&is_odd, &square, &one);
            result = self.map("multiply", &[&result, &factor]);
            square = self.map("multiply", &[&square, &square]);
            rest = self.map("shift_right_logical", &[&rest, &one]);
        }
        if !base.element.is_signed() {
            return result;
        }
        // A negative power truncates to zero, unless the base is 1 or -1.
        let magnitude = self.map("abs", &[base]);
        let (negative, not_unit) =
            (self.compare("LT", exponent, &zero), self.compare("NE", &magnitude, &one));
        let vanishes = self.map("and", &[&negative, &not_unit]);
        self.select(&vanishes, &zero, &result)
    }

    pub fn comparison(
        &mut self,
        op: Compare,
        left: &Value,
        right: &Value,
        out: &TensorType,
    ) -> Value {
        let direction = match op {
            Compare::Equal => "EQ",
            Compare::NotEqual => "NE",
            Compare::Greater => "GT",
            Compare::Less => "LT",
            Compare::GreaterEqual => "GE",
            Compare::LessEqual => "LE",
        };
        let element = left.element.comparing(right.element);
        let mut sides = [left, right].map(|x| self.align(x, element, out));
        // No type holds both, so a u64 that turned negative is replaced by an ordered pair.
        if let Some(wide) =
            [left, right].iter().position(|x| x.element == U64).filter(|_| element == S64)
        {
            let (zero, one) = (self.integer(0, &sides[0]), self.integer(1, &sides[0]));
            let wrapped = self.compare("LT", &sides[wide], &zero);
            sides[wide] = self.select(&wrapped, &one, &sides[wide].clone());
            sides[1 - wide] = self.select(&wrapped, &zero, &sides[1 - wide].clone());
        }
        self.compare(direction, &sides[0], &sides[1])
    }

    pub fn logical(&mut self, op: Logical, left: &Value, right: &Value, out: &TensorType) -> Value {
        let [left, right] = [left, right].map(|x| self.align(x, Pred, out));
        self.map(op.name().trim_start_matches("logical_"), &[&left, &right])
    }

    pub fn choose(&mut self, operands: &[Value], out: &TensorType) -> Value {
        let condition = self.align(&operands[0], Pred, out);
        let [on_true, on_false] =
            [1, 2].map(|i| self.align(&operands[i], out.element().unpacked(), out));
        self.select(&condition, &on_true, &on_false)
    }

    pub fn clip(&mut self, operands: &[Value], out: &TensorType) -> Value {
        let [x, min, max] =
            [0, 1, 2].map(|i| self.align(&operands[i], out.element().working(), out));
        self.clamp(&x, &[min, max])
    }
}

//! The places at which XLA must put a value in memory: where sub-byte integers are packed, and before
//! an update that may read what it overwrites.

use super::writer::{Value, Writer};

impl Writer {
    /// The value in the type that it has in memory.
    pub fn pack(&mut self, x: &Value) -> Value {
        if !x.declared.is_packed() {
            return x.clone();
        }
        let fenced = self.fence(x);
        self.emit("convert", &[&fenced], "", x.declared, &x.dims)
    }

    /// The inverse of [`Self::pack`].
    pub fn unpack(&mut self, x: &Value) -> Value {
        if !x.element.is_packed() {
            return x.clone();
        }
        let bytes = self.convert(x, x.element.unpacked());
        let mut value = self.fence(&bytes);
        value.declared = x.element;
        value
    }

    /// Keeps XLA from moving a transposition onto packed data, which makes it abort.
    fn fence(&mut self, x: &Value) -> Value {
        let flat = self.reshape(x, &[x.dims.iter().product()]);
        let held = self.map("optimization_barrier", &[&flat]);
        self.reshape(&held, &x.dims)
    }

    /// Makes XLA put `x` in memory. The CPU plugin drops barriers before it fuses ops, but it does
    /// not fuse through a call that it may not inline.
    pub fn materialize(&mut self, x: &Value) -> Value {
        let ty = x.ty().to_string();
        let number = self.identities.iter().position(|known| *known == ty).unwrap_or_else(|| {
            self.identities.push(ty);
            self.identities.len() - 1
        });
        let attributes = format!(
            "callee = @identity{number}, mhlo.frontend_attributes = {{inlineable = \"false\"}}"
        );
        self.rearrange("func.call", &[x], &attributes, &x.dims)
    }

    /// Writes the functions that [`Self::materialize`] has called.
    pub fn define_identities(&mut self) {
        for (number, ty) in std::mem::take(&mut self.identities).iter().enumerate() {
            self.write(format_args!(
                "  func.func private @identity{number}(%x: {ty}) -> {ty} {{\n    return %x : {ty}\n  }}\n"
            ));
        }
    }
}

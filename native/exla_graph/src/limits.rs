//! Bounds on what a caller may ask for. Each is far above real use.

pub const MAX_RANK: usize = 32;
pub const MAX_ELEMENTS: usize = 1 << 40;
pub const MAX_NODES: usize = 1_000_000;
/// How deep branches, loops and reducers may nest.
pub const MAX_NESTING: usize = 256;

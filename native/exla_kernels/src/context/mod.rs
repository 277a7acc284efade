//! What a kernel runs with: memory, and threads. Both belong to the thread that calls it.

pub mod affinity;
pub mod block;
pub mod cores;
pub mod room;
pub mod threads;
pub mod workspace;

//! Shared memory: the ranks' heaps, and the segments that users allocate.

pub mod budget;
pub mod heap;
pub mod mapping;
pub mod one_sided;
pub mod runs;
pub mod segment;

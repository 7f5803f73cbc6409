//! Executors run plans. None knows which operator a plan came from.

#[cfg(feature = "ascend")]
pub mod ascend;
pub mod cpu;
mod memory;

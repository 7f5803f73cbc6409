//! Executors run plans. None knows which operator a plan came from.

#[cfg(feature = "ascend")]
pub mod ascend;
mod cache;
pub mod cpu;

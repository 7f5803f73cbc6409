//! Executors run plans. None knows which operator a plan came from.

pub mod cpu;
mod memory;

//! The words that ranks write to each other, and how to wait for them (rules 2 to 8).

pub mod control;
pub mod signal;
pub mod sync;
pub mod wait;

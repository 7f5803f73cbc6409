//! Executors run calls. None knows which operator a call is of.

#[cfg(feature = "ascend")]
pub mod ascend;
mod cache;
pub mod cpu;
mod interface;
mod rendezvous;

pub use interface::{Executor, Fallback, Outcome};
pub use rendezvous::{FRAMEWORK_SOURCE, agree};

//! This process's groups.

mod group;
mod registry;

pub use registry::{find, register, release};

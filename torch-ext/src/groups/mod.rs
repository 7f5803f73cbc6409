//! This process's groups.

mod group;
mod queue;
mod registry;

pub use group::Group;
pub use queue::{IS_BACKGROUND, Queue};
pub use registry::{find, register, release};

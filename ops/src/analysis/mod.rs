//! Tools that read plans without running them.

pub mod explain;
pub mod model;
pub mod verify;

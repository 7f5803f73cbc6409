//! Plans as data, and what they are made for.

mod names;
pub mod plan;
pub mod problem;
pub mod profile;
pub mod region;

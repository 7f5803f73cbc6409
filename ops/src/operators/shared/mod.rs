//! Checks and schedules that several operators have in common.

pub mod by_table;
pub mod collective;
pub mod dense;
pub mod experts;
pub mod partials;
pub mod quantised;
pub mod routed;
mod scales;
pub mod top_k;

//! Fused compute-communication operators.
//!
//! A call goes through three stages, each ignorant of the next:
//!
//! 1. One of the [`operators`] checks its arguments, and reduces them to a [`call::Problem`] on
//!    plain matrices.
//! 2. Its planner turns the problem into an [`ir::Plan`] for an [`ir::Profile`].
//! 3. An [`executor`] runs the plan, without knowing which operator it came from.
//!
//! [`analysis`] proves, times and describes plans without running them.
//!
//! Only the module `torch` is a stable interface. All else is public for this workspace's sake.

pub mod analysis;
mod builder;
pub mod call;
pub mod collectives;
pub mod executor;
pub mod ir;
pub mod operators;
pub mod settings;
pub mod tensor;
#[cfg(feature = "tch")]
pub mod torch;
pub mod trace;

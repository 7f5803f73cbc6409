//! Fused compute-communication operators.
//!
//! A call goes through three stages, each ignorant of the next:
//!
//! 1. [`semantics`] checks a request, and reduces it to a [`Problem`] on plain matrices.
//! 2. [`planners`] turn the problem into a [`Plan`] for a [`Profile`].
//! 3. An executor runs the plan, without knowing which operator it came from.
//!
//! [`Group`] ties them to a team of ranks, and [`verify`] proves plans correct. [`model`] times
//! plans without running them, [`explain`] describes them, and [`trace`] records real runs.

pub mod analysis;
mod builder;
pub mod executor;
pub mod ir;
pub mod planners;
pub mod semantics;
mod settings;
pub mod tensor;
#[cfg(feature = "tch")]
pub mod torch;
pub mod trace;

pub use executor::cpu::Group;
pub use ir::plan::Plan;
pub use ir::problem::{Matrix, Operand, Pattern, PerOperand, Problem, Routing};
pub use ir::profile::Profile;
pub use ir::region::{Block, Buffer, Region, Span, Stage};
pub use settings::{Backend, Isa, Settings};
pub use shmem_symm::Hosts;

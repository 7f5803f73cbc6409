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

mod builder;
mod cache;
pub mod executor;
pub mod explain;
mod group;
pub mod layout;
pub mod model;
mod names;
pub mod plan;
pub mod planners;
mod pledges;
mod problem;
mod profile;
mod region;
pub mod semantics;
mod settings;
pub mod tensor;
#[cfg(feature = "tch")]
pub mod torch;
pub mod trace;
pub mod verify;

pub use group::Group;
pub use plan::Plan;
pub use problem::{Matrix, Operand, Pattern, PerOperand, Problem, Routing};
pub use profile::Profile;
pub use region::{Block, Buffer, Region, Span, Stage};
pub use settings::{Backend, Isa, Settings};
pub use shmem_symm::Hosts;

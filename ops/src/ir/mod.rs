//! Plans as data, and the targets that they are made for.

mod elem;
mod epilogue;
mod group_scales;
mod names;
mod operand;
mod plan;
mod profile;
mod region;
mod table_step;
mod top_k;
mod unpack_ring;

pub use elem::Elem;
pub use epilogue::Epilogue;
pub use group_scales::GroupScales;
pub use operand::{Access, Matrix, Operand, Operands, Role};
pub use plan::{Core, Event, Flag, Lane, Plan, Reduction, Step};
pub use profile::Profile;
pub use region::{Block, Buffer, Region, Span, Stage};
pub use shmem_symm::Hosts;
pub use table_step::{GroupedMatmul, RowMove, Stacked, TableStep};
pub use top_k::{Activation, Direction, LEAST_ENDED_SHARES, MAX_PHASES, Table, Tables, TopK};
pub use unpack_ring::{Quantised, QuantisedWeights, UnpackRing};

//! What every operator is made of, and how its arguments become a call. No operator is named here.

mod arguments;
pub(crate) mod checks;
mod context;
mod npu_obstacle;
mod operator;
mod pair_counts;
pub(crate) mod plan_size;
mod problem;
mod sample;
mod schema;
mod shapes;
mod survey;

pub use arguments::{Arguments, Indices, Value};
pub use checks::Refusal;
pub(crate) use context::Context;
pub use context::{Allocator, NoMemory};
pub use operator::{Call, Halves, Operator};
pub(crate) use pair_counts::{PairCount, PairCounts, checksum};
pub use problem::{Problem, Routing};
pub use sample::Sample;
pub use schema::{Kind, Parameter};
pub use shapes::{Extent, Results, Shape};
pub(crate) use survey::Survey;

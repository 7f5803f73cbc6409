//! Tensors as the caller's framework describes them, and their views as matrices.

mod dtype;
mod overlap;
mod strided;
mod view;

pub use dtype::DType;
pub use strided::{Device, Dims, Tensor};
pub use view::{Axis, Level, Sharding, View};

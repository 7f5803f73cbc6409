//! CPU tile engines: [`Engine::matmul`], [`copy`] and [`reduce`] on strided matrices.
//!
//! Every call runs on the calling thread and gives the same bits each time.
//!
//! ```
//! use shmem_cpu::{Axis, Mat, MatMut, Tile, engines};
//!
//! let (rows, cols) = (Axis::strided(2, 2), Axis::strided(2, 1));
//! let a = Mat::new(&[1.0f32, 2.0, 3.0, 4.0], rows, cols);
//! let bias = Mat::new(&[0.5f32, 0.25], Axis::strided(2, 0), cols);
//! let mut c = [0.0f32; 4];
//! let tile = Tile { a, b: a.transposed(), addend: Some(bias), c: MatMut::new(&mut c, rows, cols) };
//! engines()[0].matmul(tile);
//! assert_eq!(c, [5.5, 11.25, 11.5, 25.25]);
//! ```

mod copy;
mod denormals;
mod elem;
mod engine;
mod experts;
mod fold;
mod int8;
mod mat;
mod matmul;
mod prefetch;
mod reduce;
mod scratch;
mod side_by_side;
mod simd;
mod stream;
mod sums;
#[cfg(test)]
mod tests;
mod tile;

pub use denormals::with_denormals;
pub use elem::{Elem, Scalar};
pub use engine::{Engine, copy, engines, reduce, vendor_is_faster};
pub use experts::{Activation, gated, weighted_sum};
pub use fold::fold;
pub use int8::{MAX_INT8_DEPTH, Scales};
pub use mat::{Axis, Mat, MatMut};
pub use matmul::GroupScales;
pub use stream::{copy_past_cache, copy_uncached};
pub use tile::Tile;

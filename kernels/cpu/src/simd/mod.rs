//! The few vector operations that the kernels are written in.
//!
//! Generic code gets an instruction set's features only by being inlined into [`Simd::enter`].
//! So everything that handles vectors is `#[inline(always)]`, closures included.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod cpu;
mod lane_sums;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
mod vector;

pub(crate) use cpu::{
    CACHE_LINE_BYTES, has_fast_string_moves, is_intel, l2_bytes, matrix_unit_elems, prefetch,
    prefetch_soon,
};
pub(crate) use lane_sums::{sum_lanes, sum_quads};
#[cfg(target_arch = "aarch64")]
pub(crate) use neon::Neon;
pub(crate) use portable::Portable;
pub(crate) use vector::{MAX_LANES, QUAD_LANES, Simd, Staging, gather};
#[cfg(target_arch = "x86_64")]
pub(crate) use {avx2::Avx2, avx512::Avx512};

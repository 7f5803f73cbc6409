//! What torch does for the CPU executor: it lends its threads, and its matmul.

use shmem_cpu::{Axis, Elem, Engine, Tile};
use shmem_ops::executor::cpu::CpuFramework;
use shmem_ops::tensor::DType;

use super::ffi::PoolJob;
use super::ffi::bridge::{self, Blob};
use super::invocation::Invocation;

/// torch's matmul as a tile engine.
pub struct TorchEngine;

impl CpuFramework for Invocation {
    fn engine(&self) -> Option<&dyn Engine> {
        Some(&TorchEngine)
    }

    fn thread_count(&self) -> usize {
        bridge::thread_count().unwrap_or(1).max(1)
    }

    fn parallel_for(&self, workers: usize, job: &(dyn Fn(usize) + Sync)) {
        if bridge::parallel_for(workers, &PoolJob(job)).is_err() {
            // One worker finishes whatever the pool left.
            job(0);
        }
    }
}

impl Engine for TorchEngine {
    fn name(&self) -> &'static str {
        "torch"
    }

    fn matmul(&self, mut tile: Tile<'_>) {
        let Some(([a, b, addend, c], dtype)) = blobs(&mut tile) else {
            return shmem_cpu::engines()[0].matmul(tile);
        };
        // SAFETY: the blobs describe the tile's matrices, and we hold its `c` exclusively.
        let outcome = unsafe { bridge::matmul(&a, &b, &addend, &c, dtype) };
        outcome.unwrap_or_else(|error| panic!("torch's matmul failed: {error}"));
    }
}

/// The tile as torch takes it: evenly strided, not empty, and all of one type.
fn blobs(tile: &mut Tile<'_>) -> Option<([Blob; 4], i32)> {
    let types = [(Elem::BF16, DType::BF16), (Elem::F16, DType::F16), (Elem::F32, DType::F32)];
    let (factors, dtype) = types.into_iter().find(|entry| entry.0 == tile.a.elem())?;
    // oneDNN pads an odd depth in a way that turns an infinity in the last column into NaN.
    if factors == Elem::BF16 && tile.a.cols().len() % 2 == 1 {
        return None;
    }
    let level = |axis: Axis<'_>| match axis {
        Axis::Strided { len: len @ 1.., stride_elems } => Some((len as i64, stride_elems as i64)),
        _ => None,
    };
    let blob = |address: usize, elem: Elem, rows: Axis<'_>, cols: Axis<'_>| {
        let (rows, cols) = (level(rows)?, level(cols)?);
        let (shape, strides_elems) = ([rows.0, cols.0], [rows.1, cols.1]);
        (elem == factors).then_some(Blob { address, shape, strides_elems })
    };
    let input = |m: shmem_cpu::Mat<'_>| blob(m.as_ptr() as usize, m.elem(), m.rows(), m.cols());
    let addend = tile.addend.map_or(Some(Blob::default()), input)?;
    let c = blob(tile.c.as_mut_ptr() as usize, tile.c.elem(), tile.c.rows(), tile.c.cols())?;
    Some(([input(tile.a)?, input(tile.b)?, addend, c], dtype.code))
}

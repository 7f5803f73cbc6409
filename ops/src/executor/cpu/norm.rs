//! The root-mean-square norm of rows. The kernels convert between types and strides.

use shmem_cpu::{Axis, Mat, MatMut};

/// Squares are summed in this many interleaved sums, whatever the CPU's vectors, so that every rank
/// gets the same bits.
const SUMS: usize = 32;

/// `dst = src / sqrt(mean(src^2) + eps) * gamma`, a row at a time.
pub fn rms_norm(src: Mat<'_>, gamma: Mat<'_>, eps: f32, dst: MatMut<'_>) {
    let (rows, cols) = src.shape();
    let (one, along) = (Axis::strided(1, cols), Axis::strided(cols, 1));
    let convert = |from: Mat<'_>, to: MatMut<'_>| shmem_cpu::reduce(&[from], 1.0, None, to);
    // The zeros after a row add nothing to its sums.
    let (mut factors, mut values) =
        (vec![0.0_f32; cols], vec![0.0_f32; cols.next_multiple_of(SUMS)]);
    convert(gamma, MatMut::new(&mut factors, one, along));
    for row in 0..rows {
        convert(src.block(row..row + 1, 0..cols), MatMut::new(&mut values, one, along));
        let scale = 1.0 / (sum_of_squares(&values) / cols as f32 + eps).sqrt();
        values.iter_mut().zip(&factors).for_each(|(x, factor)| *x = *x * scale * factor);
        convert(Mat::new(&values, one, along), dst.block(row..row + 1, 0..cols));
    }
}

fn sum_of_squares(values: &[f32]) -> f32 {
    let mut sums = [0.0; SUMS];
    for chunk in values.chunks_exact(SUMS) {
        sums.iter_mut().zip(chunk).for_each(|(sum, x)| *sum += x * x);
    }
    sums.iter().sum()
}

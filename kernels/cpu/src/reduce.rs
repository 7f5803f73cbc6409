//! Summing matrices in f32 and rounding once.

use crate::mat::pieces;
use crate::scratch::with_scratch;
use crate::simd::Simd;
use crate::sums::{SQUARE_SIDE, Sums};
use crate::{Mat, MatMut};

/// The sums in a block of whole rows. Small blocks keep the streams of all parts going.
const BLOCK_ELEMS: usize = 1024;

pub(crate) fn reduce_with<S: Simd>(
    simd: S,
    parts: &[Mat<'_>],
    divisor: f32,
    addend: Option<Mat<'_>>,
    dst: MatMut<'_>,
) {
    assert!(!parts.is_empty(), "reduce needs a part");
    for mat in parts.iter().chain(&addend).chain([&dst.as_mat()]) {
        assert!(mat.elem().is_float(), "reduce needs floats");
        assert_eq!(mat.shape(), dst.shape(), "reduce needs one shape");
    }
    if dst.rows().is_empty() || dst.cols().is_empty() {
        return;
    }
    if let (&[a, b], None) = (parts, addend)
        && crate::stream::try_sum(simd, [a, b], divisor, dst)
    {
        return;
    }
    // Sums run along the rows of the first part; the epilogue transposes them if it must.
    let flip = parts[0].is_column_major();
    let turn = |mat| if flip { Mat::transposed(mat) } else { mat };
    let (addend, dst) = (addend.map(turn), if flip { dst.transposed() } else { dst });
    let (m, n) = dst.shape();
    let transposes =
        dst.as_mat().is_column_major() || parts.iter().any(|&part| turn(part).is_column_major());
    let block_elems = if transposes { SQUARE_SIDE * SQUARE_SIDE } else { BLOCK_ELEMS };
    let block_cols =
        n.next_multiple_of(S::LANES).min(if transposes { SQUARE_SIDE } else { block_elems });
    with_scratch(|scratch| {
        for rows in pieces(0..m, block_elems / block_cols) {
            for cols in pieces(0..n, block_cols) {
                let block = |mat| Mat::block(mat, rows.clone(), cols.clone());
                let mut sums = Sums::new(simd, scratch.sums, (rows.len(), cols.len()), block_cols);
                sums.assign(block(turn(parts[0])));
                for &part in &parts[1..] {
                    sums.add(block(turn(part)));
                }
                if divisor != 1.0 {
                    sums.divide(divisor);
                }
                sums.finish(addend.map(block), dst.block(rows.clone(), cols), scratch.spare);
            }
        }
    });
}

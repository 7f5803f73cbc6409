//! Copying between any two layouts.

use crate::mat::pieces;
use crate::simd::{MAX_LANES, Simd};
use crate::{Elem, Mat, MatMut};

/// The side of the blocks in which a transposition proceeds, so that both sides use whole cache
/// lines before losing them.
const BLOCK_ELEMS: usize = 64;

pub(crate) fn copy_with<S: Simd>(simd: S, mut src: Mat<'_>, mut dst: MatMut<'_>) {
    assert_eq!((src.elem(), src.shape()), (dst.elem(), dst.shape()), "copy needs like matrices");
    if src.rows().is_empty() || src.cols().is_empty() {
        return;
    }
    if dst.as_mat().is_column_major() {
        (src, dst) = (src.transposed(), dst.transposed());
    }
    let transposes = dst.cols().is_contiguous() && src.is_column_major();
    // SAFETY: the matrices are alike and not empty, and each arm checks the layout and size it needs.
    unsafe {
        match src.elem().size_bytes() {
            _ if src.cols().is_contiguous() && dst.cols().is_contiguous() => copy_rows(src, dst),
            2 if transposes => simd.enter(
                #[inline(always)]
                || transpose(simd, Elem::BF16, src, dst),
            ),
            4 if transposes => simd.enter(
                #[inline(always)]
                || transpose(simd, Elem::F32, src, dst),
            ),
            1 => copy_elements::<1>(src, dst),
            2 => copy_elements::<2>(src, dst),
            4 => copy_elements::<4>(src, dst),
            8 => copy_elements::<8>(src, dst),
            16 => copy_elements::<16>(src, dst),
            size_bytes => panic!("elements of {size_bytes} bytes are not supported"),
        }
    }
}

/// # Safety
/// The matrices are alike, not empty, and have contiguous rows.
unsafe fn copy_rows(src: Mat<'_>, dst: MatMut<'_>) {
    let (rows, cols) = src.shape();
    let row_bytes = cols * src.elem().size_bytes();
    let dense = [src.rows(), dst.rows()].iter().all(|axis| axis.stride_elems() == Some(cols));
    // SAFETY: each arm copies whole rows, which follow one another if `dense`.
    unsafe {
        match row_bytes {
            _ if dense => src.at(0, 0).copy_to(dst.at(0, 0), rows * row_bytes),
            1 => copy_short_rows::<1>(src, dst, row_bytes),
            2..4 => copy_short_rows::<2>(src, dst, row_bytes),
            4..8 => copy_short_rows::<4>(src, dst, row_bytes),
            8..16 => copy_short_rows::<8>(src, dst, row_bytes),
            16..=32 => copy_short_rows::<16>(src, dst, row_bytes),
            _ => (0..rows).for_each(|i| src.at(i, 0).copy_to(dst.at(i, 0), row_bytes)),
        }
    }
}

/// Copies each row as two overlapping moves, which costs less than a call to `memcpy`.
///
/// # Safety
/// As for [`copy_rows`], and rows are `row_bytes` long, which is from `MOVE` to `2 * MOVE`.
unsafe fn copy_short_rows<const MOVE: usize>(src: Mat<'_>, dst: MatMut<'_>, row_bytes: usize) {
    for i in 0..src.rows().len() {
        for start in [0, row_bytes - MOVE] {
            // SAFETY: the move ends inside the row.
            unsafe { src.at(i, 0).add(start).copy_to(dst.at(i, 0).add(start), MOVE) };
        }
    }
}

/// # Safety
/// The matrices are alike, with elements of `SIZE` bytes.
unsafe fn copy_elements<const SIZE: usize>(src: Mat<'_>, dst: MatMut<'_>) {
    // Eight columns of a column-major source fit in one cache set, whatever their stride.
    let block_cols = if src.is_column_major() { 8 } else { src.cols().len() };
    for rows in pieces(0..src.rows().len(), BLOCK_ELEMS) {
        for cols in pieces(0..src.cols().len(), block_cols) {
            for i in rows.clone() {
                for j in cols.clone() {
                    // SAFETY: `(i, j)` is an element of both.
                    unsafe { src.at(i, j).copy_to(dst.at(i, j), SIZE) };
                }
            }
        }
    }
}

/// Moves squares through registers as if they held `carrier`, whose conversions keep every bit.
///
/// # Safety
/// The matrices are alike, with elements as large as `carrier`. The columns of `src` and the
/// rows of `dst` are contiguous.
#[inline(always)]
unsafe fn transpose<S: Simd>(simd: S, carrier: Elem, src: Mat<'_>, dst: MatMut<'_>) {
    for band in pieces(0..src.rows().len(), BLOCK_ELEMS) {
        for cols in pieces(0..src.cols().len(), S::LANES) {
            for rows in pieces(band.clone(), S::LANES) {
                let mut square = [simd.splat(0.0); MAX_LANES];
                for (v, j) in square.iter_mut().zip(cols.clone()) {
                    // SAFETY: these rows of column `j` are contiguous.
                    *v = unsafe { simd.load(carrier, src.at(rows.start, j), rows.len()) };
                }
                simd.transpose(&mut square);
                for (&v, i) in square.iter().zip(rows) {
                    // SAFETY: these columns of row `i` are contiguous.
                    unsafe { simd.store(carrier, dst.at(i, cols.start), cols.len(), v) };
                }
            }
        }
    }
}

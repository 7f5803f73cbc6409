//! Few rows of `a` against a `b` that is contiguous along K: dot products, reading `b` once, in place.

use super::pack::pack_rows;
use super::prefetch::Ahead;
use super::product::{Product, Vector};
use super::scratch::{Scratch, padded_words};
use super::{Tile, even_step, tune};
use crate::Mat;
use crate::mat::pieces;
use crate::simd::Simd;

/// The columns of a register tile.
const TILE_COLS: usize = 4;
const BLOCK_COLS: usize = 4096;
const BLOCK_WORDS: usize = 2048;

/// Whether this kernel can take the tile, and beats outer products, which would leave lanes idle.
pub(super) fn suits<P: Product>(tile: &Tile<'_>) -> bool {
    let (m, k, _) = tile.shape();
    // Each result ends in a sum over lanes, which a short K does not repay.
    tile.b.rows().is_contiguous() && m <= tune(4, P::LANES * 3 / 4) && k >= m * P::VECTOR_ELEMS / 2
}

pub(super) fn multiply<P: Product>(product: P, tile: Tile<'_>, scratch: Scratch<'_>) {
    assert!(tile.b.rows().is_contiguous());
    let (m, k, n) = tile.shape();
    let tile_rows = even_step(m, P::Simd::REGISTERS / 8, 1);
    for block in pieces(0..n, BLOCK_COLS).map(|cols| tile.block(0..m, cols)) {
        let n = block.b.cols().len();
        let stride_words = padded_words(n);
        scratch.sums[..m * stride_words].fill(0.0);
        for depth in pieces(0..k, even_step(k, BLOCK_WORDS * P::WORD_ELEMS, P::VECTOR_ELEMS)) {
            let a = pack_rows(product, block.a.block(0..m, depth.clone()), scratch.rows);
            let b = block.b.transposed().block(0..n, depth.clone());
            let steps = m.div_ceil(tile_rows) * depth.len().div_ceil(P::VECTOR_ELEMS);
            let lead = tune(5, 4);
            product.enter(
                #[inline(always)]
                || {
                    for cols in pieces(0..n, TILE_COLS) {
                        let next = b.block(
                            n.min(cols.start + lead)..n.min(cols.end + lead),
                            0..depth.len(),
                        );
                        let ahead =
                            &mut scratch.prefetcher.plan(&[(lead > 0).then_some(next)], steps);
                        let b = b.block(cols.clone(), 0..depth.len());
                        for rows in pieces(0..m, tile_rows) {
                            let out = &mut scratch.sums[rows.start * stride_words + cols.start..];
                            let a = a.block(rows, 0..a.cols().len());
                            // SAFETY: `a` is packed, and `b` is checked above; they have the same depth.
                            unsafe {
                                match a.rows().len() {
                                    1 => add_dots::<P, 1>(product, a, b, out, stride_words, ahead),
                                    2 => add_dots::<P, 2>(product, a, b, out, stride_words, ahead),
                                    3 => add_dots::<P, 3>(product, a, b, out, stride_words, ahead),
                                    _ => add_dots::<P, 4>(product, a, b, out, stride_words, ahead),
                                }
                            }
                        }
                    }
                },
            );
        }
        block.finish(product.simd(), scratch.sums, stride_words);
    }
}

/// Adds the dot product of row `r` of `a` and row `c` of `b` to `out[r * stride_words + c]`.
/// Missing rows of `b` repeat its last row.
///
/// # Safety
/// `a` is `ROWS` rows from [`pack_rows`]. `b` has contiguous rows of `P::ELEM`, of the same depth.
#[inline(always)]
unsafe fn add_dots<P: Product, const ROWS: usize>(
    product: P,
    a: Mat<'_>,
    b: Mat<'_>,
    out: &mut [f32],
    stride_words: usize,
    ahead: &mut Ahead<'_>,
) {
    let simd = product.simd();
    let (cols, depth) = b.shape();
    let a_rows: [*const f32; ROWS] = std::array::from_fn(|r| a.at(r, 0).cast());
    let b_rows: [*const u8; TILE_COLS] = std::array::from_fn(|c| b.at(c.min(cols - 1), 0));
    let mut sums = [[simd.splat(0.0); TILE_COLS]; ROWS];
    let whole = depth / P::VECTOR_ELEMS;
    for vector in 0..whole {
        ahead.step();
        // SAFETY: the rows have this many whole vectors.
        unsafe { step(product, a_rows, b_rows, vector, P::VECTOR_ELEMS, &mut sums) };
    }
    if let count @ 1.. = depth % P::VECTOR_ELEMS {
        // SAFETY: `b` has `count` more elements, and `a` is padded to a whole vector.
        unsafe { step(product, a_rows, b_rows, whole, count, &mut sums) };
    }
    for (r, row) in sums.into_iter().enumerate() {
        for (out, sum) in out[r * stride_words..][..TILE_COLS].iter_mut().zip(row) {
            *out += simd.sum_lanes(sum);
        }
    }
}

/// # Safety
/// At index `vector`, the rows of `a` have a whole vector and those of `b` have `count` elements.
#[inline(always)]
unsafe fn step<P: Product, const ROWS: usize>(
    product: P,
    a_rows: [*const f32; ROWS],
    b_rows: [*const u8; TILE_COLS],
    vector: usize,
    count: usize,
    sums: &mut [[Vector<P>; TILE_COLS]; ROWS],
) {
    let mut b_words = [product.simd().splat(0.0); TILE_COLS];
    for (v, b_row) in b_words.iter_mut().zip(b_rows) {
        // SAFETY: the caller vouches for the elements.
        *v = unsafe {
            product.load_along(b_row.add(vector * P::VECTOR_ELEMS * P::ELEM_BYTES), count)
        };
    }
    for (row, a_row) in sums.iter_mut().zip(a_rows) {
        // SAFETY: the caller vouches for the vector.
        let a_words = unsafe { product.simd().read(a_row.add(vector * P::LANES)) };
        for (sum, b_words) in row.iter_mut().zip(b_words) {
            *sum = product.mul_add(a_words, b_words, *sum);
        }
    }
}

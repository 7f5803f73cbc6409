//! Few rows of `a` against a `b` that is contiguous along N: adds multiples of the rows of `b` to
//! sums in the cache, reading `b` once, in place.

use super::pack::{load_across, pack_rows};
use super::product::Product;
use super::scratch::{Scratch, padded_words};
use super::{Tile, even_step, tune};
use crate::Mat;
use crate::mat::pieces;
use crate::simd::Simd;

const BLOCK_WORDS: usize = 512;

/// Whether this kernel can take the tile, and has too few rows to repay packing `b`.
pub(super) fn suits<P: Product>(tile: &Tile<'_>) -> bool {
    let (m, _, n) = tile.shape();
    let b = tile.b;
    b.cols().is_contiguous()
        && b.rows().stride_elems().is_some()
        && m <= tune(6, 32)
        && n >= 4 * P::LANES
}

pub(super) fn multiply<P: Product>(product: P, tile: Tile<'_>, scratch: Scratch<'_>) {
    let (m, k, n) = tile.shape();
    let max_cols = (tune(7, 32768) / m).min(4096) / 64 * 64;
    for block in pieces(0..n, even_step(n, max_cols, 64)).map(|cols| tile.block(0..m, cols)) {
        let n = block.b.cols().len();
        let stride_words = padded_words(n.next_multiple_of(4 * P::LANES));
        let sums = &mut scratch.sums[..m * stride_words];
        sums.fill(0.0);
        for depth in pieces(0..k, BLOCK_WORDS * P::WORD_ELEMS) {
            let a = pack_rows(product, block.a.block(0..m, depth.clone()), scratch.rows);
            let b = block.b.block(depth, 0..n).transposed();
            // SAFETY: `a` is packed, `suits` checks `b`, and the stride covers whole tiles.
            product.enter(
                #[inline(always)]
                || unsafe {
                    match (P::Simd::REGISTERS, P::LANES) {
                        (32, 16) => add_multiples::<P, 8, 2>(product, a, b, sums, stride_words),
                        (32, _) => add_multiples::<P, 4, 4>(product, a, b, sums, stride_words),
                        _ => add_multiples::<P, 4, 2>(product, a, b, sums, stride_words),
                    }
                },
            );
        }
        block.finish(product.simd(), sums, stride_words);
    }
}

/// Holds `WORDS` by `VECTORS` vectors of `b` in registers while every row of `a` passes.
///
/// # Safety
/// `a` comes from [`pack_rows`], and `WORDS` divides `LANES`. `b` is of the same depth, with K along
/// its evenly spaced, contiguous columns. `sums` has a row of whole tiles for each row of `a`.
#[inline(always)]
unsafe fn add_multiples<P: Product, const WORDS: usize, const VECTORS: usize>(
    product: P,
    a: Mat<'_>,
    b: Mat<'_>,
    sums: &mut [f32],
    stride_words: usize,
) {
    let simd = product.simd();
    let (n, b_stride_elems) = (b.rows().len(), b.cols().offset(1));
    let (a_start, a_stride_words) = (a.as_ptr().cast::<f32>(), a.rows().offset(1));
    for word in (0..a.cols().len()).step_by(WORDS) {
        for j in (0..n).step_by(VECTORS * P::LANES) {
            let mut b_words = [[simd.splat(0.0); VECTORS]; WORDS];
            for (w, row) in b_words.iter_mut().enumerate() {
                for (v, words) in row.iter_mut().enumerate() {
                    let j = (j + v * P::LANES).min(n - 1);
                    // SAFETY: the caller vouches for the layout, and `j` is in range.
                    *words = unsafe { load_across(product, b, b_stride_elems, j, word + w) };
                }
            }
            for i in 0..a.rows().len() {
                // SAFETY: `a` is padded to whole vectors, and `sums` to whole tiles.
                unsafe {
                    let out = sums.as_mut_ptr().add(i * stride_words + j);
                    let mut row = [simd.splat(0.0); VECTORS];
                    for (v, sum) in row.iter_mut().enumerate() {
                        *sum = simd.read(out.add(v * P::LANES));
                    }
                    for (w, b_words) in b_words.iter().enumerate() {
                        let a_word = simd.splat(*a_start.add(i * a_stride_words + word + w));
                        for (sum, &b_word) in row.iter_mut().zip(b_words) {
                            *sum = product.mul_add(b_word, a_word, *sum);
                        }
                    }
                    for (v, sum) in row.into_iter().enumerate() {
                        simd.write(out.add(v * P::LANES), sum);
                    }
                }
            }
        }
    }
}

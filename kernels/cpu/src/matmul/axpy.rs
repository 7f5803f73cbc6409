//! Few rows of `a` against a `b` that is contiguous along N: adds multiples of the rows of `b` to
//! sums in the cache, reading `b` once, in place.

use super::Order;
use super::pack::{address_across, load_across, pack_rows, prefetch_across};
use super::product::{Product, Vector};
use crate::mat::{even_step, pieces};
use crate::scratch::{Scratch, padded_words};
use crate::simd::{CACHE_LINE_BYTES, Simd};
use crate::sums::Sums;
use crate::{Mat, Tile};

/// The depth of a register tile. It divides every vector length, to which `a` is padded.
const TILE_WORDS: usize = 4;
const BLOCK_WORDS: usize = 512;
/// The sums that stay in the level 1 cache.
const BLOCK_SUMS: usize = 8192;
/// Memory serves shorter runs than this badly.
const MIN_BLOCK_COLS: usize = 256;
const MAX_ROWS: usize = 40;

/// Whether this kernel can take the tile, and has too few rows to repay packing `b`.
pub(super) fn suits<P: Product>(tile: &Tile<'_>) -> bool {
    let (m, _, n) = tile.shape();
    let b = tile.b;
    b.cols().is_contiguous()
        && b.rows().stride_elems().is_some()
        && m <= MAX_ROWS
        && n >= P::TILE_VECTORS * P::LANES
}

pub(super) fn multiply<P: Product>(product: P, tile: Tile<'_>, order: Order, scratch: Scratch<'_>) {
    assert!(suits::<P>(&tile));
    let (m, k, n) = tile.shape();
    let tile_cols = P::TILE_VECTORS * P::LANES;
    let max_cols = (BLOCK_SUMS / m).max(MIN_BLOCK_COLS) / tile_cols * tile_cols;
    for mut block in
        pieces(0..n, even_step(n, max_cols, tile_cols)).map(|cols| tile.block(0..m, cols))
    {
        let n = block.b.cols().len();
        let stride_words = padded_words(n.next_multiple_of(tile_cols));
        let sums = &mut scratch.sums[..m * stride_words];
        sums.fill(0.0);
        if let Some(addend) = block.addend.take_if(|_| order == Order::Sequential) {
            Sums::new(product.simd(), sums, (m, n), stride_words).assign(addend);
        }
        for depth in pieces(0..k, BLOCK_WORDS * P::WORD_ELEMS) {
            let a = pack_rows(product, block.a.block(0..m, depth.clone()), scratch.rows);
            let b = block.b.block(depth, 0..n).transposed();
            // SAFETY: `a` is packed, `suits` checks `b`, and the stride covers whole tiles.
            product.enter(
                #[inline(always)]
                || unsafe {
                    match const { P::TILE_VECTORS } {
                        4 => add_multiples::<P, 4>(product, a, b, sums, stride_words),
                        _ => add_multiples::<P, 2>(product, a, b, sums, stride_words),
                    }
                },
            );
        }
        block.finish(product.simd(), sums, stride_words, scratch.spare);
    }
}

/// Holds `TILE_WORDS` by `VECTORS` vectors of `b` in registers while every row of `a` passes.
///
/// # Safety
/// `a` comes from [`pack_rows`]. `b` is of the same depth, with K along
/// its evenly spaced, contiguous columns. `sums` has a row of whole tiles for each row of `a`.
#[inline(always)]
unsafe fn add_multiples<P: Product, const VECTORS: usize>(
    product: P,
    a: Mat<'_>,
    b: Mat<'_>,
    sums: &mut [f32],
    stride_words: usize,
) {
    let simd = product.simd();
    let (n, b_stride_elems) = (b.rows().len(), b.cols().offset(1));
    let (depth, b_stride_bytes) = (b.cols().len(), b_stride_elems.wrapping_mul(P::ELEM_BYTES));

    let (a_start, a_stride_words) = (a.as_ptr().cast::<f32>(), a.rows().offset(1));
    for word in (0..a.cols().len()).step_by(TILE_WORDS) {
        for j in (0..n).step_by(VECTORS * P::LANES) {
            let mut b_words = [[simd.splat(0.0); VECTORS]; TILE_WORDS];
            if j + VECTORS * P::LANES <= n && (word + TILE_WORDS) * P::WORD_ELEMS <= depth {
                for (w, row) in b_words.iter_mut().enumerate() {
                    for (v, words) in row.iter_mut().enumerate() {
                        let j = j + v * P::LANES;
                        if (v * P::LANES * P::ELEM_BYTES).is_multiple_of(CACHE_LINE_BYTES) {
                            prefetch_across::<P>(b, b_stride_elems, j, word + w + 2 * TILE_WORDS);
                        }
                        let src =
                            address_across::<P>(b, b_stride_elems, j, (word + w) * P::WORD_ELEMS);
                        // SAFETY: the whole tile lies inside `b`.
                        *words = unsafe {
                            product.load_across(src, b_stride_bytes, P::WORD_ELEMS, P::LANES)
                        };
                    }
                }
            } else {
                // SAFETY: the caller vouches for the layout, and `j` is in range.
                b_words = product.enter(
                    #[inline(always)]
                    move || unsafe { load_edge(product, b, j, word) },
                );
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

/// A register tile that reaches past the end of `b`. Its surplus columns go unused.
///
/// # Safety
/// `b` has evenly spaced, contiguous columns, and has row `j`.
#[inline(always)]
unsafe fn load_edge<P: Product, const VECTORS: usize>(
    product: P,
    b: Mat<'_>,
    j: usize,
    word: usize,
) -> [[Vector<P>; VECTORS]; TILE_WORDS] {
    let mut tile = [[product.simd().splat(0.0); VECTORS]; TILE_WORDS];
    for (w, row) in tile.iter_mut().enumerate() {
        for (words, j) in row.iter_mut().zip((j..b.rows().len()).step_by(P::LANES)) {
            // SAFETY: the caller vouches for the layout, and `j` is in range.
            *words = unsafe { load_across(product, b, b.cols().offset(1), j, word + w) };
        }
    }
    tile
}

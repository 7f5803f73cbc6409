//! The general kernel: outer products of broadcast words of `a` with packed panels of `b`.
//!
//! A block of `b` is packed once and stays in the level 2 cache. The rows of `a` stream past it in
//! groups, in place where they already consist of words.

use std::ops::Range;

use super::pack::{Panels, as_rows, is_rows_of_words, pack_panels};
use super::product::{Product, Vector};
use super::{Tile, even_step};
use crate::mat::pieces;
use crate::prefetch::Ahead;
use crate::scratch::{LINE_WORDS, PANELS_WORDS, SUMS_WORDS, Scratch, WORD_BYTES, padded_words};
use crate::simd::{Simd, l2_bytes};
use crate::{Axis, Mat};

/// The rows of a register tile.
const TILE_ROWS: usize = 6;
/// A tile of one panel needs more rows to hide the multiply's latency.
const TALL_TILE_ROWS: usize = 2 * TILE_ROWS;
/// The rows that are packed, prefetched and finished together: whole tiles and whole vectors.
const GROUP_ROWS: usize = 48;
/// The words along K between two pauses to prefetch.
const STEP_WORDS: usize = 32;
/// The most words along K, and the most columns, in a block.
const BLOCK_WORDS: usize = 512;
const BLOCK_COLS: usize = 512;

/// How a problem is cut to fit the caches and the scratch memory.
struct Blocks {
    rows: usize,
    cols: usize,
    depth_elems: usize,
}

impl Blocks {
    fn new<P: Product>(tile: &Tile<'_>) -> Self {
        let (m, k, n) = tile.shape();
        // A column-major `a` is transposed once for each block, so shallow, wide blocks suit it.
        let max_words = if tile.a.is_column_major() { BLOCK_WORDS / 2 } else { BLOCK_WORDS };
        let depth_elems = even_step(k, max_words * P::WORD_ELEMS, LINE_WORDS * P::WORD_ELEMS);
        let tile_cols = P::TILE_VECTORS * P::LANES;
        // Half of the cache holds panels. The bounds allow one tile, and leave room for padding.
        let budget_words =
            (l2_bytes() / 2 / WORD_BYTES).clamp(tile_cols * BLOCK_WORDS, PANELS_WORDS * 7 / 8);
        let max_cols = (budget_words * P::WORD_ELEMS / depth_elems).min(BLOCK_COLS);
        let cols = even_step(n, max_cols / tile_cols * tile_cols, tile_cols);
        // Sums outlive their group only if K takes several blocks.
        let max_rows = SUMS_WORDS / padded_words(cols) / GROUP_ROWS * GROUP_ROWS;
        let rows = if depth_elems >= k { m } else { even_step(m, max_rows, GROUP_ROWS) };
        Self { rows, cols, depth_elems }
    }
}

/// Roughly the time that [`multiply`] takes, counted in multiply instructions.
pub(super) fn cost<P: Product>(tile: &Tile<'_>) -> f32 {
    // What it costs to handle one vector.
    const READ: f32 = 1.0;
    const WIDEN: f32 = 4.0;
    const PACK_PANEL: f32 = 16.0;
    const TRANSPOSE_ROWS: f32 = 32.0;
    const FINISH: f32 = 8.0;
    const FINISH_TRANSPOSED: f32 = 24.0;
    const GATHER_ELEM: f32 = 4.0;

    let (m, k, n) = tile.shape();
    let blocks = Blocks::new::<P>(tile);
    let words = k.div_ceil(P::WORD_ELEMS) as f32;
    let pack = |src: Mat<'_>, vector_cost: f32| {
        let gathers = !src.rows().is_contiguous() && !src.cols().is_contiguous();
        let vectors = src.rows().len() as f32 * words / P::LANES as f32;
        vectors * if gathers { GATHER_ELEM * P::VECTOR_ELEMS as f32 } else { vector_cost }
    };
    let a_cost = match tile.a.is_column_major() {
        true => TRANSPOSE_ROWS,
        false if is_rows_of_words::<P>(tile.a) => READ,
        false => WIDEN,
    };
    let finish_cost = if tile.c.as_mat().is_column_major() { FINISH_TRANSPOSED } else { FINISH };
    let result_vectors = m.next_multiple_of(TILE_ROWS) as f32 * n.div_ceil(P::LANES) as f32;
    result_vectors * (words + finish_cost)
        + pack(tile.a, a_cost) * n.div_ceil(blocks.cols) as f32
        + pack(tile.b.transposed(), PACK_PANEL) * m.div_ceil(blocks.rows) as f32
}

pub(super) fn multiply<P: Product>(product: P, tile: Tile<'_>, mut scratch: Scratch<'_>) {
    let (m, _, n) = tile.shape();
    let blocks = Blocks::new::<P>(&tile);
    for cols in pieces(0..n, blocks.cols) {
        for rows in pieces(0..m, blocks.rows) {
            multiply_block(
                product,
                tile.block(rows, cols.clone()),
                blocks.depth_elems,
                &mut scratch,
            );
        }
    }
}

/// Multiplies a block whose sums fit in the scratch memory, in blocks of `depth_elems` along K.
fn multiply_block<P: Product>(
    product: P,
    tile: Tile<'_>,
    depth_elems: usize,
    scratch: &mut Scratch<'_>,
) {
    let (m, k, n) = tile.shape();
    let (stride_words, keeps_sums) = (padded_words(n), depth_elems < k);
    for depth in pieces(0..k, depth_elems) {
        let (first, last) = (depth.start == 0, depth.end == k);
        let b =
            pack_panels(product, tile.b.block(depth.clone(), 0..n).transposed(), scratch.panels);
        for rows in pieces(0..m, GROUP_ROWS) {
            let a = as_rows(product, tile.a.block(rows.clone(), depth.clone()), scratch.rows);
            let sums = &mut scratch.sums[if keeps_sums { rows.start * stride_words } else { 0 }..];
            let group = tile.block(rows.clone(), 0..n);

            let next_a = tile.a.block(rows.end..m.min(rows.end + GROUP_ROWS), depth.clone());
            let next_sums = (keeps_sums && rows.end < m).then(|| {
                let rows = Axis::strided(next_a.rows().len(), stride_words);
                Mat::new(&sums[GROUP_ROWS * stride_words..], rows, Axis::strided(n, 1))
            });
            // Short products leave no time to hide the fetching of `c` in.
            let c = (last && b.depth_words >= 4 * STEP_WORDS).then_some(group.c.as_mat());
            let ahead = scratch.prefetcher.plan(
                product.simd(),
                [Some(next_a), c, next_sums],
                prefetch_steps::<P>(rows.len(), b),
            );

            Group { product, a, b, sums, stride_words, first, ahead }.multiply();
            if last {
                group.finish(product.simd(), sums, stride_words, scratch.spare);
            }
        }
    }
}

/// How often [`Group::multiply`] pauses to prefetch.
fn prefetch_steps<P: Product>(rows: usize, b: Panels<'_>) -> usize {
    let strips = rows.div_ceil(if b.count == 1 { TALL_TILE_ROWS } else { TILE_ROWS });
    strips * b.count.div_ceil(P::TILE_VECTORS) * b.depth_words.div_ceil(STEP_WORDS)
}

/// The product of up to [`GROUP_ROWS`] rows of words with a block of panels.
struct Group<'a, P> {
    product: P,
    a: Mat<'a>,
    b: Panels<'a>,
    sums: &'a mut [f32],
    stride_words: usize,
    /// Whether to overwrite the sums rather than add to them.
    first: bool,
    ahead: Ahead<'a>,
}

impl<P: Product> Group<'_, P> {
    fn multiply(mut self) {
        let (rows, count) = (self.a.rows().len(), self.b.count);
        if count == 1 {
            (0..rows)
                .step_by(TALL_TILE_ROWS)
                .for_each(|i| self.strip::<TALL_TILE_ROWS, 1>(i, 0..1));
            return;
        }
        let width = even_step(count, P::TILE_VECTORS, 1);
        let rest = count % width;
        for i in (0..rows).step_by(TILE_ROWS) {
            for (width, panels) in [(width, 0..count - rest), (rest, count - rest..count)] {
                match width {
                    0 => {}
                    1 => self.strip::<TILE_ROWS, 1>(i, panels),
                    2 => self.strip::<TILE_ROWS, 2>(i, panels),
                    3 if P::TILE_VECTORS >= 3 => self.strip::<TILE_ROWS, 3>(i, panels),
                    4 if P::TILE_VECTORS >= 4 => self.strip::<TILE_ROWS, 4>(i, panels),
                    _ => unreachable!(),
                }
            }
        }
    }

    /// A row of register tiles. Rows past the end of `a` repeat its last row, and their sums go unused.
    fn strip<const ROWS: usize, const WIDTH: usize>(&mut self, i: usize, panels: Range<usize>) {
        self.product.enter(
            #[inline(always)]
            move || {
                let Self { product, a, b, stride_words, first, mut ahead, .. } = *self;
                let simd = product.simd();
                let a_rows =
                    std::array::from_fn(|r| a.at((i + r).min(a.rows().len() - 1), 0).cast());
                for panel in panels.step_by(WIDTH) {
                    let b = Panels {
                        words: &b.words[panel * b.stride_words..][..WIDTH * b.stride_words],
                        ..b
                    };
                    let out = &mut self.sums[i * stride_words + panel * P::LANES..];
                    let out = out[..(ROWS - 1) * stride_words + WIDTH * P::LANES].as_mut_ptr();
                    // SAFETY: `a` is as deep as `b`, which was sliced to `WIDTH` panels.
                    let sums =
                        unsafe { register_tile::<P, ROWS, WIDTH>(product, a_rows, b, &mut ahead) };
                    for (r, row) in sums.into_iter().enumerate() {
                        for (p, sum) in row.into_iter().enumerate() {
                            // SAFETY: `out` was sliced to cover the tile.
                            unsafe {
                                let out = out.add(r * stride_words + p * P::LANES);
                                simd.write(
                                    out,
                                    if first { sum } else { simd.add(simd.read(out), sum) },
                                );
                            }
                        }
                    }
                }
                self.ahead = ahead;
            },
        );
    }
}

/// # Safety
/// `b` has `WIDTH` panels, and each of `a_rows` has as many words as they do.
#[inline(always)]
unsafe fn register_tile<P: Product, const ROWS: usize, const WIDTH: usize>(
    product: P,
    a_rows: [*const f32; ROWS],
    b: Panels<'_>,
    ahead: &mut Ahead<'_>,
) -> [[Vector<P>; WIDTH]; ROWS] {
    let simd = product.simd();
    let mut sums = [[simd.splat(0.0); WIDTH]; ROWS];
    for words in pieces(0..b.depth_words, STEP_WORDS) {
        ahead.step();
        for word in words {
            let mut b_words = [simd.splat(0.0); WIDTH];
            for (p, v) in b_words.iter_mut().enumerate() {
                // SAFETY: each panel has a vector for every word.
                *v = unsafe {
                    simd.read(b.words.as_ptr().add(p * b.stride_words + word * P::LANES))
                };
            }
            for (row, a_row) in sums.iter_mut().zip(a_rows) {
                // SAFETY: the caller vouches for the word.
                let a_word = simd.splat(unsafe { a_row.add(word).read_unaligned() });
                for (sum, b_word) in row.iter_mut().zip(b_words) {
                    *sum = product.mul_add(b_word, a_word, *sum);
                }
            }
        }
    }
    sums
}

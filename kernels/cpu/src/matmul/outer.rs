//! The general kernel: outer products of broadcast words of `a` with packed panels of `b`.
//!
//! A block of `b` is packed once and stays in the level 2 cache. The rows of `a` stream past it in
//! groups, in place where they already consist of words.

use super::pack::{Panels, as_rows, is_rows_of_words, pack_panels};
use super::prefetch::Ahead;
use super::product::Product;
use super::scratch::{LINE_WORDS, PANELS_WORDS, SUMS_WORDS, Scratch, padded_words};
use super::{Tile, even_step, tune};
use crate::mat::pieces;
use crate::simd::{Simd, l2_bytes};
use crate::{Axis, Mat};

/// The rows of a register tile.
const TILE_ROWS: usize = 6;
/// A tile of one panel needs more rows to hide the multiply's latency.
const TALL_TILE_ROWS: usize = 2 * TILE_ROWS;
/// The rows that are packed, prefetched and finished together: whole tiles and whole vectors.
const GROUP_ROWS: usize = 48;

/// The panels of a register tile.
const fn tile_panels<P: Product>() -> usize {
    P::Simd::REGISTERS / 8
}

/// How a problem is cut to fit the caches and the scratch memory.
struct Blocks {
    rows: usize,
    cols: usize,
    depth_elems: usize,
}

impl Blocks {
    fn new<P: Product>(tile: &Tile<'_>) -> Self {
        let (m, k, n) = tile.shape();
        let max_words = tune(0, 512);
        let depth_elems = even_step(k, max_words * P::WORD_ELEMS, LINE_WORDS * P::WORD_ELEMS);
        let tile_cols = tile_panels::<P>() * P::LANES;
        let budget_words = (l2_bytes() / 4 * tune(1, 8) / 16).clamp(32 << 10, PANELS_WORDS * 7 / 8);
        let max_cols = (budget_words * P::WORD_ELEMS / depth_elems).min(tune(2, 512));
        let cols = even_step(n, max_cols / tile_cols * tile_cols, tile_cols);
        // Sums outlive their group only if K takes several blocks.
        let max_rows = SUMS_WORDS / padded_words(cols) / GROUP_ROWS * GROUP_ROWS;
        let rows = if depth_elems >= k { m } else { even_step(m, max_rows, GROUP_ROWS) };
        Self { rows, cols, depth_elems }
    }
}

/// Roughly the time that [`multiply`] takes, in multiply instructions.
pub(super) fn cost<P: Product>(tile: &Tile<'_>) -> f32 {
    let (m, k, n) = tile.shape();
    let blocks = Blocks::new::<P>(tile);
    let words = k.div_ceil(P::WORD_ELEMS) as f32;
    let pack = |src: Mat<'_>, vector_cost: f32| {
        let gathers = !src.rows().is_contiguous() && !src.cols().is_contiguous();
        let vectors = src.rows().len() as f32 * words / P::LANES as f32;
        vectors * if gathers { 4.0 * P::VECTOR_ELEMS as f32 } else { vector_cost }
    };
    let a_cost = match tile.a.is_column_major() {
        true => 24.0,
        false if is_rows_of_words::<P>(tile.a) => 1.0,
        false => 4.0,
    };
    let finish_cost = if tile.c.as_mat().is_column_major() { 24.0 } else { 8.0 };
    let result_vectors = m.next_multiple_of(TILE_ROWS) as f32 * n.div_ceil(P::LANES) as f32;
    result_vectors * (words + finish_cost)
        + pack(tile.a, a_cost) * n.div_ceil(blocks.cols) as f32
        + pack(tile.b.transposed(), 16.0) * m.div_ceil(blocks.rows) as f32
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

fn multiply_block<P: Product>(
    product: P,
    tile: Tile<'_>,
    depth_elems: usize,
    scratch: &mut Scratch<'_>,
) {
    let (m, k, n) = tile.shape();
    let stride_words = padded_words(n);
    for depth in pieces(0..k, depth_elems) {
        let (first, last) = (depth.start == 0, depth.end == k);
        let b =
            pack_panels(product, tile.b.block(depth.clone(), 0..n).transposed(), scratch.panels);
        for rows in pieces(0..m, GROUP_ROWS) {
            let a = as_rows(product, tile.a.block(rows.clone(), depth.clone()), scratch.rows);
            let sums =
                &mut scratch.sums[if first && last { 0 } else { rows.start * stride_words }..];
            let group = tile.block(rows.clone(), 0..n);

            let next_a = tile.a.block(rows.end..m.min(rows.end + GROUP_ROWS), depth.clone());
            let steps = rows.len().div_ceil(TILE_ROWS)
                * b.count.div_ceil(tile_panels::<P>())
                * b.depth_words.div_ceil(LINE_WORDS);
            let steps = if b.count == 1 { steps.div_ceil(2) } else { steps };
            let next_sums = (!(first && last) && rows.end < m && tune(3, 1) == 1).then(|| {
                Mat::new(
                    &sums[GROUP_ROWS * stride_words..],
                    Axis::strided(next_a.rows().len(), stride_words),
                    Axis::strided(n, 1),
                )
            });
            let soon = [Some(next_a), last.then_some(group.c.as_mat()), next_sums];
            let prefetcher = &mut *scratch.prefetcher;
            let ahead = product.enter(
                #[inline(always)]
                || prefetcher.plan(&soon, steps),
            );

            Group { product, a, b, sums, stride_words, first, ahead }.multiply();
            if last {
                group.finish(product.simd(), sums, stride_words);
            }
        }
    }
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
        let rows = self.a.rows().len();
        if self.b.count == 1 {
            return (0..rows)
                .step_by(TALL_TILE_ROWS)
                .for_each(|i| self.tile::<TALL_TILE_ROWS, 1>(i, 0));
        }
        let step = even_step(self.b.count, tile_panels::<P>(), 1);
        for i in (0..rows).step_by(TILE_ROWS) {
            for panels in pieces(0..self.b.count, step) {
                match panels.len() {
                    1 => self.tile::<TILE_ROWS, 1>(i, panels.start),
                    2 => self.tile::<TILE_ROWS, 2>(i, panels.start),
                    3 if tile_panels::<P>() >= 3 => self.tile::<TILE_ROWS, 3>(i, panels.start),
                    4 if tile_panels::<P>() >= 4 => self.tile::<TILE_ROWS, 4>(i, panels.start),
                    _ => unreachable!(),
                }
            }
        }
    }

    /// One register tile. Rows past the end of `a` repeat its last row, and their sums go unused.
    #[inline(always)]
    fn tile<const ROWS: usize, const PANELS: usize>(&mut self, i: usize, panel: usize) {
        self.product.enter(
            #[inline(always)]
            move || {
                let Self { product, a, b, stride_words, mut ahead, .. } = *self;
                let simd = product.simd();
                let a_rows: [*const f32; ROWS] =
                    std::array::from_fn(|r| a.at((i + r).min(a.rows().len() - 1), 0).cast());
                let b_start = b.words[panel * b.stride_words..][..PANELS * b.stride_words].as_ptr();
                let out = &mut self.sums[i * stride_words + panel * P::LANES..];
                let out = out[..(ROWS - 1) * stride_words + PANELS * P::LANES].as_mut_ptr();

                let mut sums = [[simd.splat(0.0); PANELS]; ROWS];
                for line in pieces(0..b.depth_words, LINE_WORDS) {
                    ahead.step();
                    for word in line {
                        let mut b_words = [simd.splat(0.0); PANELS];
                        for (p, v) in b_words.iter_mut().enumerate() {
                            // SAFETY: each of these panels has a vector for every word.
                            *v = unsafe {
                                simd.read(b_start.add(p * b.stride_words + word * P::LANES))
                            };
                        }
                        for (row, a_row) in sums.iter_mut().zip(a_rows) {
                            // SAFETY: the rows of `a` have as many words as the panels.
                            let a_word = simd.splat(unsafe { a_row.add(word).read_unaligned() });
                            for (sum, b_word) in row.iter_mut().zip(b_words) {
                                *sum = product.mul_add(b_word, a_word, *sum);
                            }
                        }
                    }
                }
                for (r, row) in sums.into_iter().enumerate() {
                    for (p, sum) in row.into_iter().enumerate() {
                        // SAFETY: `out` was sliced to cover the tile.
                        unsafe {
                            let out = out.add(r * stride_words + p * P::LANES);
                            simd.write(
                                out,
                                if self.first { sum } else { simd.add(simd.read(out), sum) },
                            );
                        }
                    }
                }
                self.ahead = ahead;
            },
        );
    }
}

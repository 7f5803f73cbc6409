//! The general kernel: outer products of broadcast words of `a` with packed panels of `b`.
//!
//! A block of `b` is packed once and stays in the level 2 cache. The rows of `a` stream past it in
//! groups, in place where they already consist of words.

use super::group::{RowGroup, STEP_WORDS, TILE_ROWS, prefetch_steps};
use super::integer_pairs::{self, Groups};
use super::pack::{as_rows, is_rows_of_words, pack_panels};
use super::product::Product;
use super::quads::{self, Quads};
use super::{Factors, Order, quantised};
use crate::mat::{even_step, pieces};
use crate::scratch::{LINE_WORDS, PANELS_WORDS, SUMS_WORDS, Scratch, WORD_BYTES, padded_words};
use crate::simd::{QUAD_LANES, Simd, l2_bytes};
use crate::sums::Sums;
use crate::{Axis, Elem, Mat, Tile};

/// The rows that are packed, prefetched and finished together: whole tiles and whole vectors.
const GROUP_ROWS: usize = 48;
/// The words along K in a block, and in a deep one.
const BLOCK_WORDS: usize = 512;
const DEEP_WORDS: usize = 2 * BLOCK_WORDS;
/// The most columns in a block.
const BLOCK_COLS: usize = 2048;
/// Among more panels than this, one that is part empty costs little.
const RAGGED_BELOW_PANELS: usize = 20;

/// How a problem is cut to fit the caches and the scratch memory.
struct Blocks {
    rows: usize,
    cols: usize,
    depth_elems: usize,
}

impl Blocks {
    fn new<P: Product>(tile: &Tile<'_>) -> Self {
        let (m, k, n) = tile.shape();
        let tile_cols = P::TILE_VECTORS * P::LANES;
        // Half of the cache holds panels. The bounds allow one tile, and leave room for padding.
        let budget_words =
            (l2_bytes() / 2 / WORD_BYTES).clamp(tile_cols * BLOCK_WORDS, PANELS_WORDS * 13 / 16);
        // A column-major `a` is transposed once for each block, so shallow, wide blocks suit it.
        // They suit a core that fetches slowly too. Few columns leave room for deep ones, which
        // read `a` in longer runs.
        let max_words = match tile.a.is_column_major() {
            true => BLOCK_WORDS / 2,
            false if n.next_multiple_of(tile_cols) * DEEP_WORDS <= budget_words => DEEP_WORDS,
            false if P::fetches_slowly() => BLOCK_WORDS / 2,
            false => BLOCK_WORDS,
        };
        let depth_elems = even_step(k, max_words * P::WORD_ELEMS, LINE_WORDS * P::WORD_ELEMS);
        let max_cols = (budget_words * P::WORD_ELEMS / depth_elems).min(BLOCK_COLS);
        let cols = even_step(n, max_cols / tile_cols * tile_cols, tile_cols);
        // Sums outlive their group only if K takes several blocks.
        let max_rows = SUMS_WORDS / padded_words(cols) / GROUP_ROWS * GROUP_ROWS;
        let rows = if depth_elems >= k { m } else { even_step(m, max_rows, GROUP_ROWS) };
        Self { rows, cols, depth_elems }
    }
}

/// How many of the last columns go through dot products, which pad less than a panel does.
fn ragged_cols<P: Product>(Factors { tile, scales, order }: &Factors<'_>) -> usize {
    let (_, k, n) = tile.shape();
    let rest = n % P::LANES;
    let repays = (P::LANES..RAGGED_BELOW_PANELS * P::LANES).contains(&n)
        && rest.next_multiple_of(P::LANES / QUAD_LANES) < P::LANES
        && k >= 4 * STEP_WORDS * P::WORD_ELEMS;
    let is_allowed = scales.is_none() && *order == Order::Any && tile.a.cols().is_contiguous();
    if repays && is_allowed && P::Simd::IS_TUNED { rest } else { 0 }
}

/// Roughly the time that [`multiply`] takes, counted in multiply instructions.
pub(super) fn cost<P: Product>(factors @ Factors { tile, .. }: &Factors<'_>) -> f32 {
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
    let unit = if ragged_cols::<P>(factors) > 0 { P::LANES / QUAD_LANES } else { P::LANES };
    let result_vectors =
        m.next_multiple_of(TILE_ROWS) as f32 * n.next_multiple_of(unit) as f32 / P::LANES as f32;
    result_vectors * (words + finish_cost)
        + pack(tile.a, a_cost) * n.div_ceil(blocks.cols) as f32
        + pack(tile.b.transposed(), PACK_PANEL) * m.div_ceil(blocks.rows) as f32
}

pub(super) fn multiply<P: Product>(product: P, factors: Factors<'_>, mut scratch: Scratch<'_>) {
    let (m, _, n) = factors.tile.shape();
    let blocks = Blocks::new::<P>(&factors.tile);
    for cols in pieces(0..n, blocks.cols) {
        for rows in pieces(0..m, blocks.rows) {
            multiply_block(
                product,
                factors.block(rows, cols.clone()),
                blocks.depth_elems,
                &mut scratch,
            );
        }
    }
}

/// Multiplies a block whose sums fit in the scratch memory, in blocks of `depth_elems` along K.
fn multiply_block<P: Product>(
    product: P,
    factors: Factors<'_>,
    depth_elems: usize,
    scratch: &mut Scratch<'_>,
) {
    let (tile, is_sequential) = (factors.tile, factors.order == Order::Sequential);
    let (m, k, n) = tile.shape();
    let (stride_words, keeps_sums) = (padded_words(n), depth_elems < k);
    let panel_cols = n - ragged_cols::<P>(&factors);
    let (quad_words, panels) = scratch.panels.split_at_mut(P::LANES * DEEP_WORDS);
    // Rows of f32 or the inputs' own type leave straight from the registers, so that their stores overlap
    // the next tile's multiplies. Their sums start from the addend.
    let is_direct = panel_cols == n
        && [P::ELEM, Elem::F32].contains(&tile.c.elem())
        && tile.c.cols().is_contiguous();
    for depth in pieces(0..k, depth_elems) {
        let last = depth.end == k;
        let b_cols = |cols| tile.b.block(depth.clone(), cols).transposed();
        let quantised = factors.quantised().map(|b| b.block(depth.clone(), 0..n));
        let integers = quantised.filter(|_| P::WORD_ELEMS == 2);
        let b = match quantised {
            Some(b) if const { P::WORD_ELEMS == 2 } => {
                integer_pairs::pack_panels(product.simd(), b, scratch.rows, panels)
            }
            Some(b) => quantised::pack_panels(product.simd(), b, scratch.rows, panels),
            None => pack_panels(product, b_cols(0..panel_cols), panels),
        };
        let ragged = (panel_cols < n)
            .then(|| Quads::pack(product, b_cols(panel_cols..n), scratch.rows, quad_words));
        for rows in pieces(0..m, GROUP_ROWS) {
            let a = as_rows(product, tile.a.block(rows.clone(), depth.clone()), scratch.rows);
            let sums = &mut scratch.sums[if keeps_sums { rows.start * stride_words } else { 0 }..];
            let mut group = tile.block(rows.clone(), 0..n);
            let mut first = depth.start == 0;
            if let Some(addend) =
                group.addend.take_if(|_| is_direct || is_sequential).filter(|_| first)
            {
                Sums::new(product.simd(), sums, addend.shape(), stride_words).assign(addend);
                first = false;
            }

            let next_a = tile.a.block(rows.end..m.min(rows.end + GROUP_ROWS), depth.clone());
            let next_sums = (keeps_sums && rows.end < m && !P::fetches_slowly()).then(|| {
                let rows = Axis::strided(next_a.rows().len(), stride_words);
                Mat::new(&sums[GROUP_ROWS * stride_words..], rows, Axis::strided(n, 1))
            });
            // A core that fetches slowly would stall on asking for what the tiles read in place.
            let next_a =
                Some(next_a).filter(|&a| !(P::fetches_slowly() && is_rows_of_words::<P>(a)));
            // Short products leave no time to hide the fetching of `c` in.
            let c = (last && b.depth_words >= 4 * STEP_WORDS).then_some(group.c.as_mat());
            let ahead = scratch.prefetcher.plan(
                product.simd(),
                [next_a, c, next_sums],
                prefetch_steps::<P>(rows.len(), b),
            );

            let direct = (last && is_direct).then_some(group.c);
            let words = product.words();
            RowGroup {
                product: words,
                a,
                b,
                groups: integers.map(|b| Groups::new(words, a, b, scratch.spare)),
                sums,
                stride_words,
                first,
                is_sequential,
                direct,
                ahead,
            }
            .multiply();
            if const { P::Simd::IS_TUNED }
                && let Some(ragged) = ragged
            {
                let out = &mut sums[panel_cols..];
                if first {
                    (0..rows.len()).for_each(|i| out[i * stride_words..][..P::LANES].fill(0.0));
                }
                let a = group.a.block(0..rows.len(), depth.clone());
                // SAFETY: `ragged_cols` checked that `a` is contiguous along this same depth.
                unsafe { quads::add_dots(product, ragged, a, out, stride_words) };
            }
            if last && !is_direct {
                group.finish(product.simd(), sums, stride_words, scratch.spare);
            }
        }
    }
}

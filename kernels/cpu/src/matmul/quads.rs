//! Dot products for more rows than fit in registers one to a vector, or for a short K.
//!
//! A vector holds a quad, four words along K, from each of `LANES / 4` rows of `a`. It is multiplied
//! by a repeated quad of `b`. So few rows still fill the lanes, and each load of `b` feeds several
//! multiplies.

use std::ops::Range;

use super::pack::pack_rows;
use super::product::{Product, Vector};
use crate::Mat;
use crate::mat::{even_step, pieces};
use crate::simd::{CACHE_LINE_BYTES, QUAD_LANES, Simd, gather, prefetch, sum_quads};

/// The rows of `b` in a register tile.
pub(super) const TILE_COLS: usize = 6;

/// The rows of `a` in a register tile.
pub(super) const fn tile_rows<P: Product>() -> usize {
    P::TILE_VECTORS * P::LANES / QUAD_LANES
}

/// Whether rows of this depth arrive sooner side by side than as one stream. A core runs a
/// prefetcher for each page.
#[inline(always)]
pub(super) fn reads_side_by_side<P: Product>(depth_elems: usize) -> bool {
    const PAGE_BYTES: usize = 4096;
    depth_elems * P::ELEM_BYTES >= PAGE_BYTES
}

/// Rows of words, interleaved quad by quad in tiles.
#[derive(Copy, Clone)]
pub(super) struct Quads<'a> {
    words: &'a [f32],
    /// Rounded up to fill the vectors.
    rows: usize,
    tile_rows: usize,
    row_words: usize,
}

impl<'a> Quads<'a> {
    /// Packs `src`, which has K along its columns, by way of `spare`.
    pub(super) fn pack<P: Product>(
        product: P,
        src: Mat<'_>,
        spare: &mut [f32],
        dst: &'a mut [f32],
    ) -> Self {
        let (src, vector_rows) = (pack_rows(product, src, spare), P::LANES / QUAD_LANES);
        let (m, words) = src.shape();
        let layout = Quads {
            words: &[],
            rows: m.next_multiple_of(vector_rows),
            tile_rows: even_step(m, tile_rows::<P>(), vector_rows),
            row_words: words.next_multiple_of(QUAD_LANES),
        };
        for (rows, place) in layout.tiles() {
            let quads = dst[place].as_chunks_mut::<QUAD_LANES>().0;
            for (slot, i) in rows.clone().enumerate() {
                let row = src.at(i.min(m - 1), 0).cast::<[f32; QUAD_LANES]>();
                for (index, quad) in quads[slot..].iter_mut().step_by(rows.len()).enumerate() {
                    // SAFETY: the row exists, and `pack_rows` padded it to whole vectors.
                    *quad = unsafe { row.add(index).read() };
                }
            }
        }
        Self { words: dst, ..layout }
    }

    /// Each tile's rows, and the place of its words.
    fn tiles(self) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let place =
            move |rows: &Range<usize>| rows.start * self.row_words..rows.end * self.row_words;
        pieces(0..self.rows, self.tile_rows).map(move |rows| (rows.clone(), place(&rows)))
    }
}

/// Adds the dot product of row `j` of `b` and row `i` of `a` to `out[j * stride_words + i]`.
/// `out` has room for whole tiles of `j`, and for a vector from each tile's first `i`.
///
/// # Safety
/// `b` has contiguous rows of `P::ELEM`, as deep as what `a` was packed from.
pub(super) unsafe fn add_dots<P: Product>(
    product: P,
    a: Quads<'_>,
    b: Mat<'_>,
    out: &mut [f32],
    stride_words: usize,
) {
    let vector_rows = P::LANES / QUAD_LANES;
    product.enter(
        #[inline(always)]
        || {
            for j in (0..b.rows().len()).step_by(TILE_COLS) {
                // Rows past the end repeat the last one, and their sums go unused.
                let b_rows = std::array::from_fn(|c| b.at((j + c).min(b.rows().len() - 1), 0));
                for (rows, place) in a.tiles() {
                    let (a, out) = (&a.words[place], &mut out[j * stride_words + rows.start..]);
                    let tile = RegisterTile { product, a, b, j, b_rows };
                    // SAFETY: the caller vouches for `b`, and `a` has this many vectors for each quad.
                    unsafe {
                        match rows.len() / vector_rows {
                            1 => tile.add::<1>(out, stride_words),
                            2 => tile.add::<2>(out, stride_words),
                            3 if const { P::TILE_VECTORS >= 3 } => tile.add::<3>(out, stride_words),
                            4 if const { P::TILE_VECTORS >= 4 } => tile.add::<4>(out, stride_words),
                            _ => unreachable!(),
                        }
                    }
                }
            }
        },
    );
}

/// Some interleaved rows of `a`, and the rows of `b` from `j` on.
struct RegisterTile<'a, P> {
    product: P,
    a: &'a [f32],
    b: Mat<'a>,
    j: usize,
    b_rows: [*const u8; TILE_COLS],
}

impl<P: Product> RegisterTile<'_, P> {
    /// # Safety
    /// `b` has contiguous rows of `P::ELEM`, and `a` has `VECTORS` vectors for each of their quads.
    #[inline(always)]
    unsafe fn add<const VECTORS: usize>(self, out: &mut [f32], stride_words: usize) {
        let Self { product, a, b, j, b_rows } = self;
        let (simd, (n, depth)) = (product.simd(), b.shape());
        let quad_elems = QUAD_LANES * P::WORD_ELEMS;
        let (whole_quads, quad_bytes) = (depth / quad_elems, quad_elems * P::ELEM_BYTES);
        let line_quads = CACHE_LINE_BYTES / quad_bytes;
        // The next tile is fetched in the order of its addresses if it is one run, else row by row.
        let mut ahead = b.at((j + TILE_COLS).min(n - 1), 0);
        let (row_step_bytes, line_step_bytes) = match b.rows().stride_elems().unwrap_or(0) {
            stride_elems if stride_elems == depth && !reads_side_by_side::<P>(depth) => {
                (CACHE_LINE_BYTES, TILE_COLS * CACHE_LINE_BYTES)
            }
            stride_elems => (stride_elems.wrapping_mul(P::ELEM_BYTES), CACHE_LINE_BYTES),
        };
        let mut sums = [[simd.splat(0.0); VECTORS]; TILE_COLS];
        // SAFETY: whole quads are read in place, and a partial one from a zero-padded copy.
        unsafe {
            if whole_quads * quad_elems < depth {
                let rest =
                    |c: usize| gather(&{ b }, (j + c).min(n - 1), whole_quads * quad_elems..depth);
                let staged: [_; TILE_COLS] = std::array::from_fn(rest);
                let rows = staged.each_ref().map(|quad| quad.as_ptr());
                step(product, a, whole_quads, rows, 0, &mut sums);
            }
            for line in 0..whole_quads / line_quads {
                for c in 0..TILE_COLS {
                    prefetch(ahead.wrapping_add(row_step_bytes.wrapping_mul(c)));
                }
                ahead = ahead.wrapping_add(line_step_bytes);
                for quad in (0..line_quads).map(|quad| line * line_quads + quad) {
                    step(product, a, quad, b_rows, quad * quad_bytes, &mut sums);
                }
            }
            for quad in whole_quads - whole_quads % line_quads..whole_quads {
                step(product, a, quad, b_rows, quad * quad_bytes, &mut sums);
            }
        }
        for (c, sums) in sums.into_iter().enumerate() {
            let out = out[c * stride_words..][..P::LANES].as_mut_ptr();
            // SAFETY: `out` was sliced to one vector.
            unsafe { simd.write(out, simd.add(simd.read(out), sum_quads::<f32, _>(simd, &sums))) };
        }
    }
}

/// # Safety
/// `a` has that quad, and each of `b_rows` has a whole quad at `offset_bytes`.
#[inline(always)]
unsafe fn step<P: Product, const VECTORS: usize>(
    product: P,
    a: &[f32],
    quad: usize,
    b_rows: [*const u8; TILE_COLS],
    offset_bytes: usize,
    sums: &mut [[Vector<P>; VECTORS]; TILE_COLS],
) {
    let mut a_quads = [product.simd().splat(0.0); VECTORS];
    for (n, v) in a_quads.iter_mut().enumerate() {
        // SAFETY: the caller vouches for the quad.
        *v = unsafe { product.simd().read(a.as_ptr().add((quad * VECTORS + n) * P::LANES)) };
    }
    for (sums, b_row) in sums.iter_mut().zip(b_rows) {
        // SAFETY: the caller vouches for the quad.
        let b_quad = unsafe { product.load_quad(b_row.add(offset_bytes)) };
        for (sum, a_quads) in sums.iter_mut().zip(a_quads) {
            *sum = product.mul_add(a_quads, b_quad, *sum);
        }
    }
}

//! Few rows of `a` against a `b` that is contiguous along K: dot products, reading `b` once, in place.
//!
//! The sums are kept transposed, with a row for each column of `b`.

use super::pack::pack_rows;
use super::product::{Product, Vector};
use super::quads::{self, Quads};
use crate::mat::{even_step, pieces};
use crate::scratch::Scratch;
use crate::side_by_side::SideBySide;
use crate::simd::{CACHE_LINE_BYTES, QUAD_LANES, Simd, sum_lanes};
use crate::{Mat, Tile};

const BLOCK_COLS: usize = 256 * quads::TILE_COLS;
const BLOCK_WORDS: usize = 4096;
/// Each sum ends in a sum over lanes, which it takes this many vectors along K for each row to repay.
const REPAYING_VECTORS: usize = 4;

/// Whether this kernel can take the tile, and beats outer products.
pub(super) fn suits<P: Product>(tile: &Tile<'_>) -> bool {
    let (m, k, _) = tile.shape();
    // Outer products round the rows up to whole vectors, which matters less the more there are.
    let pads_less = m.next_multiple_of(P::LANES / QUAD_LANES) < m.next_multiple_of(P::LANES);
    // They also fetch `b` in bursts.
    let gains = pads_less || P::fetches_slowly();
    let is_few = m <= quads::tile_rows::<P>() || (m <= 3 * quads::tile_rows::<P>() && gains);
    // Each result ends in a sum over lanes, which a short K does not repay.
    tile.b.rows().is_contiguous() && is_few && k >= 4 * m * P::WORD_ELEMS
}

pub(super) fn multiply<P: Product>(product: P, tile: Tile<'_>, scratch: Scratch<'_>) {
    assert!(tile.b.rows().is_contiguous());
    let (m, k, n) = tile.shape();
    let has_whole_vectors = takes_whole_vectors::<P>(m, k);
    let shares = m.div_ceil(quads::tile_rows::<P>());
    let depth_elems =
        even_step(k, BLOCK_WORDS / shares.next_power_of_two() * P::WORD_ELEMS, P::VECTOR_ELEMS);
    // Sums are added a whole vector at a time, starting from any row of `a`.
    let stride_words = if m <= quads::tile_rows::<P>() {
        P::LANES
    } else {
        m.next_multiple_of(P::LANES) + P::LANES
    };
    for block in pieces(0..n, BLOCK_COLS).map(|cols| tile.block(0..m, cols)) {
        let n = block.b.cols().len();
        let sums = &mut scratch.sums[..(n + quads::TILE_COLS) * stride_words];
        sums.fill(0.0);
        for depth in pieces(0..k, depth_elems) {
            let (a, b) =
                (block.a.block(0..m, depth.clone()), block.b.transposed().block(0..n, depth));
            if !has_whole_vectors {
                let a = Quads::pack(product, a, scratch.rows, scratch.panels);
                // SAFETY: `b` is checked above, and is as deep as `a`.
                unsafe { quads::add_dots(product, a, b, sums, stride_words) };
                continue;
            }
            let a = pack_rows(product, a, scratch.rows);
            // SAFETY: `a` is packed, `b` is checked above, and they have the same depth.
            unsafe {
                match m {
                    1 => add_dots::<P, 1, 8>(product, a, b, sums),
                    2 if const { P::Simd::REGISTERS < 32 } => {
                        add_dots::<P, 2, 4>(product, a, b, sums)
                    }
                    _ if const { P::Simd::REGISTERS < 32 } => {
                        add_dots::<P, 4, 3>(product, a, b, sums)
                    }
                    2 => add_dots::<P, 2, 8>(product, a, b, sums),
                    5.. if const { P::LANES >= 8 } => add_dots::<P, 8, 3>(product, a, b, sums),
                    _ => add_dots::<P, 4, 6>(product, a, b, sums),
                }
            }
        }
        block.transposed().finish(product.simd(), sums, stride_words, scratch.spare);
    }
}

/// Whether a vector should hold one row of `a`, so that `b` is loaded and widened in whole vectors.
fn takes_whole_vectors<P: Product>(m: usize, k: usize) -> bool {
    let most_rows = match P::WORD_ELEMS {
        1 => (P::Simd::REGISTERS / 4).min(P::LANES),
        // Pairs need no widening, so quads do as well if they can read side by side.
        _ if quads::reads_side_by_side::<P>(k) => 0,
        _ => P::TILE_VECTORS,
    };
    m <= most_rows && k >= REPAYING_VECTORS * m.max(2) * P::VECTOR_ELEMS
}

/// Adds the dot product of row `j` of `b` and row `i` of `a` to `out[j * LANES + i]`, in register
/// tiles of `ROWS` by `COLS`.
///
/// # Safety
/// `a` is from [`pack_rows`]. `b` has contiguous rows of `P::ELEM`, of the same depth.
unsafe fn add_dots<P: Product, const ROWS: usize, const COLS: usize>(
    product: P,
    a: Mat<'_>,
    b: Mat<'_>,
    out: &mut [f32],
) {
    let (simd, m, (n, depth)) = (product.simd(), a.rows().len(), b.shape());
    assert!(m <= ROWS);
    product.enter(
        #[inline(always)]
        move || {
            // Rows past the end repeat the last one, and their sums go unused.
            let a_rows: [*const f32; ROWS] = std::array::from_fn(|i| a.at(i.min(m - 1), 0).cast());
            let line_elems = CACHE_LINE_BYTES / P::ELEM_BYTES;
            for b_rows in SideBySide::<COLS>::all(b) {
                let mut sums = [[simd.splat(0.0); ROWS]; COLS];
                for line in 0..depth / line_elems {
                    b_rows.prefetch(line * CACHE_LINE_BYTES);
                    for vector in 0..line_elems / P::VECTOR_ELEMS {
                        let k = line * line_elems + vector * P::VECTOR_ELEMS;
                        // SAFETY: the line ends inside the rows.
                        unsafe {
                            step(product, a_rows, b_rows.starts, k, P::VECTOR_ELEMS, &mut sums)
                        };
                    }
                }
                for rest in pieces(depth - depth % line_elems..depth, P::VECTOR_ELEMS) {
                    // SAFETY: the piece ends inside `b`, and `a` is padded to whole vectors.
                    unsafe {
                        step(product, a_rows, b_rows.starts, rest.start, rest.len(), &mut sums)
                    };
                }
                for (j, sums) in b_rows.indices.into_iter().zip(sums).filter(|&(j, _)| j < n) {
                    let dots = sum_lanes::<f32, _, _>(simd, sums);
                    out[j * P::LANES..].iter_mut().zip(dots).for_each(|(out, dot)| *out += dot);
                }
            }
        },
    );
}

/// # Safety
/// From element `k` on, each of `b_rows` has `count` elements and each of `a_rows` a whole vector.
#[inline(always)]
unsafe fn step<P: Product, const ROWS: usize, const COLS: usize>(
    product: P,
    a_rows: [*const f32; ROWS],
    b_rows: [*const u8; COLS],
    k: usize,
    count: usize,
    sums: &mut [[Vector<P>; ROWS]; COLS],
) {
    let mut b_words = [product.simd().splat(0.0); COLS];
    // SAFETY: the caller vouches for the elements.
    unsafe {
        for (words, row) in b_words.iter_mut().zip(b_rows) {
            *words = product.load_along(row.add(k * P::ELEM_BYTES), count);
        }
        for (i, row) in a_rows.into_iter().enumerate() {
            let a_words = product.simd().read(row.add(k / P::WORD_ELEMS));
            for (sums, b_words) in sums.iter_mut().zip(b_words) {
                sums[i] = product.mul_add(b_words, a_words, sums[i]);
            }
        }
    }
}

//! Few rows of `a` against a `b` that is contiguous along K: dot products, reading `b` once, in place.
//!
//! The sums are kept transposed, with a row for each column of `b`.

use super::pack::pack_rows;
use super::product::{Product, Vector};
use super::quads::{self, Quads};
use crate::mat::{even_step, pieces};
use crate::scratch::{Scratch, WORD_BYTES};
use crate::simd::{CACHE_LINE_BYTES, QUAD_LANES, Simd, prefetch};
use crate::{Mat, Tile};

const BLOCK_COLS: usize = 256 * quads::TILE_COLS;
const BLOCK_WORDS: usize = 4096;
/// The independent sums of each dot product, which hide the multiply's latency.
const CHAINS: usize = 4;
/// About what memory delivers in the time that it takes to answer.
const LEAD_BYTES: usize = 4096;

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
    let stream_rows = match quads::reads_side_by_side::<P>(k) {
        false => P::TILE_VECTORS,
        true if P::WORD_ELEMS * P::ELEM_BYTES == WORD_BYTES => 0,
        // Quads would spend longer on widening `b` than on reading it.
        true => 2,
    };
    let streams = m <= stream_rows && k >= 2 * CHAINS * P::VECTOR_ELEMS;
    // A stream reloads all of `a` for each row of `b`, so `a` must stay in the level 1 cache.
    let shares = if streams { m } else { m.div_ceil(quads::tile_rows::<P>()) };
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
            if !streams {
                let a = Quads::pack(product, a, scratch.rows, scratch.panels);
                // SAFETY: `b` is checked above, and is as deep as `a`.
                unsafe { quads::add_dots(product, a, b, sums, stride_words) };
                continue;
            }
            let a = pack_rows(product, a, scratch.rows);
            // SAFETY: `a` is packed, `b` is checked above, and they have the same depth.
            unsafe {
                match m {
                    1 => add_dots::<P, 1>(product, a, b, sums),
                    2 => add_dots::<P, 2>(product, a, b, sums),
                    3 if const { P::TILE_VECTORS >= 3 } => add_dots::<P, 3>(product, a, b, sums),
                    4 if const { P::TILE_VECTORS >= 4 } => add_dots::<P, 4>(product, a, b, sums),
                    _ => unreachable!(),
                }
            }
        }
        block.transposed().finish(product.simd(), sums, stride_words, scratch.spare);
    }
}

/// Adds the dot product of row `j` of `b` and row `i` of `a` to `out[j * LANES + i]`.
/// It reads one row of `b` at a time, as a single stream.
///
/// # Safety
/// `a` is `ROWS` rows from [`pack_rows`]. `b` has contiguous rows of `P::ELEM`, of the same depth.
unsafe fn add_dots<P: Product, const ROWS: usize>(
    product: P,
    a: Mat<'_>,
    b: Mat<'_>,
    out: &mut [f32],
) {
    product.enter(
        #[inline(always)]
        move || {
            let (simd, (n, depth)) = (product.simd(), b.shape());
            let a_rows: [*const f32; ROWS] = std::array::from_fn(|i| a.at(i, 0).cast());
            let (step_elems, lead_rows) =
                (CHAINS * P::VECTOR_ELEMS, LEAD_BYTES.div_ceil(depth * P::ELEM_BYTES));
            for (j, out) in (0..n).zip(out.chunks_exact_mut(P::LANES)) {
                let (b_row, ahead) = (b.at(j, 0), b.at((j + lead_rows).min(n - 1), 0));
                let mut sums = [[simd.splat(0.0); ROWS]; CHAINS];
                for k in (0..depth / step_elems).map(|step| step * step_elems) {
                    for offset_bytes in (0..step_elems * P::ELEM_BYTES).step_by(CACHE_LINE_BYTES) {
                        prefetch(ahead.wrapping_add(k * P::ELEM_BYTES + offset_bytes));
                    }
                    for (chain, sums) in sums.iter_mut().enumerate() {
                        let k = k + chain * P::VECTOR_ELEMS;
                        // SAFETY: the step ends inside the rows.
                        unsafe { step(product, a_rows, b_row, k, P::VECTOR_ELEMS, sums) };
                    }
                }
                for rest in pieces(depth - depth % step_elems..depth, P::VECTOR_ELEMS) {
                    // SAFETY: the piece ends inside `b`, and `a` is padded to whole vectors.
                    unsafe { step(product, a_rows, b_row, rest.start, rest.len(), &mut sums[0]) };
                }

                let mut rows = [simd.splat(0.0); ROWS];
                for (i, row) in rows.iter_mut().enumerate() {
                    *row = simd
                        .add(simd.add(sums[0][i], sums[1][i]), simd.add(sums[2][i], sums[3][i]));
                }
                let mut dots = quads::sum_quads(simd, rows);
                for _ in 0..(P::LANES / QUAD_LANES).ilog2() {
                    dots = simd.add_pairs(dots, simd.splat(0.0));
                }
                // SAFETY: `out` is one vector long.
                unsafe { simd.write(out.as_mut_ptr(), simd.add(simd.read(out.as_ptr()), dots)) };
            }
        },
    );
}

/// # Safety
/// From element `k` on, `b_row` has `count` elements and each of `a_rows` has a whole vector.
#[inline(always)]
unsafe fn step<P: Product, const ROWS: usize>(
    product: P,
    a_rows: [*const f32; ROWS],
    b_row: *const u8,
    k: usize,
    count: usize,
    sums: &mut [Vector<P>; ROWS],
) {
    // SAFETY: the caller vouches for the elements.
    unsafe {
        let b_words = product.load_along(b_row.add(k * P::ELEM_BYTES), count);
        for (sum, a_row) in sums.iter_mut().zip(a_rows) {
            *sum =
                product.mul_add(b_words, product.simd().read(a_row.add(k / P::WORD_ELEMS)), *sum);
        }
    }
}

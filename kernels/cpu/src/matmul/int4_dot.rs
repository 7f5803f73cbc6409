//! A few rows of bf16 against an int4 `b` that is contiguous along K: dot products in pairs.
//!
//! One shuffle turns 32 integers into bf16. As in `integer_pairs.rs`, the sums are scaled and not
//! the weights, here once for each cache line of a column.

use std::arch::x86_64::*;
use std::mem::transmute;

use half::bf16;

use super::pack::pack_rows;
use super::product::Product;
use super::quads::sum_quads;
use super::quantised::{Quantised, widen_scales};
use super::transpose::LINE_BYTES;
use super::{Bf16Pairs, Factors, Order};
use crate::mat::{even_step, pieces};
use crate::scratch::{Scratch, padded_words};
use crate::simd::{QUAD_LANES, Simd, prefetch};
use crate::{Elem, Mat};

const LANES: usize = Bf16Pairs::LANES;
const LINE_ELEMS: usize = 2 * LINE_BYTES;
/// What a line meets of a row of `a`: a vector for each integer of a 16-bit lane, and their sum.
const PACKED_WORDS: usize = 5 * LANES;
const MAX_ROWS: usize = 16;
const TILE_ROWS: usize = 4;
const TILE_COLS: usize = QUAD_LANES;
const BLOCK_COLS: usize = 4096;
const BLOCK_DEPTH: usize = 8192;

/// What the low five bits of a lane stand for. The fifth belongs to the next integer.
const INTEGERS: [bf16; 32] = {
    let (mut values, mut i) = ([bf16::ZERO; 32], 0);
    while i < 32 {
        values[i] = bf16::from_f32_const((i % 16) as f32 - 8.0);
        i += 1;
    }
    values
};

pub(super) fn suits(factors: &Factors<'_>) -> bool {
    let a = factors.tile.a;
    let fits = |b: Quantised<'_>| {
        b.bits() == 4 && b.values.rows().is_contiguous() && b.is_in_runs_of(LINE_ELEMS)
    };
    let is_few = a.elem() == Elem::BF16 && a.rows().len() <= MAX_ROWS;
    is_few && factors.order == Order::Any && factors.quantised().is_some_and(fits)
}

pub(super) fn multiply(factors: Factors<'_>, scratch: Scratch<'_>) {
    assert!(suits(&factors));
    let product = Bf16Pairs::detect().expect("only its engine multiplies pairs");
    let (simd, (m, k, n)) = (product.simd(), factors.tile.shape());
    for block in pieces(0..n, BLOCK_COLS).map(|cols| factors.block(0..m, cols)) {
        let (b, n) = (block.quantised().expect("it suits"), block.tile.b.cols().len());
        let stride_words = padded_words(n + 2 * LANES);
        let sums = &mut scratch.sums[..m * stride_words];
        sums.fill(0.0);
        for depth in pieces(0..k, even_step(k, BLOCK_DEPTH, LINE_ELEMS)) {
            let rows = pack_rows(product, block.tile.a.block(0..m, depth.clone()), scratch.rows);
            let a = pack(product, rows, scratch.panels);
            let b = b.block(depth, 0..n);
            for cols in pieces(0..n, LANES) {
                widen_scales(simd, b.block(0..b.depth, cols.clone()), 1, scratch.rows);
                for j in cols.step_by(TILE_COLS) {
                    for rows in pieces(0..m, even_step(m, TILE_ROWS, 1)) {
                        let add = [add::<1>, add::<2>, add::<3>, add::<4>][rows.len() - 1];
                        let a = &a[rows.start * a.len() / m..rows.end * a.len() / m];
                        let out = &mut sums[rows.start * stride_words + j..];
                        // SAFETY: `suits` checked `b`, and `a` and the scales were just packed.
                        unsafe { add(product, a, b, j, scratch.rows, out, stride_words) };
                    }
                }
            }
        }
        block.tile.finish(simd, sums, stride_words, scratch.spare);
    }
}

/// Reorders `rows`, which are from [`pack_rows`] and consist of whole lines.
fn pack<'a>(product: Bf16Pairs, rows: Mat<'_>, dst: &'a mut [f32]) -> &'a [f32] {
    let (simd, lines) = (product.simd(), 2 * rows.cols().len() / LINE_ELEMS);
    let dst = &mut dst[..rows.rows().len() * lines * PACKED_WORDS];
    product.enter(
        #[inline(always)]
        || {
            let ones = simd.splat(f32::from_bits(0x3F80_3F80));
            for (index, place) in dst.chunks_exact_mut(PACKED_WORDS).enumerate() {
                let src = rows.at(index / lines, index % lines * LINE_ELEMS / 2);
                // SAFETY: the row has a whole line from there on.
                let line = unsafe { src.cast::<[u16; LINE_ELEMS]>().read() };
                let (vectors, mut sum) = (place.as_chunks_mut::<LANES>().0, simd.splat(0.0));
                for (first, vector) in vectors[..4].iter_mut().enumerate() {
                    let halves: [u16; 2 * LANES] = std::array::from_fn(|i| line[4 * i + first]);
                    // SAFETY: all three types are 64 plain bytes.
                    unsafe {
                        *vector = transmute::<[u16; 2 * LANES], [f32; LANES]>(halves);
                        sum = product.mul_add(simd.read(vector.as_ptr()), ones, sum);
                    }
                }
                // SAFETY: it is one vector long.
                unsafe { simd.write(vectors[4].as_mut_ptr(), sum) };
            }
        },
    );
    dst
}

/// Adds the products with the columns from `j` on to the rows of `out`.
///
/// # Safety
/// `b` suits, `a` is `ROWS` packed rows of its depth, and `scales` holds those of the `LANES`
/// columns that `j` is among.
unsafe fn add<const ROWS: usize>(
    product: Bf16Pairs,
    a: &[f32],
    b: Quantised<'_>,
    j: usize,
    scales: &[f32],
    out: &mut [f32],
    stride_words: usize,
) {
    let (simd, n, lines) = (product.simd(), b.values.cols().len(), b.depth / LINE_ELEMS);
    // Columns past the end repeat the last one, and their sums go unused.
    let column = |j: usize| b.values.at(0, j.min(n - 1));
    let cols: [_; TILE_COLS] = std::array::from_fn(|c| column(j + c));
    let ahead: [_; TILE_COLS] = std::array::from_fn(|c| column(j + TILE_COLS + c));
    // SAFETY: `product` proves the features, and the caller vouches for all that is read.
    product.enter(
        #[inline(always)]
        move || unsafe {
            let table = transmute::<[bf16; 32], __m512i>(INTEGERS);
            let mut totals = [[simd.splat(0.0); TILE_COLS]; ROWS];
            let mut scales = scales[j % LANES..].as_ptr();
            let mut group_end = b.first_group_rows() / LINE_ELEMS;
            for line in 0..lines {
                if line == group_end {
                    scales = scales.add(2 * LANES);
                    group_end += b.scales.group_rows / LINE_ELEMS;
                }
                for c in 0..TILE_COLS {
                    prefetch(ahead[c].add(line * LINE_BYTES));
                    let packed = _mm512_loadu_si512(cols[c].add(line * LINE_BYTES).cast());
                    let mut integers = [simd.splat(0.0); 4];
                    for (index, v) in integers.iter_mut().enumerate() {
                        let shifted =
                            _mm512_srlv_epi32(packed, _mm512_set1_epi32(4 * index as i32));
                        *v = _mm512_castsi512_ps(_mm512_permutexvar_epi16(shifted, table));
                    }
                    let [scale, zero] = [*scales.add(c), *scales.add(LANES + c)];
                    for (r, row) in totals.iter_mut().enumerate() {
                        let a = a.as_ptr().add((r * lines + line) * PACKED_WORDS);
                        let mut sum = simd.splat(0.0);
                        for (index, v) in integers.into_iter().enumerate() {
                            sum = product.mul_add(v, simd.read(a.add(index * LANES)), sum);
                        }
                        row[c] =
                            simd.mul_add(simd.read(a.add(4 * LANES)), simd.splat(zero), row[c]);
                        row[c] = simd.mul_add(sum, simd.splat(scale), row[c]);
                    }
                }
            }
            for (r, row) in totals.into_iter().enumerate() {
                let mut dots = sum_quads(simd, row);
                for _ in 0..(LANES / QUAD_LANES).ilog2() {
                    dots = simd.add_pairs(dots, simd.splat(0.0));
                }
                let out = out[r * stride_words..][..LANES].as_mut_ptr();
                simd.write(out, simd.add(simd.read(out), dots));
            }
        },
    );
}

//! Up to eight rows of `a` against a quantised `b` that is contiguous along K: dot products, with `b`
//! dequantised in registers.
//!
//! All lanes of a vector share one scale, so nothing is transposed.

use super::Factors;
use super::quads::sum_quads;
use super::quantised::{Quantised, widen_scales};
use super::transpose::LINE_BYTES;
use crate::mat::{even_step, pieces};
use crate::scratch::{Scratch, padded_words};
use crate::simd::{QUAD_LANES, Simd, prefetch};
use crate::sums::Sums;

/// The columns of `b` in a register tile.
const TILE_COLS: usize = QUAD_LANES;
const BLOCK_COLS: usize = 4096;
const BLOCK_DEPTH: usize = 8192;

const fn tile_rows<S: Simd>() -> usize {
    S::REGISTERS / 8
}

/// Whether this kernel can take the tile. It takes two vectors along K at a time.
pub(super) fn suits<S: Simd>(factors: &Factors<'_>) -> bool {
    let is_few = factors.tile.a.rows().len() <= 2 * tile_rows::<S>();
    let fits = |b: Quantised<'_>| b.values.rows().is_contiguous() && b.is_in_runs_of(2 * S::LANES);
    is_few && factors.quantised().is_some_and(fits)
}

pub(super) fn multiply<S: Simd>(simd: S, factors: Factors<'_>, scratch: Scratch<'_>) {
    assert!(suits::<S>(&factors));
    let (m, k, n) = factors.tile.shape();
    for block in pieces(0..n, BLOCK_COLS).map(|cols| factors.block(0..m, cols)) {
        let (b, n) = (block.quantised().expect("it suits"), block.tile.b.cols().len());
        let stride_words = padded_words(n + 2 * S::LANES);
        let sums = &mut scratch.sums[..m * stride_words];
        sums.fill(0.0);
        for depth in pieces(0..k, even_step(k, BLOCK_DEPTH, 2 * S::LANES)) {
            let a_stride_words = padded_words(depth.len());
            let a = &mut scratch.panels[..m * a_stride_words];
            let rows = block.tile.a.block(0..m, depth.clone());
            Sums::new(simd, a, rows.shape(), a_stride_words).assign(rows);
            let (b, scales) = (b.block(depth, 0..n), &mut *scratch.rows);
            let block = Block { a, a_stride_words, b, scales, sums, stride_words };
            match b.bits() {
                4 => block.multiply::<S, 4>(simd, m),
                _ => block.multiply::<S, 8>(simd, m),
            }
        }
        block.tile.finish(simd, sums, stride_words, scratch.spare);
    }
}

/// A block of the product whose `a` is widened.
struct Block<'a> {
    a: &'a mut [f32],
    a_stride_words: usize,
    b: Quantised<'a>,
    scales: &'a mut [f32],
    sums: &'a mut [f32],
    stride_words: usize,
}

impl Block<'_> {
    fn multiply<S: Simd, const BITS: usize>(mut self, simd: S, rows: usize) {
        simd.enter(
            #[inline(always)]
            move || {
                if BITS == 4 {
                    self.separate_even_and_odd(simd);
                }
                let (whole, n) = (self.b, self.b.values.cols().len());
                for cols in pieces(0..n, S::LANES) {
                    widen_scales(simd, whole.block(0..whole.depth, cols.clone()), 1, self.scales);
                    for j in cols.step_by(TILE_COLS) {
                        for rows in pieces(0..rows, even_step(rows, tile_rows::<S>(), 1)) {
                            let i = rows.start;
                            // SAFETY: `a` and the sums have those rows, and the scales are in place.
                            unsafe {
                                match rows.len() {
                                    1 => self.add::<S, BITS, 1>(simd, i, j),
                                    3 if const { S::REGISTERS >= 32 } => {
                                        self.add::<S, BITS, 3>(simd, i, j)
                                    }
                                    4 if const { S::REGISTERS >= 32 } => {
                                        self.add::<S, BITS, 4>(simd, i, j)
                                    }
                                    _ => self.add::<S, BITS, 2>(simd, i, j),
                                }
                            }
                        }
                    }
                }
            },
        );
    }

    /// Orders each two vectors of `a` as the low and the high halves of a run of bytes are.
    #[inline(always)]
    fn separate_even_and_odd<S: Simd>(&mut self, simd: S) {
        for row in self.a.chunks_exact_mut(self.a_stride_words) {
            for pair in row[..self.b.depth].chunks_exact_mut(2 * S::LANES) {
                let (first, second) = pair.split_at_mut(S::LANES);
                // SAFETY: each half is one vector long.
                unsafe {
                    let [even, odd] =
                        simd.unzip(simd.read(first.as_ptr()), simd.read(second.as_ptr()));
                    simd.write(first.as_mut_ptr(), even);
                    simd.write(second.as_mut_ptr(), odd);
                }
            }
        }
    }

    /// Adds the products with the columns from `j` on.
    ///
    /// # Safety
    /// There are `ROWS` rows from `i` on, and `scales` holds those of the `LANES` columns that `j` is among.
    #[inline(always)]
    unsafe fn add<S: Simd, const BITS: usize, const ROWS: usize>(
        &mut self,
        simd: S,
        i: usize,
        j: usize,
    ) {
        let (b, step_bytes) = (self.b.values, 2 * S::LANES * BITS / 8);
        let ((len_bytes, n), steps) = (b.shape(), self.b.depth / (2 * S::LANES));
        // Columns past the end repeat the last one, and their sums go unused.
        let cols: [_; TILE_COLS] = std::array::from_fn(|c| b.at(0, (j + c).min(n - 1)));
        let mut ahead =
            b.at(0, (j + TILE_COLS * 4096_usize.div_ceil(len_bytes * TILE_COLS)).min(n - 1));
        let mut scales = self.scales[j % S::LANES..].as_ptr();
        let mut sums = [[simd.splat(0.0); TILE_COLS]; ROWS];
        let group_steps = self.b.scales.group_rows / (2 * S::LANES);
        let (mut start, mut end) = (0, self.b.first_group_rows() / (2 * S::LANES));
        // SAFETY: `suits` checked that the columns are contiguous, and consist of whole steps.
        unsafe {
            while start < steps {
                let mut pairs = [[simd.splat(0.0); 2]; TILE_COLS];
                for (c, pair) in pairs.iter_mut().enumerate() {
                    *pair = [simd.splat(*scales.add(c)), simd.splat(*scales.add(S::LANES + c))];
                }
                for step in start..end.min(steps) {
                    for line in 0..(TILE_COLS * step_bytes).div_ceil(LINE_BYTES) {
                        prefetch(ahead.wrapping_add(line * LINE_BYTES));
                    }
                    ahead = ahead.wrapping_add(TILE_COLS * step_bytes);
                    for (c, col) in cols.into_iter().enumerate() {
                        let weights = load::<S, BITS>(simd, col.add(step * step_bytes), pairs[c]);
                        for (half, weights) in weights.into_iter().enumerate() {
                            for (r, row) in sums.iter_mut().enumerate() {
                                let at =
                                    (i + r) * self.a_stride_words + (2 * step + half) * S::LANES;
                                let a = simd.read(self.a.as_ptr().add(at));
                                row[c] = simd.mul_add(weights, a, row[c]);
                            }
                        }
                    }
                }
                (start, end, scales) = (end, end + group_steps, scales.add(2 * S::LANES));
            }
            for (r, row) in sums.into_iter().enumerate() {
                let mut dots = sum_quads(simd, row);
                for _ in 0..(S::LANES / QUAD_LANES).ilog2() {
                    dots = simd.add_pairs(dots, simd.splat(0.0));
                }
                let out = self.sums[(i + r) * self.stride_words + j..][..S::LANES].as_mut_ptr();
                simd.write(out, simd.add(simd.read(out), dots));
            }
        }
    }
}

/// Two vectors of weights: for 4 bits the even and the odd ones, and else the first and the next.
///
/// # Safety
/// That many integers at `src` are readable.
#[inline(always)]
unsafe fn load<S: Simd, const BITS: usize>(
    simd: S,
    src: *const u8,
    [scale, zero]: [S::Vector; 2],
) -> [S::Vector; 2] {
    // SAFETY: the caller vouches for the bytes.
    unsafe {
        let first = simd.widen_i8(simd.load_repeated(src, S::LANES));
        if BITS == 4 {
            let second = simd.shift_right(first, 4);
            return [
                simd.scaled_nibble(first, scale, zero),
                simd.scaled_nibble(second, scale, zero),
            ];
        }
        let second = simd.widen_i8(simd.load_repeated(src.add(S::LANES), S::LANES));
        [
            simd.mul_add(simd.int_to_float(first), scale, zero),
            simd.mul_add(simd.int_to_float(second), scale, zero),
        ]
    }
}

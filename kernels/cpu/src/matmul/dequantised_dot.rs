//! The arithmetic of `quantised_dot.rs` for up to eight rows in f32: `b` is dequantised in registers.

use super::Factors;
use super::quantised_dot::{self, Columns, DotKernel, TILE_COLS, TileSums, fits, tile_rows};
use super::transpose::LINE_BYTES;
use crate::Mat;
use crate::scratch::{Scratch, padded_words};
use crate::simd::Simd;
use crate::sums::Sums;

#[derive(Copy, Clone)]
struct Dequantised<S, const BITS: usize>(S);

pub(super) fn suits<S: Simd>(factors: &Factors<'_>) -> bool {
    factors.tile.a.rows().len() <= 2 * tile_rows::<S>()
        && (fits::<Dequantised<S, 4>>(factors) || fits::<Dequantised<S, 8>>(factors))
}

pub(super) fn multiply<S: Simd>(simd: S, factors: Factors<'_>, scratch: Scratch<'_>) {
    match factors.quantised().expect("it suits").bits() {
        4 => quantised_dot::multiply(Dequantised::<S, 4>(simd), factors, scratch),
        _ => quantised_dot::multiply(Dequantised::<S, 8>(simd), factors, scratch),
    }
}

impl<S: Simd, const BITS: usize> DotKernel for Dequantised<S, BITS> {
    type Simd = S;
    const BITS: usize = BITS;
    const STEP_ELEMS: usize = 2 * S::LANES;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn enter(self, body: impl FnOnce()) {
        self.0.enter(body);
    }

    fn pack(self, a: Mat<'_>, _: &mut [f32], dst: &mut [f32]) -> usize {
        let (Self(simd), (rows, depth)) = (self, a.shape());
        let row_words = padded_words(depth);
        let dst = &mut dst[..rows * row_words];
        Sums::new(simd, dst, a.shape(), row_words).assign(a);
        if BITS == 4 {
            for row in dst.chunks_exact_mut(row_words) {
                separate_even_and_odd(simd, &mut row[..depth]);
            }
        }
        row_words
    }

    #[inline(always)]
    unsafe fn dots<const ROWS: usize>(
        self,
        a: &[f32],
        row_words: usize,
        cols: &Columns<'_>,
    ) -> TileSums<S, ROWS> {
        let (values, mut sums) = (cols.values, [[self.0.splat(0.0); TILE_COLS]; ROWS]);
        // SAFETY: the columns consist of whole steps, and the rows are as deep.
        cols.for_each_group(
            self.0,
            #[inline(always)]
            |mut steps, scales| unsafe {
                let line_steps = LINE_BYTES / Self::STEP_BYTES;
                // Unrolling a line runs out of registers with more rows, or with shorter steps.
                while const { ROWS <= 2 && S::LANES >= 16 } && steps.len() >= line_steps {
                    values.prefetch(steps.start * Self::STEP_BYTES);
                    for step in 0..line_steps {
                        self.add(
                            a,
                            row_words,
                            values.starts,
                            scales,
                            steps.start + step,
                            &mut sums,
                        );
                    }
                    steps.start += line_steps;
                }
                for step in steps {
                    if (step * Self::STEP_BYTES).is_multiple_of(LINE_BYTES) {
                        values.prefetch(step * Self::STEP_BYTES);
                    }
                    self.add(a, row_words, values.starts, scales, step, &mut sums);
                }
            },
        );
        sums
    }
}

impl<S: Simd, const BITS: usize> Dequantised<S, BITS> {
    const STEP_BYTES: usize = Self::STEP_ELEMS * BITS / 8;

    /// # Safety
    /// Each of the columns has that step, and so has each of `ROWS` rows of `a`.
    #[inline(always)]
    unsafe fn add<const ROWS: usize>(
        self,
        a: &[f32],
        row_words: usize,
        cols: [*const u8; TILE_COLS],
        scales: [[S::Vector; 2]; TILE_COLS],
        step: usize,
        sums: &mut TileSums<S, ROWS>,
    ) {
        let Self(simd) = self;
        // SAFETY: the caller vouches for the step.
        unsafe {
            for (c, col) in cols.into_iter().enumerate() {
                let weights = load::<S, BITS>(simd, col.add(step * Self::STEP_BYTES), scales[c]);
                for (half, weights) in weights.into_iter().enumerate() {
                    for (r, row) in sums.iter_mut().enumerate() {
                        let at = r * row_words + (2 * step + half) * S::LANES;
                        row[c] = simd.mul_add(weights, simd.read(a.as_ptr().add(at)), row[c]);
                    }
                }
            }
        }
    }
}

/// Orders each two vectors as the low and the high halves of a run of bytes are.
fn separate_even_and_odd<S: Simd>(simd: S, row: &mut [f32]) {
    simd.enter(
        #[inline(always)]
        || {
            for pair in row.chunks_exact_mut(2 * S::LANES) {
                let (first, second) = pair.split_at_mut(S::LANES);
                // SAFETY: each half is one vector long.
                unsafe {
                    let [even, odd] =
                        simd.unzip(simd.read(first.as_ptr()), simd.read(second.as_ptr()));
                    simd.write(first.as_mut_ptr(), even);
                    simd.write(second.as_mut_ptr(), odd);
                }
            }
        },
    );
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

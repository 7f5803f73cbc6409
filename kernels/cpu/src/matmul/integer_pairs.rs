//! A quantised `b` for the instruction that multiplies pairs of bf16.
//!
//! A weight would lose bits as a bf16, but its integer does not. So the integers are multiplied, and
//! each group's sums are scaled: `sum(a * (q * scale + zero)) = sum(a * q) * scale + sum(a) * zero`.

use std::ops::Range;

use super::pack::Panels;
use super::product::{Product, Vector};
use super::quantised::{Quantised, integer, widen_scales};
use super::transpose::{LINE_BYTES, transpose_words};
use crate::Mat;
use crate::mat::pieces;
use crate::scratch::{LINE_WORDS, WORD_BYTES, padded_words};
use crate::simd::{Simd, prefetch, sum_lanes};

#[cfg(target_arch = "x86_64")]
pub(super) fn suits(factors: &super::Factors<'_>) -> bool {
    // With fewer rows, unpacking to f32 in registers is faster than packing.
    let repays = factors.tile.a.elem() == crate::Elem::BF16 && factors.tile.a.rows().len() > 8;
    repays && factors.order == super::Order::Any && factors.quantised().is_some_and(fits)
}

/// Whether its groups consist of whole cache lines of `a`.
fn fits(b: Quantised<'_>) -> bool {
    b.is_in_runs_of(2 * LINE_WORDS)
}

/// Each panel is followed by a vector of scales and one of zeros for each group.
pub(super) fn pack_panels<'a, S: Simd>(
    simd: S,
    b: Quantised<'_>,
    spare: &mut [f32],
    dst: &'a mut [f32],
) -> Panels<'a> {
    assert!(fits(b));
    let (n, depth_words) = (b.values.cols().len(), b.depth / 2);
    let stride_words = padded_words((depth_words + 2 * b.scales.values.rows().len()) * S::LANES);
    for (index, (own, next)) in b.panels(S::LANES).enumerate() {
        let (panel, scales) = dst[index * stride_words..].split_at_mut(depth_words * S::LANES);
        widen_scales(simd, own, 1, scales);
        match b.bits() {
            4 => pack_panel::<S, 4>(simd, own.values, next, spare, panel),
            _ => pack_panel::<S, 8>(simd, own.values, next, spare, panel),
        }
    }
    Panels { words: dst, count: n.div_ceil(S::LANES), depth_words, stride_words }
}

fn pack_panel<S: Simd, const BITS: usize>(
    simd: S,
    src: Mat<'_>,
    next: Mat<'_>,
    words: &mut [f32],
    dst: &mut [f32],
) {
    let ((byte_rows, cols), word_pairs) = (src.shape(), 16 / BITS);
    simd.enter(
        #[inline(always)]
        move || {
            let low_half = simd.splat(f32::from_bits(0xFFFF));
            let places = dst.chunks_mut(LINE_BYTES / WORD_BYTES * word_pairs * S::LANES);
            for (line, place) in pieces(0..byte_rows, LINE_BYTES).zip(places) {
                (0..next.cols().len()).for_each(|j| prefetch(next.at(line.start, j)));
                transpose_words(simd, src.block(line, 0..cols), 1, words);
                let places = place.chunks_exact_mut(word_pairs * S::LANES);
                for (word, place) in words.chunks_exact(S::LANES).zip(places) {
                    // SAFETY: `word` is one vector long.
                    let packed = unsafe { simd.read(word.as_ptr()) };
                    for (pair, out) in place.chunks_exact_mut(S::LANES).enumerate() {
                        // The upper half of so small an integer's f32 is its bf16.
                        let first =
                            simd.shift_right(integer::<S, BITS>(simd, packed, 2 * pair), 16);
                        let second = integer::<S, BITS>(simd, packed, 2 * pair + 1);
                        let both = simd.or(simd.and(first, low_half), second);
                        // SAFETY: `out` is one vector long.
                        unsafe { simd.write(out.as_mut_ptr(), both) };
                    }
                }
            }
        },
    );
}

/// The groups of a block of panels, as some rows of `a` meet them.
#[derive(Copy, Clone)]
pub(super) struct Groups<'a> {
    depth_words: usize,
    first_words: usize,
    group_words: usize,
    /// Group by group, the sum of each row of `a`. Empty if there are no zeros.
    row_sums: &'a [f32],
    rows: usize,
}

impl<'a> Groups<'a> {
    /// `a` consists of rows of words, and is as deep as `b`.
    pub(super) fn new<P: Product>(
        product: P,
        a: Mat<'_>,
        b: Quantised<'_>,
        spare: &'a mut [f32],
    ) -> Self {
        assert!(fits(b) && a.cols().is_contiguous());
        assert!(a.cols().len() * a.elem().size_bytes() >= b.depth / 2 * WORD_BYTES);
        let (simd, rows) = (product.simd(), a.rows().len());
        let groups = Self {
            depth_words: b.depth / 2,
            first_words: b.first_group_rows() / 2,
            group_words: b.scales.group_rows / 2,
            row_sums: &[],
            rows,
        };
        if !b.scales.has_zeros {
            return groups;
        }
        product.enter(
            #[inline(always)]
            || {
                let ones = simd.splat(f32::from_bits(0x3F80_3F80));
                for (index, words) in groups.words().enumerate() {
                    for (i, out) in spare[index * rows..][..rows].iter_mut().enumerate() {
                        let (row, mut sums) = (a.at(i, 0).cast::<f32>(), simd.splat(0.0));
                        for word in words.clone().step_by(P::LANES) {
                            // SAFETY: the row is deep enough, and a group has whole vectors.
                            sums = product.mul_add(unsafe { simd.read(row.add(word)) }, ones, sums);
                        }
                        [*out] = sum_lanes(simd, [sums]);
                    }
                }
            },
        );
        Self { row_sums: spare, ..groups }
    }

    /// Each group's words.
    #[inline(always)]
    pub(super) fn words(self) -> impl Iterator<Item = Range<usize>> {
        let first = 0..self.first_words.min(self.depth_words);
        std::iter::successors(Some(first), move |last| {
            let end = self.depth_words.min(last.end + self.group_words);
            (last.end < end).then_some(last.end..end)
        })
    }

    /// Adds one group's share to the `totals` of a register tile, from the `sums` of its integers.
    /// Rows past the last repeat it.
    ///
    /// # Safety
    /// `b` has `WIDTH` panels from [`pack_panels`], with that group.
    #[inline(always)]
    pub(super) unsafe fn add<P: Product, const ROWS: usize, const WIDTH: usize>(
        self,
        simd: P::Simd,
        b: Panels<'_>,
        [index, first_row]: [usize; 2],
        sums: [[Vector<P>; WIDTH]; ROWS],
        totals: &mut [[Vector<P>; WIDTH]; ROWS],
    ) {
        let row_sums: [f32; ROWS] = std::array::from_fn(|r| {
            let at = index * self.rows + (first_row + r).min(self.rows - 1);
            self.row_sums.get(at).copied().unwrap_or(0.0)
        });
        for p in 0..WIDTH {
            // SAFETY: the caller vouches for the panel and the group.
            let [scale, zero] = unsafe {
                let at = p * b.stride_words + (b.depth_words + 2 * index) * P::LANES;
                let pair = b.words.as_ptr().add(at);
                [simd.read(pair), simd.read(pair.add(P::LANES))]
            };
            for r in 0..ROWS {
                let shifted = simd.mul_add(simd.splat(row_sums[r]), zero, totals[r][p]);
                totals[r][p] = simd.mul_add(sums[r][p], scale, shifted);
            }
        }
    }
}

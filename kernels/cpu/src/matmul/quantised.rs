//! Weights of 8-bit or 4-bit integers, with a scale for each group of rows in each column.

use std::ops::Range;

use super::pack::Panels;
use super::transpose::{LINE_BYTES, transpose_words};
use crate::mat::pieces;
use crate::scratch::{WORD_BYTES, padded_words};
use crate::simd::{Simd, gather, prefetch};
use crate::{Elem, Mat};

/// What the integers of a quantised `b` stand for: `q * scale + zero`, with f32's precision.
///
/// A `b` of [`Elem::I8`] holds each `q`. One of single [`Elem::Bytes`] holds `q + 8` for two rows in
/// each of its own, the first in the low four bits.
#[derive(Copy, Clone, Debug)]
pub struct GroupScales<'a> {
    /// Floats, with a row for each group that the tile touches.
    pub values: Mat<'a>,
    /// Whether each column's scale is followed by its zero, which is otherwise 0.
    pub has_zeros: bool,
    /// How many rows of the weight form a group.
    pub group_rows: usize,
    /// Where the tile starts in the weight, which may be within a group or a byte.
    pub first_row: usize,
}

/// A quantised `b` of `depth` rows.
#[derive(Copy, Clone)]
pub(super) struct Quantised<'a> {
    pub values: Mat<'a>,
    pub scales: GroupScales<'a>,
    pub depth: usize,
}

impl<'a> Quantised<'a> {
    pub(super) fn assert_fits(self) {
        assert!(matches!(self.values.elem(), Elem::I8 | Elem::Bytes(1)), "b needs to hold bytes");
        let (GroupScales { values, group_rows, .. }, n) = (self.scales, self.values.cols().len());
        assert!(values.elem().is_float() && group_rows > 0, "scales need a float type and rows");
        let rows = |unit| self.covering(0..self.depth, unit).len();
        assert_eq!(self.values.rows().len(), rows(self.byte_rows()), "a and b need one K");
        let shape = (rows(group_rows), n * self.scale_cols());
        assert_eq!(values.shape(), shape, "each group of each column needs a scale");
    }

    /// The bits of one integer.
    pub(super) fn bits(self) -> usize {
        if self.values.elem() == Elem::I8 { 8 } else { 4 }
    }

    pub(super) fn block(self, depth: Range<usize>, cols: Range<usize>) -> Self {
        let groups = self.covering(depth.clone(), self.scales.group_rows);
        let scale_cols = cols.start * self.scale_cols()..cols.end * self.scale_cols();
        Self {
            values: self.values.block(self.covering(depth.clone(), self.byte_rows()), cols),
            scales: GroupScales {
                values: self.scales.values.block(groups, scale_cols),
                first_row: self.scales.first_row + depth.start,
                ..self.scales
            },
            depth: depth.len(),
        }
    }

    /// Each run of `lanes` columns, with the integers of the next run, which are worth prefetching.
    pub(super) fn panels(self, lanes: usize) -> impl Iterator<Item = (Self, Mat<'a>)> {
        let (byte_rows, n) = self.values.shape();
        pieces(0..n, lanes).map(move |cols| {
            let next = self.values.block(0..byte_rows, cols.end..n.min(cols.end + lanes));
            (self.block(0..self.depth, cols), next)
        })
    }

    /// How many of its rows belong to its first group, were it deep enough.
    pub(super) fn first_group_rows(self) -> usize {
        self.scales.group_rows - self.scales.first_row % self.scales.group_rows
    }

    /// Whether it consists of whole runs of `rows` rows, each in one group and starting on a byte.
    pub(super) fn is_in_runs_of(self, rows: usize) -> bool {
        let ends = [self.first_group_rows(), self.scales.group_rows];
        self.scales.first_row.is_multiple_of(self.byte_rows())
            && self.depth.is_multiple_of(rows)
            && (ends[0] >= self.depth || ends.iter().all(|end| end.is_multiple_of(rows)))
    }

    fn byte_rows(self) -> usize {
        8 / self.bits()
    }

    fn scale_cols(self) -> usize {
        1 + usize::from(self.scales.has_zeros)
    }

    /// Which of its bytes or groups, each of `unit` rows, hold `rows`.
    fn covering(self, rows: Range<usize>, unit: usize) -> Range<usize> {
        let skipped = self.scales.first_row % unit;
        let start = (skipped + rows.start) / unit;
        start..if rows.is_empty() { start } else { (skipped + rows.end).div_ceil(unit) }
    }
}

/// For each group, and in it for each of `panels` runs of `LANES` columns, writes a vector of scales
/// and one of zeros. It also asks for the scales of the columns that follow.
pub(super) fn widen_scales<S: Simd>(simd: S, b: Quantised<'_>, panels: usize, dst: &mut [f32]) {
    let (src, has_zeros) = (b.scales.values, b.scales.has_zeros);
    let ((groups, cols), elem) = (src.shape(), src.elem());
    let dst = dst[..groups * panels * 2 * S::LANES].as_mut_ptr();
    // SAFETY: each load is of the columns that are left in a row, and `dst` was sliced to fit.
    simd.enter(
        #[inline(always)]
        move || unsafe {
            let is_whole = src.cols().is_contiguous() && cols == panels * S::LANES * b.scale_cols();
            let lead_bytes = (cols * elem.size_bytes()).max(4 * LINE_BYTES);
            for group in 0..groups {
                let row = src.at(group, 0);
                for panel in 0..panels {
                    let mut pair = [simd.splat(0.0); 2];
                    for (index, v) in pair.iter_mut().enumerate() {
                        let j = (panel * b.scale_cols() + index) * S::LANES;
                        if index == 1 && !has_zeros {
                            break;
                        } else if is_whole {
                            prefetch(row.wrapping_add(j * elem.size_bytes() + lead_bytes));
                            *v = match elem {
                                Elem::F16 => simd.load(Elem::F16, row.add(2 * j), S::LANES),
                                Elem::BF16 => simd.load(Elem::BF16, row.add(2 * j), S::LANES),
                                _ => simd.load(Elem::F32, row.add(4 * j), S::LANES),
                            };
                        } else if j < cols {
                            let staging = gather(&{ src }, group, j..cols.min(j + S::LANES));
                            *v = simd.widen(elem, simd.read(staging.as_ptr().cast()));
                        }
                    }
                    let [scale, zero] = if has_zeros { simd.unzip(pair[0], pair[1]) } else { pair };
                    let place = dst.add((group * panels + panel) * 2 * S::LANES);
                    simd.write(place, scale);
                    simd.write(place.add(S::LANES), zero);
                }
            }
        },
    );
}

/// Integer `index` of each lane's word, as an f32.
#[inline(always)]
pub(super) fn integer<S: Simd, const BITS: usize>(
    simd: S,
    words: S::Vector,
    index: usize,
) -> S::Vector {
    let start_bit = (index * BITS) as u32;
    match BITS {
        4 => simd.nibble(simd.shift_right(words, start_bit)),
        _ => simd.int_to_float(simd.shift_right(simd.shift_left(words, 24 - start_bit), 24)),
    }
}

/// The weight that it stands for.
#[inline(always)]
pub(super) fn dequantise<S: Simd, const BITS: usize>(
    simd: S,
    words: S::Vector,
    index: usize,
    [scale, zero]: [S::Vector; 2],
) -> S::Vector {
    simd.mul_add(integer::<S, BITS>(simd, words, index), scale, zero)
}

/// Dequantises `b` into panels of f32, by way of `spare`.
pub(super) fn pack_panels<'a, S: Simd>(
    simd: S,
    b: Quantised<'_>,
    spare: &mut [f32],
    dst: &'a mut [f32],
) -> Panels<'a> {
    let (n, stride_words) = (b.values.cols().len(), padded_words(b.depth * S::LANES));
    for (index, (own, next)) in b.panels(S::LANES).enumerate() {
        let panel = &mut dst[index * stride_words..][..b.depth * S::LANES];
        match b.bits() {
            4 => pack_panel::<S, 4>(simd, own, next, spare, panel),
            _ => pack_panel::<S, 8>(simd, own, next, spare, panel),
        }
    }
    Panels { words: dst, count: n.div_ceil(S::LANES), depth_words: b.depth, stride_words }
}

fn pack_panel<S: Simd, const BITS: usize>(
    simd: S,
    b: Quantised<'_>,
    next: Mat<'_>,
    spare: &mut [f32],
    dst: &mut [f32],
) {
    let (words, scales) = spare.split_at_mut(LINE_BYTES / WORD_BYTES * S::LANES);
    widen_scales(simd, b, 1, scales);
    let (word_rows, byte_rows) = (32 / BITS, b.values.rows().len());
    // Rows count from the start of the first byte.
    let skipped = b.scales.first_row % b.byte_rows();
    let (mut scales, mut group_end) = (scales.as_ptr(), skipped + b.first_group_rows());
    // SAFETY: `words` holds a line of each column, `scales` two vectors for each group that has a
    // row, and `dst` a vector for each row.
    simd.enter(
        #[inline(always)]
        move || unsafe {
            let mut pair = [simd.read(scales), simd.read(scales.add(S::LANES))];
            for line in pieces(0..byte_rows, LINE_BYTES) {
                (0..next.cols().len()).for_each(|j| prefetch(next.at(line.start, j)));
                let src = b.values.block(line.clone(), 0..b.values.cols().len());
                transpose_words(simd, src, 1, words);
                for word in 0..line.len().div_ceil(WORD_BYTES) {
                    let first = line.start * b.byte_rows() + word * word_rows;
                    let packed = simd.read(words.as_ptr().add(word * S::LANES));
                    for index in 0..word_rows {
                        let k = (first + index).wrapping_sub(skipped);
                        if k >= b.depth {
                            continue;
                        }
                        if first + index == group_end {
                            scales = scales.add(2 * S::LANES);
                            group_end += b.scales.group_rows;
                            pair = [simd.read(scales), simd.read(scales.add(S::LANES))];
                        }
                        let weights = dequantise::<S, BITS>(simd, packed, index, pair);
                        simd.write(dst.as_mut_ptr().add(k * S::LANES), weights);
                    }
                }
            }
        },
    );
}

//! Reads several rows of a weight at once, as streams that are far apart.
//!
//! A core runs a prefetcher for each page, so several streams arrive sooner than one. Each goes on
//! through the rows that follow it, so this holds for short rows too.

use crate::Mat;
use crate::simd::prefetch_soon;

/// About what memory delivers in the time that it takes to answer.
const LEAD_BYTES: usize = 4096;

/// One row from each of `COUNT` equal parts of a matrix with contiguous rows.
#[derive(Copy, Clone)]
pub(crate) struct SideBySide<const COUNT: usize> {
    /// Which rows they are. Those past the matrix's end stand for nothing.
    pub indices: [usize; COUNT],
    /// Where each starts. Those past the end repeat the last row.
    pub starts: [*const u8; COUNT],
    len_bytes: usize,
    /// From the end of a row to the start of the next, which wraps if it is negative.
    gap_bytes: usize,
}

impl<const COUNT: usize> SideBySide<COUNT> {
    /// Those that cover `src`, in turn.
    #[inline(always)]
    pub(crate) fn all(src: Mat<'_>) -> impl Iterator<Item = Self> {
        Self::in_parts(src, src.rows().len().div_ceil(COUNT))
    }

    /// The same for parts of that many rows, which must be enough.
    #[inline(always)]
    pub(crate) fn in_parts(src: Mat<'_>, part_rows: usize) -> impl Iterator<Item = Self> {
        let ((rows, len), elem_bytes) = (src.shape(), src.elem().size_bytes());
        let gap = src.rows().stride_elems().map_or(0, |stride| stride.wrapping_sub(len));
        let (len_bytes, gap_bytes) = (len * elem_bytes, gap.wrapping_mul(elem_bytes));
        (0..part_rows.min(rows)).map(
            #[inline(always)]
            move |first| {
                let (mut indices, mut starts) = ([0; COUNT], [src.as_ptr(); COUNT]);
                for part in 0..COUNT {
                    indices[part] = part * part_rows + first;
                    if len > 0 {
                        starts[part] = src.at(indices[part].min(rows - 1), 0);
                    }
                }
                Self { indices, starts, len_bytes, gap_bytes }
            },
        )
    }

    /// Asks for a line of each stream, ahead of a reader who is that far into the rows.
    #[inline(always)]
    pub(crate) fn prefetch(&self, offset_bytes: usize) {
        let ahead_bytes = offset_bytes + LEAD_BYTES / COUNT;
        let gap_bytes = if ahead_bytes < self.len_bytes { 0 } else { self.gap_bytes };
        for start in self.starts {
            prefetch_soon(start.wrapping_add(ahead_bytes.wrapping_add(gap_bytes)));
        }
    }
}

//! Fetching the next operands while the multiply units work on the present ones.

use crate::Mat;
use crate::simd::{CACHE_LINE_BYTES, Simd, prefetch};

/// Lines beyond this many would only push one another out of the cache.
const MAX_LINES: usize = 8192;

/// A list of cache lines that will be needed soon.
#[derive(Default)]
pub(crate) struct Prefetcher {
    lines: Vec<*const u8>,
}

impl Prefetcher {
    /// Plans to fetch `mats` evenly over `steps` calls of [`Ahead::step`].
    pub(crate) fn plan(
        &mut self,
        simd: impl Simd,
        mats: [Option<Mat<'_>>; 3],
        steps: usize,
    ) -> Ahead<'_> {
        self.lines.clear();
        for mat in mats.into_iter().flatten() {
            simd.enter(
                #[inline(always)]
                || self.add(if mat.is_column_major() { mat.transposed() } else { mat }),
            );
        }
        Ahead { lines: &self.lines, step_lines: self.lines.len().div_ceil(steps) }
    }

    #[inline(always)]
    fn add(&mut self, mat: Mat<'_>) {
        if mat.cols().is_empty() || !mat.cols().is_contiguous() {
            return;
        }
        let row_bytes = mat.cols().len() * mat.elem().size_bytes();
        let starts = || (0..mat.rows().len()).map(|i| mat.at(i, 0));
        // A prefetch stalls the core while its page is looked up. Back to back, look-ups overlap.
        for start in starts() {
            prefetch(start);
            prefetch(start.wrapping_add(row_bytes - 1));
        }
        for start in starts() {
            let count = (start.addr() % CACHE_LINE_BYTES + row_bytes).div_ceil(CACHE_LINE_BYTES);
            let count = count.min(MAX_LINES - self.lines.len());
            self.lines.extend((0..count).map(|n| start.wrapping_add(n * CACHE_LINE_BYTES)));
        }
    }
}

/// The lines that are still to be asked for. A burst would stall the core, so they go out in steps.
#[derive(Copy, Clone)]
pub(crate) struct Ahead<'a> {
    lines: &'a [*const u8],
    step_lines: usize,
}

impl Ahead<'_> {
    #[inline(always)]
    pub(crate) fn step(&mut self) {
        let (now, later) = self.lines.split_at(self.step_lines.min(self.lines.len()));
        now.iter().copied().for_each(prefetch);
        self.lines = later;
    }
}

//! Each thread's working memory, of one size whatever the problem.

use std::cell::RefCell;

use super::prefetch::Prefetcher;
use crate::simd::CACHE_LINE_BYTES;

pub(super) const LINE_WORDS: usize = CACHE_LINE_BYTES / 4;
pub(super) const PANELS_WORDS: usize = 288 << 10;
pub(super) const ROWS_WORDS: usize = 64 << 10;
pub(super) const SUMS_WORDS: usize = 576 << 10;

/// Buffers that start on cache lines. They carry nothing from one call to the next.
pub(super) struct Scratch<'a> {
    /// The operand that is packed into panels.
    pub panels: &'a mut [f32],
    /// The operand that is packed into rows.
    pub rows: &'a mut [f32],
    /// Results before the epilogue.
    pub sums: &'a mut [f32],
    pub prefetcher: &'a mut Prefetcher,
}

pub(super) fn with_scratch(body: impl FnOnce(Scratch<'_>)) {
    thread_local! {
        // Zeroed pages cost nothing until they are touched.
        static MEMORY: RefCell<(Vec<f32>, Prefetcher)> = RefCell::new((
            vec![0.0; LINE_WORDS + PANELS_WORDS + ROWS_WORDS + SUMS_WORDS],
            Prefetcher::default(),
        ));
    }
    MEMORY.with_borrow_mut(|(words, prefetcher)| {
        let skip_words = words.as_ptr().addr().wrapping_neg() % CACHE_LINE_BYTES / 4;
        let (panels, rest) = words[skip_words..].split_at_mut(PANELS_WORDS);
        let (rows, sums) = rest.split_at_mut(ROWS_WORDS);
        body(Scratch { panels, rows, sums, prefetcher });
    });
}

/// A stride of an odd number of cache lines, so that rows spread over all of a cache's sets.
pub(super) const fn padded_words(words: usize) -> usize {
    (words.div_ceil(LINE_WORDS) | 1) * LINE_WORDS
}

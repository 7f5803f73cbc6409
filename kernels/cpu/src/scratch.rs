//! Each thread's working memory, of one size whatever the problem.

use std::cell::RefCell;

use crate::prefetch::Prefetcher;
use crate::simd::CACHE_LINE_BYTES;
use crate::sums::SQUARE_SIDE;

pub(crate) const WORD_BYTES: usize = size_of::<f32>();
pub(crate) const LINE_WORDS: usize = CACHE_LINE_BYTES / WORD_BYTES;
pub(crate) const PANELS_WORDS: usize = 288 << 10;
pub(crate) const ROWS_WORDS: usize = 68 << 10;
pub(crate) const SUMS_WORDS: usize = 576 << 10;
const SPARE_WORDS: usize = SQUARE_SIDE * SQUARE_SIDE;

/// Buffers that start on cache lines. They carry nothing from one call to the next.
pub(crate) struct Scratch<'a> {
    /// The operand that is packed into panels.
    pub panels: &'a mut [f32],
    /// The operand that is packed into rows.
    pub rows: &'a mut [f32],
    /// Results before the epilogue.
    pub sums: &'a mut [f32],
    /// A square of sums on its way to a column-major result.
    pub spare: &'a mut [f32],
    pub prefetcher: &'a mut Prefetcher,
}

pub(crate) fn with_scratch(body: impl FnOnce(Scratch<'_>)) {
    thread_local! {
        // Zeroed pages cost nothing until they are touched.
        static MEMORY: RefCell<(Vec<f32>, Prefetcher)> = RefCell::new((
            vec![0.0; LINE_WORDS + PANELS_WORDS + ROWS_WORDS + SPARE_WORDS + SUMS_WORDS],
            Prefetcher::default(),
        ));
    }
    MEMORY.with_borrow_mut(|(words, prefetcher)| {
        let skip_words = words.as_ptr().addr().wrapping_neg() % CACHE_LINE_BYTES / WORD_BYTES;
        let (panels, rest) = words[skip_words..].split_at_mut(PANELS_WORDS);
        let (rows, rest) = rest.split_at_mut(ROWS_WORDS);
        let (spare, sums) = rest.split_at_mut(SPARE_WORDS);
        body(Scratch { panels, rows, sums, spare, prefetcher });
    });
}

/// A stride of an odd number of cache lines, so that rows spread over all of a cache's sets.
pub(crate) const fn padded_words(words: usize) -> usize {
    (words.div_ceil(LINE_WORDS) | 1) * LINE_WORDS
}

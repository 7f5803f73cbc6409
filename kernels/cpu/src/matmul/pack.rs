//! Turning an operand into words that a kernel can stream.
//!
//! A source has K along its columns, whichever operand it is. Padding is zero in both operands,
//! so it never meets an infinity in a lane that counts.

use super::product::{Product, Vector};
use crate::scratch::{WORD_BYTES, padded_words};

use crate::simd::{MAX_LANES, Simd, gather, prefetch};
use crate::{Axis, Mat};

/// How far along K a source whose vectors run across K is prefetched.
const LEAD_WORDS: usize = 16;

/// Packs so that the words of each row follow one another, with zeros up to a whole vector.
/// The result has one f32 for each word.
pub(super) fn pack_rows<'a, P: Product>(product: P, src: Mat<'_>, dst: &'a mut [f32]) -> Mat<'a> {
    let (rows, words) = (src.rows().len(), src.cols().len().div_ceil(P::WORD_ELEMS));
    let stride_words = padded_words(words);
    assert!(src.elem() == P::ELEM && rows.next_multiple_of(P::LANES) * stride_words <= dst.len());
    let layout = Layout::<false> { start: dst.as_mut_ptr(), stride_words };
    // SAFETY: the assertion checks the type and the room.
    product.enter(
        #[inline(always)]
        move || unsafe { pack(product, src, layout) },
    );
    Mat::new(dst, Axis::strided(rows, stride_words), Axis::strided(words, 1))
}

/// Like [`pack_rows`] without the zeros, and free if `src` already consists of whole words.
pub(super) fn as_rows<'a, P: Product>(product: P, src: Mat<'a>, spare: &'a mut [f32]) -> Mat<'a> {
    if is_rows_of_words::<P>(src) { src } else { pack_rows(product, src, spare) }
}

/// Whether the rows of `src` are already what [`pack_rows`] would make of them.
pub(super) fn is_rows_of_words<P: Product>(src: Mat<'_>) -> bool {
    P::WORD_ELEMS * P::ELEM_BYTES == WORD_BYTES
        && src.cols().is_contiguous()
        && src.cols().len().is_multiple_of(P::WORD_ELEMS)
}

/// An operand cut into panels of `LANES` rows. A panel has one vector for each word along K.
#[derive(Copy, Clone)]
pub(super) struct Panels<'a> {
    pub words: &'a [f32],
    pub count: usize,
    pub depth_words: usize,
    pub stride_words: usize,
}

pub(super) fn pack_panels<'a, P: Product>(
    product: P,
    src: Mat<'_>,
    dst: &'a mut [f32],
) -> Panels<'a> {
    let count = src.rows().len().div_ceil(P::LANES);
    let depth_words = src.cols().len().div_ceil(P::WORD_ELEMS);
    let stride_words = padded_words(depth_words.next_multiple_of(P::LANES) * P::LANES);
    assert!(src.elem() == P::ELEM && count * stride_words <= dst.len());
    let layout = Layout::<true> { start: dst.as_mut_ptr(), stride_words };
    // SAFETY: the assertion checks the type and the room.
    product.enter(
        #[inline(always)]
        move || unsafe { pack(product, src, layout) },
    );
    Panels { words: dst, count, depth_words, stride_words }
}

/// A destination of panels, whose vectors run across K, or of rows, whose vectors run along it.
#[derive(Copy, Clone)]
struct Layout<const PANELS: bool> {
    start: *mut f32,
    stride_words: usize,
}

impl<const PANELS: bool> Layout<PANELS> {
    /// The place of the vector that begins at this row and word.
    #[inline(always)]
    fn at<P: Product>(self, row: usize, word: usize) -> *mut f32 {
        let (major, minor) = if PANELS { (row / P::LANES, word * P::LANES) } else { (row, word) };
        self.start.wrapping_add(major * self.stride_words + minor)
    }
}

/// Reads vectors in the direction in which `src` is contiguous, and transposes them if `dst`
/// wants the other.
///
/// # Safety
/// `src` holds `P::ELEM`, and `dst` has room for it in whole squares of `LANES` rows and words.
#[inline(always)]
unsafe fn pack<P: Product, const PANELS: bool>(product: P, src: Mat<'_>, dst: Layout<PANELS>) {
    let simd = product.simd();
    let (rows, depth) = src.shape();
    let words = depth.div_ceil(P::WORD_ELEMS);
    let mut square = [simd.splat(0.0); MAX_LANES];

    let across = src.cols().stride_elems().filter(|_| src.is_column_major() && depth > 0);
    // The words that fill vectors which can be loaded without a second look at the layout.
    let plain_words =
        if src.cols().is_contiguous() { depth / P::VECTOR_ELEMS * P::LANES } else { 0 };
    let offset_bytes = |word: usize| word * P::WORD_ELEMS * P::ELEM_BYTES;
    // SAFETY: every load starts in a row of `src` (at or past its end only across K), and every
    // store stays inside the squares that cover it.
    unsafe {
        match (across, PANELS) {
            (None, false) => {
                for i in 0..rows {
                    let row = if plain_words > 0 { src.at(i, 0) } else { src.as_ptr() };
                    for word in (0..plain_words / P::LANES).map(|vector| vector * P::LANES) {
                        let v = product.load_along(row.add(offset_bytes(word)), P::VECTOR_ELEMS);
                        simd.write(dst.at::<P>(i, word), v);
                    }
                    for word in (plain_words..words).step_by(P::LANES) {
                        simd.write(dst.at::<P>(i, word), load_along(product, src, i, word));
                    }
                }
            }
            (None, true) => {
                for i in (0..rows).step_by(P::LANES) {
                    // These rows, and those of the next panel.
                    let mut starts = [src.as_ptr(); 2 * MAX_LANES];
                    for (n, start) in starts[..2 * P::LANES].iter_mut().enumerate() {
                        *start = src.at((i + n).min(rows - 1), 0);
                    }
                    for word in (0..words).step_by(P::LANES) {
                        if word < plain_words {
                            for (n, v) in square[..P::LANES].iter_mut().enumerate() {
                                prefetch(starts[P::LANES + n].add(offset_bytes(word)));
                                let start = starts[n].add(offset_bytes(word));
                                *v = product.load_along(start, P::VECTOR_ELEMS);
                            }
                        } else {
                            for (n, v) in square[..P::LANES].iter_mut().enumerate() {
                                *v = load_along(product, src, (i + n).min(rows - 1), word);
                            }
                        }
                        simd.transpose(&mut square);
                        for (n, &v) in square[..P::LANES].iter().enumerate() {
                            simd.write(dst.at::<P>(i, word + n), v);
                        }
                    }
                }
            }
            (Some(stride), true) => {
                for word in 0..words {
                    for i in (0..rows).step_by(P::LANES) {
                        prefetch_across::<P>(src, stride, i, word + LEAD_WORDS);
                        simd.write(
                            dst.at::<P>(i, word),
                            load_across(product, src, stride, i, word),
                        );
                    }
                }
            }
            (Some(stride), false) => {
                for word in (0..words).step_by(P::LANES) {
                    for i in (0..rows).step_by(P::LANES) {
                        for (n, v) in square[..P::LANES].iter_mut().enumerate() {
                            prefetch_across::<P>(src, stride, i, word + n + LEAD_WORDS);
                            *v = load_across(product, src, stride, i, word + n);
                        }
                        simd.transpose(&mut square);
                        for (n, &v) in square[..P::LANES].iter().enumerate() {
                            simd.write(dst.at::<P>(i + n, word), v);
                        }
                    }
                }
            }
        }
    }
}

/// The words of row `i` from `word` on.
///
/// # Safety
/// `src` holds `P::ELEM`, and has that row and word.
#[inline(always)]
unsafe fn load_along<P: Product>(product: P, src: Mat<'_>, i: usize, word: usize) -> Vector<P> {
    let k = word * P::WORD_ELEMS;
    let count = src.cols().len() - k;
    // SAFETY: no branch reads past the end of the row, and `gather` returns a whole vector.
    unsafe {
        if !src.cols().is_contiguous() {
            let staging = gather(&{ src }, i, k..k + count.min(P::VECTOR_ELEMS));
            return product.load_along(staging.as_ptr(), P::VECTOR_ELEMS);
        }
        let start =
            src.as_ptr().add((src.rows().offset(i) + src.cols().offset(0) + k) * P::ELEM_BYTES);
        if count >= P::VECTOR_ELEMS {
            product.load_along(start, P::VECTOR_ELEMS)
        } else {
            product.load_along(start, count)
        }
    }
}

/// Word `word` of the rows from `i` on; zeros if it lies past the end of K.
///
/// # Safety
/// `src` holds `P::ELEM` in contiguous columns that are `stride_elems` apart, and has row `i`.
#[inline(always)]
pub(super) unsafe fn load_across<P: Product>(
    product: P,
    src: Mat<'_>,
    stride_elems: usize,
    i: usize,
    word: usize,
) -> Vector<P> {
    let k = word * P::WORD_ELEMS;
    let (count, depth) = (src.rows().len() - i, src.cols().len().saturating_sub(k));
    let stride_bytes = stride_elems.wrapping_mul(P::ELEM_BYTES);
    let start = address_across::<P>(src, stride_elems, i, k);
    // SAFETY: `count` rows and `depth` columns are left from `start` on.
    unsafe {
        if count >= P::LANES && depth >= P::WORD_ELEMS {
            product.load_across(start, stride_bytes, P::WORD_ELEMS, P::LANES)
        } else if depth > 0 {
            product.load_across(start, stride_bytes, depth.min(P::WORD_ELEMS), count.min(P::LANES))
        } else {
            product.simd().splat(0.0)
        }
    }
}

/// Asks for what [`load_across`] will read. Hardware sees no pattern in runs that lie pages apart.
#[inline(always)]
pub(super) fn prefetch_across<P: Product>(
    src: Mat<'_>,
    stride_elems: usize,
    i: usize,
    word: usize,
) {
    for n in 0..P::WORD_ELEMS {
        prefetch(address_across::<P>(src, stride_elems, i, word * P::WORD_ELEMS + n));
    }
}

/// `src.at(i, k)` for contiguous columns, without looking at the layout again.
#[inline(always)]
pub(super) fn address_across<P: Product>(
    src: Mat<'_>,
    stride_elems: usize,
    i: usize,
    k: usize,
) -> *const u8 {
    src.as_ptr()
        .wrapping_add(k.wrapping_mul(stride_elems).wrapping_add(i).wrapping_mul(P::ELEM_BYTES))
}

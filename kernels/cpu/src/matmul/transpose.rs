//! Turns a cache line of each of a weight's columns into vectors that have a lane for each column.

use crate::scratch::{LINE_WORDS, WORD_BYTES};
pub(super) use crate::simd::CACHE_LINE_BYTES as LINE_BYTES;
use crate::simd::{MAX_LANES, Simd};
use crate::{Elem, Mat};

/// The bytes of a column that become one word. An f16 is widened, and all else keeps its bits.
pub(super) const fn source_bytes(elem: Elem) -> usize {
    if matches!(elem, Elem::F16) { 2 } else { WORD_BYTES }
}

/// Writes `panels` vectors for each of [`LINE_WORDS`] words along the columns of `src`, padded with
/// zeros. So are the lanes past its last column.
pub(super) fn transpose_words<S: Simd>(simd: S, src: Mat<'_>, panels: usize, dst: &mut [f32]) {
    let ((rows, cols), elem) = (src.shape(), src.elem());
    let (len_bytes, whole_bytes) = (rows * elem.size_bytes(), LINE_WORDS * source_bytes(elem));
    assert!(len_bytes <= whole_bytes && cols <= panels * S::LANES);
    let dst = &mut dst[..LINE_WORDS * panels * S::LANES];
    let is_whole = len_bytes == whole_bytes && cols == panels * S::LANES;
    if let Some(stride_elems) = src.cols().stride_elems().filter(|_| src.rows().is_contiguous())
        && is_whole
    {
        let stride_bytes = stride_elems * elem.size_bytes();
        // SAFETY: every column is whole, and `dst` was sliced to fit.
        return unsafe { transpose_lines(simd, elem, src.at(0, 0), stride_bytes, panels, dst) };
    }
    if is_whole && elem.size_bytes() == 1 && src.cols().is_contiguous() {
        return interleave_rows(simd, src, dst);
    }
    let mut lines = [[0_u8; LINE_BYTES]; 2 * MAX_LANES];
    for (j, line) in lines[..panels * S::LANES].iter_mut().enumerate().take(cols) {
        let run_bytes = if src.rows().is_contiguous() { len_bytes } else { elem.size_bytes() };
        for (i, run) in line[..len_bytes].chunks_mut(run_bytes).enumerate() {
            // SAFETY: the run is one element of the column, or all of a contiguous one.
            unsafe { src.at(i, j).copy_to_nonoverlapping(run.as_mut_ptr(), run_bytes) };
        }
    }
    // SAFETY: there is a whole line for each lane, and `dst` was sliced to fit.
    unsafe { transpose_lines(simd, elem, lines.as_ptr().cast(), LINE_BYTES, panels, dst) }
}

/// # Safety
/// There are `panels * LANES` runs of [`LINE_WORDS`] words at `src`, and room for them in `dst`.
pub(super) unsafe fn transpose_lines<S: Simd>(
    simd: S,
    elem: Elem,
    src: *const u8,
    stride_bytes: usize,
    panels: usize,
    dst: &mut [f32],
) {
    // SAFETY: the caller vouches for both sides.
    simd.enter(
        #[inline(always)]
        move || unsafe {
            for panel in 0..panels {
                for word in (0..LINE_WORDS).step_by(S::LANES) {
                    let start =
                        src.add(panel * S::LANES * stride_bytes + word * source_bytes(elem));
                    let mut square = [simd.splat(0.0); MAX_LANES];
                    if elem == Elem::F16 {
                        for (j, v) in square[..S::LANES].iter_mut().enumerate() {
                            *v = simd.load(Elem::F16, start.add(j * stride_bytes), S::LANES);
                        }
                    } else {
                        for (j, v) in square[..S::LANES].iter_mut().enumerate() {
                            *v = simd.read(start.add(j * stride_bytes).cast());
                        }
                    }
                    simd.transpose(&mut square);
                    for (w, &v) in square[..S::LANES].iter().enumerate() {
                        simd.write(
                            dst.as_mut_ptr().add(((word + w) * panels + panel) * S::LANES),
                            v,
                        );
                    }
                }
            }
        },
    );
}

/// Makes each four contiguous rows of bytes into one row of words.
fn interleave_rows<S: Simd>(simd: S, src: Mat<'_>, dst: &mut [f32]) {
    simd.enter(
        #[inline(always)]
        move || {
            for (word, row) in dst.chunks_exact_mut(src.cols().len()).enumerate() {
                let rows = [0, 1, 2, 3].map(|byte| src.at(word * WORD_BYTES + byte, 0));
                for (panel, out) in row.chunks_exact_mut(S::LANES).enumerate() {
                    let mut words = simd.splat(0.0);
                    for (byte, row) in rows.into_iter().enumerate() {
                        // SAFETY: the row has `LANES` bytes for each panel.
                        let run =
                            unsafe { simd.load_repeated(row.add(panel * S::LANES), S::LANES) };
                        let bits = simd.and(simd.widen_i8(run), simd.splat(f32::from_bits(0xFF)));
                        words = simd.or(words, simd.shift_left(bits, 8 * byte as u32));
                    }
                    // SAFETY: `out` is one vector long.
                    unsafe { simd.write(out.as_mut_ptr(), words) };
                }
            }
        },
    );
}

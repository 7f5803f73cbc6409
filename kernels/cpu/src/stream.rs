//! Copies and sums of long contiguous runs, in one pass that asks for its cache lines ahead.
//!
//! These are bound by how many lines are on their way at once, from memory or from a peer's cache.
//! The hardware's own prefetcher stops at every page.

use crate::simd::{CACHE_LINE_BYTES, Simd, has_fast_string_moves, prefetch};
use crate::{Elem, Mat, MatMut};

const AHEAD_BYTES: usize = 2048;

/// As [`crate::copy`], and faster where one of the two is not in this core's cache.
pub fn copy_uncached(src: Mat<'_>, dst: MatMut<'_>) {
    let len_bytes = dst.rows().len() * dst.cols().len() * dst.elem().size_bytes();
    if len_bytes <= 2 * AHEAD_BYTES || has_fast_string_moves() || !are_runs([src], dst) {
        return crate::copy(src, dst);
    }
    let (src, dst) = (src.at(0, 0), dst.at(0, 0));
    // SAFETY: both are runs of `len_bytes`, which hold each piece, and a `MatMut` overlaps no input.
    let copy = |at, bytes| unsafe { src.add(at).copy_to_nonoverlapping(dst.add(at), bytes) };
    let lines_bytes = each_line([src], dst, len_bytes, |at| copy(at, CACHE_LINE_BYTES));
    copy(lines_bytes, len_bytes - lines_bytes);
}

/// As [`crate::copy`], for a `dst` that is part of something larger than the caches. Its lines are
/// written without being read first, and push out nothing.
pub fn copy_past_cache(src: Mat<'_>, dst: MatMut<'_>) {
    let len_bytes = dst.rows().len() * dst.cols().len() * dst.elem().size_bytes();
    #[allow(clippy::needless_return, reason = "only x86-64 has code after it")]
    if !cfg!(target_arch = "x86_64") || len_bytes <= 2 * AHEAD_BYTES || !are_runs([src], dst) {
        return copy_uncached(src, dst);
    }
    // SAFETY: both are runs of `len_bytes`, which hold each piece, and a `MatMut` overlaps no input.
    // The streaming stores are aligned, and the fence orders them before any signal that follows.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};
        // Several pages at once keep more of the hardware's prefetchers busy.
        const STREAMS: usize = 4;
        const PAGE_BYTES: usize = 4096;
        let (src, dst) = (src.at(0, 0), dst.at(0, 0));
        let head_bytes = dst.align_offset(CACHE_LINE_BYTES);
        let end_bytes = len_bytes - (len_bytes - head_bytes) % (STREAMS * PAGE_BYTES);
        src.copy_to_nonoverlapping(dst, head_bytes);
        for pages in (head_bytes..end_bytes).step_by(STREAMS * PAGE_BYTES) {
            for first in (pages..pages + PAGE_BYTES).step_by(CACHE_LINE_BYTES) {
                for line in (0..STREAMS).map(|page| first + page * PAGE_BYTES) {
                    prefetch(src.add((line + STREAMS * PAGE_BYTES).min(len_bytes - 1)));
                    let (from, to) =
                        (src.add(line).cast::<__m128i>(), dst.add(line).cast::<__m128i>());
                    for at in 0..CACHE_LINE_BYTES / size_of::<__m128i>() {
                        _mm_stream_si128(to.add(at), _mm_loadu_si128(from.add(at)));
                    }
                }
            }
        }
        _mm_sfence();
        src.add(end_bytes).copy_to_nonoverlapping(dst.add(end_bytes), len_bytes - end_bytes);
    }
}

/// Whether all are like `dst`, and without gaps.
fn are_runs<const N: usize>(sources: [Mat<'_>; N], dst: MatMut<'_>) -> bool {
    let (rows, cols) = dst.shape();
    sources.into_iter().chain([dst.as_mat()]).all(|mat| {
        (mat.elem(), mat.shape()) == (dst.elem(), (rows, cols))
            && mat.cols().is_contiguous()
            && (rows == 1 || mat.rows().stride_elems() == Some(cols))
    })
}

/// Computes `dst = (a + b) / divisor` as `reduce` does, if all three are runs of one type.
pub(crate) fn try_sum<S: Simd>(
    simd: S,
    [a, b]: [Mat<'_>; 2],
    divisor: f32,
    dst: MatMut<'_>,
) -> bool {
    let (rows, cols) = dst.shape();
    if !are_runs([a, b], dst) {
        return false;
    }
    let (parts, out, len_elems) = ([a.at(0, 0), b.at(0, 0)], dst.at(0, 0), rows * cols);
    macro_rules! sum_as {
        ($elem:expr) => {
            simd.enter(
                #[inline(always)]
                // SAFETY: each matrix is one run of that many elements of that type.
                || unsafe { sum(simd, $elem, parts, divisor, out, len_elems) },
            )
        };
    }
    match dst.elem() {
        Elem::F16 => sum_as!(Elem::F16),
        Elem::BF16 => sum_as!(Elem::BF16),
        Elem::F32 => sum_as!(Elem::F32),
        _ => return false,
    }
    true
}

/// # Safety
/// That many elements are readable at each of `parts`, and writable at `dst`.
#[inline(always)]
unsafe fn sum<S: Simd>(
    simd: S,
    elem: Elem,
    parts: [*const u8; 2],
    divisor: f32,
    dst: *mut u8,
    len_elems: usize,
) {
    let (elem_bytes, vector_bytes) = (elem.size_bytes(), S::LANES * elem.size_bytes());
    macro_rules! add {
        ($at:expr, $count:expr) => {
            // SAFETY: that many elements at that offset are within each run.
            unsafe {
                let a = simd.load(elem, parts[0].add($at), $count);
                let v = simd.add(a, simd.load(elem, parts[1].add($at), $count));
                let v = if divisor == 1.0 { v } else { simd.div(v, simd.splat(divisor)) };
                simd.store(elem, dst.add($at), $count, simd.unify_nans(v));
            }
        };
    }
    let len_bytes = len_elems * elem_bytes;
    let lines_bytes = each_line(
        parts,
        dst,
        len_bytes,
        #[inline(always)]
        |line| {
            for vector in 0..CACHE_LINE_BYTES / vector_bytes {
                add!(line + vector * vector_bytes, S::LANES);
            }
        },
    );
    for at in (lines_bytes..len_bytes).step_by(vector_bytes) {
        add!(at, S::LANES.min((len_bytes - at) / elem_bytes));
    }
}

/// Passes the offset of each whole cache line's worth of the runs, and returns where those end.
#[inline(always)]
fn each_line<const N: usize>(
    sources: [*const u8; N],
    dst: *mut u8,
    len_bytes: usize,
    mut visit: impl FnMut(usize),
) -> usize {
    let lines = len_bytes / CACHE_LINE_BYTES;
    for line in 0..lines {
        let (at, ahead) = (line * CACHE_LINE_BYTES, line * CACHE_LINE_BYTES + AHEAD_BYTES);
        // What lies past the end may be a peer's to write.
        if ahead < len_bytes {
            for source in sources {
                prefetch(source.wrapping_add(ahead));
            }
            prefetch_to_write(dst.wrapping_add(ahead));
        }
        visit(at);
    }
    lines * CACHE_LINE_BYTES
}

#[inline(always)]
fn prefetch_to_write(address: *mut u8) {
    // SAFETY: the instructions never fault, and an x86-64 CPU that lacks its own skips it.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

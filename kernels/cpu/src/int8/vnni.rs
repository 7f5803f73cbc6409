//! AVX-512 VNNI: `vpdpbusd` multiplies four unsigned bytes by four signed ones in each lane.
//!
//! Packing makes `b` unsigned by adding 128, so each sum starts at -128 times its row of `a`.

use std::arch::x86_64::*;

use super::dots::ByteProduct;
use super::kernel::{Int8Rows, Kernel};
use crate::Mat;
use crate::scratch::{LINE_WORDS, WORD_BYTES, padded_words};
use crate::simd::{Avx512, CACHE_LINE_BYTES, Simd, prefetch};

pub(super) const LANES: usize = 16;
/// Dot products end in sums over lanes, which it takes this depth for each column to repay.
pub(super) const REPAYING_DEPTH: usize = 96;
const TILE_ROWS: usize = 6;
const TILE_PANELS: usize = 4;

/// Proof that the CPU has AVX-512 VNNI.
#[derive(Copy, Clone)]
pub(super) struct Vnni(Avx512);

impl Vnni {
    pub(super) fn detect() -> Option<Self> {
        Avx512::detect().filter(|_| is_x86_feature_detected!("avx512vnni")).map(Self)
    }
}

/// In dot products it is `a` that is made unsigned.
impl ByteProduct for Vnni {
    type Simd = Avx512;
    const STEP_BYTES: usize = WORD_BYTES * LANES;

    #[inline(always)]
    fn simd(self) -> Avx512 {
        self.0
    }

    #[inline(always)]
    fn enter(self, body: impl FnOnce()) {
        #[inline(never)]
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn with_vnni(body: impl FnOnce()) {
            body();
        }
        // SAFETY: `self` proves the features.
        unsafe { with_vnni(body) }
    }

    #[inline(always)]
    fn widen(self, bytes: __m512) -> __m512 {
        bytes
    }

    #[inline(always)]
    fn mul_add(self, a: __m512, b: __m512, sums: __m512) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe {
            let unsigned = _mm512_xor_si512(_mm512_castps_si512(a), _mm512_set1_epi8(i8::MIN));
            let (b, sums) = (_mm512_castps_si512(b), _mm512_castps_si512(sums));
            _mm512_castsi512_ps(_mm512_dpbusd_epi32(sums, unsigned, b))
        }
    }
}

impl Kernel for Vnni {
    fn pack(self, src: Mat<'_>, packed: &mut [f32]) {
        let stride_words = panel_words(src.cols().len());
        assert!(src.rows().len().div_ceil(LANES) * stride_words <= packed.len());
        // SAFETY: `self` proves the features, and the assertion the room.
        unsafe { pack(self.0, src, packed.as_mut_ptr(), stride_words) }
    }

    fn add_products(self, group: Int8Rows<'_>) {
        let ((rows, depth), panels) = (group.a.shape(), group.cols.div_ceil(LANES));
        assert!(panels * panel_words(depth) <= group.packed.len());
        assert!(panels * LANES <= group.stride_words);
        assert!(rows.next_multiple_of(TILE_ROWS) * group.stride_words <= group.sums.len());
        // SAFETY: `self` proves the features, and the assertions the room.
        unsafe { add_products(group) }
    }
}

/// A panel is 16 columns of `b`, with a vector for each four elements along K.
fn panel_words(depth: usize) -> usize {
    padded_words(depth.div_ceil(WORD_BYTES)) * LANES
}

/// # Safety
/// `dst` has room for the panels, `stride_words` apart.
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
unsafe fn pack(simd: Avx512, src: Mat<'_>, dst: *mut f32, stride_words: usize) {
    let (cols, depth) = src.shape();
    let store = |col: usize, k: usize, words: __m512i, len_bytes: usize| {
        // Padding stays zero, so that it cancels whatever follows a row of `a`.
        let valid = _mm512_set1_epi32((0x8080_8080_u64 >> (8 * (4 - len_bytes.min(4)))) as i32);
        let offset_words = col / LANES * stride_words + k / WORD_BYTES * LANES;
        // SAFETY: callers pass a column that exists, and a word within its padded depth.
        unsafe { _mm512_storeu_si512(dst.add(offset_words).cast(), _mm512_xor_si512(words, valid)) }
    };
    if src.cols().is_contiguous() {
        for col in (0..cols).step_by(LANES) {
            for k in (0..depth).step_by(CACHE_LINE_BYTES) {
                let mut square = [simd.splat(0.0); LANES];
                for (n, v) in square.iter_mut().enumerate() {
                    prefetch(src.at((col + n + LANES).min(cols - 1), k));
                    // SAFETY: the column exists, and has that many elements from `k` on.
                    let line = unsafe { load(src.at((col + n).min(cols - 1), k), depth - k) };
                    *v = _mm512_castsi512_ps(line);
                }
                simd.transpose(&mut square);
                for (k, v) in (k..).step_by(WORD_BYTES).zip(square) {
                    store(col, k, _mm512_castps_si512(v), depth.saturating_sub(k));
                }
            }
        }
        return;
    }
    for k in (0..depth).step_by(WORD_BYTES) {
        for col in (0..cols).step_by(LANES) {
            let (mut words, count) = (_mm512_setzero_si512(), (cols - col).min(LANES));
            for k in (k..depth.min(k + WORD_BYTES)).rev() {
                prefetch(src.at(col, (k + 4 * LANES).min(depth - 1)));
                // SAFETY: these `count` elements exist.
                let run = unsafe {
                    if src.rows().is_contiguous() {
                        _mm_maskz_loadu_epi8(u16::MAX >> (LANES - count), src.at(col, k).cast())
                    } else {
                        let mut run = [0_u8; LANES];
                        (0..count).for_each(|n| run[n] = *src.at(col + n, k));
                        _mm_loadu_epi8(run.as_ptr().cast())
                    }
                };
                words = _mm512_or_si512(_mm512_slli_epi32::<8>(words), _mm512_cvtepu8_epi32(run));
            }
            store(col, k, words, depth - k);
        }
    }
}

/// Up to a vector of the `len_bytes` at `src`, padded with zeros.
///
/// # Safety
/// There is at least one, and they are readable.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
unsafe fn load(src: *const u8, len_bytes: usize) -> __m512i {
    // SAFETY: the mask keeps to the bytes that the caller vouches for.
    unsafe { _mm512_maskz_loadu_epi8(u64::MAX >> (64 - len_bytes.min(64)), src.cast()) }
}

/// # Safety
/// The group has whole panels, and room for whole register tiles of sums.
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
unsafe fn add_products(
    Int8Rows { a, next_a, packed, cols, sums, stride_words, first }: Int8Rows<'_>,
) {
    let ((rows, depth), panels) = (a.shape(), cols.div_ceil(LANES));
    // Rows past the end repeat the last, and their sums go unused.
    let strip = |a: Mat<'_>, i: usize| -> [_; TILE_ROWS] {
        let last = a.rows().len() - 1;
        std::array::from_fn(|r| if depth > 0 { a.at((i + r).min(last), 0) } else { a.as_ptr() })
    };
    for i in (0..rows).step_by(TILE_ROWS) {
        let a_rows = strip(a, i);
        let mut offsets = [_mm512_setzero_si512(); TILE_ROWS];
        for k in (0..depth).step_by(CACHE_LINE_BYTES) {
            for (sum, row) in offsets.iter_mut().zip(a_rows) {
                // SAFETY: the row is contiguous, and has that many elements from `k` on.
                let line = unsafe { load(row.add(k), depth - k) };
                *sum = _mm512_dpbusd_epi32(*sum, _mm512_set1_epi8(i8::MIN), line);
            }
        }
        let mut tile = RegisterTile {
            a_rows,
            next_rows: match i + TILE_ROWS < rows || next_a.rows().is_empty() {
                true => strip(a, i + TILE_ROWS),
                false => strip(next_a, 0),
            },
            starts: offsets.map(|sum| -_mm512_reduce_add_epi32(sum)),
            depth_words: depth.div_ceil(WORD_BYTES),
            panel_words: panel_words(depth),
            stride_words,
            first,
        };
        for panel in (0..panels).step_by(TILE_PANELS) {
            let b = packed[panel * tile.panel_words..].as_ptr();
            let out = sums[i * stride_words + panel * LANES..].as_mut_ptr();
            // SAFETY: that many panels are left, and the caller vouches for the room.
            unsafe {
                match panels - panel {
                    1 => tile.run::<1>(b, out),
                    2 => tile.run::<2>(b, out),
                    3 => tile.run::<3>(b, out),
                    _ => tile.run::<TILE_PANELS>(b, out),
                }
            }
            tile.next_rows = a_rows;
        }
    }
}

struct RegisterTile {
    a_rows: [*const u8; TILE_ROWS],
    /// Rows to prefetch meanwhile.
    next_rows: [*const u8; TILE_ROWS],
    starts: [i32; TILE_ROWS],
    depth_words: usize,
    panel_words: usize,
    stride_words: usize,
    first: bool,
}

impl RegisterTile {
    /// # Safety
    /// There are `WIDTH` panels at `b`, and room for the tile's sums at `out`.
    #[inline(never)]
    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
    unsafe fn run<const WIDTH: usize>(&self, b: *const f32, out: *mut f32) {
        let Self { a_rows, depth_words, panel_words, stride_words, .. } = *self;
        let place =
            |r: usize, p: usize| out.wrapping_add(r * stride_words + p * LANES).cast::<__m512i>();
        let mut sums = [[_mm512_setzero_si512(); WIDTH]; TILE_ROWS];
        // SAFETY: the rows of `a` are as deep as the panels, and the caller vouches for the rest.
        unsafe {
            for (r, row) in sums.iter_mut().enumerate() {
                for (p, sum) in row.iter_mut().enumerate() {
                    *sum = _mm512_set1_epi32(self.starts[r]);
                    if !self.first {
                        *sum = _mm512_add_epi32(*sum, _mm512_loadu_si512(place(r, p)));
                    }
                }
            }
            for line in (0..depth_words).step_by(LINE_WORDS) {
                self.next_rows.iter().for_each(|row| prefetch(row.wrapping_add(line * WORD_BYTES)));
                for word in line..depth_words.min(line + LINE_WORDS) {
                    let mut b_words = [_mm512_setzero_si512(); WIDTH];
                    for (p, v) in b_words.iter_mut().enumerate() {
                        *v = _mm512_loadu_si512(b.add(p * panel_words + word * LANES).cast());
                    }
                    for (row, a_row) in sums.iter_mut().zip(a_rows) {
                        let a_word =
                            _mm512_set1_epi32(a_row.cast::<i32>().add(word).read_unaligned());
                        for (sum, b_word) in row.iter_mut().zip(b_words) {
                            *sum = _mm512_dpbusd_epi32(*sum, b_word, a_word);
                        }
                    }
                }
            }
            for (r, row) in sums.into_iter().enumerate() {
                for (p, sum) in row.into_iter().enumerate() {
                    _mm512_storeu_si512(place(r, p), sum);
                }
            }
        }
    }
}

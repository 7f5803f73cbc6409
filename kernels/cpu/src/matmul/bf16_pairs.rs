//! AVX-512 BF16: `vdpbf16ps` multiplies two pairs of bf16 in each lane.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::product::Product;
use crate::Elem;
use crate::simd::{Avx512, QUAD_LANES, Simd};

/// Proof that the CPU has AVX-512 BF16.
#[derive(Copy, Clone)]
pub(crate) struct Bf16Pairs(Avx512);

impl Bf16Pairs {
    pub(crate) fn detect() -> Option<Self> {
        Avx512::detect().filter(|_| is_x86_feature_detected!("avx512bf16")).map(Self)
    }
}

impl Product for Bf16Pairs {
    type Simd = Avx512;
    type Words = Self;
    const ELEM: Elem = Elem::BF16;
    const WORD_ELEMS: usize = 2;

    #[inline(always)]
    fn simd(self) -> Avx512 {
        self.0
    }

    #[inline(always)]
    fn words(self) -> Self {
        self
    }

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
        fn with_bf16<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` proves that the CPU has these features.
        unsafe { with_bf16(body) }
    }

    #[inline(always)]
    fn mul_add(self, a: __m512, b: __m512, sums: __m512) -> __m512 {
        // SAFETY: `self` proves the feature, and both vector types are 64 plain bytes.
        unsafe {
            _mm512_dpbf16_ps(
                sums,
                transmute::<__m512, __m512bh>(a),
                transmute::<__m512, __m512bh>(b),
            )
        }
    }

    #[inline(always)]
    unsafe fn store(self, elem: Elem, dst: *mut u8, count: usize, sums: __m512) {
        // SAFETY: `self` proves the features, both types are 32 plain bytes, and the caller
        // vouches for the elements.
        unsafe {
            if elem == Elem::F32 {
                return self.0.store(elem, dst, count, self.0.unify_nans(sums));
            }
            let halves = transmute::<__m256bh, __m256>(_mm512_cvtneps_pbh(self.0.unify_nans(sums)));
            self.0.store_bytes(dst, 2 * count, _mm512_castps256_ps512(halves));
        }
    }

    #[inline(always)]
    unsafe fn load_along(self, src: *const u8, count: usize) -> __m512 {
        // SAFETY: the caller vouches for the elements.
        unsafe { self.0.load_bytes(src, 2 * count) }
    }

    #[inline(always)]
    unsafe fn load_quad(self, src: *const u8) -> __m512 {
        // SAFETY: the caller vouches for the elements.
        unsafe { self.0.load_repeated(src, 4 * QUAD_LANES) }
    }

    #[inline(always)]
    unsafe fn load_across(
        self,
        src: *const u8,
        stride_bytes: usize,
        depth: usize,
        count: usize,
    ) -> __m512 {
        /// Takes 16-bit lanes from two vectors in turn.
        const ZIP: [u16; 32] = {
            let (mut lanes, mut i) = ([0; 32], 0);
            while i < 32 {
                lanes[i] = (i / 2 + i % 2 * 32) as u16;
                i += 1;
            }
            lanes
        };
        // SAFETY: `self` proves the features, and the caller vouches for `depth` runs.
        unsafe {
            let first = self.0.load_bytes(src, 2 * count);
            let second = match depth {
                2 => self.0.load_bytes(src.add(stride_bytes), 2 * count),
                _ => self.0.splat(0.0),
            };
            let (first, second) = (_mm512_castps_si512(first), _mm512_castps_si512(second));
            let zip = _mm512_loadu_epi16(ZIP.as_ptr().cast());
            _mm512_castsi512_ps(_mm512_permutex2var_epi16(first, zip, second))
        }
    }
}

//! AVX-512 with the BW, DQ and VL extensions.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::vector::{QUIET_NAN, Simd, register_ops};

/// Proof that the CPU has AVX-512.
#[derive(Copy, Clone)]
pub(crate) struct Avx512(());

impl Avx512 {
    pub(crate) fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl");
        present.then_some(Self(()))
    }
}

/// Selects the 16-bit lanes in the first `len_bytes`.
#[inline(always)]
fn mask(len_bytes: usize) -> __mmask32 {
    ((1u64 << (len_bytes / 2)) - 1) as __mmask32
}

/// What each value of four bits stands for.
const NIBBLES: [f32; 16] = [-8., -7., -6., -5., -4., -3., -2., -1., 0., 1., 2., 3., 4., 5., 6., 7.];

impl Simd for Avx512 {
    const NAME: &'static str = "avx512";
    const LANES: usize = 16;
    const REGISTERS: usize = 32;
    type Vector = __m512;

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn with_avx512<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` proves that the CPU has these features.
        unsafe { with_avx512(body) }
    }

    register_ops! {
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, sum: __m512) -> __m512 { _mm512_fmadd_ps(a, b, sum) }

        fn unzip(a: __m512, b: __m512) -> [__m512; 2] {
            let even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
            let odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
            [_mm512_permutex2var_ps(a, even, b), _mm512_permutex2var_ps(a, odd, b)]
        }

        fn zip(a: __m512, b: __m512) -> [__m512; 2] {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            [_mm512_permutex2var_ps(a, low, b), _mm512_permutex2var_ps(a, high, b)]
        }

        fn unify_nans(v: __m512) -> __m512 {
            let is_nan = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(v, v);
            _mm512_mask_mov_ps(v, is_nan, _mm512_set1_ps(QUIET_NAN))
        }

        fn and(a: __m512, b: __m512) -> __m512 { _mm512_and_ps(a, b) }
        fn or(a: __m512, b: __m512) -> __m512 { _mm512_or_ps(a, b) }
        fn int_to_float(v: __m512) -> __m512 { _mm512_cvtepi32_ps(_mm512_castps_si512(v)) }

        fn shift_left(v: __m512, bits: u32) -> __m512 {
            _mm512_castsi512_ps(_mm512_sllv_epi32(_mm512_castps_si512(v), _mm512_set1_epi32(bits as i32)))
        }

        fn shift_right(v: __m512, bits: u32) -> __m512 {
            _mm512_castsi512_ps(_mm512_srav_epi32(_mm512_castps_si512(v), _mm512_set1_epi32(bits as i32)))
        }

        fn add_ints(a: __m512, b: __m512) -> __m512 {
            _mm512_castsi512_ps(_mm512_add_epi32(_mm512_castps_si512(a), _mm512_castps_si512(b)))
        }

        fn mul_pairs(a: __m512, b: __m512) -> __m512 {
            _mm512_castsi512_ps(_mm512_madd_epi16(_mm512_castps_si512(a), _mm512_castps_si512(b)))
        }

        fn widen_i8_pairs(v: __m512) -> __m512 {
            _mm512_castsi512_ps(_mm512_cvtepi8_epi16(_mm512_castsi512_si256(_mm512_castps_si512(v))))
        }

        fn widen_i8(v: __m512) -> __m512 {
            _mm512_castsi512_ps(_mm512_cvtepi8_epi32(_mm512_castsi512_si128(_mm512_castps_si512(v))))
        }

        fn nibble(v: __m512) -> __m512 {
            _mm512_permutexvar_ps(_mm512_castps_si512(v), transmute::<[f32; 16], __m512>(NIBBLES))
        }

        // The table of 16 weights is made once for a group.
        fn scaled_nibble(v: __m512, scale: __m512, zero: __m512) -> __m512 {
            let table = _mm512_fmadd_ps(transmute::<[f32; 16], __m512>(NIBBLES), scale, zero);
            _mm512_permutexvar_ps(_mm512_castps_si512(v), table)
        }

        fn widen_f16(v: __m512) -> __m512 {
            _mm512_cvtph_ps(_mm512_castsi512_si256(_mm512_castps_si512(v)))
        }

        fn widen_bf16(v: __m512) -> __m512 {
            let bits = _mm512_cvtepu16_epi32(_mm512_castsi512_si256(_mm512_castps_si512(v)));
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(bits))
        }

        fn widen_bf16_quad(v: __m512) -> __m512 {
            _mm512_castsi512_ps(_mm512_unpacklo_epi16(_mm512_setzero_si512(), _mm512_castps_si512(v)))
        }

        fn narrow_f16(v: __m512) -> __m512 {
            let halves = _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(v);
            _mm512_castsi512_ps(_mm512_zextsi256_si512(halves))
        }

        fn narrow_bf16(v: __m512) -> __m512 {
            let bits = _mm512_castps_si512(v);
            let odd = _mm512_and_si512(_mm512_srli_epi32::<16>(bits), _mm512_set1_epi32(1));
            let rounded = _mm512_add_epi32(_mm512_add_epi32(bits, odd), _mm512_set1_epi32(0x7FFF));
            let halves = _mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(rounded));
            _mm512_castsi512_ps(_mm512_zextsi256_si512(halves))
        }
    }

    #[inline(always)]
    unsafe fn load_bytes(self, src: *const u8, len_bytes: usize) -> __m512 {
        // SAFETY: `self` proves the features, and each arm reads exactly `len_bytes`.
        unsafe {
            match len_bytes {
                64 => _mm512_loadu_ps(src.cast()),
                32 => _mm512_zextps256_ps512(_mm256_loadu_ps(src.cast())),
                _ => _mm512_castsi512_ps(_mm512_maskz_loadu_epi16(mask(len_bytes), src.cast())),
            }
        }
    }

    #[inline(always)]
    unsafe fn load_repeated(self, src: *const u8, len_bytes: usize) -> __m512 {
        // SAFETY: `self` proves the features, and each arm reads exactly `len_bytes`.
        unsafe {
            _mm512_castsi512_ps(match len_bytes {
                2 => _mm512_set1_epi16(src.cast::<i16>().read_unaligned()),
                4 => _mm512_set1_epi32(src.cast::<i32>().read_unaligned()),
                8 => _mm512_set1_epi64(src.cast::<i64>().read_unaligned()),
                _ => _mm512_broadcast_i32x4(_mm_loadu_si128(src.cast())),
            })
        }
    }

    #[inline(always)]
    unsafe fn store_bytes(self, dst: *mut u8, len_bytes: usize, v: __m512) {
        // SAFETY: `self` proves the features, and each arm writes exactly `len_bytes`.
        unsafe {
            match len_bytes {
                64 => _mm512_storeu_ps(dst.cast(), v),
                32 => _mm256_storeu_ps(dst.cast(), _mm512_castps512_ps256(v)),
                _ => _mm512_mask_storeu_epi16(dst.cast(), mask(len_bytes), _mm512_castps_si512(v)),
            }
        }
    }
}

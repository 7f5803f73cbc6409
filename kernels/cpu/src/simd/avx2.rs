//! AVX2 with FMA and F16C.

use std::arch::x86_64::*;

use super::vector::{QUIET_NAN, Simd, register_ops};

/// Proof that the CPU has AVX2, FMA and F16C.
#[derive(Copy, Clone)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub(crate) fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }
}

impl Simd for Avx2 {
    const NAME: &'static str = "avx2";
    const LANES: usize = 8;
    const REGISTERS: usize = 16;
    type Vector = __m256;

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx2,fma,f16c")]
        fn with_avx2<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` proves that the CPU has these features.
        unsafe { with_avx2(body) }
    }

    register_ops! {
        fn splat(value: f32) -> __m256 { _mm256_set1_ps(value) }
        fn add(a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
        fn div(a: __m256, b: __m256) -> __m256 { _mm256_div_ps(a, b) }
        fn mul_add(a: __m256, b: __m256, sum: __m256) -> __m256 { _mm256_fmadd_ps(a, b, sum) }

        fn add_pairs(a: __m256, b: __m256) -> __m256 {
            let by_halves = _mm256_castps_pd(_mm256_hadd_ps(a, b));
            _mm256_castpd_ps(_mm256_permute4x64_pd::<0b11_01_10_00>(by_halves))
        }

        fn zip(a: __m256, b: __m256) -> [__m256; 2] {
            let (low, high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            [_mm256_permute2f128_ps::<0x20>(low, high), _mm256_permute2f128_ps::<0x31>(low, high)]
        }

        fn unzip(a: __m256, b: __m256) -> [__m256; 2] {
            let (low, high) = (_mm256_permute2f128_ps::<0x20>(a, b), _mm256_permute2f128_ps::<0x31>(a, b));
            [_mm256_shuffle_ps::<0b10_00_10_00>(low, high), _mm256_shuffle_ps::<0b11_01_11_01>(low, high)]
        }

        fn unify_nans(v: __m256) -> __m256 {
            _mm256_blendv_ps(v, _mm256_set1_ps(QUIET_NAN), _mm256_cmp_ps::<_CMP_UNORD_Q>(v, v))
        }

        fn and(a: __m256, b: __m256) -> __m256 { _mm256_and_ps(a, b) }
        fn or(a: __m256, b: __m256) -> __m256 { _mm256_or_ps(a, b) }
        fn int_to_float(v: __m256) -> __m256 { _mm256_cvtepi32_ps(_mm256_castps_si256(v)) }

        fn shift_left(v: __m256, bits: u32) -> __m256 {
            _mm256_castsi256_ps(_mm256_sllv_epi32(_mm256_castps_si256(v), _mm256_set1_epi32(bits as i32)))
        }

        fn shift_right(v: __m256, bits: u32) -> __m256 {
            _mm256_castsi256_ps(_mm256_srav_epi32(_mm256_castps_si256(v), _mm256_set1_epi32(bits as i32)))
        }

        fn add_ints(a: __m256, b: __m256) -> __m256 {
            _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(a), _mm256_castps_si256(b)))
        }

        fn mul_pairs(a: __m256, b: __m256) -> __m256 {
            _mm256_castsi256_ps(_mm256_madd_epi16(_mm256_castps_si256(a), _mm256_castps_si256(b)))
        }

        fn widen_i8_pairs(v: __m256) -> __m256 {
            _mm256_castsi256_ps(_mm256_cvtepi8_epi16(_mm256_castsi256_si128(_mm256_castps_si256(v))))
        }

        fn widen_i8(v: __m256) -> __m256 {
            _mm256_castsi256_ps(_mm256_cvtepi8_epi32(_mm256_castsi256_si128(_mm256_castps_si256(v))))
        }

        fn widen_f16(v: __m256) -> __m256 {
            _mm256_cvtph_ps(_mm256_castsi256_si128(_mm256_castps_si256(v)))
        }

        fn widen_bf16(v: __m256) -> __m256 {
            let bits = _mm256_cvtepu16_epi32(_mm256_castsi256_si128(_mm256_castps_si256(v)));
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(bits))
        }

        fn widen_bf16_quad(v: __m256) -> __m256 {
            _mm256_castsi256_ps(_mm256_unpacklo_epi16(_mm256_setzero_si256(), _mm256_castps_si256(v)))
        }

        fn narrow_f16(v: __m256) -> __m256 {
            let halves = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(v);
            _mm256_castsi256_ps(_mm256_zextsi128_si256(halves))
        }

        fn narrow_bf16(v: __m256) -> __m256 {
            let bits = _mm256_castps_si256(v);
            let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
            let rounded = _mm256_add_epi32(_mm256_add_epi32(bits, odd), _mm256_set1_epi32(0x7FFF));
            let wide = _mm256_srli_epi32::<16>(rounded);
            let (low, high) = (_mm256_castsi256_si128(wide), _mm256_extracti128_si256::<1>(wide));
            _mm256_castsi256_ps(_mm256_zextsi128_si256(_mm_packus_epi32(low, high)))
        }
    }

    #[inline(always)]
    unsafe fn load_repeated(self, src: *const u8, len_bytes: usize) -> __m256 {
        // SAFETY: `self` proves the features, and each arm reads exactly `len_bytes`.
        unsafe {
            _mm256_castsi256_ps(match len_bytes {
                2 => _mm256_set1_epi16(src.cast::<i16>().read_unaligned()),
                4 => _mm256_set1_epi32(src.cast::<i32>().read_unaligned()),
                8 => _mm256_set1_epi64x(src.cast::<i64>().read_unaligned()),
                _ => _mm256_broadcastsi128_si256(_mm_loadu_si128(src.cast())),
            })
        }
    }
}

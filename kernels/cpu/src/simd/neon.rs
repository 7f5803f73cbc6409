//! Arm's Advanced SIMD.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::vector::{QUIET_NAN, Simd, register_ops};

/// Proof that the CPU has NEON.
#[derive(Copy, Clone)]
pub(crate) struct Neon(());

impl Neon {
    pub(crate) fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("neon").then_some(Self(()))
    }
}

type Vector = float32x4_t;

impl Simd for Neon {
    const NAME: &'static str = "neon";
    const LANES: usize = 4;
    const REGISTERS: usize = 32;
    type Vector = Vector;

    #[inline(never)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    register_ops! {
        fn splat(value: f32) -> Vector { vdupq_n_f32(value) }
        fn add(a: Vector, b: Vector) -> Vector { vaddq_f32(a, b) }
        fn div(a: Vector, b: Vector) -> Vector { vdivq_f32(a, b) }
        fn mul_add(a: Vector, b: Vector, sum: Vector) -> Vector { vfmaq_f32(sum, a, b) }
        fn add_pairs(a: Vector, b: Vector) -> Vector { vpaddq_f32(a, b) }
        fn zip(a: Vector, b: Vector) -> [Vector; 2] { [vzip1q_f32(a, b), vzip2q_f32(a, b)] }
        fn unzip(a: Vector, b: Vector) -> [Vector; 2] { [vuzp1q_f32(a, b), vuzp2q_f32(a, b)] }
        fn unify_nans(v: Vector) -> Vector { vbslq_f32(vceqq_f32(v, v), v, vdupq_n_f32(QUIET_NAN)) }

        fn and(a: Vector, b: Vector) -> Vector {
            vreinterpretq_f32_s32(vandq_s32(vreinterpretq_s32_f32(a), vreinterpretq_s32_f32(b)))
        }

        fn or(a: Vector, b: Vector) -> Vector {
            vreinterpretq_f32_s32(vorrq_s32(vreinterpretq_s32_f32(a), vreinterpretq_s32_f32(b)))
        }

        fn shift_left(v: Vector, bits: u32) -> Vector {
            vreinterpretq_f32_s32(vshlq_s32(vreinterpretq_s32_f32(v), vdupq_n_s32(bits as i32)))
        }

        fn shift_right(v: Vector, bits: u32) -> Vector {
            vreinterpretq_f32_s32(vshlq_s32(vreinterpretq_s32_f32(v), vdupq_n_s32(-(bits as i32))))
        }

        fn int_to_float(v: Vector) -> Vector { vcvtq_f32_s32(vreinterpretq_s32_f32(v)) }

        fn add_ints(a: Vector, b: Vector) -> Vector {
            vreinterpretq_f32_s32(vaddq_s32(vreinterpretq_s32_f32(a), vreinterpretq_s32_f32(b)))
        }

        // Products of widened bytes fit in 16 bits.
        fn mul_pairs(a: Vector, b: Vector) -> Vector {
            let products = vmulq_s16(vreinterpretq_s16_f32(a), vreinterpretq_s16_f32(b));
            vreinterpretq_f32_s32(vpaddlq_s16(products))
        }

        fn widen_i8_pairs(v: Vector) -> Vector {
            vreinterpretq_f32_s16(vmovl_s8(vget_low_s8(vreinterpretq_s8_f32(v))))
        }

        fn widen_i8(v: Vector) -> Vector {
            let halves = vmovl_s8(vget_low_s8(vreinterpretq_s8_f32(v)));
            vreinterpretq_f32_s32(vmovl_s16(vget_low_s16(halves)))
        }

        // The f16 intrinsics are newer than the oldest supported compiler.
        fn widen_f16(v: Vector) -> Vector {
            let mut v = v;
            asm!("fcvtl {0:v}.4s, {0:v}.4h", inout(vreg) v, options(pure, nomem, nostack));
            v
        }

        fn narrow_f16(v: Vector) -> Vector {
            let mut v = v;
            asm!("fcvtn {0:v}.4h, {0:v}.4s", inout(vreg) v, options(pure, nomem, nostack));
            v
        }

        fn widen_bf16(v: Vector) -> Vector {
            vreinterpretq_f32_u32(vshll_n_u16::<16>(vget_low_u16(vreinterpretq_u16_f32(v))))
        }

        fn narrow_bf16(v: Vector) -> Vector {
            let bits = vreinterpretq_u32_f32(v);
            let odd = vandq_u32(vshrq_n_u32::<16>(bits), vdupq_n_u32(1));
            let halves = vaddhn_u32(vaddq_u32(bits, odd), vdupq_n_u32(0x7FFF));
            vreinterpretq_f32_u16(vcombine_u16(halves, vdup_n_u16(0)))
        }
    }
}

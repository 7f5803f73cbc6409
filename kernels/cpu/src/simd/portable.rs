//! Plain Rust, for the compiler to vectorise as it can.

use std::array::from_fn;
use std::mem::transmute;

use half::f16;

use super::vector::{QUIET_NAN, Simd};

/// The instruction set that every CPU has.
#[derive(Copy, Clone)]
pub(crate) struct Portable;

type Vector = [f32; 4];

#[inline(always)]
fn lower_half(v: Vector) -> [u16; 4] {
    // SAFETY: both types are plain numbers of the same total size.
    unsafe { transmute::<Vector, [[u16; 4]; 2]>(v)[0] }
}

#[inline(always)]
fn from_lower_half(halves: [u16; 4]) -> Vector {
    // SAFETY: both types are plain numbers of the same total size.
    unsafe { transmute([halves, [0; 4]]) }
}

impl Simd for Portable {
    const NAME: &'static str = "portable";
    const LANES: usize = 4;
    const REGISTERS: usize = 16;
    const IS_TUNED: bool = false;
    type Vector = Vector;

    #[inline(never)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Vector {
        [value; 4]
    }

    #[inline(always)]
    fn add(self, a: Vector, b: Vector) -> Vector {
        from_fn(|i| a[i] + b[i])
    }

    #[inline(always)]
    fn div(self, a: Vector, b: Vector) -> Vector {
        from_fn(|i| a[i] / b[i])
    }

    #[inline(always)]
    fn mul_add(self, a: Vector, b: Vector, sum: Vector) -> Vector {
        // `f32::mul_add` would be a library call on a CPU without the instruction.
        from_fn(|i| a[i] * b[i] + sum[i])
    }

    #[inline(always)]
    fn unzip(self, a: Vector, b: Vector) -> [Vector; 2] {
        [[a[0], a[2], b[0], b[2]], [a[1], a[3], b[1], b[3]]]
    }

    #[inline(always)]
    fn zip(self, a: Vector, b: Vector) -> [Vector; 2] {
        [[a[0], b[0], a[1], b[1]], [a[2], b[2], a[3], b[3]]]
    }

    #[inline(always)]
    fn unify_nans(self, v: Vector) -> Vector {
        v.map(|value| if value.is_nan() { QUIET_NAN } else { value })
    }

    #[inline(always)]
    fn and(self, a: Vector, b: Vector) -> Vector {
        from_fn(|i| f32::from_bits(a[i].to_bits() & b[i].to_bits()))
    }

    #[inline(always)]
    fn or(self, a: Vector, b: Vector) -> Vector {
        from_fn(|i| f32::from_bits(a[i].to_bits() | b[i].to_bits()))
    }

    #[inline(always)]
    fn shift_left(self, v: Vector, bits: u32) -> Vector {
        v.map(|lane| f32::from_bits(lane.to_bits() << bits))
    }

    #[inline(always)]
    fn shift_right(self, v: Vector, bits: u32) -> Vector {
        v.map(|lane| f32::from_bits((lane.to_bits() as i32 >> bits) as u32))
    }

    #[inline(always)]
    fn int_to_float(self, v: Vector) -> Vector {
        v.map(|lane| lane.to_bits() as i32 as f32)
    }

    #[inline(always)]
    fn add_ints(self, a: Vector, b: Vector) -> Vector {
        from_fn(|i| f32::from_bits(a[i].to_bits().wrapping_add(b[i].to_bits())))
    }

    #[inline(always)]
    fn mul_pairs(self, a: Vector, b: Vector) -> Vector {
        let half = |lane: f32, shift: u32| i32::from((lane.to_bits() >> shift) as i16);
        let dot = |a, b| half(a, 0) * half(b, 0) + half(a, 16) * half(b, 16);
        from_fn(|i| f32::from_bits(dot(a[i], b[i]) as u32))
    }

    #[inline(always)]
    fn widen_i8_pairs(self, v: Vector) -> Vector {
        let widen = |byte: u16| u32::from(byte as i8 as u16);
        lower_half(v).map(|pair| f32::from_bits(widen(pair) | widen(pair >> 8) << 16))
    }

    #[inline(always)]
    fn widen_i8(self, v: Vector) -> Vector {
        v[0].to_ne_bytes().map(|byte| f32::from_bits(byte as i8 as u32))
    }

    #[inline(always)]
    fn widen_f16(self, v: Vector) -> Vector {
        lower_half(v).map(|bits| f16::from_bits(bits).to_f32())
    }

    #[inline(always)]
    fn widen_bf16(self, v: Vector) -> Vector {
        lower_half(v).map(|bits| f32::from_bits(u32::from(bits) << 16))
    }

    #[inline(always)]
    fn narrow_f16(self, v: Vector) -> Vector {
        from_lower_half(v.map(|value| f16::from_f32(value).to_bits()))
    }

    #[inline(always)]
    fn narrow_bf16(self, v: Vector) -> Vector {
        let round = |bits: u32| (bits.wrapping_add(0x7FFF + ((bits >> 16) & 1)) >> 16) as u16;
        from_lower_half(v.map(|value| round(value.to_bits())))
    }
}

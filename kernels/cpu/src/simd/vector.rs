//! The vector operations that every instruction set provides.

use std::ops::Range;

use crate::{Elem, Mat};

/// The most lanes that any instruction set has.
pub(crate) const MAX_LANES: usize = 16;

/// The lanes in a quad: 128 bits, the widest piece that every instruction set can repeat.
pub(crate) const QUAD_LANES: usize = 4;

/// Room for one vector in memory.
pub(crate) type Staging = [u8; 4 * MAX_LANES];

/// An instruction set. Only a successful CPU check creates a value, so holding one justifies
/// its intrinsics.
pub(crate) trait Simd: Copy + Send + Sync + 'static {
    const NAME: &'static str;
    /// The 32-bit lanes in a vector: a power of two from 4 to [`MAX_LANES`].
    const LANES: usize;
    const REGISTERS: usize;
    /// Whether it is worth compiling every specialised matmul kernel for.
    const IS_TUNED: bool = true;
    type Vector: Copy;

    /// Runs `body` as a function of its own, compiled for this instruction set.
    fn enter<R>(self, body: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + sum`.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector;
    /// `a0+a1 a2+a3 ... b0+b1 b2+b3 ...`.
    #[inline(always)]
    fn add_pairs(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        let [even, odd] = self.unzip(a, b);
        self.add(even, odd)
    }
    /// `a0 b0 a1 b1 ...`, as two vectors.
    fn zip(self, a: Self::Vector, b: Self::Vector) -> [Self::Vector; 2];
    /// The even lanes of `a` and then of `b`, and the same for the odd lanes.
    fn unzip(self, a: Self::Vector, b: Self::Vector) -> [Self::Vector; 2];
    /// Replaces every NaN by [`QUIET_NAN`].
    fn unify_nans(self, v: Self::Vector) -> Self::Vector;

    // These take each lane's bits as an i32.
    fn and(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn or(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn shift_left(self, v: Self::Vector, bits: u32) -> Self::Vector;
    fn shift_right(self, v: Self::Vector, bits: u32) -> Self::Vector;
    fn int_to_float(self, v: Self::Vector) -> Self::Vector;
    fn add_ints(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Multiplies the two widened bytes in each lane, and adds the products.
    fn mul_pairs(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Converts the i8 values in the vector's lower half to i16.
    fn widen_i8_pairs(self, v: Self::Vector) -> Self::Vector;
    /// Converts the i8 values in the vector's lowest quarter to i32.
    fn widen_i8(self, v: Self::Vector) -> Self::Vector;

    /// Each lane's lowest four bits less 8, as an f32.
    #[inline(always)]
    fn nibble(self, v: Self::Vector) -> Self::Vector {
        self.add(self.int_to_float(self.and(v, self.splat(f32::from_bits(0xF)))), self.splat(-8.0))
    }

    /// `nibble(v) * scale + zero`, where each of those two is the same in all lanes.
    #[inline(always)]
    fn scaled_nibble(
        self,
        v: Self::Vector,
        scale: Self::Vector,
        zero: Self::Vector,
    ) -> Self::Vector {
        self.mul_add(self.nibble(v), scale, zero)
    }

    /// Converts the f16 values in the vector's lower half to f32.
    fn widen_f16(self, v: Self::Vector) -> Self::Vector;
    /// Converts the bf16 values in the vector's lower half to f32, keeping every bit.
    fn widen_bf16(self, v: Self::Vector) -> Self::Vector;
    /// The same for a vector that repeats one quad of them, where that takes fewer instructions.
    #[inline(always)]
    fn widen_bf16_quad(self, v: Self::Vector) -> Self::Vector {
        self.widen_bf16(v)
    }
    /// Rounds to nearest even, into the lower half.
    fn narrow_f16(self, v: Self::Vector) -> Self::Vector;
    /// Rounds to nearest even, into the lower half. A NaN survives only if it fits in bf16.
    fn narrow_bf16(self, v: Self::Vector) -> Self::Vector;

    /// Reads the start of a vector; the rest is zero.
    ///
    /// # Safety
    /// `len_bytes` is even and at most a vector's size, and that many bytes at `src` are readable.
    #[inline(always)]
    unsafe fn load_bytes(self, src: *const u8, len_bytes: usize) -> Self::Vector {
        let mut v = self.splat(0.0);
        // SAFETY: the caller vouches for `src`, and the bytes fit in the vector.
        unsafe { src.copy_to_nonoverlapping((&raw mut v).cast(), len_bytes) };
        v
    }

    /// Fills a vector with copies of a few bytes.
    ///
    /// # Safety
    /// `len_bytes` is 2, 4, 8 or 16, and that many bytes at `src` are readable.
    #[inline(always)]
    unsafe fn load_repeated(self, src: *const u8, len_bytes: usize) -> Self::Vector {
        let mut v = self.splat(0.0);
        for copy in 0..size_of_val(&v) / len_bytes {
            // SAFETY: the caller vouches for `src`, and the copies tile the vector.
            unsafe {
                src.copy_to_nonoverlapping(
                    (&raw mut v).cast::<u8>().add(copy * len_bytes),
                    len_bytes,
                )
            };
        }
        v
    }

    /// Writes the start of a vector.
    ///
    /// # Safety
    /// `len_bytes` is even and at most a vector's size, and that many bytes at `dst` are writable.
    #[inline(always)]
    unsafe fn store_bytes(self, dst: *mut u8, len_bytes: usize, v: Self::Vector) {
        // SAFETY: the caller vouches for `dst`, and the vector holds that many bytes.
        unsafe { dst.copy_from_nonoverlapping((&raw const v).cast(), len_bytes) }
    }

    /// Reads `count` floats as f32; the other lanes are zero.
    ///
    /// # Safety
    /// `count <= LANES`, and that many elements at `src` are readable.
    #[inline(always)]
    unsafe fn load(self, elem: Elem, src: *const u8, count: usize) -> Self::Vector {
        // SAFETY: the caller vouches for these bytes.
        self.widen(elem, unsafe { self.load_bytes(src, count * elem.size_bytes()) })
    }

    /// Converts the floats at the start of the vector to f32.
    #[inline(always)]
    fn widen(self, elem: Elem, v: Self::Vector) -> Self::Vector {
        match elem {
            Elem::F16 => self.widen_f16(v),
            Elem::BF16 => self.widen_bf16(v),
            Elem::F32 => v,
            _ => unreachable!(),
        }
    }

    /// Writes the first `count` lanes as floats of type `elem`.
    ///
    /// # Safety
    /// `count <= LANES`, and that many elements at `dst` are writable.
    #[inline(always)]
    unsafe fn store(self, elem: Elem, dst: *mut u8, count: usize, v: Self::Vector) {
        // SAFETY: the caller vouches for these bytes.
        unsafe {
            match elem {
                Elem::F16 => self.store_bytes(dst, 2 * count, self.narrow_f16(v)),
                Elem::BF16 => self.store_bytes(dst, 2 * count, self.narrow_bf16(v)),
                Elem::F32 => self.store_bytes(dst, 4 * count, v),
                _ => unreachable!(),
            }
        }
    }

    /// Reads a whole vector.
    ///
    /// # Safety
    /// `LANES` values at `src` are readable.
    #[inline(always)]
    unsafe fn read(self, src: *const f32) -> Self::Vector {
        // SAFETY: the caller vouches for these bytes.
        unsafe { src.cast::<Self::Vector>().read_unaligned() }
    }

    /// Writes a whole vector.
    ///
    /// # Safety
    /// `LANES` values at `dst` are writable.
    #[inline(always)]
    unsafe fn write(self, dst: *mut f32, v: Self::Vector) {
        // SAFETY: the caller vouches for these bytes.
        unsafe { dst.cast::<Self::Vector>().write_unaligned(v) }
    }

    /// Transposes the square held in the first `LANES` vectors.
    #[inline(always)]
    fn transpose(self, square: &mut [Self::Vector; MAX_LANES]) {
        // Each perfect shuffle rotates the bits of (row, lane) by one.
        for _ in 0..Self::LANES.ilog2() {
            let old = *square;
            for i in 0..Self::LANES / 2 {
                [square[2 * i], square[2 * i + 1]] = self.zip(old[i], old[i + Self::LANES / 2]);
            }
        }
    }
}

/// The one NaN that results hold. Processors disagree on the sign and payload of those they make.
pub(crate) const QUIET_NAN: f32 = f32::from_bits(0x7FC0_0000);

/// Collects elements `cols` of row `i` of a float matrix with any strides.
#[inline(never)]
pub(crate) fn gather(src: &Mat<'_>, i: usize, cols: Range<usize>) -> Staging {
    fn collect<const SIZE: usize>(row: Mat<'_>, staging: &mut Staging) {
        for (j, slot) in staging.as_chunks_mut().0[..row.cols().len()].iter_mut().enumerate() {
            // SAFETY: `(0, j)` is an element of `row`, and is `SIZE` bytes large.
            *slot = unsafe { row.at(0, j).cast::<[u8; SIZE]>().read() };
        }
    }
    let (row, mut staging) = (src.block(i..i + 1, cols), [0; _]);
    match src.elem().size_bytes() {
        2 => collect::<2>(row, &mut staging),
        4 => collect::<4>(row, &mut staging),
        _ => unreachable!(),
    }
    staging
}

/// Defines [`Simd`] methods whose bodies only call register-to-register intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! register_ops {
    ($(fn $name:ident($($arg:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: $type),*) -> $result {
            // SAFETY: `self` proves that the CPU has these instructions, and they touch no memory.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) use register_ops;

//! Dot products of bytes, for few columns or for an instruction set that has nothing better.

use super::kernel::{Int8Rows, Kernel, copy_rows, packed_axes};
use crate::Mat;
use crate::side_by_side::SideBySide;
use crate::simd::{CACHE_LINE_BYTES, Simd, sum_lanes};

type Vector<P> = <<P as ByteProduct>::Simd as Simd>::Vector;

/// An instruction that multiplies bytes, and adds up a few products in each lane.
pub(super) trait ByteProduct: Copy {
    type Simd: Simd;
    /// The bytes along K in a vector.
    const STEP_BYTES: usize;

    fn simd(self) -> Self::Simd;
    /// Like [`Simd::enter`], with the instruction enabled too.
    fn enter(self, body: impl FnOnce());
    /// Makes a factor of a step's bytes.
    fn widen(self, bytes: Vector<Self>) -> Vector<Self>;
    /// Adds the products to `sums`. It may take each byte of `a` to be more by some constant.
    fn mul_add(self, a: Vector<Self>, b: Vector<Self>, sums: Vector<Self>) -> Vector<Self>;
}

/// Widens the bytes to 16 bits, which every instruction set can multiply.
#[derive(Copy, Clone)]
pub(super) struct WidenedBytes<S>(pub S);

impl<S: Simd> ByteProduct for WidenedBytes<S> {
    type Simd = S;
    const STEP_BYTES: usize = 2 * S::LANES;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn enter(self, body: impl FnOnce()) {
        self.0.enter(body);
    }

    #[inline(always)]
    fn widen(self, bytes: S::Vector) -> S::Vector {
        self.0.widen_i8_pairs(bytes)
    }

    #[inline(always)]
    fn mul_add(self, a: S::Vector, b: S::Vector, sums: S::Vector) -> S::Vector {
        self.0.add_ints(sums, self.0.mul_pairs(a, b))
    }
}

#[derive(Copy, Clone)]
pub(super) struct Dots<P>(pub P);

impl<P: ByteProduct> Kernel for Dots<P> {
    fn pack(self, src: Mat<'_>, packed: &mut [f32]) {
        copy_rows(self.0.simd(), src, packed);
    }

    fn add_products(self, mut group: Int8Rows<'_>) {
        let starts = packed_axes(group.cols, group.a.cols().len()).0;
        assert!(starts.offset(group.cols) <= size_of_val(group.packed));
        let mut j = 0;
        while j < group.cols {
            // SAFETY: the column exists, and the assertion checks the columns' room.
            j += unsafe {
                match group.cols - j {
                    1 => add::<P, 8, 1>(self.0, &mut group, j),
                    5.. if const { P::STEP_BYTES == CACHE_LINE_BYTES } => {
                        add::<P, 3, 8>(self.0, &mut group, j)
                    }
                    3.. if const { P::Simd::REGISTERS >= 32 } => {
                        add::<P, 4, 4>(self.0, &mut group, j)
                    }
                    _ => add::<P, 4, 2>(self.0, &mut group, j),
                }
            };
        }
    }
}

/// Adds the products with up to `COLS` columns to the sums, `ROWS` at a time, and returns `COLS`.
///
/// # Safety
/// The group has column `j`, and all its columns are packed.
unsafe fn add<P: ByteProduct, const ROWS: usize, const COLS: usize>(
    product: P,
    group: &mut Int8Rows<'_>,
    j: usize,
) -> usize {
    let (simd, (rows, depth)) = (product.simd(), group.a.shape());
    // Columns past the end repeat the last, and their sums go unused.
    let b: [_; COLS] = std::array::from_fn(|c| {
        let offset_bytes = packed_axes(0, depth).0.offset((j + c).min(group.cols - 1));
        group.packed.as_ptr().cast::<u8>().wrapping_add(offset_bytes)
    });
    // SAFETY: every row and column has `depth` bytes.
    product.enter(
        #[inline(always)]
        move || unsafe {
            let whole = depth - depth % CACHE_LINE_BYTES;
            // What the instruction's constant adds is what it makes of a row of zeros.
            let mut excess = [simd.splat(0.0); COLS];
            for k in (0..whole).step_by(P::STEP_BYTES) {
                for (sum, col) in excess.iter_mut().zip(b) {
                    *sum = product.mul_add(simd.splat(0.0), load(product, col.add(k)), *sum);
                }
            }
            let excess = sum_lanes::<i32, _, _>(simd, excess);
            for a in SideBySide::<ROWS>::all(group.a) {
                let mut sums = [[simd.splat(0.0); ROWS]; COLS];
                for line in (0..whole).step_by(CACHE_LINE_BYTES) {
                    a.prefetch(line);
                    for step in 0..CACHE_LINE_BYTES / P::STEP_BYTES {
                        let k = line + step * P::STEP_BYTES;
                        let mut factors = [simd.splat(0.0); ROWS];
                        for (factor, row) in factors.iter_mut().zip(a.starts) {
                            *factor = load(product, row.add(k));
                        }
                        for (sums, col) in sums.iter_mut().zip(b) {
                            let b_factor = load(product, col.add(k));
                            for (sum, factor) in sums.iter_mut().zip(factors) {
                                *sum = product.mul_add(factor, b_factor, *sum);
                            }
                        }
                    }
                }
                for (c, sums) in sums.into_iter().enumerate().take(group.cols - j) {
                    let dots = sum_lanes::<i32, _, _>(simd, sums);
                    let dots = a.indices.into_iter().zip(a.starts).zip(dots);
                    for ((i, row), dot) in dots.filter(|&((i, _), _)| i < rows) {
                        let dot = dot - excess[c] + last_products(row, b[c], whole..depth);
                        let sum = &mut group.sums[i * group.stride_words + j + c];
                        let earlier = if group.first { 0 } else { sum.to_bits() };
                        *sum = f32::from_bits(earlier.wrapping_add_signed(dot));
                    }
                }
            }
        },
    );
    COLS
}

/// # Safety
/// A step's bytes at `src` are readable.
#[inline(always)]
unsafe fn load<P: ByteProduct>(product: P, src: *const u8) -> Vector<P> {
    // SAFETY: the caller vouches for them.
    product.widen(unsafe { product.simd().load_bytes(src, P::STEP_BYTES) })
}

/// # Safety
/// Both have the bytes in `depth`.
#[inline(never)]
unsafe fn last_products(a: *const u8, b: *const u8, depth: std::ops::Range<usize>) -> i32 {
    // SAFETY: the caller vouches for the bytes.
    depth.map(|k| unsafe { i32::from(*a.add(k) as i8) * i32::from(*b.add(k) as i8) }).sum()
}

//! Dot products of bytes that are widened to 16 bits in registers, for every instruction set.

use super::kernel::{Int8Rows, Kernel, copy_rows, packed_axes};
use crate::Mat;
use crate::simd::{CACHE_LINE_BYTES, QUAD_LANES, Simd, prefetch};

/// The rows of a register tile.
const TILE_ROWS: usize = QUAD_LANES;

#[derive(Copy, Clone)]
pub(super) struct Dots<S>(pub S);

impl<S: Simd> Kernel for Dots<S> {
    fn pack(self, src: Mat<'_>, packed: &mut [f32]) {
        copy_rows(self.0, src, packed);
    }

    fn add_products(self, mut group: Int8Rows<'_>) {
        let (simd, (rows, depth)) = (self.0, group.a.shape());
        let starts = packed_axes(group.cols, depth).0;
        assert!(starts.offset(group.cols) <= size_of_val(group.packed));
        simd.enter(
            #[inline(always)]
            || {
                for i in (0..rows).step_by(TILE_ROWS) {
                    let mut j = 0;
                    while j < group.cols {
                        // SAFETY: that many columns are left, and the assertion checks their room.
                        j += unsafe {
                            match group.cols - j {
                                1 => add::<S, 1>(simd, &mut group, i, j),
                                4.. if const { S::REGISTERS >= 32 } => {
                                    add::<S, 4>(simd, &mut group, i, j)
                                }
                                _ => add::<S, 2>(simd, &mut group, i, j),
                            }
                        };
                    }
                }
            },
        );
    }
}

/// Adds the register tile at row `i` and column `j` to the sums, and returns its width.
///
/// # Safety
/// The group has that row, and `COLS` packed columns from `j` on.
#[inline(always)]
unsafe fn add<S: Simd, const COLS: usize>(
    simd: S,
    group: &mut Int8Rows<'_>,
    i: usize,
    j: usize,
) -> usize {
    let ((rows, depth), step_bytes) = (group.a.shape(), 2 * S::LANES);
    // Rows past the end repeat the last, and their sums go unused.
    let strip = |a: Mat<'_>, i: usize| -> [_; TILE_ROWS] {
        let last = a.rows().len() - 1;
        std::array::from_fn(|r| if depth > 0 { a.at((i + r).min(last), 0) } else { a.as_ptr() })
    };
    let a = strip(group.a, i);
    let next = match i + TILE_ROWS < rows || group.next_a.rows().is_empty() {
        true => strip(group.a, i + TILE_ROWS),
        false => strip(group.next_a, 0),
    };
    let b: [_; COLS] = std::array::from_fn(|c| {
        group.packed.as_ptr().cast::<u8>().wrapping_add(packed_axes(0, depth).0.offset(j + c))
    });
    let (mut sums, whole) =
        ([[simd.splat(0.0); TILE_ROWS]; COLS], depth - depth % CACHE_LINE_BYTES);
    // SAFETY: every row and column has `depth` bytes.
    unsafe {
        for line in (0..whole).step_by(CACHE_LINE_BYTES) {
            next.iter().for_each(|row| prefetch(row.wrapping_add(line)));
            for k in (0..CACHE_LINE_BYTES / step_bytes).map(|step| line + step * step_bytes) {
                let mut a_pairs = [simd.splat(0.0); TILE_ROWS];
                for (pairs, row) in a_pairs.iter_mut().zip(a) {
                    *pairs = simd.widen_i8_pairs(simd.load_bytes(row.add(k), step_bytes));
                }
                for (sums, col) in sums.iter_mut().zip(b) {
                    let b_pairs = simd.widen_i8_pairs(simd.load_bytes(col.add(k), step_bytes));
                    for (sum, a_pairs) in sums.iter_mut().zip(a_pairs) {
                        *sum = simd.add_ints(*sum, simd.mul_pairs(a_pairs, b_pairs));
                    }
                }
            }
        }
        for (c, sums) in sums.into_iter().enumerate() {
            let halves = [add_pairs(simd, sums[0], sums[1]), add_pairs(simd, sums[2], sums[3])];
            let mut dots = add_pairs(simd, halves[0], halves[1]);
            for _ in 0..(S::LANES / QUAD_LANES).ilog2() {
                dots = add_pairs(simd, dots, dots);
            }
            let dots = (&raw const dots).cast::<[i32; TILE_ROWS]>().read();
            for (r, dot) in dots.into_iter().enumerate().take(rows - i) {
                let rest = last_products(a[r], b[c], whole..depth);
                let sum = &mut group.sums[(i + r) * group.stride_words + j + c];
                let earlier = if group.first { 0 } else { sum.to_bits() };
                *sum = f32::from_bits(earlier.wrapping_add_signed(dot + rest));
            }
        }
    }
    COLS
}

/// [`Simd::add_pairs`] for integers.
#[inline(always)]
fn add_pairs<S: Simd>(simd: S, a: S::Vector, b: S::Vector) -> S::Vector {
    let [even, odd] = simd.unzip(a, b);
    simd.add_ints(even, odd)
}

/// # Safety
/// Both have the bytes in `depth`.
#[inline(never)]
unsafe fn last_products(a: *const u8, b: *const u8, depth: std::ops::Range<usize>) -> i32 {
    // SAFETY: the caller vouches for the bytes.
    depth.map(|k| unsafe { i32::from(*a.add(k) as i8) * i32::from(*b.add(k) as i8) }).sum()
}

//! Dot products in plain Rust, which the compiler vectorises for each instruction set.

use super::kernel::{Int8Rows, Kernel, copy_rows, packed_axes};
use crate::Mat;
use crate::simd::Simd;

/// The columns that share one pass over a row.
const COLS: usize = 4;

#[derive(Copy, Clone)]
pub(super) struct Dots<S>(pub S);

impl<S: Simd> Kernel for Dots<S> {
    fn pack(self, src: Mat<'_>, packed: &mut [f32]) {
        copy_rows(self.0, src, packed);
    }

    fn add_products(
        self,
        Int8Rows { a, packed, cols, sums, stride_words, first, .. }: Int8Rows<'_>,
    ) {
        let (rows, depth) = a.shape();
        // SAFETY: the memory is the same, and any bits are valid bytes.
        let packed: &[i8] =
            unsafe { std::slice::from_raw_parts(packed.as_ptr().cast(), size_of_val(packed)) };
        let starts = packed_axes(cols, depth).0;
        self.0.enter(
            #[inline(always)]
            || {
                for j in (0..cols).step_by(COLS) {
                    // Columns past the end repeat the last, and their sums go unused.
                    let b =
                        std::array::from_fn(|n| &packed[starts.offset((j + n).min(cols - 1))..]);
                    for i in 0..rows {
                        // No slice of it, as it may be in a stage that a peer is writing.
                        let start = a.block(i..i + 1, 0..depth).as_ptr().cast::<i8>();
                        // SAFETY: the row exists, and is contiguous.
                        let row = (0..depth).map(|k| unsafe { start.add(k).read() });
                        for (sum, dot) in sums[i * stride_words + j..].iter_mut().zip(dots(row, b))
                        {
                            let earlier = if first { 0 } else { sum.to_bits() };
                            *sum = f32::from_bits(earlier.wrapping_add_signed(dot));
                        }
                    }
                }
            },
        );
    }
}

#[inline(always)]
fn dots(row: impl Iterator<Item = i8>, cols: [&[i8]; COLS]) -> [i32; COLS] {
    let mut sums = [0_i32; COLS];
    let [b0, b1, b2, b3] = cols;
    for ((((x, &y0), &y1), &y2), &y3) in row.zip(b0).zip(b1).zip(b2).zip(b3) {
        for (sum, y) in sums.iter_mut().zip([y0, y1, y2, y3]) {
            *sum = sum.wrapping_add(i32::from(x) * i32::from(y));
        }
    }
    sums
}

//! What every int8 kernel does, and the packing that they share.

use crate::copy::copy_with;
use crate::simd::{CACHE_LINE_BYTES, Simd};
use crate::{Axis, Mat, MatMut};

/// A way to form int32 sums. They are kept as the bits of f32 words, like all scratch memory.
pub trait Kernel: Copy {
    /// Packs `src`, whose rows are the columns of `b`, into at most a padded row's words each.
    fn pack(self, src: Mat<'_>, packed: &mut [f32]);

    /// Adds to the sums of a group, or sets them if it is the `first` block along K.
    fn add_products(self, group: Int8Rows<'_>);
}

pub struct Int8Rows<'a> {
    /// Contiguous along K, and readable up to a whole number of words.
    pub a: Mat<'a>,
    /// The rows of `a` that come next.
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "only VNNI asks for them"))]
    pub next_a: Mat<'a>,
    pub packed: &'a [f32],
    pub cols: usize,
    /// With room for a group's rows of whole vectors.
    pub sums: &'a mut [f32],
    pub stride_words: usize,
    pub first: bool,
}

/// Copies `src` to rows that start on cache lines.
pub fn copy_rows<'a>(simd: impl Simd, src: Mat<'_>, dst: &'a mut [f32]) -> Mat<'a> {
    let (rows, cols) = packed_axes(src.rows().len(), src.cols().len());
    let bytes = as_bytes_mut(dst);
    copy_with(simd, src, MatMut::new(bytes, rows, cols));
    Mat::new(bytes, rows, cols)
}

pub fn packed_axes(rows: usize, depth: usize) -> (Axis<'static>, Axis<'static>) {
    let stride_bytes = (depth.div_ceil(CACHE_LINE_BYTES) | 1) * CACHE_LINE_BYTES;
    (Axis::strided(rows, stride_bytes), Axis::strided(depth, 1))
}

fn as_bytes_mut(words: &mut [f32]) -> &mut [i8] {
    // SAFETY: the memory is the same, and any bits are valid for either type.
    unsafe { std::slice::from_raw_parts_mut(words.as_mut_ptr().cast(), size_of_val(words)) }
}

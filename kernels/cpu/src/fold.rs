//! Combining matrices element by element, in their own type.

use crate::mat::pieces;
use crate::{Mat, MatMut, Scalar};

/// A run this long stays in the level 1 cache while every part is folded into it.
const RUN_ELEMS: usize = 512;

/// Computes `dst = finish(combine(combine(parts[0], parts[1]), ...))`, reading elements as `T`.
///
/// `dst` may be the very same view as one of the parts.
///
/// # Panics
/// If there are no parts, the shapes differ, or elements are not as large as a `T`.
pub fn fold<T: Scalar>(
    parts: &[Mat<'_>],
    dst: MatMut<'_>,
    combine: impl Fn(T, T) -> T,
    finish: impl Fn(T) -> T,
) {
    for mat in parts.iter().chain([&dst.as_mat()]) {
        assert_eq!((mat.shape(), mat.elem().size_bytes()), (dst.shape(), size_of::<T>()));
    }
    // SAFETY: any bits are a valid `Scalar`.
    let mut values: [T; RUN_ELEMS] = unsafe { std::mem::zeroed() };
    for i in 0..dst.rows().len() {
        for cols in pieces(0..dst.cols().len(), RUN_ELEMS) {
            let (run, values) =
                (|mat| Mat::block(mat, i..i + 1, cols.clone()), &mut values[..cols.len()]);
            // SAFETY: each address is that of an element, which is as large as a `T`. A run of `dst`
            // is written only after all parts have been read.
            unsafe {
                visit(run(parts[0]), values, |value, at| *value = at.read_unaligned());
                for &part in &parts[1..] {
                    visit(run(part), values, |value, at| {
                        *value = combine(*value, at.read_unaligned())
                    });
                }
                visit(run(dst.as_mat()), values, |value, at| at.write_unaligned(finish(*value)));
            }
        }
    }
}

/// Pairs each of `values` with the address of its element in `row`.
#[inline(always)]
fn visit<T>(row: Mat<'_>, values: &mut [T], body: impl Fn(&mut T, *mut T)) {
    let (first, values) = (row.at(0, 0).cast_mut().cast::<T>(), values.iter_mut().enumerate());
    // The compiler vectorises the first loop.
    if row.cols().is_contiguous() {
        values.for_each(|(j, value)| body(value, first.wrapping_add(j)));
    } else {
        values.for_each(|(j, value)| body(value, row.at(0, j).cast_mut().cast()));
    }
}

//! Summing matrices in f32 and rounding once. This is also every matmul's epilogue.

use crate::engine::isas;
use crate::mat::pieces;
use crate::simd::{MAX_LANES, Simd, Staging, gather};
use crate::{Elem, Mat, MatMut};

/// The vectors handled per look at an operand's type and layout.
const RUN_VECTORS: usize = 4;

/// Computes `dst = (parts[0] + parts[1] + ...) / divisor + addend` in f32, in that order, and
/// rounds once, to nearest even. Every CPU gives the same bits.
///
/// Each matrix may be of any float type. `dst` may be the very same view as one of the inputs.
///
/// # Panics
/// If there are no parts, the shapes differ, or a type is not a float.
pub fn reduce(parts: &[Mat<'_>], divisor: f32, addend: Option<Mat<'_>>, dst: MatMut<'_>) {
    isas()[0].reduce(parts, divisor, addend, dst);
}

pub(crate) fn reduce_with<S: Simd>(
    simd: S,
    parts: &[Mat<'_>],
    divisor: f32,
    addend: Option<Mat<'_>>,
    dst: MatMut<'_>,
) {
    assert!(!parts.is_empty(), "reduce needs a part");
    for mat in parts.iter().chain(&addend).chain([&dst.as_mat()]) {
        assert!(mat.elem().is_float(), "reduce needs floats");
        assert_eq!(mat.shape(), dst.shape(), "reduce needs one shape");
    }
    if dst.rows().is_empty() || dst.cols().is_empty() {
        return;
    }
    let flip = dst.as_mat().is_column_major();
    let (addend, dst) =
        if flip { (addend.map(Mat::transposed), dst.transposed()) } else { (addend, dst) };
    let job = Reduction { simd, parts, flip, divisor, addend, dst };
    let first = if flip { parts[0].transposed() } else { parts[0] };
    if first.is_column_major() {
        simd.enter(
            #[inline(always)]
            move || job.by_squares(),
        );
    } else {
        simd.enter(
            #[inline(always)]
            move || job.by_rows(),
        );
    }
}

/// Checked operands, turned so that vectors run along the rows of `dst`.
#[derive(Copy, Clone)]
struct Reduction<'a, S> {
    simd: S,
    parts: &'a [Mat<'a>],
    /// Whether the parts are still to be turned.
    flip: bool,
    divisor: f32,
    addend: Option<Mat<'a>>,
    dst: MatMut<'a>,
}

/// Where some consecutive vectors lie: in row `i` from column `j` on, each of `count` elements.
/// Only a lone vector may be partly filled.
#[derive(Copy, Clone)]
struct Run {
    i: usize,
    j: usize,
    count: usize,
}

impl<S: Simd> Reduction<'_, S> {
    #[inline(always)]
    fn by_rows(self) {
        let (rows, cols) = self.dst.shape();
        let (run_cols, count) = (RUN_VECTORS * S::LANES, S::LANES);
        for i in 0..rows {
            for j in (0..cols / run_cols).map(|run| run * run_cols) {
                let run = Run { i, j, count };
                // SAFETY: the run ends inside the row.
                unsafe { self.finish(run, self.sum::<RUN_VECTORS>(self.flip, run)) };
            }
            for rest in pieces(cols - cols % run_cols..cols, S::LANES) {
                let run = Run { i, j: rest.start, count: rest.len() };
                // SAFETY: the run ends inside the row.
                unsafe { self.finish(run, self.sum::<1>(self.flip, run)) };
            }
        }
    }

    /// Sums down the columns and transposes the sums.
    #[inline(always)]
    fn by_squares(self) {
        let mut square = [self.simd.splat(0.0); MAX_LANES];
        for rows in pieces(0..self.dst.rows().len(), S::LANES) {
            for cols in pieces(0..self.dst.cols().len(), S::LANES) {
                for (v, j) in square.iter_mut().zip(cols.clone()) {
                    let run = Run { i: j, j: rows.start, count: rows.len() };
                    // SAFETY: the run lies inside the transposed parts.
                    [*v] = unsafe { self.sum(!self.flip, run) };
                }
                self.simd.transpose(&mut square);
                for (&v, i) in square.iter().zip(rows.clone()) {
                    // SAFETY: the run ends inside the row.
                    unsafe { self.finish(Run { i, j: cols.start, count: cols.len() }, [v]) };
                }
            }
        }
    }

    /// # Safety
    /// The run lies inside the parts, after transposing them if `flip`.
    #[inline(always)]
    unsafe fn sum<const N: usize>(&self, flip: bool, run: Run) -> [S::Vector; N] {
        // Adding to negative zero changes nothing, not even a zero's sign.
        let mut sums = [self.simd.splat(-0.0); N];
        for part in self.parts {
            // SAFETY: the caller vouches for the run.
            unsafe { self.add(if flip { part.transposed() } else { *part }, run, &mut sums) };
        }
        sums
    }

    /// # Safety
    /// The run lies inside `src`.
    #[inline(always)]
    unsafe fn add<const N: usize>(&self, src: Mat<'_>, run: Run, sums: &mut [S::Vector; N]) {
        let (simd, elem, Run { i, j, count }) = (self.simd, src.elem(), run);
        if src.cols().is_contiguous() {
            let start = src.at(i, j);
            for (n, sum) in sums.iter_mut().enumerate() {
                // SAFETY: the run's elements follow one another.
                let v = unsafe { simd.load(elem, start.add(n * count * elem.size_bytes()), count) };
                *sum = simd.add(*sum, v);
            }
        } else if src.cols().stride_elems() == Some(0) {
            // SAFETY: `(i, j)` is an element of `src`.
            let v = unsafe { splat_element(simd, elem, src.at(i, j)) };
            for sum in sums {
                *sum = simd.add(*sum, v);
            }
        } else {
            for (n, sum) in sums.iter_mut().enumerate() {
                let staging = gather(&{ src }, i, j + n * count..j + (n + 1) * count);
                // SAFETY: `staging` holds a whole vector.
                *sum = simd.add(*sum, unsafe { simd.load(elem, staging.as_ptr(), S::LANES) });
            }
        }
    }

    /// Divides, adds the addend, rounds and stores.
    ///
    /// # Safety
    /// The run lies inside `dst`.
    #[inline(always)]
    unsafe fn finish<const N: usize>(&self, run: Run, mut sums: [S::Vector; N]) {
        let (simd, elem, Run { i, j, count }) = (self.simd, self.dst.elem(), run);
        if self.divisor != 1.0 {
            for sum in &mut sums {
                *sum = simd.div(*sum, simd.splat(self.divisor));
            }
        }
        if let Some(addend) = self.addend {
            // SAFETY: the addend has the shape of `dst`.
            unsafe { self.add(addend, run, &mut sums) };
        }
        if self.dst.cols().is_contiguous() {
            let start = self.dst.at(i, j);
            for (n, &sum) in sums.iter().enumerate() {
                let offset_bytes = n * count * elem.size_bytes();
                // SAFETY: the run's elements follow one another.
                unsafe { simd.store(elem, start.add(offset_bytes), count, simd.unify_nans(sum)) };
            }
        } else {
            for (n, &sum) in sums.iter().enumerate() {
                let mut staging: Staging = [0; _];
                // SAFETY: `staging` holds a whole vector.
                unsafe { simd.store(elem, staging.as_mut_ptr(), S::LANES, simd.unify_nans(sum)) };
                scatter(&staging, self.dst.block(i..i + 1, j + n * count..j + (n + 1) * count));
            }
        }
    }
}

/// # Safety
/// One float of type `elem` at `src` is readable.
#[inline(always)]
unsafe fn splat_element<S: Simd>(simd: S, elem: Elem, src: *const u8) -> S::Vector {
    if elem == Elem::F32 {
        // SAFETY: the caller vouches for the element.
        return simd.splat(unsafe { src.cast::<f32>().read_unaligned() });
    }
    // SAFETY: the caller vouches for the element, and the other floats are two bytes large.
    let bits = unsafe { src.cast::<u16>().read_unaligned() };
    let pairs = simd.splat(f32::from_bits(u32::from(bits) * 0x1_0001));
    if elem == Elem::F16 { simd.widen_f16(pairs) } else { simd.widen_bf16(pairs) }
}

/// Spreads the start of `staging` over the first row of `dst`.
#[inline(never)]
fn scatter(staging: &Staging, dst: MatMut<'_>) {
    let elements = staging.chunks_exact(dst.elem().size_bytes());
    for (j, bytes) in elements.take(dst.cols().len()).enumerate() {
        // SAFETY: `(0, j)` is an element of `dst`, and `bytes` is one element.
        unsafe { dst.at(0, j).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    }
}

//! A block of f32 sums in the cache, and the passes that take it to memory.
//!
//! `reduce` and every matmul's epilogue consist of these passes. Each looks at its operand's type
//! and layout once, outside its loops.

use crate::mat::pieces;
use crate::simd::{MAX_LANES, Simd, Staging, gather};
use crate::{Elem, Mat, MatMut};

/// The side of the squares in which sums are transposed. One fits in any level 1 cache.
pub(crate) const SQUARE_SIDE: usize = 64;

/// Calls an inlined function with `elem` as a constant, in code compiled for `simd`.
macro_rules! for_float {
    ($simd:expr, $elem:expr, |$constant:ident| $body:expr) => {
        match $elem {
            Elem::F16 => for_float!(@ $simd, F16, $constant, $body),
            Elem::BF16 => for_float!(@ $simd, BF16, $constant, $body),
            Elem::F32 => for_float!(@ $simd, F32, $constant, $body),
            _ => panic!("only floats can be summed"),
        }
    };
    (@ $simd:expr, $variant:ident, $constant:ident, $body:expr) => {
        $simd.enter(#[inline(always)] move || {
            let $constant = Elem::$variant;
            $body
        })
    };
}

/// Row-major sums, with room to round each row up to whole vectors.
pub(crate) struct Sums<'a, S> {
    simd: S,
    values: &'a mut [f32],
    shape: (usize, usize),
    stride_elems: usize,
}

impl<'a, S: Simd> Sums<'a, S> {
    /// Views `values` as a matrix that is not empty.
    pub(crate) fn new(
        simd: S,
        values: &'a mut [f32],
        shape: (usize, usize),
        stride_elems: usize,
    ) -> Self {
        assert!(shape.0 > 0 && shape.1 > 0);
        assert!((shape.0 - 1) * stride_elems + shape.1.next_multiple_of(S::LANES) <= values.len());
        Self { simd, values, shape, stride_elems }
    }

    pub(crate) fn assign(&mut self, src: Mat<'_>) {
        self.merge::<false>(src);
    }

    pub(crate) fn add(&mut self, src: Mat<'_>) {
        self.merge::<true>(src);
    }

    pub(crate) fn divide(&mut self, divisor: f32) {
        let (simd, rows) = (self.simd, self.rows());
        simd.enter(
            #[inline(always)]
            move || {
                for i in 0..rows.count {
                    rows.each_vector::<S>(
                        i,
                        #[inline(always)]
                        |sum, _, _| {
                            // SAFETY: `each_vector` passes the address of a whole vector.
                            unsafe {
                                simd.write(sum, simd.div(simd.read(sum), simd.splat(divisor)))
                            };
                        },
                    );
                }
            },
        );
    }

    /// Adds the addend and rounds into `dst`. `spare` holds a square, should `dst` be column-major.
    pub(crate) fn finish(mut self, addend: Option<Mat<'_>>, dst: MatMut<'_>, spare: &mut [f32]) {
        assert_eq!(dst.shape(), self.shape);
        if !dst.as_mat().is_column_major() {
            return self.finish_rows(addend, dst);
        }
        for cols in pieces(0..self.shape.1, SQUARE_SIDE) {
            for rows in pieces(0..self.shape.0, SQUARE_SIDE) {
                let values = &mut self.values[rows.start * self.stride_elems + cols.start..];
                let square =
                    Sums::new(self.simd, values, (rows.len(), cols.len()), self.stride_elems);
                let addend =
                    addend.map(|addend| addend.block(rows.clone(), cols.clone()).transposed());
                square
                    .transposed(spare)
                    .finish_rows(addend, dst.block(rows, cols.clone()).transposed());
            }
        }
    }

    fn finish_rows(&mut self, addend: Option<Mat<'_>>, dst: MatMut<'_>) {
        assert_eq!(dst.shape(), self.shape);
        if let Some(addend) = addend {
            self.add(addend);
        }
        let (simd, rows) = (self.simd, self.rows());
        // SAFETY: the shapes agree, and `elem` is the type of `dst`.
        for_float!(simd, dst.elem(), |elem| unsafe { store(simd, elem, rows, dst) });
    }

    fn merge<const ADD: bool>(&mut self, src: Mat<'_>) {
        assert_eq!(src.shape(), self.shape);
        let (simd, rows) = (self.simd, self.rows());
        // SAFETY: the shapes agree, and `elem` is the type of `src`.
        for_float!(simd, src.elem(), |elem| unsafe { merge::<S, ADD>(simd, elem, src, rows) });
    }

    fn transposed(mut self, values: &mut [f32]) -> Sums<'_, S> {
        let (m, n) = self.shape;
        assert!(m.max(n) <= SQUARE_SIDE && values.len() >= SQUARE_SIDE * SQUARE_SIDE);
        let (simd, src, dst) = (self.simd, self.rows(), values.as_mut_ptr());
        simd.enter(
            #[inline(always)]
            move || {
                for (i, j) in (0..m)
                    .step_by(S::LANES)
                    .flat_map(|i| (0..n).step_by(S::LANES).map(move |j| (i, j)))
                {
                    let mut square = [simd.splat(0.0); MAX_LANES];
                    for (r, v) in square[..S::LANES].iter_mut().enumerate() {
                        // SAFETY: the row exists, and has room for whole vectors.
                        *v = unsafe { simd.read(src.at((i + r).min(m - 1), j)) };
                    }
                    simd.transpose(&mut square);
                    for (r, &v) in square[..S::LANES].iter().enumerate() {
                        // SAFETY: the side is a multiple of `LANES`, so whole squares fit.
                        unsafe { simd.write(dst.add((j + r) * SQUARE_SIDE + i), v) };
                    }
                }
            },
        );
        Sums::new(simd, values, (n, m), SQUARE_SIDE)
    }

    fn rows(&mut self) -> Rows {
        let (count, len) = self.shape;
        Rows { start: self.values.as_mut_ptr(), count, len, stride_elems: self.stride_elems }
    }
}

/// The addresses of a [`Sums`], for the length of one pass.
#[derive(Copy, Clone)]
struct Rows {
    start: *mut f32,
    count: usize,
    len: usize,
    stride_elems: usize,
}

impl Rows {
    #[inline(always)]
    fn at(self, i: usize, j: usize) -> *mut f32 {
        self.start.wrapping_add(i * self.stride_elems + j)
    }

    /// Passes each vector of row `i`: its address, its first column, and how many lanes count.
    #[inline(always)]
    fn each_vector<S: Simd>(self, i: usize, mut visit: impl FnMut(*mut f32, usize, usize)) {
        let (whole, rest) = (self.len / S::LANES, self.len % S::LANES);
        for vector in 0..whole {
            visit(self.at(i, vector * S::LANES), vector * S::LANES, S::LANES);
        }
        if rest > 0 {
            visit(self.at(i, whole * S::LANES), whole * S::LANES, rest);
        }
    }
}

/// # Safety
/// `src` holds `elem` and has the shape of `sums`.
#[inline(always)]
unsafe fn merge<S: Simd, const ADD: bool>(simd: S, elem: Elem, src: Mat<'_>, sums: Rows) {
    /// Merges `$value` into each vector of row `$i`.
    macro_rules! merge_row {
        ($i:expr, |$j:pat_param, $count:pat_param| $value:expr) => {
            sums.each_vector::<S>(
                $i,
                #[inline(always)]
                |sum, $j, $count| {
                    simd.write(sum, if ADD { simd.add(simd.read(sum), $value) } else { $value });
                },
            )
        };
    }
    let size_bytes = elem.size_bytes();
    // SAFETY: each branch reads only the columns that `each_vector` names, or staged copies of them.
    unsafe {
        if src.cols().is_contiguous() {
            for i in 0..sums.count {
                let row = src.at(i, 0);
                merge_row!(i, |j, count| simd.load(elem, row.add(j * size_bytes), count));
            }
        } else if src.cols().stride_elems() == Some(0) {
            for i in 0..sums.count {
                let v = simd.widen(elem, simd.load_repeated(src.at(i, 0), size_bytes));
                merge_row!(i, |_, _| v);
            }
        } else {
            for i in 0..sums.count {
                merge_row!(i, |j, count| {
                    simd.load(elem, gather(&{ src }, i, j..j + count).as_ptr(), S::LANES)
                });
            }
        }
    }
}

/// # Safety
/// `dst` holds `elem` and has the shape of `sums`.
#[inline(always)]
unsafe fn store<S: Simd>(simd: S, elem: Elem, sums: Rows, dst: MatMut<'_>) {
    let size_bytes = elem.size_bytes();
    // SAFETY: each branch writes only the columns that `each_vector` names, and `staging` holds a
    // whole vector.
    unsafe {
        if dst.cols().is_contiguous() {
            for i in 0..sums.count {
                let row = dst.at(i, 0);
                sums.each_vector::<S>(
                    i,
                    #[inline(always)]
                    |sum, j, count| {
                        simd.store(
                            elem,
                            row.add(j * size_bytes),
                            count,
                            simd.unify_nans(simd.read(sum)),
                        );
                    },
                );
            }
        } else {
            for i in 0..sums.count {
                sums.each_vector::<S>(
                    i,
                    #[inline(always)]
                    |sum, j, count| {
                        let mut staging: Staging = [0; _];
                        simd.store(
                            elem,
                            staging.as_mut_ptr(),
                            S::LANES,
                            simd.unify_nans(simd.read(sum)),
                        );
                        for (n, bytes) in staging.chunks_exact(size_bytes).take(count).enumerate() {
                            dst.at(i, j + n).copy_from_nonoverlapping(bytes.as_ptr(), size_bytes);
                        }
                    },
                );
            }
        }
    }
}

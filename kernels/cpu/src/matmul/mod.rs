//! Matrix multiplication: checks a tile and picks a kernel for its kind of shape.

mod axpy;
#[cfg(target_arch = "x86_64")]
mod bf16_pairs;
mod dot;
mod group;
mod outer;
mod pack;
mod product;
mod quads;

use std::ops::Range;

#[cfg(target_arch = "x86_64")]
pub(crate) use bf16_pairs::Bf16Pairs;
pub(crate) use product::{Product, Widened, peak_gflops};

use crate::reduce::reduce_with;
use crate::scratch::with_scratch;
use crate::simd::Simd;
use crate::sums::Sums;
use crate::{Axis, Mat, MatMut};

/// The operands of `c = a @ b + addend`.
#[derive(Copy, Clone, Debug)]
pub struct Tile<'a> {
    /// M by K, of a float type or int8.
    pub a: Mat<'a>,
    /// K by N, of the same type as `a`.
    pub b: Mat<'a>,
    /// M by N, of any float type. A bias has stride 0 along one axis.
    pub addend: Option<Mat<'a>>,
    /// M by N, of any float type, and overlapping no input.
    pub c: MatMut<'a>,
}

impl Tile<'_> {
    /// M, K and N.
    fn shape(&self) -> (usize, usize, usize) {
        (self.a.rows().len(), self.a.cols().len(), self.b.cols().len())
    }

    /// The same product, as `c^T = b^T @ a^T + addend^T`.
    pub(crate) fn transposed(self) -> Self {
        Self {
            a: self.b.transposed(),
            b: self.a.transposed(),
            addend: self.addend.map(Mat::transposed),
            c: self.c.transposed(),
        }
    }

    /// The part that computes a block of `c`.
    fn block(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        let depth = 0..self.a.cols().len();
        Self {
            a: self.a.block(rows.clone(), depth.clone()),
            b: self.b.block(depth, cols.clone()),
            addend: self.addend.map(|addend| addend.block(rows.clone(), cols.clone())),
            c: self.c.block(rows, cols),
        }
    }

    /// The epilogue: rounds rows of finished sums, plus the addend, into `c`.
    fn finish(self, simd: impl Simd, sums: &mut [f32], stride_words: usize, spare: &mut [f32]) {
        Sums::new(simd, sums, self.c.shape(), stride_words).finish(self.addend, self.c, spare);
    }
}

pub(crate) fn multiply<P: Product>(product: P, tile: Tile<'_>) {
    let (m, k, n) = tile.shape();
    assert_eq!((tile.a.elem(), tile.b.elem()), (P::ELEM, P::ELEM), "a and b need one type");
    assert_eq!(tile.b.rows().len(), k, "a and b need one K");
    for mat in tile.addend.iter().chain([&tile.c.as_mat()]) {
        assert!(mat.elem().is_float(), "c and the addend need float types");
        assert_eq!(mat.shape(), (m, n), "c and the addend need the shape of a @ b");
    }
    if m == 0 || n == 0 {
        return;
    }
    if k == 0 {
        let zeros = Mat::new(&[0.0f32], Axis::strided(m, 0), Axis::strided(n, 0));
        return reduce_with(product.simd(), &[zeros], 1.0, tile.addend, tile.c);
    }
    // The kernels treat their operands differently, so each may take the transposed problem.
    let (wide, tall) = if m <= n { (tile, tile.transposed()) } else { (tile.transposed(), tile) };
    with_scratch(|scratch| {
        if dot::suits::<P>(&wide) {
            dot::multiply(product, wide, scratch);
        } else if axpy::suits::<P>(&wide) {
            axpy::multiply(product, wide, scratch);
        } else {
            let is_wide_cheaper = outer::cost::<P>(&wide) < outer::cost::<P>(&tall);
            outer::multiply(product, if is_wide_cheaper { wide } else { tall }, scratch);
        }
    });
}

/// The step that cuts `len` into the fewest pieces of at most `max`, as evenly as multiples of
/// `unit` allow. `max` is such a multiple.
fn even_step(len: usize, max: usize, unit: usize) -> usize {
    len.div_ceil(len.div_ceil(max)).next_multiple_of(unit)
}

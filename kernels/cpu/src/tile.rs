//! The operands of one matmul.

use std::ops::Range;

use crate::simd::Simd;
use crate::sums::Sums;
use crate::{Mat, MatMut};

/// The operands of `c = a @ b + addend`.
#[derive(Copy, Clone, Debug)]
pub struct Tile<'a> {
    /// M by K, of a float type or int8.
    pub a: Mat<'a>,
    /// K by N, of the same type as `a` unless it is [quantised](crate::GroupScales).
    pub b: Mat<'a>,
    /// M by N, of any float type. A bias has stride 0 along one axis.
    pub addend: Option<Mat<'a>>,
    /// M by N, of any float type, and overlapping no input.
    pub c: MatMut<'a>,
}

impl Tile<'_> {
    /// M, K and N.
    pub(crate) fn shape(&self) -> (usize, usize, usize) {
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
    pub(crate) fn block(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        Self {
            a: self.a.block(rows.clone(), 0..self.a.cols().len()),
            b: self.b.block(0..self.b.rows().len(), cols.clone()),
            addend: self.addend.map(|addend| addend.block(rows.clone(), cols.clone())),
            c: self.c.block(rows, cols),
        }
    }

    /// The epilogue: rounds rows of finished sums, plus the addend, into `c`.
    pub(crate) fn finish(
        self,
        simd: impl Simd,
        sums: &mut [f32],
        stride_words: usize,
        spare: &mut [f32],
    ) {
        Sums::new(simd, sums, self.c.shape(), stride_words).finish(self.addend, self.c, spare);
    }
}

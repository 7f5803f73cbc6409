//! Matrix multiplication: checks a tile and picks a kernel for its kind of shape.

mod axpy;
#[cfg(target_arch = "x86_64")]
mod bf16_pairs;
mod columns;
mod dequantised_dot;
mod dot;
mod group;
#[cfg(target_arch = "x86_64")]
mod int4_dot;
mod integer_pairs;
mod outer;
mod pack;
mod product;
mod quads;
mod quantised;
mod quantised_dot;
mod transpose;

use std::ops::Range;

#[cfg(target_arch = "x86_64")]
pub(crate) use bf16_pairs::Bf16Pairs;
pub(crate) use product::{Product, Widened, peak_gflops};
pub use quantised::GroupScales;
use quantised::Quantised;

use crate::reduce::reduce_with;
use crate::scratch::with_scratch;
use crate::simd::Simd;
use crate::{Axis, Mat, Tile};

/// The order in which the products along K are added.
#[derive(Copy, Clone, PartialEq)]
pub(crate) enum Order {
    /// Whichever is fastest for the shape.
    Any,
    /// One by one to the addend, so that no cut along M, N or K changes the bits.
    Sequential,
}

/// A tile, and how to multiply it.
#[derive(Copy, Clone)]
pub(crate) struct Factors<'a> {
    pub tile: Tile<'a>,
    /// If `b` is quantised.
    pub scales: Option<GroupScales<'a>>,
    pub order: Order,
}

impl<'a> Factors<'a> {
    /// Whether they are best multiplied in pairs of bf16, by a CPU that can.
    #[cfg(target_arch = "x86_64")]
    pub(crate) fn suit_pairs(&self) -> bool {
        self.tile.b.elem() == crate::Elem::BF16
            || int4_dot::suits(self)
            || integer_pairs::suits(self)
    }

    fn quantised(&self) -> Option<Quantised<'a>> {
        let (values, depth) = (self.tile.b, self.tile.a.cols().len());
        self.scales.map(|scales| Quantised { values, scales, depth })
    }

    /// The part that computes a block of `c`.
    fn block(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        let scales = self.quantised().map(|b| b.block(0..b.depth, cols.clone()).scales);
        Self { tile: self.tile.block(rows, cols), scales, ..self }
    }
}

pub(crate) fn multiply<P: Product>(product: P, factors: Factors<'_>) {
    let Factors { tile, order, .. } = factors;
    let (m, k, n) = tile.shape();
    assert_eq!(tile.a.elem(), P::ELEM);
    if let Some(b) = factors.quantised() {
        b.assert_fits();
    } else {
        assert_eq!(tile.b.elem(), P::ELEM, "a and b need one type");
        assert_eq!(tile.b.rows().len(), k, "a and b need one K");
    }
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
    let is_plain = factors.scales.is_none();
    let flipped = if is_plain { Factors { tile: tile.transposed(), ..factors } } else { factors };
    let (wide, tall) = if m <= n { (factors, flipped) } else { (flipped, factors) };
    let any_order = order == Order::Any;
    let prefers_dots = P::Simd::IS_TUNED && any_order && is_plain;
    with_scratch(|scratch| {
        if const { P::WORD_ELEMS == 2 } && !is_plain {
            #[cfg(target_arch = "x86_64")]
            if int4_dot::suits(&factors) {
                return int4_dot::multiply(factors, scratch);
            }
            outer::multiply(product, factors, scratch);
        } else if const { P::Simd::IS_TUNED }
            && any_order
            && dequantised_dot::suits::<P::Simd>(&wide)
        {
            dequantised_dot::multiply(product.simd(), wide, scratch);
        } else if const { P::Simd::IS_TUNED } && prefers_dots && dot::suits::<P>(&wide.tile) {
            dot::multiply(product, wide.tile, scratch);
        } else if !prefers_dots && columns::suits::<P::Simd>(&wide) {
            columns::multiply(product, wide, scratch);
        } else if const { P::Simd::IS_TUNED } && is_plain && axpy::suits::<P>(&wide.tile) {
            axpy::multiply(product, wide.tile, order, scratch);
        } else {
            let is_wide_cheaper = outer::cost::<P>(&wide) < outer::cost::<P>(&tall);
            outer::multiply(product, if is_wide_cheaper { wide } else { tall }, scratch);
        }
    });
}

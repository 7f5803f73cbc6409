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

#[cfg(target_arch = "x86_64")]
pub(crate) use bf16_pairs::Bf16Pairs;
pub(crate) use product::{Product, Widened, peak_gflops};

use crate::reduce::reduce_with;
use crate::scratch::with_scratch;
use crate::{Axis, Mat, Tile};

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

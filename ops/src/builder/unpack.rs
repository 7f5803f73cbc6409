//! Multiplies by a quantised weight on cubes that take only floats.

use super::lanes::Pool;
use super::{Builder, Cut, Format, MatmulExpr, Weight};
use crate::ir::{Block, Region, Span, Step, UnpackRing};

impl Builder<'_> {
    /// `dst = product`, a strip of columns at a time. Vector lanes unpack each into the next stage of
    /// the `ring`, and so run ahead of the cubes until that is full.
    pub(super) fn unpacking_matmul(&mut self, ring: UnpackRing, product: MatmulExpr, dst: Region) {
        let (depth, granule) = (product.a.width(), self.profile.granule);
        for start in (0..dst.width()).step_by(ring.cols) {
            let cols = Span { start, len: ring.cols.min(dst.width() - start) };
            let strip = product.part(Block { rows: Span::to(dst.height()), cols });
            let size = Block::sized(depth, cols.len);
            let stage = ring.stage(self.rank, self.unpacked_strips, size, product.a.elem);
            self.unpacked_strips += 1;
            self.hazards.claim(stage, []);
            let shares = stage.size_bytes() as f64 / self.profile.share_bytes as f64;
            // Whole granules, so that no cut falls within a byte.
            let lanes = self.share(Pool::Unpack, shares).min(depth / granule);
            for rows in Cut::new(depth, depth, lanes, granule).pieces() {
                let Weight { values: src, format: Format::Grouped(scales) } = strip.b.rows(rows)
                else {
                    unreachable!("only a quantised weight is unpacked")
                };
                self.push(Pool::Unpack, Step::Unpack { src, scales, dst: stage.rows(rows) });
            }
            self.matmul(MatmulExpr { b: Weight::new(stage, None), ..strip }, dst.cols(cols));
        }
    }
}

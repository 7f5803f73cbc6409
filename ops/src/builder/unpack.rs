//! Multiplies by a quantised weight on cubes that take only floats.

use super::lanes::Pool;
use super::{Builder, Cut, Format, MatmulExpr, Weight};
use crate::ir::{Block, GroupedMatmul, Region, Span, Stacked, Step, TableStep, UnpackRing};

impl Builder<'_> {
    /// `dst = product`, a strip of columns at a time. Vector lanes unpack each into the next stage of
    /// the `ring`, and so run ahead of the cubes until that is full.
    pub(super) fn unpacking_matmul(&mut self, ring: UnpackRing, product: MatmulExpr, dst: Region) {
        for cols in strips(ring, dst) {
            let strip = product.part(Block { rows: Span::to(dst.height()), cols });
            let stage = self.unpack(ring, strip.a, strip.b, None);
            self.matmul(MatmulExpr { b: Weight::new(stage, None), ..strip }, dst.cols(cols));
        }
    }

    /// The same for each expert in turn. The steps of one without rows do nothing.
    pub(super) fn unpacking_grouped_matmul(&mut self, ring: UnpackRing, product: GroupedMatmul) {
        let GroupedMatmul { a, b, groups, usual: [_, rows], dst, .. } = product;
        for expert in 0..groups.width() - 1 {
            let format = Format::Grouped(b.scales_of(expert, 0).expect("it is quantised"));
            let weight = Weight { values: b.of(expert, 0), format };
            let groups = groups.cols(Span { start: expert, len: 2 });
            for (key, cols) in strips(ring, dst).enumerate() {
                let first = self.unpack(ring, a, weight.cols(cols), Some(groups));
                let (b, dst) = (Stacked { first, step: [0, 0], scales: None }, dst.cols(cols));
                let part = GroupedMatmul { b, groups, usual: [1, rows], dst, ..product };
                // Some tables would give two experts one row, so each column has one lane.
                self.push_to(
                    self.lanes.fixed(Pool::Cube, key),
                    Step::Table(TableStep::Matmul(part)),
                );
            }
        }
    }

    /// Fills the next stage with a `strip` that is to meet `a`, and returns it.
    fn unpack(
        &mut self,
        ring: UnpackRing,
        a: Region,
        strip: Weight,
        group: Option<Region>,
    ) -> Region {
        let (depth, granule) = (a.width(), self.profile.granule);
        let stage = ring.stage(self.rank, self.unpacked_strips, a, strip.values);
        self.unpacked_strips += 1;
        self.hazards.claim(stage, []);
        // Whole granules, so that no cut falls within a byte.
        let lanes = self.share_bytes(Pool::Unpack, stage.size_bytes()).min(depth / granule);
        for rows in Cut::new(depth, depth, lanes, granule).pieces() {
            let Weight { values: src, format: Format::Grouped(scales) } = strip.rows(rows) else {
                unreachable!("only a quantised weight is unpacked")
            };
            self.push(Pool::Unpack, Step::Unpack { src, scales, group, dst: stage.rows(rows) });
        }
        stage
    }
}

/// The columns of `dst`, as many at a time as a stage holds.
fn strips(ring: UnpackRing, dst: Region) -> impl Iterator<Item = Span> {
    let starts = (0..dst.width()).step_by(ring.cols);
    starts.map(move |start| Span { start, len: ring.cols.min(dst.width() - start) })
}

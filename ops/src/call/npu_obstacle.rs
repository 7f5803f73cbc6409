//! Which valid calls an NPU leaves to the process group.

use super::plan_size::MAX_PIECES;
use super::problem::Problem;
use crate::ir::{Elem, Profile, Quantised, UnpackRing};

impl Problem {
    /// Why the NPU's kernel cannot run it.
    pub fn npu_obstacle(&self, profile: &Profile) -> Option<&'static str> {
        if self.operands.has_group_scales() {
            return self.unpacking_obstacle(profile);
        }
        let (weight, first) = (self.operands.weight(), self.operands.0[0].1);
        if weight.is_some_and(|weight| !matches!(weight.elem, Elem::F16 | Elem::BF16 | Elem::I8)) {
            return Some("the NPU kernel multiplies only float16, bfloat16 and int8");
        }
        (self.reduction.is_some() && weight.is_none() && !first.elem.is_float())
            .then_some("the NPU kernel reduces only float16, bfloat16 and float32")
    }

    /// The same with quantised weights. The first operand has the type of the rows that they multiply.
    fn unpacking_obstacle(&self, profile: &Profile) -> Option<&'static str> {
        let a = self.operands.0[0].1;
        if a.elem == Elem::F32 {
            return Some(
                "the NPU kernel multiplies only float16 and bfloat16 by quantised weights",
            );
        }
        let (weights, matmuls) = (self.operator.quantised)(self, profile);
        let ring = UnpackRing::new(weights, profile)?;
        // For each rank, experts need a ring of stages for ids, and two each for tokens and results.
        let rings = self.top_k.map_or(0, |top_k| 5 * top_k.ranks);
        let messages_bytes = rings * profile.depth * profile.stage_align_bytes;
        if !ring.fits() || ring.size_bytes() + messages_bytes > profile.bank_bytes {
            return Some("SHMEM_OPS_WORKSPACE_MB has no room to unpack a weight of so many rows");
        }
        if weights.iter().flatten().any(|weight| weight.splits_bytes) {
            return Some("the NPU kernel unpacks int4 only in groups of an even number of rows");
        }
        // Every expert has steps of its own, whether or not it gets rows.
        let steps = |weight: &Quantised| {
            let lanes = (weight.depth / profile.granule).clamp(1, profile.cube_lanes);
            matmuls as f64 * weight.cols.div_ceil(ring.cols) as f64 * (1 + lanes) as f64
        };
        (weights.iter().flatten().map(steps).sum::<f64>() > MAX_PIECES).then_some(
            "the NPU kernel would take too many steps to unpack so many experts of that size",
        )
    }
}

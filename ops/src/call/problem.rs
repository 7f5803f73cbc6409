//! What is left of a call once it has been checked: all that its plan depends on.

use smallvec::SmallVec;

use super::operator::Operator;
use crate::builder::Builder;
use crate::ir::{
    Access, Activation, Elem, Matrix, Operand, Operands, Plan, Profile, Quantised, Reduction, Span,
    TopK, UnpackRing,
};

/// The most steps that unpack or multiply experts in one rank's plan, counted generously.
const MAX_EXPERT_STEPS: f64 = (1 << 18) as f64;

/// Which rows one rank exchanges with each rank, itself included. The two ends of a pair list as
/// many rows, and where they are one rank, spans of the same lengths.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Routing {
    /// For each rank, the rows that go to it.
    pub sends: Vec<Vec<Span>>,
    /// For each rank, where its rows land.
    pub receives: Vec<Vec<Span>>,
    /// The rows that each expert multiplies. The weight stacks the experts'.
    pub experts: Vec<Span>,
}

/// All that a plan depends on, besides the profile and the rank. Strides are not part of it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    /// Whose planner it is for.
    pub operator: &'static Operator,
    /// The matrices.
    pub operands: Operands,
    /// How ranks' terms combine, if they do.
    pub reduction: Option<Reduction>,
    /// The fewest chunks to cut each rank's rows into, or 0 to let the planner choose.
    pub turns: usize,
    /// The bits of the `f32` that a norm adds to its mean square.
    pub eps_bits: u32,
    /// This rank's routing, if the operator has one.
    pub routing: Option<Routing>,
    /// The bounds of a routing that the plan itself works out.
    pub top_k: Option<TopK>,
    /// What its gate passes through, if it has one.
    pub activation: Option<Activation>,
}

impl Problem {
    /// A problem with those operands and no options.
    pub fn new(operator: &'static Operator, operands: &[(Operand, Matrix)]) -> Self {
        let operands = Operands(SmallVec::from_slice(operands));
        Self {
            operator,
            operands,
            reduction: None,
            turns: 0,
            eps_bits: 0,
            routing: None,
            top_k: None,
            activation: None,
        }
    }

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
        let ring = UnpackRing::for_weights(weights, profile)?;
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
        (weights.iter().flatten().map(steps).sum::<f64>() > MAX_EXPERT_STEPS).then_some(
            "the NPU kernel would take too many steps to unpack so many experts of that size",
        )
    }

    /// The plan of `rank`. Ranks need not compare plans: the same problem gives ones that match.
    pub fn plan(&self, profile: &Profile, rank: usize) -> Plan {
        let ring = UnpackRing::for_weights((self.operator.quantised)(self, profile).0, profile);
        let mut builder = Builder::new(&self.operands, self.turns, ring, profile, rank);
        let is_result = |(operand, matrix): &(Operand, Matrix)| {
            operand.access != Access::Read && matrix.size_bytes() > 0
        };
        // Without a routing, a rank that has no results has nothing to send either.
        if self.routing.is_some() || self.operands.0.iter().any(is_result) {
            (self.operator.planner)(&mut builder, self);
        }
        builder.finish()
    }
}

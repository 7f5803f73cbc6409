//! What is left of a call once it has been checked: all that its plan depends on.

use shmem_symm::Result;
use smallvec::SmallVec;

use super::operator::Operator;
use crate::builder::{Builder, Check};
use crate::ir::{
    Access, Activation, Matrix, Operand, Operands, Plan, Profile, Reduction, Span, TopK, UnpackRing,
};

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

    /// Where its quantised weights are unpacked, if the profile's cubes need that.
    pub(super) fn unpack_ring(&self, profile: &Profile) -> Option<UnpackRing> {
        UnpackRing::new((self.operator.quantised)(self, profile).0, profile)
    }

    /// The plan of `rank`. Ranks need not compare plans: the same problem gives ones that match.
    pub fn plan(&self, profile: &Profile, rank: usize) -> Plan {
        self.try_plan(profile, rank, &|| Ok(())).expect("the check never fails")
    }

    /// The same, unless `check` fails. It is called a few times a second, if planning takes that long.
    pub(crate) fn try_plan(&self, profile: &Profile, rank: usize, check: Check) -> Result<Plan> {
        let is_result = |(operand, matrix): &(Operand, Matrix)| {
            operand.access != Access::Read && matrix.size_bytes() > 0
        };
        let ring = self.unpack_ring(profile);
        Builder::new(&self.operands, self.turns, ring, profile, rank, check).build(|plan| {
            // Without a routing, a rank that has no results has nothing to send either.
            if self.routing.is_some() || self.operands.0.iter().any(is_result) {
                (self.operator.planner)(plan, self);
            }
        })
    }
}

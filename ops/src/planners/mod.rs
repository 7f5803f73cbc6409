//! One planner for each way that data can move.

mod all_gather;
mod all_reduce;
mod allgather_matmul;
mod partials;
mod reduce_scatter;

use crate::builder::Builder;
use crate::{Operand, Pattern, Plan, Problem, Profile};

/// The plan of `rank`. Ranks need not compare plans: the same problem gives ones that match.
pub fn plan(problem: &Problem, profile: &Profile, rank: usize) -> Plan {
    let mut builder = Builder::new(problem, profile, rank);
    let plan = &mut builder;
    let divisor = |average| if average { profile.ranks } else { 1 };
    let has_results = Operand::ALL.into_iter().any(|operand| {
        operand.is_output() && plan.optional(operand).is_some_and(|out| out.block.elems() > 0)
    });
    match (problem.pattern, plan.optional(Operand::B)) {
        _ if !has_results => {}
        (Pattern::AllGather, None) => all_gather::plan(plan),
        (Pattern::AllGather, Some(_)) => allgather_matmul::plan(plan),
        // With nobody to add to it, the product is the result.
        (_, Some(b)) if profile.ranks == 1 => {
            let (a, out) = (plan.operand(Operand::A), plan.operand(Operand::Out));
            plan.matmul(a, b, plan.bias(out.block), out);
        }
        (Pattern::ReduceScatter { average }, _) => reduce_scatter::plan(plan, divisor(average)),
        (Pattern::AllReduce { average }, _) => all_reduce::plan(plan, divisor(average)),
    }
    builder.finish()
}

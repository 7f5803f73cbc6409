//! One planner for each way that data can move.

mod all_gather;
mod all_reduce;
mod all_to_all;
mod allgather_matmul;
mod partials;
mod reduce_scatter;
mod routed;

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
    let routing = || problem.routing.as_ref().expect("the pattern has a routing");
    match (problem.pattern, plan.optional(Operand::B)) {
        (Pattern::RoutedMatmul, _) => routed::then_experts(plan, routing()),
        (Pattern::MatmulRouted, _) => routed::after_experts(plan, routing()),
        (Pattern::Shuffle, _) => routed::shuffle(plan, routing()),
        // Without a routing, a rank that has no results has nothing to send either.
        _ if !has_results => {}
        (Pattern::AllToAll, _) => all_to_all::plain(plan),
        (Pattern::AllToAllMatmul, _) => all_to_all::then_matmul(plan),
        (Pattern::MatmulAllToAll, _) => all_to_all::after_matmul(plan),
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

//! `grouped_matmul_alltoallv`: rows are multiplied by their experts, and go back to their ranks.

use smallvec::smallvec;

use super::shared::dense::{A, OUT};
use super::shared::experts::{self, EXCHANGED, Experts};
use super::shared::routed;
use crate::builder::Builder;
use crate::call::{Call, Context, Operator, Problem, Refusal, Routing};

/// Its definition.
pub static OPERATOR: Operator = Operator {
    name: "grouped_matmul_alltoallv",
    schema: "(Tensor a, Tensor b, SymInt[] send_counts, SymInt[] recv_counts, str group=\"\") \
             -> Tensor",
    results: |args| smallvec![(experts::shape(args, "recv_counts", "b"), args.tensor("a").dtype)],
    prepare,
    planner,
    halves: Some(experts::halves),
    sample: experts::sample,
    ..Operator::USUAL
};

fn prepare(context: &mut Context) -> Result<Call, Refusal> {
    let experts = Experts::check(context.arguments, context.ranks)?;
    let Experts { a, b, .. } = experts;
    let [out] = context.results()?;
    let shape = context.evaluate(&experts::shape(context.arguments, "send_counts", "b"));
    let products = context.allocate(shape, a.dtype)?;

    let (sends, by_expert) = experts.sent.at_experts();
    let routing = Routing { sends, receives: experts.received.at_home(), experts: by_expert };
    let call = Call::new(&OPERATOR, a.device, format_args!("b={b}"));
    Ok(experts.bind(call, routing, &products, &out))
}

/// Products travel while later experts are at work.
fn planner(plan: &mut Builder, problem: &Problem) {
    let products = plan.intermediate(EXCHANGED);
    experts::multiply(plan, problem, plan.operand(A), products);
    routed::exchange(plan, problem, products, plan.operand(OUT), 1);
}

//! `alltoallv_grouped_matmul`: rows go to their experts' ranks, and are multiplied there.

use smallvec::smallvec;

use super::shared::dense::{A, OUT};
use super::shared::experts::{self, EXCHANGED, Experts};
use super::shared::routed;
use crate::builder::Builder;
use crate::call::{Call, Context, Operator, Problem, Refusal, Routing};

/// Its definition.
pub static OPERATOR: Operator = Operator {
    name: "alltoallv_grouped_matmul",
    schema: "(Tensor a, Tensor b, SymInt[] send_counts, SymInt[] recv_counts, str group=\"\", *, \
             bool exchange_output=True) -> (Tensor, Tensor)",
    results: |args| {
        let [out, arrivals] = ["b", "a"].map(|like| experts::shape(args, "recv_counts", like));
        let dtype = args.tensor("a").dtype;
        smallvec![(out, dtype), (arrivals.if_wanted(args.bool("exchange_output")), dtype)]
    },
    prepare,
    planner,
    halves: Some(experts::halves),
    sample: |sample| Ok(experts::sample(sample)?.with("exchange_output", sample.gather_output)),
    ..Operator::USUAL
};

fn prepare(context: &mut Context) -> Result<Call, Refusal> {
    let arguments = context.arguments;
    let experts = Experts::check(arguments, context.ranks)?;
    let (Experts { a, b, .. }, is_wanted) = (&experts, arguments.bool("exchange_output"));
    let [out, mut arrivals] = context.results()?;
    if !is_wanted {
        let shape = context.evaluate(&experts::shape(arguments, "recv_counts", "a"));
        arrivals = context.allocate(shape, a.dtype)?;
    }

    let (receives, by_expert) = experts.received.at_experts();
    let routing = Routing { sends: experts.sent.at_home(), receives, experts: by_expert };
    let call = Call::new(&OPERATOR, a.device, format_args!("b={b}, exchange_output={is_wanted}"));
    Ok(experts.bind(call, routing, &arrivals, &out))
}

/// An expert starts once its rows are there from all ranks, so that its weight is read once.
fn planner(plan: &mut Builder, problem: &Problem) {
    let arrivals = plan.intermediate(EXCHANGED);
    routed::exchange(plan, problem, plan.operand(A), arrivals, 1);
    experts::multiply(plan, problem, arrivals, plan.operand(OUT));
}

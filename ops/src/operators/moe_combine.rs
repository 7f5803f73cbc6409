//! `moe_combine`: experts' results go back to their tokens, which sum them.

use smallvec::smallvec;

use super::shared::by_table::Sorted;
use super::shared::collective::OUT;
use super::shared::top_k::{self, IDS, RETURNED, WEIGHTS};
use crate::builder::Builder;
use crate::call::checks::{self, require};
use crate::call::{Arguments, Call, Context, Extent, Operator, Problem, Refusal, Sample, Shape};
use crate::ir::{Access, Operand, Tables};
use crate::tensor::{DType, Tensor, View};

const Y: Operand = Operand::rows("y", Access::Read);

/// Its definition.
pub static OPERATOR: Operator = Operator {
    name: "moe_combine",
    schema: r#"(Tensor y, Tensor weights, Tensor handle, str group="") -> Tensor"#,
    results: |args| {
        let tokens = Shape::of(args, "weights").0.first().copied().unwrap_or(Extent::Zero);
        let shape = Shape(smallvec![tokens, Extent::Zero]).times(&Shape::of(args, "y"));
        smallvec![(shape, args.tensor("y").dtype)]
    },
    prepare,
    planner,
    sample,
    ..Operator::USUAL
};

fn prepare(context: &mut Context) -> Result<Call, Refusal> {
    let ranks = context.ranks;
    let [y, weights, handle] =
        ["y", "weights", "handle"].map(|name| context.arguments.tensor(name));
    require!(y.shape.len() == 2, "y has shape {:?}, but must be [rows, width]", y.shape);
    top_k::check_weights(weights, "y", y)?;
    require!(
        handle.dtype == DType::I32
            && matches!(handle.shape[..], [own, (1..), (1..), _] if own == ranks),
        "handle is {handle}, but must be what moe_dispatch returned on this group"
    );
    checks::same_device("handle", handle, "y", y)?;
    let (experts, k, width) = (handle.shape[1], handle.shape[3], y.shape[1]);
    let top_k = top_k::bounds(ranks, experts, experts.saturating_mul(handle.shape[2]), k)?;
    require!(
        matches!(weights.shape[..], [tokens, cols] if tokens <= top_k.tokens && cols == k),
        "weights has shape {:?}, but must be [tokens, {k}], like the expert_ids that were dispatched",
        weights.shape
    );
    require!(
        y.shape[0] <= ranks * top_k.pair_slots,
        "y has {} rows, but must have as many as moe_dispatch returned",
        y.shape[0]
    );
    let [out] = context.results()?;

    let terms = format_args!("y={}[_, {width}], handle={handle}", y.dtype);
    let mut call = Call::new(&OPERATOR, y.device, terms);
    let own_bytes = context.rank * handle.strides_elems[0] * size_of::<i32>();
    let mut own = Tensor { data: handle.data.wrapping_add(own_bytes), ..handle.clone() };
    own.shape[0] = 1;
    call.bind(Y, View::new(y, 1, None));
    call.bind(IDS, View::new(&own, 3, None));
    call.bind(WEIGHTS, View::new(weights, 1, None));
    call.bind(OUT, View::new(&out, 1, None));
    top_k::bind_new(context, &mut call, RETURNED, [top_k.tokens * k, width], y.dtype)?;
    top_k::bind_tables(context, &mut call, top_k, 1)?;
    Ok(call)
}

/// The ranks exchange their ids again, so that all learn of a `y` that is too short.
fn planner(plan: &mut Builder, problem: &Problem) {
    let layout = Tables::new(problem.top_k.expect("the operator has one"), 1, false);
    let (y, out) = (plan.operand(Y), plan.operand(OUT));
    let sorted = Sorted::new(plan, layout, y.height());
    if y.width() > 0 {
        let messages = sorted.open_return(plan);
        sorted.give_back(plan, messages, 0, y);
        sorted.sum(plan, out);
    }
}

fn sample(sample: &Sample) -> Result<Arguments, Refusal> {
    let (tokens, k) = (sample.share("m", sample.m)?, top_k::sample_k(sample));
    let handle = [sample.ranks, sample.experts, tokens.div_ceil(sample.experts).max(1), k];
    Ok(Arguments::default()
        .with("y", sample.tensor(&[sample.m.saturating_mul(k.min(sample.experts)), sample.k]))
        .with("weights", sample.tensor(&[tokens, k]))
        .with("handle", Tensor::meta(DType::I32, &handle)))
}

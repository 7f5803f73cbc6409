//! `moe_dispatch`: each token goes to the experts that it has chosen.

use smallvec::smallvec;

use super::shared::by_table::Sorted;
use super::shared::collective::X;
use super::shared::top_k::{self, ARRIVALS, IDS};
use crate::builder::Builder;
use crate::call::checks::require;
use crate::call::{Call, Context, Operator, Problem, Refusal};
use crate::ir::{Access, Operand, Span, Tables, TopK};
use crate::tensor::{DType, Tensor, View};

const ROWS: Operand = Operand::rows("rows", Access::Partial);
/// Each expert's number of rows. The plan sees each int64 as two int32.
const COUNTS: Operand = Operand::rows("counts", Access::Write);
const HANDLE: Operand = Operand::rows("handle", Access::Write);

/// Its definition. Its results' shapes may depend on data, so the Python operator has their rule.
pub static OPERATOR: Operator = Operator {
    name: "moe_dispatch",
    schema: "(Tensor x, Tensor expert_ids, int num_experts, str group=\"\", *, int max_tokens=0) \
             -> (Tensor, Tensor, Tensor)",
    survey: Some(top_k::SURVEY),
    prepare,
    planner,
    sample: |sample| {
        let experts = sample.ranks.saturating_mul(sample.experts);
        Ok(top_k::sample(sample)?.with("num_experts", experts as i64))
    },
    ..Operator::USUAL
};

fn prepare(context: &mut Context) -> Result<Call, Refusal> {
    let (arguments, ranks) = (context.arguments, context.ranks);
    let (x, total) = (arguments.tensor("x"), arguments.int("num_experts"));
    require!(
        total > 0 && total % ranks as i64 == 0,
        "num_experts is {total}, but must be a positive multiple of the group's {ranks} ranks"
    );
    let experts = total as usize / ranks;
    let (bounds, room_rows) = top_k::check(context, experts)?;
    let (k, width) = (bounds.k, x.shape[1]);
    // The handle is every rank's ids. Its shape tells `moe_combine` how many experts there are.
    let per_expert = bounds.tokens.div_ceil(experts);
    let top_k = TopK {
        pair_slots: bounds.pair_slots,
        ..top_k::bounds(ranks, experts, experts * per_expert, k)?
    };
    let rows = context.allocate(smallvec![room_rows, width], x.dtype)?;
    let counts = context.allocate(smallvec![experts], DType::I64)?;
    let handle = context.allocate(smallvec![ranks, experts, per_expert, k], DType::I32)?;

    let (dtype, max_tokens) = (x.dtype, arguments.int("max_tokens"));
    let terms =
        format_args!("x={dtype}[_, {width}], k={k}, num_experts={total}, max_tokens={max_tokens}");
    let mut call = Call::new(&OPERATOR, x.device, terms);
    call.bind(X, View::new(x, 1, None));
    call.bind(IDS, View::new(arguments.tensor("expert_ids"), 1, None));
    call.bind(ROWS, View::new(&rows, 1, None));
    let words = Tensor::contiguous(counts.data, DType::I32, counts.device, smallvec![2 * experts]);
    call.bind(COUNTS, View::new(&words, 0, None));
    call.bind(HANDLE, View::new(&handle, 1, None));
    top_k::bind_new(context, &mut call, ARRIVALS, [ranks * top_k.tokens, width], dtype)?;
    top_k::bind_tables(context, &mut call, top_k, 1)?;
    Ok(call)
}

fn planner(plan: &mut Builder, problem: &Problem) {
    let layout = Tables::new(problem.top_k.expect("the operator has one"), 1, false);
    let (x, rows, handle) = (plan.operand(X), plan.operand(ROWS), plan.operand(HANDLE));
    let sorted = Sorted::new(plan, layout, rows.height());
    if x.width() > 0 && layout.list_slots() > 0 {
        let messages = sorted.open_dispatch(plan, x, 1);
        sorted.dispatch(plan, messages, 0, x, rows);
    }
    plan.copy(sorted.totals(), plan.operand(COUNTS));
    for rank in 0..plan.ranks() {
        plan.copy(sorted.ids(rank), handle.rows(Span { start: rank, len: 1 }));
    }
}

//! `matmul_allreduce_rms_norm`: the end of one half of a transformer's block, and the start of the
//! next. Each tile of the all-reduce gets its residual as it arrives, and each row its norm.

use smallvec::smallvec;

use super::shared::dense::{self, Dense, OUT};
use super::{all_reduce, matmul, matmul_allreduce};
use crate::builder::Builder;
use crate::call::checks::{self, require};
use crate::call::{Call, Context, Operator, Problem, Refusal};
use crate::ir::{Access, Block, Epilogue, Operand, Reduction, Role, Span};
use crate::tensor::{DType, Tensor, View};

const RESIDUAL: Operand = Operand::rows("residual", Access::Read);
const GAMMA: Operand = Operand::input("gamma", Role::ColScales);
/// The all-reduce's result, which is the temporary `OUT`, plus the residual.
const HIDDEN: Operand = Operand::rows("hidden", Access::Write);
const NORMED: Operand = Operand::rows("normed", Access::Write);

/// Its definition.
pub static OPERATOR: Operator = Operator {
    name: "matmul_allreduce_rms_norm",
    schema: "(Tensor a, Tensor b, Tensor residual, Tensor gamma, str group=\"\", \
             Tensor? bias=None, Tensor? a_scale=None, Tensor? b_scale=None, *, float eps=1e-06) \
             -> (Tensor, Tensor)",
    results: |args| {
        let result = || (dense::product_shape(args), args.tensor("residual").dtype);
        smallvec![result(), result()]
    },
    prepare,
    planner,
    halves: Some(|problem| matmul_allreduce::OPERATOR.halves.expect("it is fused")(problem)),
    sample: |sample| {
        let dtype = if sample.dtype == DType::I8 { DType::BF16 } else { sample.dtype };
        let mut arguments = dense::sample(sample, [sample.m, sample.k]);
        arguments.0.retain(|entry| entry.0 != "comm_turn");
        Ok(arguments
            .with("residual", Tensor::meta(dtype, &[sample.m, sample.n]))
            .with("gamma", Tensor::meta(dtype, &[sample.n])))
    },
    ..Operator::USUAL
};

fn prepare(context: &mut Context) -> Result<Call, Refusal> {
    let arguments = context.arguments;
    let (residual, gamma) = (arguments.tensor("residual"), arguments.tensor("gamma"));
    let (mut dense, eps) = (Dense::new(arguments), arguments.float("eps"));
    for (name, tensor) in [("residual", residual), ("gamma", gamma)] {
        checks::float(name, tensor.dtype)?;
        checks::same_device(name, tensor, "a", dense.a)?;
    }
    dense.out_dtype = (dense.a.dtype == DType::I8).then_some(residual.dtype);
    dense.check(1, 1)?;
    let (shape, dtype) = (context.evaluate(&dense::product_shape(arguments)), dense.out_dtype());
    require!(
        residual.shape == shape,
        "residual has shape {:?}, but must be {shape:?} like the product",
        residual.shape
    );
    require!(
        [dtype, DType::F32].contains(&residual.dtype),
        "residual has dtype {}, but must be {dtype} like the product, or float32",
        residual.dtype
    );
    let cols = &shape[shape.len() - 1..];
    require!(
        gamma.shape[..] == *cols,
        "gamma has shape {:?}, but must be {cols:?}, one entry for each column of the result",
        gamma.shape
    );
    require!(
        (0.0..=f32::MAX.into()).contains(&eps),
        "eps is {eps}, but must be finite in float32, and 0 or more"
    );
    let [normed, hidden] = context.results()?;
    let sum = context.allocate(shape, dtype)?;

    let terms = format_args!("{dense}, residual={residual}, gamma={gamma}, eps={eps}");
    let mut call = dense.call(&OPERATOR, terms, None, View::rows_of(&sum, None));
    (call.problem.reduction, call.problem.eps_bits) =
        (Some(Reduction::Sum), (eps as f32).to_bits());
    call.bind(RESIDUAL, View::rows_of(residual, None));
    call.bind(GAMMA, View::repeated(gamma, 1));
    call.bind(HIDDEN, View::rows_of(&hidden, None));
    call.bind(NORMED, View::rows_of(&normed, None));
    Ok(call)
}

/// The sum is rounded before the residual is added, so `hidden` has the bits that the two calls
/// would give, whichever schedule the all-reduce takes.
fn planner(plan: &mut Builder, problem: &Problem) {
    let [sum, hidden] = [OUT, HIDDEN].map(|operand| plan.intermediate(operand));
    let [residual, gamma, normed] = [RESIDUAL, GAMMA, NORMED].map(|operand| plan.operand(operand));
    let mut missing_cols = Vec::new();
    let mut finish = |plan: &mut Builder, tile: Block| {
        if tile.elems() == 0 {
            return;
        }
        let epilogue = Epilogue::adding(Some(residual.part(tile)));
        plan.reduce(&[sum.part(tile)], Reduction::Sum, epilogue, hidden.part(tile));
        let eps = f32::from_bits(problem.eps_bits);
        // Very many short rows would take more memory to count than their plan does.
        if tile.cols.len == sum.width() {
            return plan.norm(hidden.rows(tile.rows), gamma, eps, normed.rows(tile.rows));
        }
        missing_cols.resize(sum.height(), sum.width());
        let missing = &mut missing_cols[tile.rows.iter()];
        missing.iter_mut().for_each(|cols| *cols -= tile.cols.len);
        let mut rows = Span { start: tile.rows.start, len: 0 };
        for run in missing.chunk_by(usize::eq) {
            rows = Span { start: rows.end(), len: run.len() };
            if run[0] == 0 {
                plan.norm(hidden.rows(rows), gamma, eps, normed.rows(rows));
            }
        }
    };
    if plan.ranks() == 1 {
        matmul::schedule(plan);
        finish(plan, sum.block);
    } else {
        all_reduce::schedule_then(plan, &dense::partials(plan, Reduction::Sum), &mut finish);
    }
}

//! `moe_ffn`: a whole expert-parallel layer of gated MLPs.

use smallvec::smallvec;

use super::shared::by_table::Sorted;
use super::shared::collective::{OUT, X};
use super::shared::quantised;
use super::shared::top_k::{self, ARRIVALS, IDS, RETURNED, WEIGHTS};
use crate::builder::{Builder, MEMORY_BOUND_ROWS};
use crate::call::checks::{self, require};
use crate::call::{Arguments, Call, Context, Operator, Problem, Refusal, Sample, Shape};
use crate::ir::{
    Access, Activation, GroupScales, GroupedMatmul, LEAST_ENDED_SHARES, MAX_PHASES, Operand,
    Profile, Quantised, QuantisedWeights, Region, Role, Span, Stacked, Tables, TopK,
};
use crate::tensor::{Device, Tensor, View};

const GATE_UP: Operand = Operand::input("gate_up", Role::Weight);
const DOWN: Operand = Operand::input("down", Role::Weight);
const GATE_UP_SCALE: Operand = Operand::input("gate_up_scale", Role::GroupScales);
const DOWN_SCALE: Operand = Operand::input("down_scale", Role::GroupScales);
/// The experts' inputs, and later their results. Each phase has a block of this and of the next two.
const ROWS: Operand = Operand::rows("rows", Access::Partial);
/// The first matmul's products, where a cube cannot apply the gate.
const PRODUCTS: Operand = Operand::rows("products", Access::Partial);
const HIDDEN: Operand = Operand::rows("hidden", Access::Partial);

/// With this many rows for each phase, it pays to read an expert's weights in more than one.
const NPU_REPAYING_ROWS: usize = 128;
/// A CPU also packs them each time.
const CPU_REPAYING_ROWS: usize = 512;
/// The most phases on an NPU. More would only add flags for its cores to wait on.
const NPU_PHASES: usize = 4;

/// Its definition.
pub static OPERATOR: Operator = Operator {
    name: "moe_ffn",
    schema: "(Tensor x, Tensor expert_ids, Tensor weights, Tensor gate_up, Tensor down, \
             str group=\"\", Tensor? gate_up_scale=None, Tensor? down_scale=None, *, \
             str activation=\"silu\", int max_tokens=0) -> Tensor",
    survey: Some(top_k::SURVEY),
    results: |args| smallvec![(Shape::of(args, "x"), args.tensor("x").dtype)],
    prepare,
    planner,
    quantised: quantised_weights,
    sample,
    ..Operator::USUAL
};

fn prepare(context: &mut Context) -> Result<Call, Refusal> {
    let (arguments, ranks) = (context.arguments, context.ranks);
    let [x, ids, weights, gate_up, down] =
        ["x", "expert_ids", "weights", "gate_up", "down"].map(|name| arguments.tensor(name));
    require!(
        matches!(gate_up.shape[..], [(1..), _, cols] if cols % 2 == 0),
        "gate_up has shape {:?}, but must be [E, H, 2 * I], with one or more experts",
        gate_up.shape
    );
    let (experts, inner) = (gate_up.shape[0], gate_up.shape[2] / 2);
    let (top_k, _) = top_k::check(context, experts)?;
    let (width, dtype) = (x.shape[1], x.dtype);
    top_k::check_weights(weights, "x", x)?;
    require!(
        weights.shape == ids.shape,
        "weights has shape {:?}, but must be {:?} like expert_ids",
        weights.shape,
        ids.shape
    );
    check_weight(arguments, ["gate_up", "x"], [experts, width, 2 * inner])?;
    check_weight(arguments, ["down", "the gate"], [experts, inner, width])?;
    let activation = match arguments.str("activation") {
        "silu" => Activation::Silu,
        "gelu" => Activation::Gelu,
        "relu" => Activation::Relu,
        other => {
            let allowed = r#""silu", "gelu" or "relu""#;
            return Err(Refusal(format!("activation is {other:?}, but must be {allowed}")));
        }
    };
    let [out] = context.results()?;

    let (k, name, max_tokens) = (top_k.k, arguments.str("activation"), arguments.int("max_tokens"));
    let scales = [(GATE_UP_SCALE, gate_up), (DOWN_SCALE, down)]
        .map(|(operand, weight)| Some((operand, arguments.optional_tensor(operand.name)?, weight)));
    let scales = scales.into_iter().flatten();
    let scale_terms: String =
        scales.clone().map(|(operand, scale, _)| format!("{}={scale}, ", operand.name)).collect();
    let terms = format_args!(
        "x={dtype}[_, {width}], k={k}, gate_up={gate_up}, down={down}, {scale_terms}\
         activation={name}, max_tokens={max_tokens}"
    );
    let mut call = Call::new(&OPERATOR, x.device, terms);
    call.problem.activation = Some(activation);
    for (operand, tensor) in [(X, x), (IDS, ids), (WEIGHTS, weights), (OUT, &out)] {
        call.bind(operand, View::new(tensor, 1, None));
    }
    call.bind(GATE_UP, stacked_view(gate_up));
    call.bind(DOWN, stacked_view(down));
    scales.for_each(|(operand, scale, weight)| call.bind(operand, quantised::view(scale, weight)));
    let phases = if x.device == Device::CPU { MAX_PHASES } else { NPU_PHASES };
    top_k::bind_tables(context, &mut call, top_k, phases)?;
    let rows = Tables::most(top_k, phases, |tables| tables.phases * tables.phase_rows());
    for (operand, shape) in [
        (ARRIVALS, [ranks * top_k.tokens, width]),
        (ROWS, [rows, width]),
        (HIDDEN, [rows, inner]),
        (RETURNED, [x.shape[0] * k, width]),
        // Last, as only the first are kept between calls, and a CPU never touches these.
        (PRODUCTS, [rows, 2 * inner]),
    ] {
        top_k::bind_new(context, &mut call, operand, shape, dtype)?;
    }
    Ok(call)
}

/// Checks the weight called `name` and its scale. Each expert multiplies rows called `rows_name`.
fn check_weight(
    arguments: &Arguments,
    [name, rows_name]: [&str; 2],
    [experts, k, n]: [usize; 3],
) -> Result<(), Refusal> {
    let (x, weight, scale_name) =
        (arguments.tensor("x"), arguments.tensor(name), format!("{name}_scale"));
    let scale = arguments.optional_tensor(&scale_name);
    let rows = quantised::stored_rows((name, weight), scale.is_some(), (rows_name, x.dtype), k)?;
    let shape = [experts, rows, n];
    require!(
        weight.shape[..] == shape,
        "{name} has shape {:?}, but must be {shape:?}, to fit x and the columns of gate_up",
        weight.shape
    );
    checks::same_device(name, weight, "x", x)?;
    if let Some(scale) = scale.filter(|_| quantised::is_quantised(weight, x.dtype)) {
        return quantised::check(&scale_name, scale, weight, x.dtype);
    }
    require!(
        weight.dtype == x.dtype,
        "{name} has dtype {}, but must be {} like x",
        weight.dtype,
        x.dtype
    );
    require!(
        scale.is_none(),
        "{scale_name} was given, but must be None for a {} weight",
        weight.dtype
    );
    Ok(())
}

/// The experts one below the other, or side by side if each is transposed. Either way the usual
/// layouts are one matrix with one stride, which an NPU can read in place.
fn stacked_view(weight: &Tensor) -> View {
    if weight.strides_elems[1] != 1 || weight.strides_elems[2] == 1 {
        return View::new(weight, 2, None);
    }
    let mut turned = weight.clone();
    turned.shape.swap(1, 2);
    turned.strides_elems.swap(1, 2);
    View::new(&turned, 2, None).transposed()
}

/// The experts of a [`stacked_view`], each of which has `cols` columns.
fn stacked(all: Region, scales: Option<Region>, experts: usize, cols: usize) -> Stacked {
    let top = |all: Region| all.rows(Span::to(all.height() / experts));
    let (first, step) = match all.width() == cols {
        true => (top(all), [all.height() / experts, 0]),
        false => (all.cols(Span::to(cols)), [0, cols]),
    };
    Stacked { first, step, scales: scales.map(|all| GroupScales::new(top(all), first)) }
}

/// Phases enough to hide the link, but none that is all latency or rereads the weights.
fn layout(profile: &Profile, top_k: TopK, row_bytes: usize) -> Tables {
    let (least_bytes, repaying_rows, most) = match profile.shared_memory {
        _ if profile.ranks == 1 => return Tables::new(top_k, 1, false),
        true => (profile.least_message_bytes, CPU_REPAYING_ROWS, MAX_PHASES - 2),
        false => (profile.chunk_bytes, NPU_REPAYING_ROWS, NPU_PHASES),
    };
    let usual = top_k.usual_pair_slots();
    let has_rows = profile.shared_memory && usual / top_k.experts >= MEMORY_BOUND_ROWS;
    let mut repaid = top_k.experts.max(top_k.ranks * usual / repaying_rows);
    if has_rows {
        // The fullest pair sets the time, and its experts have that many more rows.
        repaid = repaid * top_k.pair_slots / usual;
    }
    let shares = (usual * row_bytes / least_bytes).min(repaid).clamp(1, most);
    Tables::new(top_k, shares, has_rows && shares >= LEAST_ENDED_SHARES)
}

/// Each phase multiplies by each expert.
fn quantised_weights(problem: &Problem, profile: &Profile) -> (QuantisedWeights, usize) {
    let (top_k, operands) = (problem.top_k.expect("the operator has one"), &problem.operands);
    let (x, inner, experts) = (operands[X], operands[HIDDEN].cols, top_k.experts);
    let weights = [
        Quantised::new(operands, [GATE_UP, GATE_UP_SCALE], experts, [x.cols, 2 * inner]),
        Quantised::new(operands, [DOWN, DOWN_SCALE], experts, [inner, x.cols]),
    ];
    (weights, experts * layout(profile, top_k, x.cols * x.elem.size_bytes()).phases)
}

/// Tokens travel in the order in which experts need them. A phase's experts start when its rows have
/// come, and its results leave while later phases run.
fn planner(plan: &mut Builder, problem: &Problem) {
    let top_k = problem.top_k.expect("the operator has one");
    let (x, out) = (plan.operand(X), plan.operand(OUT));
    let layout = layout(plan.profile, top_k, x.width() * x.elem.size_bytes());
    let phases = layout.phases;
    let sorted = Sorted::new(plan, layout, i32::MAX as usize);
    if x.width() == 0 || plan.operand(HIDDEN).width() == 0 {
        // Every expert gives zeros, as does a sum of no terms.
        let none = |region: Region| region.cols(Span::to(0));
        let (ids, weights) = (none(sorted.ids(plan.rank)), none(plan.operand(WEIGHTS)));
        return plan.weighted_sum(x, ids, weights, out);
    }
    let [rows, products, hidden] = [ROWS, PRODUCTS, HIDDEN].map(|own| plan.intermediate(own));
    let (experts, inner, len) = (top_k.experts, hidden.width(), layout.phase_rows());
    let of = |all: Region, phase| all.rows(Span { start: phase * len, len });
    let gates = stacked(plan.operand(GATE_UP), plan.optional(GATE_UP_SCALE), experts, 2 * inner)
        .cols(Span::to(inner));
    let down = stacked(plan.operand(DOWN), plan.optional(DOWN_SCALE), experts, x.width());
    let gate = problem.activation.map(|activation| (activation, inner));
    let usual_rows = (top_k.ranks * top_k.usual_pair_slots()).div_ceil(layout.shares()).max(1);
    let active = experts.div_ceil(layout.shares()).min(usual_rows);
    let usual = [active, usual_rows.div_ceil(active)];

    let messages = sorted.open_dispatch(plan, x, 2);
    // On an NPU the lanes that unpack results also apply the gates. Were all results planned last,
    // none would be unpacked before the last gate.
    let (returns, lag) =
        (sorted.open_return(plan), if plan.profile.cube_adds { phases } else { 1 });
    let give_back =
        |plan: &mut Builder, phase| sorted.give_back(plan, returns, phase, of(rows, phase));
    for phase in 0..phases {
        let [rows, products, hidden] = [rows, products, hidden].map(|all| of(all, phase));
        let groups = sorted.groups(phase);
        sorted.dispatch(plan, messages, phase, x, rows);
        if let Some(earlier) = phase.checked_sub(lag) {
            give_back(plan, earlier);
        }
        let first = GroupedMatmul { a: rows, b: gates, gate, groups, usual, dst: hidden };
        plan.grouped_matmul(first, products);
        let second = GroupedMatmul { a: hidden, b: down, gate: None, dst: rows, ..first };
        plan.grouped_matmul(second, products);
    }
    (phases - lag..phases).for_each(|phase| give_back(plan, phase));
    sorted.sum(plan, out);
}

/// The sample's K is the tokens' width H, and its N the experts' inner width I.
fn sample(sample: &Sample) -> Result<Arguments, Refusal> {
    let Sample { m, k, n, experts, ranks, .. } = *sample;
    Ok(top_k::sample(sample)?
        .with("weights", sample.tensor(&[m / ranks, top_k::sample_k(sample)]))
        .with("gate_up", sample.tensor(&[experts, k, n.saturating_mul(2)]))
        .with("down", sample.tensor(&[experts, n, k])))
}

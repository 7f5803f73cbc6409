//! Checks the arguments that the operators on top-k choices share, and sizes their tables.

use smallvec::smallvec;

use crate::call::checks::{self, require};
use crate::call::{Arguments, Call, Context, Refusal, Sample, Survey, Value};
use crate::ir::{Access, Elem, Operand, Tables, TopK};
use crate::tensor::{DType, Tensor, View};

pub const IDS: Operand = Operand::rows("expert_ids", Access::Read);
pub const WEIGHTS: Operand = Operand::rows("weights", Access::Read);
/// Every rank's ids.
pub const CHOICES: Operand = Operand::rows("choices", Access::Write);
pub const TABLES: Operand = Operand::rows("tables", Access::Partial);
/// Every rank's tokens, of which those that came here are filled.
pub const ARRIVALS: Operand = Operand::rows("arrivals", Access::Partial);
/// A result for each of this rank's slots.
pub const RETURNED: Operand = Operand::rows("returned", Access::Partial);

/// Keeps every index within int32, and the tables within memory.
const MAX_SLOTS: usize = 1 << 26;
const MAX_EXPERTS: usize = 1 << 20;

/// Without `max_tokens`, each rank tells how many tokens it has, and how many slots for each rank.
pub const SURVEY: Survey = Survey {
    tensor: "expert_ids",
    is_due: |arguments| arguments.int("max_tokens") == 0,
    sizes: |arguments, ids, ranks| {
        let experts = match arguments.optional_tensor("down") {
            Some(down) => down.shape.first().map_or(0, |&experts| experts as i64),
            None => arguments.int("num_experts") / ranks as i64,
        };
        let mut sizes = vec![0; 1 + ranks];
        sizes[0] = arguments.tensor("expert_ids").shape.first().map_or(0, |&len| len as i64);
        for id in ids.iter().filter(|&&id| id >= 0 && experts > 0) {
            sizes[1..].get_mut((id / experts) as usize).into_iter().for_each(|count| *count += 1);
        }
        sizes
    },
};

/// Checks `x`, `expert_ids` and `max_tokens`. Returns the bounds, and the most rows that come here.
pub fn check(context: &Context, experts: usize) -> Result<(TopK, usize), Refusal> {
    let (arguments, ranks) = (context.arguments, context.ranks);
    let (x, ids) = (arguments.tensor("x"), arguments.tensor("expert_ids"));
    require!(x.shape.len() == 2, "x has shape {:?}, but must be [tokens, H]", x.shape);
    require!(
        ids.shape.len() == 2 && ids.shape[0] == x.shape[0],
        "expert_ids has shape {:?}, but must be [{}, k], with a row for each token of x",
        ids.shape,
        x.shape[0]
    );
    require!(
        matches!(ids.dtype.elem, Elem::I32 | Elem::I64),
        "expert_ids has dtype {}, but must be int32 or int64",
        ids.dtype
    );
    checks::same_device("expert_ids", ids, "x", x)?;
    let (given, k) = (arguments.int("max_tokens"), ids.shape[1]);
    require!(given >= 0, "max_tokens is {given}, but must be 0 or more");
    require!(
        given == 0 || x.shape[0] <= given as usize,
        "x has {} tokens, but must have at most max_tokens, which is {given}",
        x.shape[0]
    );
    let by_rank = match arguments.get(Survey::ANSWERS) {
        Value::Ints(sizes) => sizes.chunks(1 + ranks),
        _ => [].chunks(1),
    };
    let most_tokens = by_rank.clone().map(|sizes| sizes[0]).fold(given, i64::max);
    let mut top_k = bounds(ranks, experts, most_tokens.max(1) as usize, k)?;
    if given > 0 {
        return Ok((top_k, ranks * top_k.pair_slots));
    }
    // Rounded up by at most an eighth, so that like routings share a plan.
    let most = by_rank.clone().flat_map(|sizes| &sizes[1..]).fold(0, |most, &own| own.max(most));
    let rounded =
        (most as usize).next_multiple_of(((most as usize).next_power_of_two() / 16).max(4));
    top_k.pair_slots = top_k.pair_slots.min(rounded);
    Ok((top_k, by_rank.map(|sizes| sizes[1 + context.rank] as usize).sum()))
}

/// The bounds that hold for any routing of that many tokens a rank.
pub fn bounds(ranks: usize, experts: usize, tokens: usize, k: usize) -> Result<TopK, Refusal> {
    require!(
        ranks.saturating_mul(experts) <= MAX_EXPERTS,
        "there are {experts} experts on each of {ranks} ranks, but must be at most {MAX_EXPERTS} in all"
    );
    require!(
        ranks.saturating_mul(tokens).saturating_mul(k.max(1)) <= MAX_SLOTS,
        "{ranks} ranks x {tokens} tokens x {k} choices are too many: the limit is {MAX_SLOTS}"
    );
    Ok(TopK { ranks, experts, tokens, k, pair_slots: tokens * k.min(experts) })
}

/// Checks all of `weights` but its shape, against the rows called `name`.
pub fn check_weights(weights: &Tensor, name: &str, rows: &Tensor) -> Result<(), Refusal> {
    checks::float(name, rows.dtype)?;
    require!(
        [DType::F32, rows.dtype].contains(&weights.dtype),
        "weights has dtype {}, but must be float32, or {} like {name}",
        weights.dtype,
        rows.dtype
    );
    checks::same_device("weights", weights, name, rows)
}

/// Makes a temporary matrix.
pub fn bind_new(
    context: &mut Context,
    call: &mut Call,
    operand: Operand,
    [rows, cols]: [usize; 2],
    dtype: DType,
) -> Result<(), Refusal> {
    call.bind(operand, View::new(&context.allocate_reused(smallvec![rows, cols], dtype)?, 1, None));
    Ok(())
}

/// Gives the call its bounds, and tables for up to that many phases.
pub fn bind_tables(
    context: &mut Context,
    call: &mut Call,
    top_k: TopK,
    phases: usize,
) -> Result<(), Refusal> {
    call.problem.top_k = Some(top_k);
    bind_new(context, call, CHOICES, [top_k.ranks, top_k.choice_words()], DType::I32)?;
    bind_new(context, call, TABLES, [1, Tables::most(top_k, phases, Tables::len_words)], DType::I32)
}

/// How many experts a made-up token chooses.
pub fn sample_k(sample: &Sample) -> usize {
    sample.ranks.saturating_mul(sample.experts).min(2)
}

/// `x`, `expert_ids` and `max_tokens`, for M tokens in all.
pub fn sample(sample: &Sample) -> Result<Arguments, Refusal> {
    let tokens = sample.share("m", sample.m)?;
    Ok(Arguments::default()
        .with("x", sample.tensor(&[tokens, sample.k]))
        .with("expert_ids", Tensor::meta(DType::I32, &[tokens, sample_k(sample)]))
        .with("max_tokens", tokens.max(1) as i64))
}

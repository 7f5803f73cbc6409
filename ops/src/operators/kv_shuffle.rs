//! `kv_shuffle`: moves blocks of a KV cache between pairs of ranks.

use super::shared::routed;
use crate::builder::Builder;
use crate::call::checks::{self, require};
use crate::call::{
    Arguments, Call, Context, Indices, Operator, PairCount, PairCounts, Problem, Refusal, Routing,
    Sample, checksum,
};
use crate::ir::{Access, Operand, Span};
use crate::tensor::{Tensor, View};

/// The caches, with one block in each row.
const CACHES: [Operand; 2] =
    [Operand::rows("k_cache", Access::Update), Operand::rows("v_cache", Access::Update)];

const IDLE: i64 = -1;
const SEND: i64 = 0;
const RECEIVE: i64 = 1;

/// With more runs than this, their steps would cost more than a table that names every block.
const MAX_RUNS: usize = 256;

/// A sample lists its blocks one by one, for each rank.
const MAX_SAMPLE_BLOCKS: usize = 1 << 16;

/// Its definition.
pub static OPERATOR: Operator = Operator {
    name: "kv_shuffle",
    schema: "(Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor shuffle_table, Tensor src_blocks, \
             Tensor dst_blocks, str group=\"\") -> ()",
    index_arguments: &["shuffle_table", "src_blocks", "dst_blocks"],
    prepare,
    planner,
    sample,
    ..Operator::USUAL
};

fn prepare(context: &mut Context) -> Result<Call, Refusal> {
    let [k_cache, v_cache] = CACHES.map(|cache| context.arguments.tensor(cache.name));
    let [shuffle_table, src_blocks, dst_blocks] =
        ["shuffle_table", "src_blocks", "dst_blocks"].map(|name| context.arguments.indices(name));
    check_cache("k_cache", k_cache)?;
    check_cache("v_cache", v_cache)?;
    checks::same_device("v_cache", v_cache, "k_cache", k_cache)?;
    let blocks = k_cache.shape[0];
    require!(
        v_cache.shape[0] == blocks,
        "v_cache has {} blocks, but must have {blocks} like k_cache",
        v_cache.shape[0]
    );
    let table = check_table(shuffle_table, context.ranks)?;
    require!(
        src_blocks.shape.len() == 1 && dst_blocks.shape == src_blocks.shape,
        "src_blocks and dst_blocks have shapes {:?} and {:?}, but must be lists of one length",
        src_blocks.shape,
        dst_blocks.shape
    );

    let nothing = vec![Vec::new(); context.ranks];
    let mut routing = Routing { sends: nothing.clone(), receives: nothing, experts: Vec::new() };
    let mut by_peer = vec![[PairCount::default(); 2]; context.ranks];
    let ([partner, role], mut row_list) = (table[context.rank], None);
    if let Ok(partner) = usize::try_from(partner) {
        // Both partners take the blocks in the order in which they land, so that neighbours merge.
        let count = dst_blocks.values.len();
        let mut order = collect(count, 0..count as u32)?;
        order.sort_unstable_by_key(|&index| dst_blocks.values[index as usize]);
        let (name, list, spans) = match role {
            SEND => ("src_blocks", src_blocks, &mut routing.sends[partner]),
            _ => ("dst_blocks", dst_blocks, &mut routing.receives[partner]),
        };
        check_range(name, list, blocks)?;
        if role == RECEIVE {
            check_distinct(dst_blocks, &order)?;
        }
        let block = |&index: &u32| list.values[index as usize] as usize;
        let runs = order.chunk_by(|index, next| block(index) + 1 == block(next));
        let run_count = runs.clone().count();
        if run_count > MAX_RUNS && i32::try_from(blocks).is_ok() {
            let words = [count].into_iter().chain(order.iter().map(block));
            row_list = Some(collect(1 + count, words.map(|word| word as i32))?);
            *spans = vec![Span::to(count)];
        } else {
            let span = |run: &[u32]| Span { start: block(&run[0]), len: run.len() };
            *spans = collect(run_count, runs.map(span))?;
        }
        by_peer[partner][role as usize] =
            PairCount::new(count, [&src_blocks.values, &dst_blocks.values]);
    }

    // Ranks may have different numbers of blocks. A large table would not fit in a call's header.
    let block = |cache: &Tensor| format!("{}{:?}", cache.dtype, &cache.shape[1..]);
    let table = match table.len() {
        ..=16 => format!("{table:?}"),
        _ => format!("<checksum {:x}>", checksum(table)),
    };
    let (keys, values) = (block(k_cache), block(v_cache));
    let terms =
        format_args!("k_cache of {keys} blocks, v_cache of {values} blocks, shuffle_table={table}");
    let mut call = Call::new(&OPERATOR, k_cache.device, terms);
    call.bind(CACHES[0], View::new(k_cache, 1, None));
    call.bind(CACHES[1], View::new(v_cache, 1, None));
    if let Some(words) = row_list {
        call.bind_host_table(routed::ROW_LIST, words);
    }
    call.problem.routing = Some(routing);
    let arguments = ["src_blocks and dst_blocks"; 2];
    call.pair_counts = Some(PairCounts { unit: "blocks", arguments, by_peer });
    Ok(call)
}

fn planner(plan: &mut Builder, problem: &Problem) {
    for (done, cache) in CACHES.map(|cache| plan.operand(cache)).into_iter().enumerate() {
        routed::exchange(plan, problem, cache, cache, CACHES.len() - done);
    }
}

/// Each even rank sends all its blocks to the next.
fn sample(sample: &Sample) -> Result<Arguments, Refusal> {
    let Sample { m, k, ranks, .. } = *sample;
    require!(m <= MAX_SAMPLE_BLOCKS, "--m is {m}, but must be at most {MAX_SAMPLE_BLOCKS} blocks");
    let entry = |rank: i64| [if rank ^ 1 < ranks as i64 { rank ^ 1 } else { IDLE }, rank % 2];
    let table = (0..ranks as i64).flat_map(entry).collect();
    let blocks = Indices::new(&[m], (0..m as i64).collect());
    Ok(Arguments::default()
        .with("k_cache", sample.tensor(&[m, k]))
        .with("v_cache", sample.tensor(&[m, k]))
        .with("shuffle_table", Indices::new(&[ranks, 2], table))
        .with("src_blocks", blocks.clone())
        .with("dst_blocks", blocks))
}

fn check_cache(name: &str, cache: &Tensor) -> Result<(), Refusal> {
    require!(!cache.shape.is_empty(), "{name} is a scalar, but must be [blocks, ...]");
    checks::writable(name, cache)
}

/// Each rank's partner and role.
fn check_table(table: &Indices, ranks: usize) -> Result<&[[i64; 2]], Refusal> {
    require!(
        table.shape[..] == [ranks, 2],
        "shuffle_table has shape {:?}, but must be [{ranks}, 2]: a partner and a role for each rank",
        table.shape
    );
    let rows = table.values.as_chunks().0;
    for (rank, &[partner, role]) in rows.iter().enumerate().filter(|(_, row)| row[0] != IDLE) {
        require!(
            (0..ranks as i64).contains(&partner) && partner != rank as i64,
            "shuffle_table[{rank}] has partner {partner}, but must have another of the {ranks} \
             ranks, or -1 for none"
        );
        require!(
            matches!(role, SEND | RECEIVE),
            "shuffle_table[{rank}] has role {role}, but must have 0 to send or 1 to receive"
        );
        let (given, answer) = (rows[partner as usize], [rank as i64, SEND + RECEIVE - role]);
        require!(
            given == answer,
            "shuffle_table[{partner}] is {given:?}, but must be {answer:?} to match \
             shuffle_table[{rank}]"
        );
    }
    Ok(rows)
}

fn check_range(name: &str, list: &Indices, blocks: usize) -> Result<(), Refusal> {
    list.values.iter().enumerate().try_for_each(|(index, block)| {
        require!(
            (0..blocks as i64).contains(block),
            "{name}[{index}] is {block}, but must be one of this rank's {blocks} blocks"
        );
        Ok(())
    })
}

/// `order` sorts the list.
fn check_distinct(list: &Indices, order: &[u32]) -> Result<(), Refusal> {
    order.windows(2).try_for_each(|pair| {
        let [block, next] = [pair[0], pair[1]].map(|index| list.values[index as usize]);
        require!(block != next, "dst_blocks has block {block} twice, but must name each once");
        Ok(())
    })
}

/// An expanded view costs its caller nothing, so a list may be too long for the memory.
fn collect<T>(count: usize, items: impl Iterator<Item = T>) -> Result<Vec<T>, Refusal> {
    let mut all = Vec::new();
    require!(
        all.try_reserve_exact(count).is_ok(),
        "there is not enough memory to sort src_blocks and dst_blocks: split the call"
    );
    all.extend(items);
    Ok(all)
}

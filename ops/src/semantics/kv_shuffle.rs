//! Moving blocks of a KV cache between pairs of ranks.

use std::collections::HashSet;

use super::checks::{self, require};
use super::{Call, Context, Refusal, Shuffle};
use crate::semantics::pair_counts::{PairCount, PairCounts, checksum};
use crate::tensor::view::View;
use crate::tensor::{Device, Dims, Tensor};
use crate::{Operand, Pattern, Routing, Span};

const IDLE: i64 = -1;
const SEND: i64 = 0;
const RECEIVE: i64 = 1;

/// Far beyond any cache, and little enough to copy.
const MAX_INDICES: usize = 1 << 26;

/// A copy of a tensor of integers that say what moves where.
#[derive(Clone, Debug)]
pub struct Indices {
    shape: Dims,
    values: Vec<i64>,
}

impl Indices {
    /// Row-major `values` of that shape.
    ///
    /// # Panics
    /// If there are too many or too few.
    pub fn new(shape: &[usize], values: Vec<i64>) -> Self {
        assert_eq!(shape.iter().product::<usize>(), values.len());
        Self { shape: shape.into(), values }
    }

    /// Copies the argument called `name`.
    ///
    /// # Safety
    /// The tensor must be alive and as described.
    pub unsafe fn read(name: &str, tensor: &Tensor) -> Result<Self, Refusal> {
        let Tensor { dtype, device, .. } = *tensor;
        require!(
            matches!(dtype.name, "int64" | "int32"),
            "{name} has dtype {dtype}, but must be int64 or int32"
        );
        require!(device == Device::CPU, "{name} is on device {device}, but must be on cpu");
        let axis = View::new(tensor, 0, None).cols;
        require!(
            axis.count() <= MAX_INDICES,
            "{name} is {tensor}, but must have at most {MAX_INDICES} entries"
        );
        // SAFETY: the offset is that of an element, of the type that is read.
        let read = |offset_elems| unsafe {
            match dtype.name {
                "int64" => tensor.data.cast::<i64>().add(offset_elems).read_unaligned(),
                _ => tensor.data.cast::<i32>().add(offset_elems).read_unaligned().into(),
            }
        };
        let values = (0..axis.count()).map(|index| read(axis.offset_elems(index))).collect();
        Ok(Self { shape: tensor.shape.clone(), values })
    }
}

pub fn kv_shuffle(context: &Context, shuffle: &Shuffle) -> Result<Call, Refusal> {
    let Shuffle { k_cache, v_cache, shuffle_table, src_blocks, dst_blocks } = shuffle;
    check_cache("k_cache", k_cache)?;
    check_cache("v_cache", v_cache)?;
    checks::beside("v_cache", v_cache, "k_cache", k_cache)?;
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
    let [partner, role] = table[context.rank];
    if let Ok(partner) = usize::try_from(partner) {
        // Both partners take the blocks in the order in which they land, so that neighbours merge.
        let mut order: Vec<_> = (0..dst_blocks.values.len()).collect();
        order.sort_by_key(|&index| dst_blocks.values[index]);
        if role == SEND {
            routing.sends[partner] = runs("src_blocks", src_blocks, &order, blocks)?;
        } else {
            routing.receives[partner] = runs("dst_blocks", dst_blocks, &order, blocks)?;
            check_distinct(dst_blocks)?;
        }
        by_peer[partner][role as usize] =
            PairCount::new(src_blocks.values.len(), [&src_blocks.values, &dst_blocks.values]);
    }

    // Ranks may have different numbers of blocks. A large table would not fit in a greeting.
    let block = |cache: &Tensor| format!("{}{:?}", cache.dtype, &cache.shape[1..]);
    let table = match table.len() {
        ..=16 => format!("{table:?}"),
        _ => format!("<checksum {:x}>", checksum(table)),
    };
    let (keys, values, kind) = (block(k_cache), block(v_cache), k_cache.device.kind);
    let fingerprint = format_args!(
        "kv_shuffle(k_cache of {keys} blocks, v_cache of {values} blocks, shuffle_table={table}) on {kind}"
    );
    let mut call = Call::new(Pattern::Shuffle, k_cache.device, fingerprint);
    call.bind(Operand::Keys, View::new(k_cache, 1, None));
    call.bind(Operand::Values, View::new(v_cache, 1, None));
    call.routing = Some(routing);
    let arguments = ["src_blocks and dst_blocks"; 2];
    call.pair_counts = Some(PairCounts { unit: "blocks", arguments, by_peer });
    Ok(call)
}

fn check_cache(name: &str, cache: &Tensor) -> Result<(), Refusal> {
    require!(!cache.shape.is_empty(), "{name} is a scalar, but must be [blocks, ...]");
    let levels = cache.strides_elems.iter().zip(&cache.shape).filter(|level| *level.1 > 1);
    let mut levels: Vec<_> = levels.collect();
    levels.sort();
    // Each dimension must step over all that the finer ones reach.
    let reach_elems = levels.into_iter().try_fold(0_usize, |reach_elems, (&stride_elems, len)| {
        (stride_elems > reach_elems).then(|| reach_elems + (len - 1) * stride_elems)
    });
    require!(
        cache.shape.contains(&0) || reach_elems.is_some(),
        "{name} has strides {:?}, but its elements must not share memory, as it may be written",
        cache.strides_elems
    );
    checks::addressable(&cache.shape, cache.dtype)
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

/// The runs of adjacent blocks that `list` names, when it is read in `order`.
fn runs(name: &str, list: &Indices, order: &[usize], blocks: usize) -> Result<Vec<Span>, Refusal> {
    let mut runs = Vec::<Span>::new();
    for &index in order {
        let block = list.values[index];
        require!(
            (0..blocks as i64).contains(&block),
            "{name}[{index}] is {block}, but must be one of this rank's {blocks} blocks"
        );
        match runs.last_mut() {
            Some(run) if run.end() == block as usize => run.len += 1,
            _ => runs.push(Span { start: block as usize, len: 1 }),
        }
    }
    Ok(runs)
}

fn check_distinct(list: &Indices) -> Result<(), Refusal> {
    let mut seen = HashSet::new();
    list.values.iter().try_for_each(|&block| {
        require!(seen.insert(block), "dst_blocks has block {block} twice, but must name each once");
        Ok(())
    })
}

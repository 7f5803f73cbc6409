//! Writes a plan in the kernel's layout.

use shmem_ascend::{Image, sys};

use crate::ir::{
    Buffer, Elem, Epilogue, Event, Flag, Plan, Profile, Reduction, Region, Step, UnpackRing,
};

const _: () = assert!(shmem_symm::SIGNALS_PER_PEER <= sys::ASCEND_SIGNALS_PER_PEER as usize);

/// The highest count is the kernel's own.
const COUNT_LIMIT: usize = (1 << sys::ASCEND_COUNT_BITS) - 1;
/// Leaves the kernel room to round sizes up in 32 bits.
const SIZE_LIMIT: usize = 1 << 31;
/// The most that one RoCE transfer takes.
const TRANSFER_LIMIT_BYTES: usize = 1 << 30;

/// The image of a plan that does nothing but exchange call headers.
pub fn empty(profile: &Profile) -> Image {
    let blocks = profile.cube_lanes;
    // The lanes that relay for the cube cores have the least to do, so they share out the peers.
    let owner_lanes = (0..profile.ranks).map(|peer| (2 * blocks + peer % blocks) as u32).collect();
    Image { lane_starts: vec![0; 3 * blocks + 1], owner_lanes, ..Image::default() }
}

pub fn of(plan: &Plan, profile: &Profile, rank: usize) -> Result<Image, String> {
    let is_distant = |peer| !profile.hosts.together(rank, peer);
    let (mut image, mut senders) = (empty(profile), vec![None; profile.ranks]);
    for (index, lane) in plan.lanes.iter().enumerate() {
        for step in &lane.steps {
            if let Some(peer) = step.recipient().filter(|&peer| is_distant(peer)) {
                assert_eq!(
                    *senders[peer].get_or_insert(index),
                    index,
                    "two lanes share a queue pair"
                );
                image.owner_lanes[peer] = index as u32;
            }
            let lowered = lower(step, plan, rank, is_distant, &mut image.regions)?;
            image.steps.push(lowered);
        }
        image.lane_starts[index + 1] = below(SIZE_LIMIT, image.steps.len())?;
    }
    Ok(image)
}

/// Whether every product's right factor starts at a whole 32-byte block: down its rows, and across.
pub fn aligns_weight(image: &Image) -> [bool; 2] {
    let products = image.steps.iter().filter(|step| step.kind == sys::ASCEND_STEP_MATMUL);
    let factors = products.map(|step| image.regions[step.dst as usize + 2]);
    // These find each expert, or each line, by a stride, which a fractal layout does not have.
    let strided = [sys::ASCEND_STEP_GROUPED_MATMUL, sys::ASCEND_STEP_UNPACK];
    let needs_strides = image.steps.iter().any(|step| strided.contains(&step.kind));
    [0, 1].map(|axis| {
        !needs_strides
            && factors
                .clone()
                .all(|b| ([b.row, b.col][axis] * u64::from(b.elem_bytes)).is_multiple_of(32))
    })
}

fn lower(
    step: &Step,
    plan: &Plan,
    rank: usize,
    is_distant: impl Fn(usize) -> bool,
    regions: &mut Vec<sys::AscendRegion>,
) -> Result<sys::AscendStep, String> {
    use sys::*;
    let uses_roce = step.recipient().is_some_and(&is_distant);
    let size = |value| below(SIZE_LIMIT, value);
    let is_tile = |dst: Region| {
        dst.height() <= ASCEND_TILE_ROWS as usize && dst.width() <= ASCEND_TILE_COLS as usize
    };
    let work = match *step {
        Step::Wait(event) => {
            let peer = if uses_roce { ASCEND_STEP_FETCH_SIGNAL } else { ASCEND_STEP_WAIT_PEER };
            return synchronise(event, [peer, ASCEND_STEP_WAIT_LANE, ASCEND_STEP_WAIT_PARTNERS]);
        }
        Step::Signal(event) => {
            let peer = match event.flag {
                Flag::Peer { rank, .. } if is_distant(rank) && !uses_roce => {
                    ASCEND_STEP_LEAVE_SIGNAL
                }
                _ => ASCEND_STEP_SIGNAL_PEER,
            };
            return synchronise(
                event,
                [peer, ASCEND_STEP_SIGNAL_LANE, ASCEND_STEP_SIGNAL_PARTNERS],
            );
        }
        Step::Matmul { a, epilogue, dst, .. } => {
            assert!(is_tile(dst) && epilogue.is_empty(), "the profile is not an NPU's");
            AscendStep { kind: ASCEND_STEP_MATMUL, depth: size(a.width())?, ..Default::default() }
        }
        Step::Table(table_step) => {
            for region in step.reads(&[]).chain(step.writes()) {
                size(region.height().max(region.width()))?;
                below(TRANSFER_LIMIT_BYTES, region.in_heap().map_or(0, |(_, bytes)| bytes.len))?;
            }
            let (work, own, sizes) = super::table_steps::lower(&table_step);
            let dst = size(regions.len())?;
            regions.extend(
                own.into_iter().map(|at| corner(at, rank, plan.unpack_ring)).chain([sizes]),
            );
            return Ok(AscendStep { dst, ..work });
        }
        Step::Copy { dst, .. } if uses_roce => {
            below(TRANSFER_LIMIT_BYTES, dst.in_heap().map_or(0, |(_, bytes)| bytes.len))?;
            AscendStep { kind: ASCEND_STEP_ROCE_PUT, ..Default::default() }
        }
        Step::Copy { .. } => AscendStep { kind: ASCEND_STEP_COPY, ..Default::default() },
        Step::Unpack { src, scales, dst, .. } => {
            assert!(
                dst.width() <= ASCEND_TILE_COLS as usize
                    && scales.splits_no_byte(dst.height(), src.elem.weight_rows()),
                "the kernel cannot unpack that block"
            );
            AscendStep {
                kind: ASCEND_STEP_UNPACK,
                depth: size(scales.group_rows)?,
                index: size(scales.first_row % scales.group_rows)?,
                scales_cols: scales.values_per_col() as u32,
                ..Default::default()
            }
        }
        Step::Norm { eps, .. } => AscendStep { kind: ASCEND_STEP_NORM, eps, ..Default::default() },
        Step::Reduce {
            parts,
            reduction,
            epilogue: Epilogue { row_scales, col_scales, .. },
            dst,
        } => {
            assert!(
                is_tile(dst) || row_scales.or(col_scales).is_none(),
                "only a tile can be scaled"
            );
            AscendStep {
                kind: ASCEND_STEP_REDUCE,
                parts: size(parts.len)?,
                reduction: match reduction {
                    Reduction::Sum | Reduction::Avg => ASCEND_REDUCTION_SUM,
                    Reduction::Max => ASCEND_REDUCTION_MAX,
                    Reduction::Min => ASCEND_REDUCTION_MIN,
                    _ => return Err(format!("the kernel has no reduction {reduction:?}")),
                },
                scales_rows: row_scales.is_some().into(),
                scales_cols: col_scales.is_some().into(),
                divisor: size(if reduction == Reduction::Avg { parts.len } else { 1 })?,
                ..Default::default()
            }
        }
    };
    let (first, dst) = (regions.len(), step.writes().expect("the step does work"));
    regions.extend(
        [dst]
            .into_iter()
            .chain(step.reads(&plan.parts))
            .map(|at| corner(at, rank, plan.unpack_ring)),
    );
    Ok(AscendStep {
        rows: size(dst.height())?,
        cols: size(dst.width())?,
        dst: size(first)?,
        sources: below(ASCEND_MAX_SOURCES as usize + 1, regions.len() - first - 1)?,
        ..work
    })
}

fn synchronise(event: Event, [peer, lane, partners]: [u32; 3]) -> Result<sys::AscendStep, String> {
    let (kind, rank, index) = match event.flag {
        Flag::Peer { rank, signal } => (peer, rank as u32, signal as u32),
        Flag::Lane(index) => (lane, 0, index as u32),
        Flag::Partners => (partners, 0, 0),
    };
    let count = below(COUNT_LIMIT, event.count as usize)?;
    Ok(sys::AscendStep { kind, rank, index, count, ..Default::default() })
}

fn corner(region: Region, own_rank: usize, ring: Option<UnpackRing>) -> sys::AscendRegion {
    // A stage of the ring is laid out like its weight.
    let owner = ring.zip(region.in_heap()).and_then(|(ring, (stage, _))| ring.owner(stage));
    let (operand, rank, offset_bytes, stride_elems) = match region.buffer {
        Buffer::Operand(index) => (index as u32, own_rank, 0, 0),
        Buffer::Heap(at) => (sys::ASCEND_IN_HEAP, at.rank, at.offset_bytes, at.stride_elems),
        Buffer::Loan { .. } => unreachable!("only CPUs make loans"),
    };
    sys::AscendRegion {
        row: region.block.rows.start as u64,
        col: region.block.cols.start as u64,
        offset_bytes: offset_bytes as u64,
        stride_elems: stride_elems as u64,
        operand: owner.map_or(operand, |(weight, _)| weight as u32),
        rank: rank as u32,
        elem: match region.elem {
            Elem::F16 => sys::ASCEND_ELEM_F16,
            Elem::BF16 => sys::ASCEND_ELEM_BF16,
            Elem::F32 => sys::ASCEND_ELEM_F32,
            Elem::I8 => sys::ASCEND_ELEM_I8,
            Elem::I32 => sys::ASCEND_ELEM_I32,
            _ => sys::ASCEND_ELEM_OPAQUE,
        } as u16,
        elem_bytes: region.elem.size_bytes() as u16,
        unpacked_rows: owner.map_or(0, |(_, rows)| rows.try_into().expect("it fits a bank")),
    }
}

fn below(limit: usize, value: usize) -> Result<u32, String> {
    match value < limit {
        true => Ok(value as u32),
        false => Err(format!("it is too large for the NPU kernel: {value} is not below {limit}")),
    }
}

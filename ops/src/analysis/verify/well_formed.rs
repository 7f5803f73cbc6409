//! What can be checked of a step without running it: its lane, its shapes and its bounds.

use shmem_symm::SIGNALS_PER_PEER;

use super::StepId;
use crate::ir::{
    Access, Buffer, Core, Epilogue, Event, Flag, Plan, Profile, Region, Step, TableStep,
};

type Verdict = Result<(), &'static str>;

fn require(condition: bool, complaint: &'static str) -> Verdict {
    if condition { Ok(()) } else { Err(complaint) }
}

pub fn check(step: &Step, plan: &Plan, place: StepId, profile: &Profile) -> Verdict {
    let on_cube = plan.lanes[place.lane].core == Core::Cube;
    if profile.flag_limit.is_some() {
        let blocks = profile.cube_lanes;
        let is_core = plan.lanes.len() == 3 * blocks && on_cube == (place.lane < blocks);
        require(is_core, "the lanes are not the device's cores")?;
        if let Step::Wait(event) | Step::Signal(event) = step {
            let in_block = event.flag == Flag::Partners;
            require(in_block || !on_cube, "a cube core reaches only its own block")?;
        }
    }
    if let Step::Matmul { a, scales, epilogue, dst, .. } = *step {
        let [tallest, widest] = profile.max_tile;
        require(dst.height() <= tallest && dst.width() <= widest, "the tile is too large")?;
        let only_multiplies = epilogue.is_empty() && scales.is_none() && a.width() > 0;
        require(profile.cube_adds || only_multiplies, "a cube core can only multiply")?;
    }
    if let Step::Table(TableStep::Matmul(product)) = *step {
        require(product.dst.width() <= profile.max_tile[1], "the tile is too large")?;
        let only_multiplies = product.gate.is_none() && product.b.scales.is_none();
        require(profile.cube_adds || only_multiplies, "a cube core can only multiply")?;
    }
    let dst = match *step {
        Step::Signal(Event { flag: Flag::Lane(lane), .. }) => {
            return require(lane == place.lane, "it sets another lane's flag");
        }
        Step::Wait(Event { flag, .. }) | Step::Signal(Event { flag, .. }) => {
            let exists = match flag {
                Flag::Lane(lane) => lane < plan.lanes.len(),
                Flag::Partners => profile.flag_limit.is_some(),
                Flag::Peer { rank, signal } => {
                    rank < profile.ranks && rank != place.rank && signal < SIGNALS_PER_PEER
                }
            };
            return require(exists, "there is no such flag");
        }
        _ => step.writes().expect("the step does work"),
    };
    require(on_cube == step.multiplies(), "it is on the wrong kind of core")?;
    require(shapes_fit(step, plan, dst), "its regions do not fit together")?;

    let accesses = step.reads(&plan.parts).map(|src| (src, false)).chain([(dst, true)]);
    for (region, writes) in accesses {
        require(is_in_bounds(region, plan, profile), "a region is out of bounds")?;
        match region.buffer {
            Buffer::Operand(index) => {
                require(
                    plan.operands.0[index].0.access != Access::Read || !writes,
                    "it writes an input",
                )?;
            }
            Buffer::Loan { lender, reader } => require(
                matches!(step, Step::Copy { .. })
                    && place.rank == if writes { lender } else { reader }
                    && profile.hosts.together(lender, reader),
                "a loan is one copy by its lender and others by its reader, within a host",
            )?,
            Buffer::Heap(stage) if !profile.hosts.together(stage.rank, place.rank) => require(
                writes && is_heap_to_heap(step, place.rank),
                "only a put from a like stage of this rank's can reach another host",
            )?,
            Buffer::Heap(stage) => require(
                stage.rank == place.rank
                    || profile.shared_memory
                    || matches!(step, Step::Copy { .. } | Step::Table(TableStep::Move(_))),
                "only a put or a get can reach another rank",
            )?,
        }
    }
    Ok(())
}

/// Whether it is a put that can travel as one run of bytes, gaps between rows included.
fn is_heap_to_heap(step: &Step, rank: usize) -> bool {
    let Some((src, dst)) = step.plain_copy() else { return false };
    let (Buffer::Heap(from), Buffer::Heap(to)) = (src.buffer, dst.buffer) else { return false };
    from.rank == rank && from.stride_elems == to.stride_elems
}

fn shapes_fit(step: &Step, plan: &Plan, dst: Region) -> bool {
    let like_dst = |region: Region| region.block.at_origin() == dst.block.at_origin();
    let fits = |Epilogue { row_scales, col_scales, addend }| {
        row_scales.is_none_or(|rows| (rows.height(), rows.width()) == (dst.height(), 1))
            && col_scales.is_none_or(|cols| (cols.height(), cols.width()) == (1, dst.width()))
            && addend.is_none_or(like_dst)
    };
    match *step {
        Step::Matmul { a, b, scales, epilogue, .. } => {
            let is_plain = a.width() == b.height() && a.elem == b.elem;
            (a.height(), b.width()) == (dst.height(), dst.width())
                && scales.map_or(is_plain, |scales| scales.fit(b, a.width(), a.elem))
                && fits(epilogue)
        }
        Step::Reduce { parts, epilogue, .. } => {
            plan.parts[parts.iter()].iter().copied().all(like_dst) && fits(epilogue)
        }
        Step::Norm { src, gamma, .. } => {
            like_dst(src) && fits(Epilogue { col_scales: Some(gamma), ..Epilogue::default() })
        }
        Step::Unpack { src, scales, group, .. } => {
            src.width() == dst.width()
                && group.is_none_or(|edges| super::table_steps::is_table(edges, 2))
                && scales.fit(src, dst.height(), dst.elem)
                && scales.splits_no_byte(dst.height(), src.elem.weight_rows())
        }
        Step::Copy { src, .. } => like_dst(src) && src.elem == dst.elem,
        Step::Table(step) => super::table_steps::shapes_fit(&step),
        Step::Wait(_) | Step::Signal(_) => true,
    }
}

fn is_in_bounds(region: Region, plan: &Plan, profile: &Profile) -> bool {
    let (rows, cols) = (region.block.rows.end(), region.block.cols.end());
    match region.buffer {
        Buffer::Operand(index) => plan.operands.0.get(index).is_some_and(|(_, matrix)| {
            rows <= matrix.rows && cols <= matrix.cols && region.elem == matrix.elem
        }),
        Buffer::Loan { .. } => rows == 1,
        Buffer::Heap(_) => region.in_heap().is_some_and(|(stage, bytes)| {
            stage.rank < profile.ranks
                && cols <= stage.stride_elems
                && bytes.start.is_multiple_of(region.elem.size_bytes())
                && bytes.end() <= profile.bank_bytes + profile.scratch_bytes()
        }),
    }
}

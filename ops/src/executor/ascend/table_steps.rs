//! Writes the steps that involve tables in the kernel's layout.

use shmem_ascend::sys::*;

use crate::ir::{Activation, MAX_PHASES, Region, Table, TableStep};

const _: () = assert!(MAX_PHASES <= ASCEND_MAX_PHASES as usize);

/// The step but for its place among the regions, those regions, and the entry that follows them.
/// Its operator has kept every count within 32 bits.
pub fn lower(step: &TableStep) -> (AscendStep, Vec<Region>, AscendRegion) {
    let dst = step.dst();
    let mut regions: Vec<_> = [dst].into_iter().chain(step.reads().into_iter().flatten()).collect();
    let (mut rows, mut depth, mut sizes) = (dst.height(), 0, AscendTableSizes::default());
    let kind = match *step {
        TableStep::Load { ids, room_rows, .. } => {
            [sizes.dst_rows, sizes.tokens, sizes.k] =
                [room_rows, ids.height(), ids.width()].map(word);
            ASCEND_STEP_LOAD_IDS
        }
        TableStep::Sort { tables, .. } => {
            assert!(!tables.has_own_ends, "the kernel's sort makes a phase of each share");
            let own = tables.top_k;
            [sizes.experts, sizes.tokens, sizes.k, sizes.pair_slots] =
                [own.experts, own.tokens, own.k, own.pair_slots].map(word);
            [sizes.phases, sizes.list_slots, sizes.least_share] =
                [tables.phases, tables.list_slots(), tables.least_share()].map(word);
            regions.extend(Table::ALL.map(|table| dst.cols(tables.span(table))));
            ASCEND_STEP_SORT
        }
        TableStep::Move(own) => {
            [sizes.src_rows, sizes.dst_rows, sizes.skipped] =
                [own.src.height(), dst.height(), own.skipped].map(word);
            sizes.options =
                own.from.map_or(0, |_| ASCEND_HAS_FROM) | own.to.map_or(0, |_| ASCEND_HAS_TO);
            rows = own.most_rows;
            ASCEND_STEP_MOVE_ROWS
        }
        TableStep::Matmul(product) => {
            assert!(product.gate.is_none(), "the profile is not an NPU's");
            (sizes.experts, depth) = (word(product.groups.width() - 1), product.a.width());
            ASCEND_STEP_GROUPED_MATMUL
        }
        TableStep::Gate { activation, .. } => {
            sizes.options = match activation {
                Activation::Silu => ASCEND_ACTIVATION_SILU,
                Activation::Gelu => ASCEND_ACTIVATION_GELU,
                Activation::Relu => ASCEND_ACTIVATION_RELU,
            };
            ASCEND_STEP_GATE
        }
        TableStep::Sum { weights, .. } => {
            sizes.k = word(weights.width());
            ASCEND_STEP_WEIGHTED_SUM
        }
    };
    let [rows, cols, depth, sources] = [rows, dst.width(), depth, regions.len() - 1].map(word);
    // SAFETY: both are integers alone, without padding.
    let entry = unsafe { std::mem::transmute::<AscendTableSizes, AscendRegion>(sizes) };
    (AscendStep { kind, rows, cols, depth, sources, ..Default::default() }, regions, entry)
}

fn word(value: usize) -> u32 {
    value.try_into().expect("the caller has checked the step's sizes")
}

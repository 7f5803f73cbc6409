//! Runs the steps that fill tables or take their rows from them. An index outside its region panics.

use std::ops::Range;

use shmem_cpu::{Axis, Engine, Mat, MatMut, Tile};
use shmem_symm::Error;

use super::compute::kernel_scales;
use super::memory::Memory;
use super::sort::sort;
use crate::ir::{Activation, Buffer, Elem, GroupedMatmul, Region, RowMove, Span, TableStep};

/// A group is multiplied this many rows at a time, because failures are noticed between tiles.
const TILE_ROWS: usize = 1024;

/// Fails if the step sorts choices that are not valid. `has_failed` is polled between tiles.
///
/// # Safety
/// The step's buffers must be alive. Meanwhile nobody may write what it may read, or touch what it
/// may write.
pub unsafe fn compute(
    step: &TableStep,
    memory: &Memory<'_>,
    engine: &dyn Engine,
    has_failed: &dyn Fn() -> bool,
) -> Result<(), Error> {
    // SAFETY: all that is touched here is in the step's regions, for which the caller vouches.
    unsafe {
        match *step {
            TableStep::Load { ids, room_rows, dst } => {
                load(memory.locate(ids).read(), room_rows, &mut *table(memory, dst));
            }
            TableStep::Sort { choices, tables, dst } => {
                let rank = memory.heaps.map_or(0, |call| call.rank());
                return sort(&*table(memory, choices), tables, rank, &mut *table(memory, dst));
            }
            TableStep::Move(rows) => move_rows(rows, memory),
            TableStep::Matmul(product) => multiply(product, memory, engine, has_failed),
            TableStep::Gate { .. } => panic!("a CPU applies the gate in its matmul steps"),
            TableStep::Sum { src, ids, weights, dst } => {
                let [src, weights, dst] = [src, weights, dst].map(|region| memory.locate(region));
                shmem_cpu::weighted_sum(
                    src.read(),
                    &*table(memory, ids),
                    weights.read(),
                    dst.write(),
                );
            }
        }
    }
    Ok(())
}

/// How many rows a move takes.
///
/// # Safety
/// As for [`compute`].
pub unsafe fn moved_rows(rows: RowMove, memory: &Memory<'_>) -> usize {
    // SAFETY: the caller vouches for the step's regions.
    let count = unsafe { &*table(memory, rows.count) }[0];
    (count.max(0) as usize).saturating_sub(rows.skipped).min(rows.most_rows)
}

/// The words of a region, which must be one aligned run of an operand's.
fn table(memory: &Memory<'_>, region: Region) -> *mut [i32] {
    let Buffer::Operand(index) = region.buffer else { panic!("a peer may write to a stage") };
    let (view, block) = (&memory.views[index], region.block);
    let cols = view.cols.count();
    let offset = |row, col| view.rows.offset_elems(row) + view.cols.offset_elems(col);
    assert!(
        view.elem == Elem::I32 && block.rows.end() <= view.rows.count() && block.cols.end() <= cols
    );
    let start = view.data.cast::<i32>().wrapping_add(offset(block.rows.start, block.cols.start));
    let is_one_run = block.elems() == 0
        || offset(block.rows.end() - 1, block.cols.end() - 1) + 1
            == offset(block.rows.start, block.cols.start) + block.elems();
    assert!(is_one_run && start.is_aligned(), "a table must be contiguous");
    std::ptr::slice_from_raw_parts_mut(start, block.elems())
}

fn load(ids: Mat<'_>, room_rows: usize, dst: &mut [i32]) {
    let (rows, cols) = ids.shape();
    let (down, across) = (Axis::strided(rows, cols), Axis::strided(cols, 1));
    dst.fill(-1);
    dst[0] = room_rows as i32;
    if ids.elem().size_bytes() == size_of::<i32>() {
        return shmem_cpu::copy(ids, MatMut::new(&mut dst[1..], down, across));
    }
    let mut wide = vec![0_i64; rows * cols];
    shmem_cpu::copy(ids, MatMut::new(&mut wide, down, across));
    for (word, id) in dst[1..].iter_mut().zip(wide) {
        *word = id.clamp(i32::MIN.into(), i32::MAX.into()) as i32;
    }
}

/// # Safety
/// As for [`compute`].
unsafe fn move_rows(rows: RowMove, memory: &Memory<'_>) {
    // SAFETY: the caller vouches for the step's regions, and each row is checked to be in its own.
    unsafe {
        let count = moved_rows(rows, memory);
        if count == 0 {
            return;
        }
        let offsets = |indices: Option<Region>, axis: Axis<'_>| -> Vec<_> {
            let indices = indices.map(|indices| &*table(memory, indices));
            let offset = |at: usize| {
                let row = indices.map_or(at, |indices| indices[at] as usize);
                assert!(row < axis.len(), "row {row} is outside its region");
                axis.offset(row)
            };
            (0..count).map(offset).collect()
        };
        let (source, target) = (memory.locate(rows.src), memory.locate(rows.dst));
        let (src, dst) = (source.read(), target.write());
        let (from, to) = (offsets(rows.from, src.rows()), offsets(rows.to, dst.rows()));
        shmem_cpu::copy(
            Mat::from_raw(src.as_ptr(), src.elem(), Axis::Table(&from), src.cols()),
            MatMut::from_raw(dst.as_mut_ptr(), dst.elem(), Axis::Table(&to), dst.cols()),
        );
    }
}

/// # Safety
/// As for [`compute`].
unsafe fn multiply(
    GroupedMatmul { a, b, gate, groups, dst, .. }: GroupedMatmul,
    memory: &Memory<'_>,
    engine: &dyn Engine,
    has_failed: &dyn Fn() -> bool,
) {
    // SAFETY: the caller vouches for the step's regions.
    let edges = unsafe { &*table(memory, groups) };
    for (expert, edges) in edges.windows(2).enumerate() {
        assert!(0 <= edges[0] && edges[0] <= edges[1], "the groups are out of order");
        let group = Span { start: edges[0] as usize, len: (edges[1] - edges[0]) as usize };
        let tiles = group.len.div_ceil(TILE_ROWS);
        for rows in (0..tiles).map(|index| group.piece(index, tiles, 1)) {
            if has_failed() {
                return;
            }
            let [a, dst] = [a, dst].map(|region| memory.locate(region.rows(rows)));
            // SAFETY: the same, and `Region::rows` has checked that these are parts of them.
            let (a, c) = unsafe { (a.read(), dst.write()) };
            let product = |shift: usize, cols: Range<usize>, c: MatMut<'_>| {
                let b = b.cols(Span { start: cols.start, len: cols.len() });
                let (values, scales) =
                    (memory.locate(b.of(expert, shift)), b.scales_of(expert, shift));
                // SAFETY: weights and their scales are inputs, which nobody writes.
                unsafe {
                    let tile = Tile { a, b: values.read(), addend: None, c };
                    let Some(scales) = scales else { return engine.matmul(tile) };
                    let values = memory.locate(scales.values);
                    engine.matmul_quantised(tile, kernel_scales(scales, values.read()));
                }
            };
            let Some((activation, up_cols)) = gate else {
                product(0, 0..b.first.width(), c);
                continue;
            };
            let activation = match activation {
                Activation::Silu => shmem_cpu::Activation::Silu,
                Activation::Gelu => shmem_cpu::Activation::Gelu,
                Activation::Relu => shmem_cpu::Activation::Relu,
            };
            shmem_cpu::gated(activation, c, |half, cols, c| product(half * up_cols, cols, c));
        }
    }
}

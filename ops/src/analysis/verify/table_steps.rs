//! The shapes that a step with tables needs, to stay within its regions whatever they hold.

use crate::ir::{Buffer, Elem, GroupedMatmul, Region, RowMove, TableStep};

/// Whether it is that many words in an operand. A peer that disagrees could change a stage between
/// the check of an index and its use.
pub fn is_table(region: Region, words: usize) -> bool {
    matches!(region.buffer, Buffer::Operand(_))
        && (region.elem, region.height(), region.width()) == (Elem::I32, 1, words)
}

pub fn shapes_fit(step: &TableStep) -> bool {
    let size = |region: Region| (region.height(), region.width());
    match *step {
        TableStep::Load { ids, dst, .. } => {
            is_table(dst, dst.width())
                && ids.block.elems() < dst.width()
                && matches!(ids.elem, Elem::I32 | Elem::I64)
        }
        TableStep::Sort { choices, tables, dst } => {
            matches!(choices.buffer, Buffer::Operand(_))
                && size(choices) == (tables.top_k.ranks, tables.top_k.choice_words())
                && is_table(dst, dst.width().max(tables.len_words()))
        }
        TableStep::Move(RowMove { src, from, to, count, most_rows, dst, .. }) => {
            let has_rows = |indices: Option<Region>, rows: Region| match indices {
                Some(indices) => is_table(indices, most_rows),
                None => rows.height() >= most_rows,
            };
            (src.elem, src.width()) == (dst.elem, dst.width())
                && is_table(count, 1)
                && has_rows(from, src)
                && has_rows(to, dst)
        }
        TableStep::Matmul(GroupedMatmul { a, b, groups, dst, .. }) => {
            let is_plain = (a.width(), a.elem) == (b.first.height(), b.first.elem);
            (a.height(), b.first.width()) == size(dst)
                && b.scales.map_or(is_plain, |scales| scales.fit(b.first, a.width(), a.elem))
                && is_table(groups, groups.width().max(2))
        }
        TableStep::Gate { gate, up, count, dst, .. } => {
            size(gate) == size(dst) && size(up) == size(dst) && is_table(count, 1)
        }
        TableStep::Sum { src, ids, weights, dst } => {
            let slots = weights.block.elems();
            size(src) == (slots, dst.width())
                && src.elem == dst.elem
                && weights.height() == dst.height()
                && is_table(ids, slots)
        }
    }
}

//! Steps that fill tables, or take their rows from them, so that one plan serves every routing.
//!
//! A table is a row of int32 in an operand. Whatever it holds, a step touches nothing outside the
//! regions that it names: executors check each count and index as they use it. So the verifier can
//! take a step to touch all of each region, and its proof holds for any contents.

use super::epilogue::Epilogue;
use super::group_scales::GroupScales;
use super::plan::Step;
use super::region::{Block, Region, Span};
use super::top_k::{Activation, Tables};

/// A step that involves a table.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TableStep {
    /// `dst` is `room_rows`, then `ids` row by row, then -1. An id beyond int32 saturates.
    Load {
        /// Integers of 32 or 64 bits.
        ids: Region,
        /// How many rows this rank can take.
        room_rows: usize,
        /// This rank's row of choices.
        dst: Region,
    },
    /// Fills this rank's tables. If the choices are not valid, it leaves every list empty, and the
    /// call fails when it ends. All ranks have the same choices, so all then fail.
    Sort {
        /// What each rank has loaded.
        choices: Region,
        /// The layout of `dst`.
        tables: Tables,
        /// The tables.
        dst: Region,
    },
    /// Copies some rows.
    Move(RowMove),
    /// Multiplies each group of rows by its own weight.
    Matmul(GroupedMatmul),
    /// `dst = activation(gate) * up` in the first `count` rows, where a cube cannot do it.
    Gate {
        /// The function.
        activation: Activation,
        /// What it is applied to.
        gate: Region,
        /// What multiplies that.
        up: Region,
        /// One word.
        count: Region,
        /// How many rows that is if the routing is even.
        usual_rows: usize,
        /// The result.
        dst: Region,
    },
    /// Row t of `dst` is the sum over j of `weights[t, j] * src[t * k + j]`, in fp32 and in order,
    /// but for the slots whose id is negative.
    Sum {
        /// A row for each slot.
        src: Region,
        /// A word for each slot.
        ids: Region,
        /// A row of k for each token.
        weights: Region,
        /// The result.
        dst: Region,
    },
}

/// `dst[to[i]] = src[from[i]]`, for each i below both `count - skipped` and `most_rows`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RowMove {
    /// Where the rows are.
    pub src: Region,
    /// A table, or else `from[i]` is i.
    pub from: Option<Region>,
    /// Likewise. With neither, the step can be a put to another host.
    pub to: Option<Region>,
    /// One word: the length of a list.
    pub count: Region,
    /// How much of the list other steps have moved.
    pub skipped: usize,
    /// The most that this step moves.
    pub most_rows: usize,
    /// How many it moves if the routing is even.
    pub usual_rows: usize,
    /// Where they go.
    pub dst: Region,
}

/// Blocks of one size, one for each expert, evenly spaced in an input.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stacked {
    /// The first expert's.
    pub first: Region,
    /// How many rows and columns further on the next one is.
    pub step: [usize; 2],
    /// The first expert's, if they are quantised. Each next one's are just below.
    pub scales: Option<GroupScales>,
}

/// `dst[rows] = a[rows] @ b[e]`, for each group e with any rows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GroupedMatmul {
    /// The left factors.
    pub a: Region,
    /// The weights.
    pub b: Stacked,
    /// An epilogue: the result is `activation(a @ b) * (a @ up)`, where `up` is that many columns
    /// to the right of `b`.
    pub gate: Option<(Activation, usize)>,
    /// Each group's first row, and then the last one's end.
    pub groups: Region,
    /// If the routing is even: how many groups have rows, and how many rows each has.
    pub usual: [usize; 2],
    /// The result.
    pub dst: Region,
}

impl Stacked {
    /// One expert's block, moved `cols` to the right.
    pub fn of(self, expert: usize, cols: usize) -> Region {
        let block =
            self.first.block.down(expert * self.step[0]).right(expert * self.step[1] + cols);
        Region { block, ..self.first }
    }

    /// That block's scales.
    pub fn scales_of(self, expert: usize, cols: usize) -> Option<GroupScales> {
        let mut scales = self.scales?;
        let (block, each) = (scales.values.block, scales.values_per_col());
        scales.values.block = block.down(expert * block.rows.len).right(cols * each);
        Some(scales)
    }

    /// Some columns of each block.
    pub fn cols(self, cols: Span) -> Self {
        let scales = self.scales.map(|scales| scales.cols(cols));
        Self { first: self.first.cols(cols), scales, ..self }
    }
}

impl GroupedMatmul {
    /// The block of the weight that is furthest from the first, and its scales.
    pub fn last_block(self) -> (Region, Option<GroupScales>) {
        let expert = self.groups.width().saturating_sub(2);
        let cols = self.gate.map_or(0, |gate| gate.1);
        (self.b.of(expert, cols), self.b.scales_of(expert, cols))
    }
}

impl RowMove {
    /// The same for some columns.
    pub fn cols(self, cols: Span) -> Self {
        Self { src: self.src.cols(cols), dst: self.dst.cols(cols), ..self }
    }
}

impl TableStep {
    /// The regions that it may read. Of a weight, they are the first and the last block, and the
    /// last one's scales.
    pub fn reads(&self) -> [Option<Region>; 5] {
        match *self {
            Self::Load { ids: src, .. } | Self::Sort { choices: src, .. } => {
                [Some(src), None, None, None, None]
            }
            Self::Move(RowMove { src, count, from, to, .. }) => {
                [Some(src), Some(count), from, to, None]
            }
            Self::Matmul(product @ GroupedMatmul { a, b, groups, .. }) => {
                let (last, scales) = product.last_block();
                [Some(a), Some(b.first), Some(groups), Some(last), scales.map(|own| own.values)]
            }
            Self::Gate { gate, up, count, .. } => [Some(gate), Some(up), Some(count), None, None],
            Self::Sum { src, ids, weights, .. } => {
                [Some(src), Some(ids), Some(weights), None, None]
            }
        }
    }

    /// The region that it may write.
    pub fn dst(&self) -> Region {
        match *self {
            Self::Load { dst, .. }
            | Self::Sort { dst, .. }
            | Self::Move(RowMove { dst, .. })
            | Self::Matmul(GroupedMatmul { dst, .. })
            | Self::Gate { dst, .. }
            | Self::Sum { dst, .. } => dst,
        }
    }

    /// For the cost model: a step without tables, and how many of it cost what this one does if the
    /// routing is even.
    pub fn usual_work(&self) -> (Step, usize) {
        let top =
            |region: Region, rows| Region { block: Block::sized(rows, region.width()), ..region };
        let copy = |src, dst| Step::Copy { src, dst };
        match *self {
            Self::Load { ids: src, dst, .. }
            | Self::Sort { choices: src, dst, .. }
            | Self::Sum { src, dst, .. } => (copy(src, dst), 1),
            Self::Move(RowMove { src, dst, usual_rows: rows, .. }) => {
                (copy(top(src, rows), top(dst, rows)), 1)
            }
            Self::Gate { gate, dst, usual_rows: rows, .. } => {
                (copy(top(gate, rows), top(dst, rows)), 2)
            }
            Self::Matmul(GroupedMatmul { a, b, gate, usual: [groups, rows], dst, .. }) => {
                let (a, dst, epilogue) = (top(a, rows), top(dst, rows), Epilogue::default());
                let products = if gate.is_some() { 2 } else { 1 };
                (Step::Matmul { a, b: b.first, scales: b.scales, epilogue, dst }, groups * products)
            }
        }
    }
}

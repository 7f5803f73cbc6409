//! Where an NPU's vector cores leave a quantised weight as floats, for its cubes to multiply.

use std::ops::Range;

use super::operand::{Operand, Operands, Role};
use super::profile::Profile;
use super::region::{Block, Buffer, Region, Stage};

/// A stage holds float16 or bfloat16.
const ELEM_BYTES: usize = 2;
/// A narrower strip would leave part of every fractal empty.
const LEAST_COLS: usize = 16;
/// Strips are narrowed until there is room for this many, so that several cubes have one each.
const WANTED_STAGES: usize = 4;

/// A quantised weight, as matmuls use it: whole, or an expert at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quantised {
    /// Its operand's index.
    pub operand: usize,
    /// The K of each matmul.
    pub depth: usize,
    /// The N of each.
    pub cols: usize,
    /// Whether it is int4, and a group ends within a byte.
    pub splits_bytes: bool,
}

impl Quantised {
    /// The only weight of a dense operator, if it is quantised.
    pub fn only(operands: &Operands) -> Option<Self> {
        let with = |role| operands.0.iter().map(|entry| entry.0).find(|own| own.role == role);
        let (weight, scales) = (with(Role::Weight)?, with(Role::GroupScales)?);
        let matrix = operands[weight];
        let depth = matrix.rows * matrix.elem.weight_rows();
        Self::new(operands, [weight, scales], 1, [depth, matrix.cols])
    }

    /// A `weight` of that many `experts` and that size each, if it has `scales` and any elements.
    pub fn new(
        operands: &Operands,
        [weight, scales]: [Operand; 2],
        experts: usize,
        [depth, cols]: [usize; 2],
    ) -> Option<Self> {
        let ((operand, matrix), (_, scales)) = (operands.find(weight)?, operands.find(scales)?);
        let splits_bytes =
            !(depth / matrix.elem.weight_rows()).is_multiple_of(scales.rows / experts);
        (matrix.size_bytes() > 0).then_some(Self { operand, depth, cols, splits_bytes })
    }
}

/// A call's quantised weights.
pub type QuantisedWeights = [Option<Quantised>; 2];

/// Stages at the start of the bank, which take turns to hold a strip of a weight's columns.
///
/// A plan does not know the weight's layout, and vector cores cannot transpose it cheaply. So where
/// the weight is column-major, the kernel stores each stage that way too. Every step then agrees on
/// where an element is, within the stage's own bytes, so the verifier's proof holds for both. Two
/// weights may differ in layout, so they share no stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UnpackRing {
    /// The width of a stage.
    pub cols: usize,
    /// Each weight's operand, and the height of its stages: K and some padding, or 0 if there is none.
    heights: [(usize, usize); 2],
    /// How many stages each has.
    stages: usize,
}

impl UnpackRing {
    /// The ring of a call with these `weights`, if its cubes need one.
    pub fn new(weights: QuantisedWeights, profile: &Profile) -> Option<Self> {
        let widest =
            weights.iter().flatten().map(|own| own.cols).max().filter(|_| !profile.cube_adds)?;
        let align_elems = (profile.stage_align_bytes / ELEM_BYTES).max(1);
        let height = |own: Quantised| (own.operand, own.depth.next_multiple_of(align_elems));
        let heights = weights.map(|weight| weight.map_or((usize::MAX, 0), height));
        // The rest of the bank is for messages.
        let room_cols = profile.bank_bytes / 2 / ELEM_BYTES / (heights[0].1 + heights[1].1);
        let cols = (room_cols / WANTED_STAGES / LEAST_COLS).max(1) * LEAST_COLS;
        let cols = cols.min(widest.next_multiple_of(LEAST_COLS)).min(profile.max_tile[1]);
        Some(Self { cols, heights, stages: (room_cols / cols).min(2 * profile.cube_lanes) })
    }

    /// Whether the bank has room for one strip to be unpacked while another is multiplied.
    pub fn fits(self) -> bool {
        self.stages >= 2
    }

    /// How much of the bank it takes.
    pub fn size_bytes(self) -> usize {
        self.stages * self.stage_bytes(self.heights[0].1 + self.heights[1].1)
    }

    /// The stage of `rank` for the strip of `weight` with that number, to be multiplied with `a`.
    pub fn stage(self, rank: usize, strip: usize, a: Region, weight: Region) -> Region {
        let own = self.parts().find(|part| weight.buffer == Buffer::Operand(part.0));
        let (_, rows, bytes) = own.expect("the ring is for that weight");
        let offset_bytes = bytes.start + strip % self.stages * self.stage_bytes(rows);
        let buffer = Buffer::Heap(Stage { rank, offset_bytes, stride_elems: self.cols });
        Region { buffer, elem: a.elem, block: Block::sized(a.width(), weight.width()) }
    }

    /// If `stage` is one of these: its weight's operand, and its height.
    pub fn owner(self, stage: Stage) -> Option<(usize, usize)> {
        let own = self.parts().find(|part| part.2.contains(&stage.offset_bytes));
        own.map(|(operand, rows, _)| (operand, rows))
    }

    /// Each weight's operand, the height of its stages, and their bytes in the bank.
    fn parts(self) -> impl Iterator<Item = (usize, usize, Range<usize>)> {
        self.heights.into_iter().scan(0, move |end, (operand, rows)| {
            let start = *end;
            *end += self.stages * self.stage_bytes(rows);
            Some((operand, rows, start..*end))
        })
    }

    fn stage_bytes(self, rows: usize) -> usize {
        rows * self.cols * ELEM_BYTES
    }
}

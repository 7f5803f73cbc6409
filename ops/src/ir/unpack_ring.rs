//! Where an NPU's vector cores leave a quantised weight as floats, for its cubes to multiply.

use super::elem::Elem;
use super::operand::Operands;
use super::profile::Profile;
use super::region::{Block, Buffer, Region, Stage};

/// A narrower strip would leave part of every fractal empty.
const LEAST_COLS: usize = 16;
/// Strips are narrowed until there is room for this many, so that several cubes have one each.
const WANTED_STAGES: usize = 4;

/// Stages at the start of the bank, which take turns to hold a strip of the weight's columns.
///
/// A plan does not know the weight's layout, and vector cores cannot transpose it cheaply. So where
/// the weight is column-major, the kernel stores each stage that way too. Every step then agrees on
/// where an element is, within the stage's own bytes, so the verifier's proof holds for both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UnpackRing {
    /// The height of a stage: K, and some padding.
    pub rows: usize,
    /// Its width.
    pub cols: usize,
    stages: usize,
}

impl UnpackRing {
    /// The ring of a call with these operands, if its cubes need one.
    pub fn new(operands: &Operands, profile: &Profile) -> Option<Self> {
        let is_needed = operands.has_group_scales() && !profile.cube_adds;
        let weight = operands.weight().filter(|weight| is_needed && weight.size_bytes() > 0)?;
        let elem_bytes = Elem::F16.size_bytes();
        let align_elems = (profile.stage_align_bytes / elem_bytes).max(1);
        let rows = (weight.rows * weight.elem.weight_rows()).next_multiple_of(align_elems);
        // The rest of the bank is for messages.
        let room_cols = profile.bank_bytes / 2 / elem_bytes / rows;
        let cols = (room_cols / WANTED_STAGES / LEAST_COLS).max(1) * LEAST_COLS;
        let cols = cols.min(weight.cols.next_multiple_of(LEAST_COLS)).min(profile.max_tile[1]);
        Some(Self { rows, cols, stages: (room_cols / cols).min(2 * profile.cube_lanes) })
    }

    /// Whether the bank has room for one strip to be unpacked while another is multiplied.
    pub fn fits(self) -> bool {
        self.stages >= 2
    }

    /// How much of the bank it takes.
    pub fn size_bytes(self) -> usize {
        self.stages * self.stage_bytes()
    }

    /// The stage of `rank` for the strip with that number and `size`, in a 16-bit type.
    pub fn stage(self, rank: usize, strip: usize, size: Block, elem: Elem) -> Region {
        let offset_bytes = strip % self.stages * self.stage_bytes();
        let buffer = Buffer::Heap(Stage { rank, offset_bytes, stride_elems: self.cols });
        Region { buffer, elem, block: size }
    }

    fn stage_bytes(self) -> usize {
        self.rows * self.cols * Elem::F16.size_bytes()
    }
}

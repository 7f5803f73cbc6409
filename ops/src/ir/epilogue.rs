//! What a step does to its sums before it stores them.

use super::region::{Block, Region};

/// `sums * row_scales * col_scales + addend`, in fp32.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Epilogue {
    /// A column with a scale for each row of int32 sums.
    pub row_scales: Option<Region>,
    /// A row with a scale for each column of them.
    pub col_scales: Option<Region>,
    /// A bias, or the sum over earlier blocks of K.
    pub addend: Option<Region>,
}

impl Epilogue {
    /// One that only adds.
    pub fn adding(addend: Option<Region>) -> Self {
        Self { addend, ..Self::default() }
    }

    /// Whether it leaves the sums as they are.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// The epilogue of a block of the sums.
    pub fn part(self, block: Block) -> Self {
        Self {
            row_scales: self.row_scales.map(|scales| scales.rows(block.rows)),
            col_scales: self.col_scales.map(|scales| scales.cols(block.cols)),
            addend: self.addend.map(|addend| addend.part(block)),
        }
    }
}

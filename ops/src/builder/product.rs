//! A matmul as a value, which a planner cuts up and hands to the builder.

use crate::ir::{Block, GroupScales, Region, Span};

/// A matmul's right factor.
#[derive(Clone, Copy)]
pub struct Weight {
    pub values: Region,
    pub format: Format,
}

/// What a weight's values stand for.
#[derive(Clone, Copy)]
pub enum Format {
    /// Themselves.
    Plain,
    /// Int8 that meets int8 rows. The sums are multiplied by this row of scales, one for each column.
    ColScaled(Region),
    /// Integers that meet floating-point rows, and become floats before they are multiplied.
    Grouped(GroupScales),
}

impl Weight {
    /// A whole weight, which is quantised if it has an operand of [`crate::ir::Role::GroupScales`].
    pub fn new(values: Region, group_scales: Option<Region>) -> Self {
        let grouped = |scales| Format::Grouped(GroupScales::new(scales, values));
        Self { values, format: group_scales.map_or(Format::Plain, grouped) }
    }

    /// The part that meets these columns of `a`.
    pub fn rows(self, rows: Span) -> Self {
        let Format::Grouped(scales) = self.format else {
            return Self { values: self.values.rows(rows), ..self };
        };
        let values = self.values.rows(scales.covering(rows, self.values.elem.weight_rows()));
        Self { values, format: Format::Grouped(scales.rows(rows)) }
    }

    pub fn cols(self, cols: Span) -> Self {
        let format = match self.format {
            Format::Plain => Format::Plain,
            Format::ColScaled(scales) => Format::ColScaled(scales.cols(cols)),
            Format::Grouped(scales) => Format::Grouped(scales.cols(cols)),
        };
        Self { values: self.values.cols(cols), format }
    }
}

/// `(a @ b) * row_scales + addend`.
#[derive(Clone, Copy)]
pub struct MatmulExpr {
    pub a: Region,
    pub b: Weight,
    pub row_scales: Option<Region>,
    pub addend: Option<Region>,
}

impl MatmulExpr {
    pub fn new(a: Region, b: Weight) -> Self {
        Self { a, b, row_scales: None, addend: None }
    }

    /// What computes a block of it.
    pub fn part(self, block: Block) -> Self {
        Self {
            a: self.a.rows(block.rows),
            b: self.b.cols(block.cols),
            row_scales: self.row_scales.map(|scales| scales.rows(block.rows)),
            addend: self.addend.map(|addend| addend.part(block)),
        }
    }
}

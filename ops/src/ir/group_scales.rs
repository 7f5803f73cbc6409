//! What the integers of a quantised weight stand for.

use super::elem::Elem;
use super::region::{Region, Span};

/// The scales of a block of a weight that meets floating-point rows: `q * scale + zero`.
///
/// A weight of `I8` holds each `q`. One of `U8` holds `q + 8` for two rows in each of its own, the
/// first in the low four bits. A block has every byte and every group that one of its rows is in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GroupScales {
    /// A row for each group, and a column for each of the weight's, or two if it `has_zeros`.
    pub values: Region,
    /// Whether each scale is followed by its zero, which is otherwise 0.
    pub has_zeros: bool,
    /// How many rows of the weight form a group.
    pub group_rows: usize,
    /// Where the block starts in the weight, which may be within a group or a byte.
    pub first_row: usize,
}

impl GroupScales {
    /// Those of a whole `weight`, which `values` holds in any of its forms.
    pub fn new(values: Region, weight: Region) -> Self {
        let depth = weight.height() * weight.elem.weight_rows();
        let group_rows = (depth / values.height().max(1)).max(1);
        Self { values, has_zeros: values.width() > weight.width(), group_rows, first_row: 0 }
    }

    /// How many columns of `values` each column of the weight has.
    pub fn values_per_col(self) -> usize {
        1 + usize::from(self.has_zeros)
    }

    /// Those of some of the block's rows.
    pub fn rows(self, rows: Span) -> Self {
        let values = self.values.rows(self.covering(rows, self.group_rows));
        Self { values, first_row: self.first_row + rows.start, ..self }
    }

    /// Those of some of its columns.
    pub fn cols(self, cols: Span) -> Self {
        let each = self.values_per_col();
        let cols = Span { start: cols.start * each, len: cols.len * each };
        Self { values: self.values.cols(cols), ..self }
    }

    /// Whether they are the scales of `b`, and it stands for `depth` rows of `elem`.
    pub fn fit(self, b: Region, depth: usize, elem: Elem) -> bool {
        let rows = |unit| self.covering(Span::to(depth), unit).len;
        let cols = b.width() * self.values_per_col();
        elem.is_float()
            && matches!(b.elem, Elem::I8 | Elem::U8)
            && b.height() == rows(b.elem.weight_rows())
            && (self.values.height(), self.values.width()) == (rows(self.group_rows), cols)
    }

    /// Whether no group of a block of `depth` rows starts or ends within a byte of `byte_rows`.
    pub fn splits_no_byte(self, depth: usize, byte_rows: usize) -> bool {
        [self.first_row, self.group_rows, depth].iter().all(|rows| rows.is_multiple_of(byte_rows))
    }

    /// Which of the block's bytes or groups, each of `unit` rows, hold `rows`.
    pub fn covering(self, rows: Span, unit: usize) -> Span {
        let rows = rows.shifted(self.first_row % unit);
        let start = rows.start / unit;
        Span { start, len: if rows.len == 0 { 0 } else { rows.end().div_ceil(unit) - start } }
    }
}

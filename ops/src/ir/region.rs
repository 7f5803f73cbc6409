//! Names for parts of matrices. They hold no pointers, so a plan outlives any one call.

use super::elem::Elem;
use super::operand::Matrix;

/// A run of indices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Span {
    /// The first index.
    pub start: usize,
    /// How many there are.
    pub len: usize,
}

impl Span {
    /// The first `len` indices.
    pub fn to(len: usize) -> Self {
        Self { start: 0, len }
    }

    /// One past the last index.
    pub fn end(self) -> usize {
        self.start + self.len
    }

    /// The same run, `by` further on.
    pub fn shifted(self, by: usize) -> Self {
        Self { start: self.start + by, ..self }
    }

    /// The indices themselves.
    pub fn iter(self) -> std::ops::Range<usize> {
        self.start..self.end()
    }

    /// Piece `index` of `count` nearly equal ones, longest first, cut at multiples of `granule`.
    pub fn piece(self, index: usize, count: usize, granule: usize) -> Self {
        let granules = self.len.div_ceil(granule);
        let edge = |index: usize| {
            ((index * (granules / count) + index.min(granules % count)) * granule).min(self.len)
        };
        Self { start: self.start + edge(index), len: edge(index + 1) - edge(index) }
    }

    /// The part that `inner` names, counting from this span's start.
    fn part(self, inner: Self) -> Self {
        assert!(inner.end() <= self.len, "{inner:?} is outside {self:?}");
        inner.shifted(self.start)
    }

    fn overlaps(self, other: Self) -> bool {
        self.start.max(other.start) < self.end().min(other.end())
    }
}

/// A rectangle of a matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    /// Its rows.
    pub rows: Span,
    /// Its columns.
    pub cols: Span,
}

impl Block {
    /// The top left corner of that size.
    pub fn sized(rows: usize, cols: usize) -> Self {
        Self { rows: Span::to(rows), cols: Span::to(cols) }
    }

    /// A block of the same size in the top left corner.
    pub fn at_origin(self) -> Self {
        Self::sized(self.rows.len, self.cols.len)
    }

    /// The same block, `rows` further down.
    pub fn down(self, rows: usize) -> Self {
        Self { rows: self.rows.shifted(rows), ..self }
    }

    /// The same block, `cols` further to the right.
    pub fn right(self, cols: usize) -> Self {
        Self { cols: self.cols.shifted(cols), ..self }
    }

    /// How many elements it has.
    pub fn elems(self) -> usize {
        self.rows.len * self.cols.len
    }

    /// Whether the two share an element.
    pub fn overlaps(self, other: Self) -> bool {
        self.rows.overlaps(other.rows) && self.cols.overlaps(other.cols)
    }
}

/// A row-major matrix in the call's bank of some rank's heap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stage {
    /// Whose heap it is in.
    pub rank: usize,
    /// Where it starts in the bank.
    pub offset_bytes: usize,
    /// The distance between its rows.
    pub stride_elems: usize,
}

/// A matrix that steps can name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Buffer {
    /// The call's operand with that index. The executor knows its strides.
    Operand(usize),
    /// Symmetric memory.
    Heap(Stage),
    /// One row of a rank's input, which a peer on its host reads where it is. Only copies name it:
    /// one to it lends the row, and moves nothing.
    Loan {
        /// The rank whose row it is.
        lender: usize,
        /// The peer.
        reader: usize,
    },
}

/// A block of a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    /// The buffer.
    pub buffer: Buffer,
    /// What it holds.
    pub elem: Elem,
    /// The block.
    pub block: Block,
}

impl Region {
    /// The whole of a buffer that holds `matrix`.
    pub fn whole(buffer: Buffer, matrix: Matrix) -> Self {
        Self { buffer, elem: matrix.elem, block: Block::sized(matrix.rows, matrix.cols) }
    }

    /// How many rows it has.
    pub fn height(self) -> usize {
        self.block.rows.len
    }

    /// How many columns it has.
    pub fn width(self) -> usize {
        self.block.cols.len
    }

    /// Its size without padding.
    pub fn size_bytes(self) -> usize {
        self.block.elems() * self.elem.size_bytes()
    }

    /// A part of it, counted from its own corner.
    pub fn part(self, inner: Block) -> Self {
        self.rows(inner.rows).cols(inner.cols)
    }

    /// Some of its rows.
    pub fn rows(self, rows: Span) -> Self {
        Self { block: Block { rows: self.block.rows.part(rows), ..self.block }, ..self }
    }

    /// Some of its columns.
    pub fn cols(self, cols: Span) -> Self {
        Self { block: Block { cols: self.block.cols.part(cols), ..self.block }, ..self }
    }

    /// The stage that it lies in, with its offset in the bank and the distance to its last byte.
    pub fn in_heap(self) -> Option<(Stage, Span)> {
        let Buffer::Heap(stage) = self.buffer else { return None };
        let Block { rows, cols } = self.block;
        let start_elems = rows.start * stage.stride_elems + cols.start;
        let len_elems = rows.len.saturating_sub(1) * stage.stride_elems + cols.len;
        let elem_bytes = self.elem.size_bytes();
        let start = stage.offset_bytes + start_elems * elem_bytes;
        Some((stage, Span { start, len: len_elems * elem_bytes }))
    }
}

//! Views of N-dimensional tensors as matrices.
//!
//! A view absorbs strides, leading dimensions and the gathered or scattered dimension, so plans
//! know nothing of them, and no operand is ever copied into shape.

use smallvec::SmallVec;

use super::strided::Tensor;
use crate::ir::{Elem, Matrix, Span};

/// Evenly spaced indices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Level {
    /// How many there are.
    pub len: usize,
    /// The distance between them.
    pub stride_elems: usize,
}

/// The rows or the columns of a view: nested levels, outermost first.
#[derive(Clone, Debug)]
pub struct Axis(SmallVec<[Level; 3]>);

impl Axis {
    /// Merges levels where it can, so that an evenly spaced axis has just one.
    pub fn new(levels: impl IntoIterator<Item = Level>) -> Self {
        let mut merged = SmallVec::<[Level; 3]>::new();
        for inner in levels.into_iter().filter(|level| level.len != 1) {
            match merged.last_mut() {
                Some(outer)
                    if outer.stride_elems == inner.len.saturating_mul(inner.stride_elems) =>
                {
                    *outer = Level { len: outer.len.saturating_mul(inner.len), ..inner };
                }
                _ => merged.push(inner),
            }
        }
        Self(merged)
    }

    /// Its levels, outermost first.
    pub fn levels(&self) -> &[Level] {
        &self.0
    }

    /// How many indices it has.
    pub fn count(&self) -> usize {
        self.0.iter().fold(1, |count, level| count.saturating_mul(level.len))
    }

    /// How far `index` is from index 0.
    pub fn offset_elems(&self, mut index: usize) -> usize {
        let mut offset_elems = 0;
        for level in self.0.iter().rev().filter(|level| level.len > 0) {
            offset_elems += index % level.len * level.stride_elems;
            index /= level.len;
        }
        offset_elems
    }

    /// Cuts `span` into runs of evenly spaced indices, each with the offset of its first.
    pub fn runs(&self, span: Span) -> impl Iterator<Item = (usize, Level)> {
        let inner = self.0.last().copied().unwrap_or(Level { len: 1, stride_elems: 1 });
        let mut index = span.start;
        std::iter::from_fn(move || {
            let start = (index < span.end()).then_some(index)?;
            let len = (inner.len - start % inner.len).min(span.end() - start);
            index += len;
            Some((self.offset_elems(start), Level { len, ..inner }))
        })
    }
}

/// A dimension of a tensor that holds one equal shard for each rank.
#[derive(Clone, Copy)]
pub struct Sharding {
    /// The dimension.
    pub dim: usize,
    /// How many shards it holds.
    pub ranks: usize,
}

/// A tensor as a matrix.
#[derive(Clone, Debug)]
pub struct View {
    /// The address of element (0, 0).
    pub data: *mut u8,
    /// What it holds.
    pub elem: Elem,
    /// Where its rows are.
    pub rows: Axis,
    /// Where its columns are.
    pub cols: Axis,
}

// SAFETY: a view is only an address. Those who follow it answer for the accesses.
unsafe impl Sync for View {}

impl View {
    /// The dimensions from `first_col_dim` on are the columns, and the others the rows. With a
    /// `sharding`, the view stacks the shards' own views in rank order.
    pub fn new(tensor: &Tensor, first_col_dim: usize, sharding: Option<Sharding>) -> Self {
        let level = |dim: usize| {
            let ranks = sharding.filter(|sharding| sharding.dim == dim).map_or(1, |s| s.ranks);
            Level { len: tensor.shape[dim] / ranks, stride_elems: tensor.strides_elems[dim] }
        };
        let shards = sharding.map(|Sharding { dim, ranks }| {
            let shard = level(dim);
            Level { len: ranks, stride_elems: shard.len.saturating_mul(shard.stride_elems) }
        });
        Self {
            data: tensor.data,
            elem: tensor.dtype.elem,
            rows: Axis::new(shards.into_iter().chain((0..first_col_dim).map(level))),
            cols: Axis::new((first_col_dim..tensor.shape.len()).map(level)),
        }
    }

    /// One contiguous row.
    pub fn row(data: *mut u8, elem: Elem, len: usize) -> Self {
        Self { data, elem, rows: Axis::new([]), cols: Axis::new([Level { len, stride_elems: 1 }]) }
    }

    /// The last dimension is the columns.
    pub fn rows_of(tensor: &Tensor, sharding: Option<Sharding>) -> Self {
        Self::new(tensor, tensor.shape.len() - 1, sharding)
    }

    /// A vector, repeated as each of `rows` rows.
    pub fn repeated(vector: &Tensor, rows: usize) -> Self {
        let rows = Axis::new([Level { len: rows, stride_elems: 0 }]);
        Self { rows, ..Self::new(vector, 0, None) }
    }

    /// The same elements with rows and columns swapped.
    pub fn transposed(self) -> Self {
        Self { rows: self.cols, cols: self.rows, ..self }
    }

    /// Its shape and element type.
    pub fn matrix(&self) -> Matrix {
        Matrix { rows: self.rows.count(), cols: self.cols.count(), elem: self.elem }
    }
}

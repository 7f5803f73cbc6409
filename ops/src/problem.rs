//! What a planner is asked: a call with its tensors reduced to matrices.

use shmem_cpu::Elem;

/// A role in a call. Where rows come from or go to all ranks, rank 0's are first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operand {
    /// The left factor, or the input of a plain collective.
    A,
    /// The right factor.
    B,
    /// Added to the result. It has the result's shape, by broadcasting.
    Bias,
    /// The result.
    Out,
    /// The rows of `A` that reached this rank.
    Exchanged,
}

impl Operand {
    /// Every role, in index order.
    pub const ALL: [Self; 5] = [Self::A, Self::B, Self::Bias, Self::Out, Self::Exchanged];

    /// Whether a plan writes it rather than reads it.
    pub fn is_output(self) -> bool {
        matches!(self, Self::Out | Self::Exchanged)
    }
}

/// Something for each [`Operand`] that a call has, indexed by `operand as usize`.
pub type PerOperand<T> = [Option<T>; Operand::ALL.len()];

/// The shape and element type of a matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Matrix {
    /// How many rows it has.
    pub rows: usize,
    /// How many columns it has.
    pub cols: usize,
    /// What it holds.
    pub elem: Elem,
}

impl Matrix {
    /// Its size without padding.
    pub fn size_bytes(self) -> usize {
        self.rows * self.cols * self.elem.size_bytes()
    }
}

/// How data moves between the ranks. With a `B` operand, a matmul is fused in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pattern {
    /// Every rank gets every rank's rows.
    AllGather,
    /// Each rank gets its rows of the sum.
    ReduceScatter {
        /// Whether the sum is divided by the number of ranks.
        average: bool,
    },
    /// Every rank gets the whole sum.
    AllReduce {
        /// Whether the sum is divided by the number of ranks.
        average: bool,
    },
}

/// All that a plan depends on, besides the profile and the rank. Strides are not part of it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    /// How data moves.
    pub pattern: Pattern,
    /// The matrices.
    pub operands: PerOperand<Matrix>,
    /// The fewest chunks to cut each rank's rows into, or 0 to let the planner choose.
    pub turns: usize,
}

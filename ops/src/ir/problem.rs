//! What a planner is asked: a call with its tensors reduced to matrices.

use shmem_cpu::Elem;

use crate::Span;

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
    /// The rows of `A` that reached this rank, or products that wait to leave it.
    Exchanged,
    /// A cache of keys, with one block in each row.
    Keys,
    /// The cache of values that goes with it.
    Values,
    /// A column with a scale for each row of an int8 `A`.
    RowScales,
    /// A row with a scale for each column of an int8 `B`.
    ColScales,
    /// The `RowScales` that reached this rank.
    ExchangedScales,
}

impl Operand {
    /// Every role, in index order.
    pub const ALL: [Self; 10] = [
        Self::A,
        Self::B,
        Self::Bias,
        Self::Out,
        Self::Exchanged,
        Self::Keys,
        Self::Values,
        Self::RowScales,
        Self::ColScales,
        Self::ExchangedScales,
    ];

    /// Whether a plan writes all of it.
    pub fn is_output(self) -> bool {
        matches!(self, Self::Out | Self::Exchanged | Self::ExchangedScales)
    }

    /// Whether a plan may write any of it.
    pub fn is_writable(self) -> bool {
        self.is_output() || matches!(self, Self::Keys | Self::Values)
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
    /// Row block `j` goes to rank `j`, which stacks what arrives.
    AllToAll,
    /// Row block `j` goes to rank `j`, which multiplies the arrivals side by side.
    AllToAllMatmul,
    /// Column block `j` of the product goes to rank `j`, which stacks what arrives.
    MatmulAllToAll,
    /// Rows follow the [`Routing`], and are then multiplied by their experts.
    RoutedMatmul,
    /// Rows are multiplied by their experts, and then follow the [`Routing`].
    MatmulRouted,
    /// Rows of the two caches follow the [`Routing`].
    Shuffle,
}

/// Which rows one rank exchanges with each rank, itself included. The two ends of a pair list as
/// many rows, and where they are one rank, spans of the same lengths.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Routing {
    /// For each rank, the rows that go to it.
    pub sends: Vec<Vec<Span>>,
    /// For each rank, where its rows land.
    pub receives: Vec<Vec<Span>>,
    /// The rows that each expert multiplies. `B` stacks the experts' weights.
    pub experts: Vec<Span>,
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
    /// This rank's routing, if the pattern has one.
    pub routing: Option<Routing>,
}

impl Problem {
    /// A problem without a routing, whose chunks the planner chooses. Operands come in the order
    /// of [`Operand::ALL`], and the last ones may be left out.
    pub fn new(pattern: Pattern, given: &[Option<Matrix>]) -> Self {
        let mut operands = PerOperand::default();
        operands[..given.len()].copy_from_slice(given);
        Self { pattern, operands, turns: 0, routing: None }
    }

    /// That matrix, if the call has it.
    pub(crate) fn operand(&self, operand: Operand) -> Option<Matrix> {
        self.operands[operand as usize]
    }

    /// Why the NPU's kernel cannot run it.
    pub(crate) fn npu_obstacle(&self) -> Option<&'static str> {
        self.operand(Operand::B)
            .is_some_and(|weight| !matches!(weight.elem, Elem::F16 | Elem::BF16 | Elem::I8))
            .then_some("the NPU kernel multiplies only float16, bfloat16 and int8")
    }
}

//! What each operator means: which arguments are valid, and what it returns. No tiles here.

mod all_to_all;
mod checks;
mod collective;
mod dense;
mod experts;
mod kv_shuffle;
mod pair_counts;
mod scales;

use std::fmt;

pub use kv_shuffle::Indices;

use crate::ir::problem::PerOperand;
use crate::semantics::pair_counts::PairCounts;
use crate::tensor::view::View;
use crate::tensor::{DType, Device, Dims, Tensor};
use crate::{Operand, Pattern, Problem, Routing};

/// The arguments that every operator with a matmul has.
#[derive(Clone, Debug)]
pub struct Matmul {
    /// The left factor, `[..., K]`.
    pub a: Tensor,
    /// The right factor, `[K, N]`.
    pub b: Tensor,
    /// One entry for each column of the result.
    pub bias: Option<Tensor>,
    /// Scales for the rows of a quantised `a`.
    pub a_scale: Option<Tensor>,
    /// Scales for the columns of a quantised `b`.
    pub b_scale: Option<Tensor>,
    /// How many chunks each rank's rows travel in, or 0 to let the planner choose.
    pub comm_turn: i64,
    /// The result's type, if not the operands'.
    pub out_dtype: Option<DType>,
}

/// The arguments of both halves of an expert-parallel layer.
#[derive(Clone, Debug)]
pub struct Experts<'a> {
    /// The rows, `[rows, K]`.
    pub a: Tensor,
    /// This rank's experts, `[E, K, N]`.
    pub b: Tensor,
    /// How many rows leave for each rank and expert, rank-major.
    pub send_counts: &'a [i64],
    /// How many arrive.
    pub recv_counts: &'a [i64],
}

/// The arguments of `kv_shuffle`.
#[derive(Clone, Debug)]
pub struct Shuffle {
    /// The keys, `[blocks, ...]`.
    pub k_cache: Tensor,
    /// The values, `[blocks, ...]`.
    pub v_cache: Tensor,
    /// Each rank's partner or -1, and 0 to send or 1 to receive.
    pub shuffle_table: Indices,
    /// The sender's blocks.
    pub src_blocks: Indices,
    /// Where they land.
    pub dst_blocks: Indices,
}

/// An operator with its arguments, which have the names and meanings that they have in torch.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "docs/operators.md describes each operator and argument")]
pub enum Request<'a> {
    AllgatherMatmul { matmul: Matmul, gather_dim: i64, gather_index: i64, gather_output: bool },
    MatmulReduceScatter { matmul: Matmul, scatter_dim: i64, reduce_op: &'a str },
    MatmulAllreduce { matmul: Matmul, reduce_op: &'a str },
    AllGather { x: Tensor, gather_dim: i64 },
    ReduceScatter { x: Tensor, scatter_dim: i64, reduce_op: &'a str },
    AllReduce { x: Tensor, reduce_op: &'a str },
    AlltoallMatmul { matmul: Matmul, exchange_output: bool },
    MatmulAlltoall { matmul: Matmul },
    AllToAll { x: Tensor },
    AlltoallvGroupedMatmul { experts: Experts<'a>, exchange_output: bool },
    GroupedMatmulAlltoallv { experts: Experts<'a> },
    KvShuffle(Shuffle),
}

/// Why a call cannot be made: the argument, what it was, and what would do.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(pub String);

/// Makes a call's results, in the order in which the operator returns them. Any more are
/// temporaries, which must live as long as the call.
pub trait Allocator {
    /// The address of a new contiguous tensor on the inputs' device.
    fn allocate(&mut self, shape: &[usize], dtype: DType) -> Result<*mut u8, Refusal>;
}

/// A valid request, with its results allocated and its tensors seen as matrices.
pub struct Call {
    /// What must be the same on every rank, as text that an error can quote.
    pub fingerprint: String,
    /// Where its tensors are.
    pub device: Device,
    /// The matrices.
    pub views: PerOperand<View>,
    pattern: Pattern,
    turns: usize,
    routing: Option<Routing>,
    pair_counts: Option<PairCounts>,
}

impl Call {
    fn new(pattern: Pattern, device: Device, fingerprint: fmt::Arguments<'_>) -> Self {
        // Room for a usual one, so that it is not grown piece by piece.
        let mut text = String::with_capacity(256);
        fmt::write(&mut text, fingerprint).expect("a string takes any text");
        let (views, routing, pair_counts) = Default::default();
        Self { fingerprint: text, device, views, pattern, turns: 0, routing, pair_counts }
    }

    fn bind(&mut self, operand: Operand, view: View) {
        self.views[operand as usize] = Some(view);
    }

    /// What the planner needs to know.
    pub fn problem(&self) -> Problem {
        let operands = self.views.each_ref().map(|view| view.as_ref().map(View::matrix));
        Problem {
            pattern: self.pattern,
            operands,
            turns: self.turns,
            routing: self.routing.clone(),
        }
    }

    /// Checks that all pairs of ranks agree on their routing. It must precede a run of the plan.
    /// `gather` is a call with this one's fingerprint, which joins every rank's bytes.
    pub fn validate(
        &self,
        gather: impl FnOnce(&[u8]) -> shmem_symm::Result<Vec<u8>>,
    ) -> shmem_symm::Result<()> {
        self.pair_counts.as_ref().map_or(Ok(()), |pair_counts| pair_counts.validate(gather))
    }
}

impl Request<'_> {
    /// Checks the request for `rank` of `ranks`, and allocates its results if it is valid.
    pub fn check(
        &self,
        rank: usize,
        ranks: usize,
        allocator: &mut dyn Allocator,
    ) -> Result<Call, Refusal> {
        let context = &mut Context { rank, ranks, allocator };
        match *self {
            Self::AllgatherMatmul { ref matmul, gather_dim, gather_index, gather_output } => {
                dense::allgather_matmul(context, matmul, gather_dim, gather_index, gather_output)
            }
            Self::MatmulReduceScatter { ref matmul, scatter_dim, reduce_op } => {
                dense::matmul_reduce_scatter(context, matmul, scatter_dim, reduce_op)
            }
            Self::MatmulAllreduce { ref matmul, reduce_op } => {
                dense::matmul_allreduce(context, matmul, reduce_op)
            }
            Self::AllGather { ref x, gather_dim } => collective::all_gather(context, x, gather_dim),
            Self::ReduceScatter { ref x, scatter_dim, reduce_op } => {
                collective::reduce_scatter(context, x, scatter_dim, reduce_op)
            }
            Self::AllReduce { ref x, reduce_op } => collective::all_reduce(context, x, reduce_op),
            Self::AlltoallMatmul { ref matmul, exchange_output } => {
                all_to_all::alltoall_matmul(context, matmul, exchange_output)
            }
            Self::MatmulAlltoall { ref matmul } => all_to_all::matmul_alltoall(context, matmul),
            Self::AllToAll { ref x } => all_to_all::all_to_all(context, x),
            Self::AlltoallvGroupedMatmul { ref experts, exchange_output } => {
                experts::alltoallv_grouped_matmul(context, experts, exchange_output)
            }
            Self::GroupedMatmulAlltoallv { ref experts } => {
                experts::grouped_matmul_alltoallv(context, experts)
            }
            Self::KvShuffle(ref shuffle) => kv_shuffle::kv_shuffle(context, shuffle),
        }
    }
}

struct Context<'a> {
    rank: usize,
    ranks: usize,
    allocator: &'a mut dyn Allocator,
}

impl Context<'_> {
    fn result(&mut self, shape: Dims, dtype: DType, device: Device) -> Result<Tensor, Refusal> {
        checks::addressable(&shape, dtype)?;
        let data = self.allocator.allocate(&shape, dtype)?;
        Ok(Tensor::contiguous(data, dtype, device, shape))
    }

    /// Room for arrivals of the type of `like`. Unless they are `returned`, the result in their
    /// place is empty, and they are a temporary.
    fn exchanged(&mut self, shape: Dims, like: &Tensor, returned: bool) -> Result<Tensor, Refusal> {
        if !returned {
            self.result(Dims::from_slice(&[0]), like.dtype, like.device)?;
        }
        self.result(shape, like.dtype, like.device)
    }

    /// `shape` with every rank's `dim` joined.
    fn gathered(&self, shape: &Dims, dim: usize) -> Dims {
        let mut shape = shape.clone();
        shape[dim] = shape[dim].saturating_mul(self.ranks);
        shape
    }

    /// One rank's share along `dim` of the argument called `name`.
    fn scattered(&self, name: &str, shape: &Dims, dim: usize) -> Result<Dims, Refusal> {
        let (mut shard, ranks) = (shape.clone(), self.ranks);
        checks::require!(
            shape[dim].is_multiple_of(ranks),
            "{name} has shape {shape:?}, but its dimension {dim} (scatter_dim) must be divisible \
             by the group's {ranks} ranks"
        );
        shard[dim] /= ranks;
        Ok(shard)
    }
}

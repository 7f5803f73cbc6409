//! What each operator means: which arguments are valid, and what it returns. No tiles here.

mod checks;
mod collective;
mod dense;

use std::fmt;

use crate::layout::View;
use crate::problem::PerOperand;
use crate::tensor::{DType, Device, Dims, Tensor};
use crate::{Operand, Pattern, Problem};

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
}

/// Why a call cannot be made: the argument, what it was, and what would do.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(pub String);

/// Makes a call's results, in the order in which the operator returns them.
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
}

impl Call {
    fn new(pattern: Pattern, device: Device, fingerprint: fmt::Arguments<'_>) -> Self {
        // Room for a usual one, so that it is not grown piece by piece.
        let mut text = String::with_capacity(256);
        fmt::write(&mut text, fingerprint).expect("a string takes any text");
        Self { fingerprint: text, device, views: Default::default(), pattern, turns: 0 }
    }

    fn bind(&mut self, operand: Operand, view: View) {
        self.views[operand as usize] = Some(view);
    }

    /// What the planner needs to know.
    pub fn problem(&self) -> Problem {
        let operands = self.views.each_ref().map(|view| view.as_ref().map(View::matrix));
        Problem { pattern: self.pattern, operands, turns: self.turns }
    }
}

impl Request<'_> {
    /// Checks the request for a group of `ranks`, and allocates its results if it is valid.
    pub fn check(&self, ranks: usize, allocator: &mut dyn Allocator) -> Result<Call, Refusal> {
        let context = &mut Context { ranks, allocator };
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
        }
    }
}

struct Context<'a> {
    ranks: usize,
    allocator: &'a mut dyn Allocator,
}

impl Context<'_> {
    fn result(&mut self, shape: Dims, dtype: DType, device: Device) -> Result<Tensor, Refusal> {
        checks::addressable(&shape, dtype)?;
        let data = self.allocator.allocate(&shape, dtype)?;
        Ok(Tensor::contiguous(data, dtype, device, shape))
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

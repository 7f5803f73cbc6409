//! One method for each operator.

use tch::{Kind, Tensor};

use super::tensors::{describe, dtype, list, optional};
use super::{Group, Result};
use crate::semantics::{Experts, Indices, Matmul, Refusal, Request, Shuffle};

/// `a @ b`, and what goes with it.
#[derive(Clone, Copy, Debug)]
pub struct Product<'a> {
    /// `[..., K]`.
    pub a: &'a Tensor,
    /// `[K, N]`. A transposed one costs no copy.
    pub b: &'a Tensor,
    /// One entry for each column of the result.
    pub bias: Option<&'a Tensor>,
    /// For int8 operands: one for each row of `a`, or one in all.
    pub a_scale: Option<&'a Tensor>,
    /// For int8 operands: one for each column of `b`, or one in all.
    pub b_scale: Option<&'a Tensor>,
    /// How many chunks each rank's rows travel in, or 0 to let the planner choose.
    pub comm_turn: i64,
    /// The result's type, if not the operands' (for int8, bfloat16).
    pub out_kind: Option<Kind>,
}

impl<'a> Product<'a> {
    /// Just `a @ b`.
    pub fn new(a: &'a Tensor, b: &'a Tensor) -> Self {
        Self { a, b, bias: None, a_scale: None, b_scale: None, comm_turn: 0, out_kind: None }
    }

    fn describe(self) -> std::result::Result<Matmul, Refusal> {
        Ok(Matmul {
            a: describe("a", self.a)?,
            b: describe("b", self.b)?,
            bias: optional("bias", self.bias)?,
            a_scale: optional("a_scale", self.a_scale)?,
            b_scale: optional("b_scale", self.b_scale)?,
            comm_turn: self.comm_turn,
            out_dtype: self.out_kind.map(|kind| dtype("out_kind", Some(kind))).transpose()?,
        })
    }
}

/// What [`Group::allgather_matmul`] joins.
#[derive(Clone, Copy, Debug)]
pub enum Gather {
    /// Every rank's `a`, along this dimension.
    A(i64),
    /// Every rank's `b`, along its columns.
    B,
}

/// How ranks' terms combine.
#[derive(Clone, Copy, Debug)]
pub enum ReduceOp {
    /// Their sum.
    Sum,
    /// Their average.
    Avg,
}

impl ReduceOp {
    fn name(self) -> &'static str {
        match self {
            Self::Sum => "sum",
            Self::Avg => "avg",
        }
    }
}

impl Group {
    /// The product with one factor gathered, and that factor, which is empty unless `gather_output`.
    pub fn allgather_matmul(
        &mut self,
        product: Product<'_>,
        gather: Gather,
        gather_output: bool,
    ) -> Result<[Tensor; 2]> {
        let (gather_dim, gather_index) = match gather {
            Gather::A(dim) => (dim, 0),
            Gather::B => (0, 1),
        };
        self.run(|| {
            Ok(Request::AllgatherMatmul {
                matmul: product.describe()?,
                gather_dim,
                gather_index,
                gather_output,
            })
        })
    }

    /// This rank's chunk along `scatter_dim` of all ranks' products combined.
    pub fn matmul_reduce_scatter(
        &mut self,
        product: Product<'_>,
        scatter_dim: i64,
        op: ReduceOp,
    ) -> Result<Tensor> {
        let reduce_op = op.name();
        self.run_for_one(|| {
            Ok(Request::MatmulReduceScatter { matmul: product.describe()?, scatter_dim, reduce_op })
        })
    }

    /// All ranks' products combined.
    pub fn matmul_allreduce(&mut self, product: Product<'_>, op: ReduceOp) -> Result<Tensor> {
        self.run_for_one(|| {
            Ok(Request::MatmulAllreduce { matmul: product.describe()?, reduce_op: op.name() })
        })
    }

    /// Sends row block `j` of `a` to rank `j`. Returns `g @ b + bias` and `g`, the arrivals side by
    /// side.
    pub fn alltoall_matmul(
        &mut self,
        a: &Tensor,
        b: &Tensor,
        bias: Option<&Tensor>,
    ) -> Result<[Tensor; 2]> {
        let product = Product { bias, ..Product::new(a, b) };
        self.run(|| {
            Ok(Request::AlltoallMatmul { matmul: product.describe()?, exchange_output: true })
        })
    }

    /// Sends column block `j` of `a @ b + bias` to rank `j`, and returns the arrivals stacked.
    pub fn matmul_alltoall(
        &mut self,
        a: &Tensor,
        b: &Tensor,
        bias: Option<&Tensor>,
    ) -> Result<Tensor> {
        let product = Product { bias, ..Product::new(a, b) };
        self.run_for_one(|| Ok(Request::MatmulAlltoall { matmul: product.describe()? }))
    }

    /// Sends rows to their experts. Returns each arrival times its expert in `b`, and the arrivals.
    pub fn alltoallv_grouped_matmul(
        &mut self,
        a: &Tensor,
        b: &Tensor,
        send_counts: &[i64],
        recv_counts: &[i64],
    ) -> Result<[Tensor; 2]> {
        self.run(|| {
            let experts =
                Experts { a: describe("a", a)?, b: describe("b", b)?, send_counts, recv_counts };
            Ok(Request::AlltoallvGroupedMatmul { experts, exchange_output: true })
        })
    }

    /// Multiplies rows by their experts in `b`, and sends them back to where they came from.
    pub fn grouped_matmul_alltoallv(
        &mut self,
        a: &Tensor,
        b: &Tensor,
        send_counts: &[i64],
        recv_counts: &[i64],
    ) -> Result<Tensor> {
        self.run_for_one(|| {
            let experts =
                Experts { a: describe("a", a)?, b: describe("b", b)?, send_counts, recv_counts };
            Ok(Request::GroupedMatmulAlltoallv { experts })
        })
    }

    /// Every rank's `x`, joined along `gather_dim`.
    pub fn all_gather(&mut self, x: &Tensor, gather_dim: i64) -> Result<Tensor> {
        self.run_for_one(|| Ok(Request::AllGather { x: describe("x", x)?, gather_dim }))
    }

    /// This rank's chunk along `scatter_dim` of all ranks' `x` combined.
    pub fn reduce_scatter(&mut self, x: &Tensor, scatter_dim: i64, op: ReduceOp) -> Result<Tensor> {
        self.run_for_one(|| {
            Ok(Request::ReduceScatter { x: describe("x", x)?, scatter_dim, reduce_op: op.name() })
        })
    }

    /// All ranks' `x` combined.
    pub fn all_reduce(&mut self, x: &Tensor, op: ReduceOp) -> Result<Tensor> {
        self.run_for_one(|| Ok(Request::AllReduce { x: describe("x", x)?, reduce_op: op.name() }))
    }

    /// Sends block `j` of dimension 0 to rank `j`, and returns the arrivals in rank order.
    pub fn all_to_all(&mut self, x: &Tensor) -> Result<Tensor> {
        self.run_for_one(|| Ok(Request::AllToAll { x: describe("x", x)? }))
    }

    /// Copies each sender's blocks `src_blocks[i]` to its partner's `dst_blocks[i]`. The table has
    /// each rank's partner or -1, and 0 to send or 1 to receive.
    pub fn kv_shuffle(
        &mut self,
        k_cache: &mut Tensor,
        v_cache: &mut Tensor,
        shuffle_table: &[[i64; 2]],
        src_blocks: &[i64],
        dst_blocks: &[i64],
    ) -> Result<()> {
        let request = || {
            Ok(Request::KvShuffle(Shuffle {
                k_cache: describe("k_cache", k_cache)?,
                v_cache: describe("v_cache", v_cache)?,
                shuffle_table: Indices::new(&[shuffle_table.len(), 2], shuffle_table.concat()),
                src_blocks: list(src_blocks),
                dst_blocks: list(dst_blocks),
            }))
        };
        self.run(request).map(|[]| ())
    }

    fn run_for_one<'a>(
        &mut self,
        request: impl FnOnce() -> std::result::Result<Request<'a>, Refusal>,
    ) -> Result<Tensor> {
        self.run(request).map(|[result]| result)
    }
}

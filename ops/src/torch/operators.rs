//! One method for each operator.

use tch::{Kind, Tensor};

use super::tensors::{describe, dtype, list, optional};
use super::{Group, Result};
use crate::call::{Arguments, Indices, Operator, Refusal};
use crate::operators::*;

type Described = std::result::Result<Arguments, Refusal>;

/// `a @ b`, and what goes with it.
#[derive(Clone, Copy, Debug)]
pub struct Product<'a> {
    /// `[..., K]`.
    pub a: &'a Tensor,
    /// `[K, N]`. A transposed one costs no copy. Beside a floating-point `a` it may be quantised:
    /// int8, or int4 packed in a uint8 `[K / 2, N]`.
    pub b: &'a Tensor,
    /// One entry for each column of the result.
    pub bias: Option<&'a Tensor>,
    /// For int8 operands: one for each row of `a`, or one in all.
    pub a_scale: Option<&'a Tensor>,
    /// For int8 operands: one for each column of `b`, or one in all. For a quantised `b`, which
    /// needs it: `[N]`, `[G, N]` for G groups of rows, or `[G, N, 2]` with a zero after each scale.
    pub b_scale: Option<&'a Tensor>,
    /// How many chunks each rank's rows travel in, or 0 to let the planner choose.
    pub comm_turn: i64,
    /// The result's type, if not that of `a` (for int8, bfloat16).
    pub out_kind: Option<Kind>,
}

impl<'a> Product<'a> {
    /// Just `a @ b`.
    pub fn new(a: &'a Tensor, b: &'a Tensor) -> Self {
        Self { a, b, bias: None, a_scale: None, b_scale: None, comm_turn: 0, out_kind: None }
    }

    fn describe(self) -> Described {
        Ok(tensor("a", self.a)?
            .with("b", describe("b", self.b)?)
            .with("bias", optional("bias", self.bias)?)
            .with("a_scale", optional("a_scale", self.a_scale)?)
            .with("b_scale", optional("b_scale", self.b_scale)?)
            .with("comm_turn", self.comm_turn)
            .with(
                "out_dtype",
                self.out_kind.map(|kind| dtype("out_kind", Some(kind))).transpose()?,
            ))
    }
}

/// One rank's experts, each of which computes `(activation(x @ gate) * (x @ up)) @ down`.
#[derive(Clone, Copy, Debug)]
pub struct GatedExperts<'a> {
    /// `[E, H, 2 * I]`, the gate's columns first.
    pub gate_up: &'a Tensor,
    /// `[E, I, H]`.
    pub down: &'a Tensor,
    /// For a quantised `gate_up`.
    pub gate_up_scale: Option<&'a Tensor>,
    /// For a quantised `down`.
    pub down_scale: Option<&'a Tensor>,
    /// `"silu"`, `"gelu"` or `"relu"`.
    pub activation: &'a str,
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
        let (name, value) = match gather {
            Gather::A(dim) => ("gather_dim", dim),
            Gather::B => ("gather_index", 1),
        };
        self.run(&allgather_matmul::OPERATOR, || {
            Ok(product.describe()?.with(name, value).with("gather_output", gather_output))
        })
    }

    /// This rank's chunk along `scatter_dim` of all ranks' products combined.
    pub fn matmul_reduce_scatter(
        &mut self,
        product: Product<'_>,
        scatter_dim: i64,
        op: ReduceOp,
    ) -> Result<Tensor> {
        self.run_for_one(&matmul_reduce_scatter::OPERATOR, || {
            Ok(product.describe()?.with("scatter_dim", scatter_dim).with("reduce_op", op.name()))
        })
    }

    /// All ranks' products combined.
    pub fn matmul_allreduce(&mut self, product: Product<'_>, op: ReduceOp) -> Result<Tensor> {
        self.run_for_one(&matmul_allreduce::OPERATOR, || {
            Ok(product.describe()?.with("reduce_op", op.name()))
        })
    }

    /// `rms_norm(h, gamma, eps)` and `h`, which is the sum of all ranks' products plus `residual`.
    /// The product's `comm_turn` and `out_kind` are not used.
    pub fn matmul_allreduce_rms_norm(
        &mut self,
        product: Product<'_>,
        residual: &Tensor,
        gamma: &Tensor,
        eps: f64,
    ) -> Result<[Tensor; 2]> {
        self.run(&matmul_allreduce_rms_norm::OPERATOR, || {
            let given = Product { comm_turn: 0, out_kind: None, ..product }.describe()?;
            let given = given.with("residual", describe("residual", residual)?);
            Ok(given.with("gamma", describe("gamma", gamma)?).with("eps", eps))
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
        self.run(&alltoall_matmul::OPERATOR, || Product { bias, ..Product::new(a, b) }.describe())
    }

    /// Sends column block `j` of `a @ b + bias` to rank `j`, and returns the arrivals stacked.
    pub fn matmul_alltoall(
        &mut self,
        a: &Tensor,
        b: &Tensor,
        bias: Option<&Tensor>,
    ) -> Result<Tensor> {
        let product = Product { bias, ..Product::new(a, b) };
        self.run_for_one(&matmul_alltoall::OPERATOR, || product.describe())
    }

    /// Sends rows to their experts. Returns each arrival times its expert in `b`, and the arrivals.
    pub fn alltoallv_grouped_matmul(
        &mut self,
        a: &Tensor,
        b: &Tensor,
        send_counts: &[i64],
        recv_counts: &[i64],
    ) -> Result<[Tensor; 2]> {
        self.run(&alltoallv_grouped_matmul::OPERATOR, || experts(a, b, send_counts, recv_counts))
    }

    /// Multiplies rows by their experts in `b`, and sends them back to where they came from.
    pub fn grouped_matmul_alltoallv(
        &mut self,
        a: &Tensor,
        b: &Tensor,
        send_counts: &[i64],
        recv_counts: &[i64],
    ) -> Result<Tensor> {
        let arguments = || experts(a, b, send_counts, recv_counts);
        self.run_for_one(&grouped_matmul_alltoallv::OPERATOR, arguments)
    }

    /// Every rank's `x`, joined along `gather_dim`.
    pub fn all_gather(&mut self, x: &Tensor, gather_dim: i64) -> Result<Tensor> {
        self.run_for_one(&all_gather::OPERATOR, || {
            Ok(tensor("x", x)?.with("gather_dim", gather_dim))
        })
    }

    /// This rank's chunk along `scatter_dim` of all ranks' `x` combined.
    pub fn reduce_scatter(&mut self, x: &Tensor, scatter_dim: i64, op: ReduceOp) -> Result<Tensor> {
        self.run_for_one(&reduce_scatter::OPERATOR, || {
            Ok(tensor("x", x)?.with("scatter_dim", scatter_dim).with("reduce_op", op.name()))
        })
    }

    /// All ranks' `x` combined.
    pub fn all_reduce(&mut self, x: &Tensor, op: ReduceOp) -> Result<Tensor> {
        self.run_for_one(&all_reduce::OPERATOR, || Ok(tensor("x", x)?.with("reduce_op", op.name())))
    }

    /// Sends block `j` of dimension 0 to rank `j`, and returns the arrivals in rank order.
    pub fn all_to_all(&mut self, x: &Tensor) -> Result<Tensor> {
        self.run_for_one(&all_to_all::OPERATOR, || tensor("x", x))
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
        let table = Indices::new(&[shuffle_table.len(), 2], shuffle_table.concat());
        let arguments = || {
            Ok(tensor("k_cache", k_cache)?
                .with("v_cache", describe("v_cache", v_cache)?)
                .with("shuffle_table", table)
                .with("src_blocks", list(src_blocks))
                .with("dst_blocks", list(dst_blocks)))
        };
        self.run(&kv_shuffle::OPERATOR, arguments).map(|[]| ())
    }

    /// Sends each token of `x` to the experts that it has chosen. Returns the rows that came here, how
    /// many each expert has, and a handle for [`Self::moe_combine`]. `max_tokens` may be 0.
    pub fn moe_dispatch(
        &mut self,
        x: &Tensor,
        expert_ids: &Tensor,
        num_experts: i64,
        max_tokens: i64,
    ) -> Result<[Tensor; 3]> {
        let arguments = || Ok(choices(x, expert_ids, max_tokens)?.with("num_experts", num_experts));
        self.run(&moe_dispatch::OPERATOR, arguments)
    }

    /// Returns a row of `y` for each dispatched row, and sums each token's with its `weights`.
    pub fn moe_combine(&mut self, y: &Tensor, weights: &Tensor, handle: &Tensor) -> Result<Tensor> {
        self.run_for_one(&moe_combine::OPERATOR, || {
            Ok(tensor("y", y)?
                .with("weights", describe("weights", weights)?)
                .with("handle", describe("handle", handle)?))
        })
    }

    /// A whole layer of gated experts. `max_tokens` may be 0.
    pub fn moe_ffn(
        &mut self,
        x: &Tensor,
        expert_ids: &Tensor,
        weights: &Tensor,
        experts: GatedExperts<'_>,
        max_tokens: i64,
    ) -> Result<Tensor> {
        self.run_for_one(&moe_ffn::OPERATOR, || {
            Ok(choices(x, expert_ids, max_tokens)?
                .with("weights", describe("weights", weights)?)
                .with("gate_up", describe("gate_up", experts.gate_up)?)
                .with("down", describe("down", experts.down)?)
                .with("gate_up_scale", optional("gate_up_scale", experts.gate_up_scale)?)
                .with("down_scale", optional("down_scale", experts.down_scale)?)
                .with("activation", experts.activation))
        })
    }

    fn run_for_one(
        &mut self,
        operator: &Operator,
        arguments: impl FnOnce() -> Described,
    ) -> Result<Tensor> {
        self.run(operator, arguments).map(|[result]| result)
    }
}

/// Arguments that so far are just that tensor.
fn tensor(name: &'static str, tensor: &Tensor) -> Described {
    Ok(Arguments::default().with(name, describe(name, tensor)?))
}

fn choices(x: &Tensor, expert_ids: &Tensor, max_tokens: i64) -> Described {
    Ok(tensor("x", x)?
        .with("expert_ids", describe("expert_ids", expert_ids)?)
        .with("max_tokens", max_tokens))
}

fn experts(a: &Tensor, b: &Tensor, send_counts: &[i64], recv_counts: &[i64]) -> Described {
    Ok(Product::new(a, b)
        .describe()?
        .with("send_counts", send_counts)
        .with("recv_counts", recv_counts))
}

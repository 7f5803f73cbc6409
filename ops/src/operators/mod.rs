//! The operators, each defined in one module. All else reads [`REGISTRY`].

pub mod all_gather;
pub mod all_reduce;
pub mod all_to_all;
pub mod allgather_matmul;
pub mod alltoall_matmul;
pub mod alltoallv_grouped_matmul;
pub mod grouped_matmul_alltoallv;
pub mod kv_shuffle;
pub mod matmul;
pub mod matmul_allreduce;
pub mod matmul_allreduce_rms_norm;
pub mod matmul_alltoall;
pub mod matmul_reduce_scatter;
pub mod moe_combine;
pub mod moe_dispatch;
pub mod moe_ffn;
pub mod reduce_scatter;
mod shared;

use crate::call::Operator;

/// Every operator. Those whose names start with `_` are the package's own.
pub static REGISTRY: &[&Operator] = &[
    &allgather_matmul::OPERATOR,
    &matmul_reduce_scatter::OPERATOR,
    &matmul_allreduce::OPERATOR,
    &matmul_allreduce_rms_norm::OPERATOR,
    &matmul::OPERATOR,
    &all_gather::OPERATOR,
    &reduce_scatter::OPERATOR,
    &all_reduce::OPERATOR,
    &alltoall_matmul::OPERATOR,
    &matmul_alltoall::OPERATOR,
    &all_to_all::OPERATOR,
    &alltoallv_grouped_matmul::OPERATOR,
    &grouped_matmul_alltoallv::OPERATOR,
    &moe_dispatch::OPERATOR,
    &moe_combine::OPERATOR,
    &moe_ffn::OPERATOR,
    &kv_shuffle::OPERATOR,
];

/// The operator with that name.
pub fn named(name: &str) -> Option<&'static Operator> {
    REGISTRY.iter().copied().find(|operator| operator.name == name)
}

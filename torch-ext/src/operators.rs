//! The table of operators: each one's schema, and how its arguments become a request.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

use shmem_ops::semantics::{Experts, Matmul, Refusal, Request, Shuffle};

use crate::arguments::{Arguments, Parameter};

type Reader = for<'a> fn(&'a Arguments<'_>) -> Result<Request<'a>, Refusal>;

pub struct Operator {
    pub name: &'static str,
    /// The schema after the name.
    pub schema: String,
    pub parameters: Vec<Parameter>,
    /// How many tensors it returns.
    pub results: usize,
    pub request: Reader,
    /// Whether other ranks take part.
    pub has_group: bool,
    pub fused_calls: Counter,
    pub serial_calls: Counter,
}

#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

pub static OPERATORS: LazyLock<Vec<Operator>> = LazyLock::new(|| {
    let dense = |options: &str, results: &str| {
        format!(
            "(Tensor a, Tensor b, str group=\"\", Tensor? bias=None, Tensor? a_scale=None, \
             Tensor? b_scale=None, *, {options}, int comm_turn=0, ScalarType? out_dtype=None) \
             -> {results}"
        )
    };
    let plain = |options: &str| format!("(Tensor x, str group=\"\", *, {options}) -> Tensor");
    let local = "(Tensor a, Tensor b, Tensor? bias=None, *, ScalarType? out_dtype=None) -> Tensor";
    let gather_options = "int gather_dim=0, int gather_index=0, bool gather_output=True";
    let scatter_options = "int scatter_dim=0, str reduce_op=\"sum\"";
    let reduce_options = "str reduce_op=\"sum\"";
    let product =
        |rest: &str| format!("(Tensor a, Tensor b, str group=\"\", Tensor? bias=None{rest}");
    let grouped = |rest: &str| {
        format!(
            "(Tensor a, Tensor b, SymInt[] send_counts, SymInt[] recv_counts, str group=\"\"{rest}"
        )
    };
    let with_arrivals = ", *, bool exchange_output=True) -> (Tensor, Tensor)";
    let shuffle = "(Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor shuffle_table, \
                   Tensor src_blocks, Tensor dst_blocks, str group=\"\") -> ()";
    vec![
        operator("allgather_matmul", dense(gather_options, "(Tensor, Tensor)"), |args| {
            Ok(Request::AllgatherMatmul {
                matmul: matmul(args)?,
                gather_dim: args.int("gather_dim"),
                gather_index: args.int("gather_index"),
                gather_output: args.bool("gather_output"),
            })
        }),
        operator("matmul_reduce_scatter", dense(scatter_options, "Tensor"), |args| {
            Ok(Request::MatmulReduceScatter {
                matmul: matmul(args)?,
                scatter_dim: args.int("scatter_dim"),
                reduce_op: args.str("reduce_op"),
            })
        }),
        operator("matmul_allreduce", dense(reduce_options, "Tensor"), |args| {
            Ok(Request::MatmulAllreduce { matmul: matmul(args)?, reduce_op: args.str("reduce_op") })
        }),
        // For backward passes and layers. On one rank, an all-reduce is the product itself.
        operator("_matmul", local.into(), |args| {
            let matmul =
                Matmul { out_dtype: args.optional_dtype("out_dtype")?, ..plain_matmul(args)? };
            Ok(Request::MatmulAllreduce { matmul, reduce_op: "sum" })
        }),
        operator("all_gather", plain("int gather_dim=0"), |args| {
            Ok(Request::AllGather { x: args.tensor("x")?, gather_dim: args.int("gather_dim") })
        }),
        operator("reduce_scatter", plain(scatter_options), |args| {
            Ok(Request::ReduceScatter {
                x: args.tensor("x")?,
                scatter_dim: args.int("scatter_dim"),
                reduce_op: args.str("reduce_op"),
            })
        }),
        operator("all_reduce", plain(reduce_options), |args| {
            Ok(Request::AllReduce { x: args.tensor("x")?, reduce_op: args.str("reduce_op") })
        }),
        operator("alltoall_matmul", product(with_arrivals), |args| {
            let exchange_output = args.bool("exchange_output");
            Ok(Request::AlltoallMatmul { matmul: plain_matmul(args)?, exchange_output })
        }),
        operator("matmul_alltoall", product(") -> Tensor"), |args| {
            Ok(Request::MatmulAlltoall { matmul: plain_matmul(args)? })
        }),
        operator("all_to_all", "(Tensor x, str group=\"\") -> Tensor".into(), |args| {
            Ok(Request::AllToAll { x: args.tensor("x")? })
        }),
        operator("alltoallv_grouped_matmul", grouped(with_arrivals), |args| {
            let exchange_output = args.bool("exchange_output");
            Ok(Request::AlltoallvGroupedMatmul { experts: experts(args)?, exchange_output })
        }),
        operator("grouped_matmul_alltoallv", grouped(") -> Tensor"), |args| {
            Ok(Request::GroupedMatmulAlltoallv { experts: experts(args)? })
        }),
        operator("kv_shuffle", shuffle.into(), |args| {
            Ok(Request::KvShuffle(Shuffle {
                k_cache: args.tensor("k_cache")?,
                v_cache: args.tensor("v_cache")?,
                shuffle_table: args.indices("shuffle_table")?,
                src_blocks: args.indices("src_blocks")?,
                dst_blocks: args.indices("dst_blocks")?,
            }))
        }),
    ]
});

fn operator(name: &'static str, schema: String, request: Reader) -> Operator {
    let (parameters, fused_calls, serial_calls) =
        (Parameter::list(&schema), Counter::default(), Counter::default());
    let has_group = parameters.iter().any(|parameter| parameter.name == "group");
    let results = schema.rsplit("->").next().map_or(0, |text| text.matches("Tensor").count());
    Operator { name, schema, parameters, results, request, has_group, fused_calls, serial_calls }
}

fn experts<'a>(args: &'a Arguments<'_>) -> Result<Experts<'a>, Refusal> {
    let (send_counts, recv_counts) = (args.ints("send_counts"), args.ints("recv_counts"));
    Ok(Experts { a: args.tensor("a")?, b: args.tensor("b")?, send_counts, recv_counts })
}

fn plain_matmul(args: &Arguments<'_>) -> Result<Matmul, Refusal> {
    Ok(Matmul::new(args.tensor("a")?, args.tensor("b")?, args.optional_tensor("bias")?))
}

fn matmul(args: &Arguments<'_>) -> Result<Matmul, Refusal> {
    Ok(Matmul {
        a_scale: args.optional_tensor("a_scale")?,
        b_scale: args.optional_tensor("b_scale")?,
        comm_turn: args.int("comm_turn"),
        out_dtype: args.optional_dtype("out_dtype")?,
        ..plain_matmul(args)?
    })
}

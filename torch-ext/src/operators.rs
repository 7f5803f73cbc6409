//! The table of operators: each one's schema, and how its arguments become a request.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

use shmem_ops::semantics::{Matmul, Refusal, Request};

use crate::arguments::{Arguments, Parameter};

type Reader = for<'a> fn(&'a Arguments<'_>) -> Result<Request<'a>, Refusal>;

pub struct Operator {
    pub name: &'static str,
    /// The schema after the name.
    pub schema: String,
    pub parameters: Vec<Parameter>,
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
            let matmul = Matmul {
                a: args.tensor("a")?,
                b: args.tensor("b")?,
                bias: args.optional_tensor("bias")?,
                a_scale: None,
                b_scale: None,
                comm_turn: 0,
                out_dtype: args.optional_dtype("out_dtype")?,
            };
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
    ]
});

fn operator(name: &'static str, schema: String, request: Reader) -> Operator {
    let (parameters, fused_calls, serial_calls) =
        (Parameter::list(&schema), Counter::default(), Counter::default());
    let has_group = parameters.iter().any(|parameter| parameter.name == "group");
    Operator { name, schema, parameters, request, has_group, fused_calls, serial_calls }
}

fn matmul(args: &Arguments<'_>) -> Result<Matmul, Refusal> {
    Ok(Matmul {
        a: args.tensor("a")?,
        b: args.tensor("b")?,
        bias: args.optional_tensor("bias")?,
        a_scale: args.optional_tensor("a_scale")?,
        b_scale: args.optional_tensor("b_scale")?,
        comm_turn: args.int("comm_turn"),
        out_dtype: args.optional_dtype("out_dtype")?,
    })
}

//! A call that nobody makes: its target, and each rank's request on tensors without memory.

use serde::Deserialize;
use shmem_symm::{BANKS, MAX_RANKS};

use crate::analysis::model::{Machine, Target};
use crate::semantics::{Allocator, Call, Experts, Indices, Matmul, Refusal, Request, Shuffle};
use crate::tensor::{DType, Device, Tensor};
use crate::{Hosts, Profile};

/// Each rank's request lists a shuffle's blocks one by one.
const MAX_BLOCKS: usize = 1 << 16;

/// The flags of `shmem-ops explain`, which docs/tools.md describes.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Question {
    pub operator: String,
    pub m: usize,
    pub k: usize,
    pub n: usize,
    pub ranks: usize,
    pub dtype: String,
    pub target: String,
    pub bias: bool,
    pub gather_output: bool,
    pub comm_turn: i64,
    pub experts: usize,
    pub workspace_mb: usize,
    pub blocks: Option<usize>,
    pub threads: usize,
    pub hosts: usize,
    pub link_gbit_s: Option<f64>,
    pub gflops: Option<f64>,
    pub rank: usize,
    pub verify: bool,
}

/// One rank's call, with its tensors as text.
pub struct Asked {
    pub call: Call,
    pub inputs: Vec<(&'static str, String)>,
    pub results: Vec<String>,
}

impl Question {
    pub fn target(&self) -> Result<Target, String> {
        let Self { ranks, hosts, threads, .. } = *self;
        let most_ranks = if self.target == "a2" { Profile::A2_MAX_RANKS } else { MAX_RANKS };
        let (blocks, workspace_mb) = (self.blocks, self.workspace_mb);
        for (flag, value, range) in [
            ("ranks", ranks, 1..=most_ranks),
            ("rank", self.rank, 0..=ranks.saturating_sub(1)),
            ("hosts", hosts, 1..=ranks),
            ("threads", threads, 1..=256),
            ("blocks", blocks.unwrap_or(2), 2..=64),
            ("experts", self.experts, 1..=1024),
            ("workspace-mb", workspace_mb, 1..=1 << 20),
        ] {
            if !range.contains(&value) {
                let (least, most, target) = (range.start(), range.end(), &self.target);
                return Err(format!(
                    "--{flag} is {value}, but must be {least} to {most} on {target}"
                ));
            }
        }
        let bank_bytes = (workspace_mb << 20) / BANKS;
        let link_bytes_per_s = self.link_gbit_s.map(|rate| rate * 1e9 / 8.0);
        let mut target = match &*self.target {
            "a2" => Target::a2(ranks, bank_bytes, blocks.unwrap_or(20)),
            "a3" => Target::a3(ranks, bank_bytes, blocks.unwrap_or(24)),
            "cpu" => {
                let hosts = Hosts::new((0..ranks).map(|rank| rank * hosts / ranks));
                let rate = link_bytes_per_s.unwrap_or(Machine::CPU.link_bytes_per_s);
                let profile = Profile::cpu(ranks, bank_bytes, threads, 0).across(hosts, rate);
                Target { profile, machine: Machine { threads: Some(threads), ..Machine::CPU } }
            }
            other => return Err(format!("--target is {other:?}, but must be cpu, a2 or a3")),
        };
        let machine = &mut target.machine;
        machine.link_bytes_per_s = link_bytes_per_s.unwrap_or(machine.link_bytes_per_s);
        if let Some(gflops) = self.gflops {
            (machine.flops_per_s, machine.int8_gain) = (gflops * 1e9, 1.0);
        }
        Ok(target)
    }

    /// The call that `rank` makes.
    pub fn ask(&self, rank: usize) -> Result<Asked, String> {
        let Self { m, k, n, ranks, experts, .. } = *self;
        let dtypes = [DType::F16, DType::BF16, DType::F32, DType::I8];
        let dtype = dtypes.into_iter().find(|dtype| dtype.name == self.dtype);
        let dtype = dtype.ok_or_else(|| format!("--dtype {:?} is not known", self.dtype))?;
        let share = |flag: &str, size: usize| match size.is_multiple_of(ranks) {
            true => Ok(size / ranks),
            false => Err(format!("--{flag} is {size}, but must be divisible by the {ranks} ranks")),
        };
        let mut inputs = Inputs { dtype, described: Vec::new() };
        let counts;
        let (reduce_op, exchange_output) = ("sum", self.gather_output);
        let request = match &*self.operator {
            "allgather_matmul" => Request::AllgatherMatmul {
                matmul: inputs.matmul(self, [share("m", m)?, k]),
                gather_dim: 0,
                gather_index: 0,
                gather_output: self.gather_output,
            },
            "matmul_reduce_scatter" => {
                let matmul = inputs.matmul(self, [share("m", m)? * ranks, k]);
                Request::MatmulReduceScatter { matmul, scatter_dim: 0, reduce_op }
            }
            "matmul_allreduce" => {
                Request::MatmulAllreduce { matmul: inputs.matmul(self, [m, k]), reduce_op }
            }
            "alltoall_matmul" => {
                let matmul = inputs.matmul(self, [ranks * m, share("k", k)?]);
                Request::AlltoallMatmul { matmul, exchange_output }
            }
            "matmul_alltoall" => {
                share("n", n)?;
                Request::MatmulAlltoall { matmul: inputs.matmul(self, [m, k]) }
            }
            name @ ("alltoallv_grouped_matmul" | "grouped_matmul_alltoallv") => {
                // Every rank spreads its rows over every rank's experts in the same even way.
                let rows = share("m", m)?;
                let count =
                    |index| (rows / experts + usize::from(index % experts < rows % experts)) as i64;
                counts = (0..ranks * experts).map(count).collect::<Vec<_>>();
                let (a, b) = (inputs.add("a", &[m, k]), inputs.add("b", &[experts, k, n]));
                let experts = Experts { a, b, send_counts: &counts, recv_counts: &counts };
                match name.starts_with("alltoallv") {
                    true => Request::AlltoallvGroupedMatmul { experts, exchange_output },
                    false => Request::GroupedMatmulAlltoallv { experts },
                }
            }
            "all_gather" => {
                Request::AllGather { x: inputs.add("x", &[share("m", m)?, k]), gather_dim: 0 }
            }
            "reduce_scatter" => {
                let x = inputs.add("x", &[share("m", m)? * ranks, k]);
                Request::ReduceScatter { x, scatter_dim: 0, reduce_op }
            }
            "all_reduce" => Request::AllReduce { x: inputs.add("x", &[m, k]), reduce_op },
            "all_to_all" => Request::AllToAll { x: inputs.add("x", &[share("m", m)? * ranks, k]) },
            "kv_shuffle" if m > MAX_BLOCKS => {
                return Err(format!("--m is {m}, but must be at most {MAX_BLOCKS} blocks"));
            }
            "kv_shuffle" => {
                // Each even rank sends all its blocks to the next.
                let entry = |rank: usize| {
                    [if rank ^ 1 < ranks { rank as i64 ^ 1 } else { -1 }, rank as i64 % 2]
                };
                let blocks = Indices::new(&[m], (0..m as i64).collect());
                Request::KvShuffle(Shuffle {
                    k_cache: inputs.add("k_cache", &[m, k]),
                    v_cache: inputs.add("v_cache", &[m, k]),
                    shuffle_table: Indices::new(&[ranks, 2], (0..ranks).flat_map(entry).collect()),
                    src_blocks: blocks.clone(),
                    dst_blocks: blocks,
                })
            }
            other => return Err(format!("there is no operator {other:?}")),
        };
        let mut results = Results(Vec::new());
        let call = request.check(rank, ranks, &mut results).map_err(|refusal| refusal.0)?;
        Ok(Asked { call, inputs: inputs.described, results: results.0 })
    }
}

struct Inputs {
    dtype: DType,
    described: Vec<(&'static str, String)>,
}

impl Inputs {
    fn add(&mut self, name: &'static str, shape: &[usize]) -> Tensor {
        self.add_typed(name, shape, self.dtype)
    }

    fn add_typed(&mut self, name: &'static str, shape: &[usize], dtype: DType) -> Tensor {
        let tensor = hollow(shape, dtype);
        self.described.push((name, tensor.to_string()));
        tensor
    }

    fn matmul(&mut self, question: &Question, a: [usize; 2]) -> Matmul {
        let Question { k, n, comm_turn, .. } = *question;
        let (rows, is_int8) = (a[0], self.dtype == DType::I8);
        let (a, b) = (self.add("a", &a), self.add("b", &[k, n]));
        let bias_dtype = if is_int8 { DType::BF16 } else { self.dtype };
        let bias = question.bias.then(|| self.add_typed("bias", &[n], bias_dtype));
        let [a_scale, b_scale] = [("a_scale", rows), ("b_scale", n)]
            .map(|(name, len)| is_int8.then(|| self.add_typed(name, &[len], DType::F32)));
        Matmul { a_scale, b_scale, comm_turn, ..Matmul::new(a, b, bias) }
    }
}

struct Results(Vec<String>);

impl Allocator for Results {
    fn allocate(&mut self, shape: &[usize], dtype: DType) -> Result<*mut u8, Refusal> {
        self.0.push(hollow(shape, dtype).to_string());
        Ok(std::ptr::null_mut())
    }
}

fn hollow(shape: &[usize], dtype: DType) -> Tensor {
    Tensor::contiguous(std::ptr::null_mut(), dtype, Device::CPU, shape.into())
}

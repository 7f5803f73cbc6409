//! A call that nobody makes: its target, and each rank's request on tensors without memory.

use serde::Deserialize;
use shmem_symm::{BANKS, MAX_RANKS};

use crate::analysis::model::{Machine, Target};
use crate::call::{Call, NoMemory, Sample};
use crate::ir::{Hosts, Profile};
use crate::operators;
use crate::tensor::DType;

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
pub struct SampleCall {
    pub call: Call,
    pub inputs: Vec<(&'static str, String)>,
    pub results: Vec<String>,
}

impl Question {
    pub fn target(&self) -> Result<Target, String> {
        let Self { ranks, hosts, threads, .. } = *self;
        let most_ranks =
            if self.target == "a2" { Profile::A2_MAX_RANKS * hosts.max(1) } else { MAX_RANKS }
                .min(MAX_RANKS);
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
        let hosts = Hosts::new((0..ranks).map(|rank| rank * hosts / ranks));
        let mut target = match &*self.target {
            "a2" => Target::a2(ranks, bank_bytes, blocks.unwrap_or(20)),
            "a3" => Target::a3(ranks, bank_bytes, blocks.unwrap_or(24)),
            "cpu" => {
                let rate = link_bytes_per_s.unwrap_or(Machine::CPU.link_bytes_per_s);
                let profile = Profile::cpu(ranks, bank_bytes, threads, 0).across(hosts, rate);
                Target { profile, machine: Machine { threads: Some(threads), ..Machine::CPU } }
            }
            other => return Err(format!("--target is {other:?}, but must be cpu, a2 or a3")),
        };
        let Target { profile, machine } = &mut target;
        let has_roce = !profile.shared_memory && hosts.are_several();
        if has_roce {
            profile.hosts = hosts;
        }
        let slowest =
            if has_roce { &mut machine.roce_bytes_per_s } else { &mut machine.link_bytes_per_s };
        *slowest = link_bytes_per_s.unwrap_or(*slowest);
        if let Some(gflops) = self.gflops {
            (machine.flops_per_s, machine.int8_gain) = (gflops * 1e9, 1.0);
        }
        Ok(target)
    }

    /// The call that `rank` makes.
    pub fn ask(&self, rank: usize) -> Result<SampleCall, String> {
        let Self { m, k, n, ranks, experts, bias, gather_output, comm_turn, .. } = *self;
        let dtype = DType::named(&self.dtype);
        let dtype = dtype.ok_or_else(|| format!("--dtype {:?} is not known", self.dtype))?;
        let operator = operators::named(&self.operator);
        let operator =
            operator.ok_or_else(|| format!("there is no operator {:?}", self.operator))?;
        let sample = Sample { m, k, n, dtype, bias, gather_output, comm_turn, experts, ranks };
        let arguments = operator.sample(&sample).map_err(|refusal| refusal.0)?;
        let mut results = NoMemory::default();
        Ok(SampleCall {
            call: operator
                .check(&arguments, rank, ranks, &mut results)
                .map_err(|refusal| refusal.0)?,
            inputs: arguments.tensors().map(|(name, tensor)| (name, tensor.to_string())).collect(),
            results: results.0.iter().map(ToString::to_string).collect(),
        })
    }
}

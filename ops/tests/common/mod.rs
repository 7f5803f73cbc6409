//! Seeded random problems, and targets so small that tiny problems take many rounds.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use shmem_ops::call::{Arguments, NoMemory, Operator, Problem, Sample};
use shmem_ops::ir::{Elem, Hosts, Matrix, Plan, Profile};
use shmem_ops::operators::*;
use shmem_ops::tensor::DType;

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// A collective, with or without a matmul.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pattern {
    AllGather,
    ReduceScatter,
    AllReduce,
}

pub const PATTERNS: [Pattern; 3] = [Pattern::AllGather, Pattern::ReduceScatter, Pattern::AllReduce];

/// A problem whose shards have `m` rows. `n` is the width of the weight, if there is one.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub pattern: Pattern,
    pub m: usize,
    pub k: usize,
    pub n: Option<usize>,
    pub bias: bool,
    pub keep_gathered: bool,
    pub turns: usize,
    /// Whether a plain all-reduce overwrites its input.
    pub in_place: bool,
}

impl Case {
    pub fn problem(self, ranks: usize) -> Problem {
        let Self { pattern, m, k, n, bias, keep_gathered, turns, in_place } = self;
        let x = Matrix { rows: m, cols: k, elem: Elem::F32 };
        let (operator, m) = match (pattern, n) {
            (Pattern::AllGather, None) => return all_gather::problem(x, ranks * m),
            (Pattern::ReduceScatter, None) => return reduce_scatter::problem(ranks * m, x),
            (Pattern::AllReduce, None) if in_place => {
                return Problem::new(&all_reduce::OPERATOR, &[(all_reduce::IN_PLACE, x)]);
            }
            (Pattern::AllReduce, None) => return all_reduce::problem(x),
            (Pattern::AllGather, _) => (&allgather_matmul::OPERATOR, ranks * m),
            (Pattern::ReduceScatter, _) => (&matmul_reduce_scatter::OPERATOR, ranks * m),
            (Pattern::AllReduce, _) => (&matmul_allreduce::OPERATOR, m),
        };
        let usual = Sample::new([m, k, n.unwrap_or(0)], DType::F32, ranks);
        let sample =
            Sample { bias, gather_output: keep_gathered, comm_turn: turns as i64, ..usual };
        problem(operator, &operator.sample(&sample).unwrap(), 0, ranks)
    }

    pub fn plans(self, profile: &Profile) -> Vec<Plan> {
        let problem = self.problem(profile.ranks);
        (0..profile.ranks).map(|rank| problem.plan(profile, rank)).collect()
    }
}

pub fn problem(operator: &Operator, arguments: &Arguments, rank: usize, ranks: usize) -> Problem {
    operator.check(arguments, rank, ranks, &mut NoMemory::default()).unwrap().problem
}

/// Cases with sides up to `longest`, often empty or very short.
pub fn cases(longest: usize) -> impl Strategy<Value = Case> {
    let side = move || prop_oneof![1 => Just(0), 5 => 1..4_usize, 14 => 1..=longest];
    let turns = prop_oneof![Just(0), 0..6_usize];
    let n = prop::option::weighted(0.7, side());
    (prop::sample::select(&PATTERNS[..]), side(), side(), n, any::<[bool; 3]>(), turns).prop_map(
        |(pattern, m, k, n, [bias, keep_gathered, in_place], turns)| Case {
            pattern,
            m,
            k,
            n,
            bias,
            keep_gathered,
            turns,
            in_place,
        },
    )
}

/// The least bank in which every planner has room for messages of `message_bytes`.
pub fn tiny_profile(
    ranks: usize,
    lanes: usize,
    shared_memory: bool,
    message_bytes: usize,
) -> Profile {
    let rings = if shared_memory { ranks + 1 } else { 3 * ranks };
    Profile {
        shared_memory,
        stage_align_bytes: 16,
        chunk_bytes: 256,
        product_bytes: 512,
        chunk_rows: 8,
        batch_rows: 6,
        one_shot_bytes: 512,
        granule: 4,
        max_tile: [16, 24],
        share_bytes: 32,
        share_flops: 256,
        ..Profile::cpu(ranks, 2 * rings * message_bytes, lanes, 0)
    }
}

/// Tiny profiles, a sixth of them on several hosts.
pub fn profiles(ranks: impl Strategy<Value = usize>) -> impl Strategy<Value = Profile> {
    let message_bytes = prop::sample::select(&[16, 64, 256, 4096][..]);
    let labels = prop::option::weighted(1.0 / 6.0, prop::array::uniform8(0..3_u8));
    (ranks, 1..4_usize, any::<[bool; 2]>(), message_bytes, labels).prop_map(
        |(ranks, lanes, [shared_memory, sends_ahead], bytes, labels)| match labels {
            None => Profile { sends_ahead, ..tiny_profile(ranks, lanes, shared_memory, bytes) },
            Some(labels) => Profile {
                hosts: Hosts::new(&labels[..ranks]),
                shared_memory,
                sends_ahead,
                least_turns: 4,
                least_message_bytes: 64,
                ..tiny_profile(ranks, lanes, false, bytes)
            },
        },
    )
}

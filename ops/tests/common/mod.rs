//! Seeded random problems, and targets so small that tiny problems take many rounds.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use shmem_cpu::Elem;
use shmem_ops::{Hosts, Matrix, Pattern, Plan, Problem, Profile, planners};

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

pub const PATTERNS: [Pattern; 3] = [
    Pattern::AllGather,
    Pattern::ReduceScatter { average: false },
    Pattern::AllReduce { average: false },
];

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
}

impl Case {
    pub fn problem(self, ranks: usize) -> Problem {
        let Self { pattern, m, k, n, .. } = self;
        let matrix = |rows, cols| Some(Matrix { rows, cols, elem: Elem::F32 });
        let (in_rows, out_rows) = match pattern {
            Pattern::AllGather => (m, ranks * m),
            Pattern::ReduceScatter { .. } => (ranks * m, m),
            _ => (m, m),
        };
        let gathers = pattern == Pattern::AllGather;
        let out = matrix(out_rows, n.unwrap_or(k)).filter(|_| n.is_some() || !gathers);
        let operands = [
            matrix(in_rows, k),
            n.and_then(|n| matrix(k, n)),
            out.filter(|_| self.bias && n.is_some()),
            out,
            matrix(out_rows, k).filter(|_| gathers && (self.keep_gathered || n.is_none())),
        ];
        Problem { turns: self.turns, ..Problem::new(pattern, &operands) }
    }

    pub fn plans(self, profile: &Profile) -> Vec<Plan> {
        let problem = self.problem(profile.ranks);
        (0..profile.ranks).map(|rank| planners::plan(&problem, profile, rank)).collect()
    }
}

/// Cases with sides up to `longest`, often empty or very short.
pub fn cases(longest: usize) -> impl Strategy<Value = Case> {
    let side = move || prop_oneof![1 => Just(0), 5 => 1..4_usize, 14 => 1..=longest];
    let turns = prop_oneof![Just(0), 0..6_usize];
    let n = prop::option::weighted(0.7, side());
    (prop::sample::select(&PATTERNS[..]), side(), side(), n, any::<[bool; 2]>(), turns).prop_map(
        |(pattern, m, k, n, [bias, keep_gathered], turns)| Case {
            pattern,
            m,
            k,
            n,
            bias,
            keep_gathered,
            turns,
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
                least_turns: 4,
                least_message_bytes: 64,
                ..tiny_profile(ranks, lanes, false, bytes)
            },
        },
    )
}

//! Plans give exact results on the CPU executor, with threads as ranks.

mod common;

use std::time::Duration;

use common::{Case, Pattern, cases, profiles, seeded, tiny_profile};
use proptest::prelude::*;
use shmem_ops::analysis::verify::verify;
use shmem_ops::executor::cpu::{self, CpuFramework, Peers, ScopedThreads};
use shmem_ops::ir::{Access, Hosts, Matrix, Plan, Profile, Step};
use shmem_ops::tensor::{DType, Device, Dims, Tensor, View};
use shmem_symm::{Connection, Liveness, MemoryStore, Rendezvous, TeamOptions, WaitPolicy};

/// A pool that is already busy, and so runs the workers one after another.
struct Inline;

impl CpuFramework for Inline {
    fn thread_count(&self) -> usize {
        3
    }

    fn parallel_for(&self, workers: usize, job: &(dyn Fn(usize) + Sync)) {
        (0..workers).for_each(job);
    }
}

/// Small integers, so that every order of summing gives the same result.
fn input(operand: &str, rank: usize, row: usize, col: usize) -> f32 {
    let salt = ["b", "bias"].iter().position(|&name| name == operand).unwrap_or(2);
    ((salt * 5 + rank * 3 + row * 7 + col * 11 + row * col) % 13) as f32 - 6.0
}

fn expected(case: Case, ranks: usize, me: usize, operand: &str, row: usize, col: usize) -> f32 {
    let term = |a_rank, b_rank, row| match (operand, case.n) {
        ("out", Some(_)) => {
            (0..case.k).map(|k| input("a", a_rank, row, k) * input("b", b_rank, k, col)).sum()
        }
        _ => input("a", a_rank, row, col),
    };
    let sum = |row| (0..ranks).map(|rank| term(rank, rank, row)).sum();
    let value: f32 = match case.pattern {
        Pattern::AllGather => term(row / case.m, me, row % case.m),
        Pattern::ReduceScatter => sum(me * case.m + row),
        _ => sum(row),
    };
    let biased = operand == "out" && case.bias && case.n.is_some();
    value + if biased { input("bias", me, row, col) } else { 0.0 }
}

fn fill(matrix: Matrix, value: impl Fn(usize, usize) -> f32) -> Vec<f32> {
    (0..matrix.rows * matrix.cols).map(|at| value(at / matrix.cols, at % matrix.cols)).collect()
}

fn run_rank(
    rank: usize,
    store: &MemoryStore,
    calls: &[(Case, Vec<Plan>)],
    threads: &dyn CpuFramework,
) {
    let size = calls[0].1.len();
    let options = TeamOptions { workspace_bytes: 4 << 20, host: String::new() };
    let (liveness, policy) = (Liveness::new(rank, size), WaitPolicy::new(Duration::from_secs(60)));
    let connected = Rendezvous::new(store, &liveness, policy).connect_team(options);
    let Ok(Connection::Team(mut team)) = connected else { panic!("the ranks did not connect") };
    for (case, plans) in calls {
        let plan = &plans[rank];
        let (mut all, mut views) = (Vec::new(), Vec::new());
        for &(operand, matrix) in &plan.operands.0 {
            let mut data = match operand.access {
                Access::Write => fill(matrix, |_, _| f32::NAN),
                _ => fill(matrix, |row, col| input(operand.name, rank, row, col)),
            };
            let shape = Dims::from_slice(&[matrix.rows, matrix.cols]);
            let tensor =
                Tensor::contiguous(data.as_mut_ptr().cast(), DType::F32, Device::CPU, shape);
            views.push(View::new(&tensor, 1, None));
            all.push((operand, matrix, data));
        }
        let engine = shmem_cpu::engines()[0];
        // SAFETY: the plans are the planners', and the data outlives the call.
        team.call("test", |call| unsafe {
            cpu::run(plan, &views, Peers::Team(call), engine, threads, None)
        })
        .unwrap();
        for (operand, matrix, data) in all.into_iter().filter(|own| own.0.access != Access::Read) {
            let wanted =
                fill(matrix, |row, col| expected(*case, size, rank, operand.name, row, col));
            assert_eq!(data, wanted, "{operand:?} on rank {rank}");
        }
    }
    team.barrier().unwrap();
}

fn run(profile: &Profile, cases: &[Case], threads: usize) {
    let calls: Vec<_> = cases.iter().map(|&case| (case, case.plans(profile))).collect();
    let (store, calls) = (&MemoryStore::default(), &calls);
    std::thread::scope(|scope| {
        for rank in 0..profile.ranks {
            scope.spawn(move || match threads {
                0 => run_rank(rank, store, calls, &Inline),
                _ => run_rank(rank, store, calls, &ScopedThreads(threads)),
            });
        }
    });
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn any_number_of_threads_finishes_any_plan_exactly(
        profile in profiles(1..6_usize),
        cases in prop::collection::vec(cases(36), 4),
        threads in 0..4_usize,
    ) {
        run(&profile, &cases, threads);
    }
}

#[test]
fn rows_that_travel_in_slices_of_k_add_up_exactly() {
    // Short shards share a pass over the weight, and taller ones are cut only at their end.
    for (ranks, m, batch_rows) in [(2, 2, 6), (5, 2, 6), (2, 8, 1), (3, 21, 1)] {
        let profile = Profile {
            hosts: Hosts::new(0..ranks),
            sends_ahead: true,
            least_turns: 16,
            least_message_bytes: 16,
            batch_rows,
            ..tiny_profile(ranks, 2, true, 32768)
        };
        let (pattern, k, n) = (Pattern::AllGather, 600, Some(9));
        let case =
            Case { pattern, m, k, n, bias: true, keep_gathered: true, turns: 0, in_place: false };
        let plans = case.plans(&profile);
        let is_slice = |step: &Step| matches!(step, Step::Matmul { a, .. } if a.width() < k);
        assert!(plans[0].lanes.iter().flat_map(|lane| &lane.steps).any(is_slice));
        assert_eq!(verify(&[plans], &profile), Ok(()));
        run(&profile, &[case], 2);
    }
}

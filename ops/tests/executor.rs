//! Plans give exact results on the CPU executor, with threads as ranks.

mod common;

use std::time::Duration;

use common::{Case, cases, profiles, seeded};
use proptest::prelude::*;
use shmem_ops::executor::cpu::{self, ScopedThreads, Threads};
use shmem_ops::tensor::view::View;
use shmem_ops::tensor::{DType, Device, Dims, Tensor};
use shmem_ops::{Matrix, Operand, Pattern, PerOperand, Plan, Profile};
use shmem_symm::{Connection, MemoryStore, TeamConfig, TeamOptions, WaitPolicy};

/// A pool that is already busy, and so runs the workers one after another.
struct Inline;

impl Threads for Inline {
    fn count(&self) -> usize {
        3
    }

    fn run(&self, workers: usize, job: &(dyn Fn(usize) + Sync)) {
        (0..workers).for_each(job);
    }
}

/// Small integers, so that every order of summing gives the same result.
fn input(operand: Operand, rank: usize, row: usize, col: usize) -> f32 {
    ((operand as usize * 5 + rank * 3 + row * 7 + col * 11 + row * col) % 13) as f32 - 6.0
}

fn expected(case: Case, ranks: usize, me: usize, operand: Operand, row: usize, col: usize) -> f32 {
    let term = |a_rank, b_rank, row| match (operand, case.n) {
        (Operand::Out, Some(_)) => (0..case.k)
            .map(|k| input(Operand::A, a_rank, row, k) * input(Operand::B, b_rank, k, col))
            .sum(),
        _ => input(Operand::A, a_rank, row, col),
    };
    let sum = |row| (0..ranks).map(|rank| term(rank, rank, row)).sum();
    let value: f32 = match case.pattern {
        Pattern::AllGather => term(row / case.m, me, row % case.m),
        Pattern::ReduceScatter { .. } => sum(me * case.m + row),
        _ => sum(row),
    };
    let biased = operand == Operand::Out && case.bias && case.n.is_some();
    value + if biased { input(Operand::Bias, me, row, col) } else { 0.0 }
}

fn fill(matrix: Matrix, value: impl Fn(usize, usize) -> f32) -> Vec<f32> {
    (0..matrix.rows * matrix.cols).map(|at| value(at / matrix.cols, at % matrix.cols)).collect()
}

fn run_rank(rank: usize, store: &MemoryStore, calls: &[(Case, Vec<Plan>)], threads: &dyn Threads) {
    let size = calls[0].1.len();
    let offer = Ok(TeamOptions { workspace_bytes: 1 << 20, host: String::new(), declined: None });
    let config =
        TeamConfig { rank, size, offer, patience: WaitPolicy::new(Duration::from_secs(60)) };
    let Ok(Connection::Team(mut team)) = shmem_symm::connect(store, config) else {
        panic!("the ranks did not connect")
    };
    for (case, plans) in calls {
        let plan = &plans[rank];
        let operands =
            || Operand::ALL.into_iter().filter_map(|o| Some((o, plan.operands[o as usize]?)));
        let mut data = [const { Vec::new() }; Operand::ALL.len()];
        let mut views = PerOperand::default();
        for (operand, matrix) in operands() {
            let data = &mut data[operand as usize];
            *data = match operand.is_output() {
                true => fill(matrix, |_, _| f32::NAN),
                false => fill(matrix, |row, col| input(operand, rank, row, col)),
            };
            let shape = Dims::from_slice(&[matrix.rows, matrix.cols]);
            let tensor =
                Tensor::contiguous(data.as_mut_ptr().cast(), DType::F32, Device::CPU, shape);
            views[operand as usize] = Some(View::new(&tensor, 1, None));
        }
        let engine = shmem_cpu::engines()[0];
        // SAFETY: the plans are the planners', and `data` outlives the call.
        team.call("test", |link| unsafe { cpu::run(plan, &views, link, engine, threads, None) })
            .unwrap();
        for (operand, matrix) in operands().filter(|(operand, _)| operand.is_output()) {
            let wanted = fill(matrix, |row, col| expected(*case, size, rank, operand, row, col));
            assert_eq!(data[operand as usize], wanted, "{operand:?} on rank {rank}");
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

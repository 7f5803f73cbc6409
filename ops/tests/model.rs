//! The cost model against times that can be worked out by hand, and the plans that it chooses.

#[expect(dead_code, reason = "this test uses only some of the helpers")]
mod common;

use common::{Case, PATTERNS, cases, problem, seeded};
use proptest::prelude::*;
use shmem_ops::analysis::model::{Machine, Target, Tuner, simulate};
use shmem_ops::analysis::verify::verify;
use shmem_ops::call::Sample;
use shmem_ops::ir::{Core, Hosts, Plan, Profile, Step};
use shmem_ops::operators;
use shmem_ops::tensor::DType;

const BANK_BYTES: usize = 32 << 20;

/// A machine on which nothing takes time.
fn ideal(machine: Machine) -> Machine {
    Machine {
        launch_s: 0.0,
        flops_per_s: 1e30,
        tile_s: 0.0,
        load_bytes_per_s: 1e30,
        store_bytes_per_s: 1e30,
        memory_bytes_per_s: 1e30,
        copy_bytes_per_s: 1e30,
        link_bytes_per_s: 1e30,
        l0_bytes_per_s: 1e30,
        load_latency_s: 0.0,
        scales_s: 0.0,
        signal_s: 0.0,
        flag_s: 0.0,
        ..machine
    }
}

/// In f32, with `m` rows a rank.
fn case(pattern: usize, m: usize, k: usize, n: Option<usize>) -> Case {
    Case {
        pattern: PATTERNS[pattern],
        m,
        k,
        n,
        bias: false,
        keep_gathered: false,
        turns: 0,
        in_place: false,
    }
}

fn time_s(plans: &[Plan], profile: &Profile, machine: &Machine) -> f64 {
    simulate(plans, profile, machine, &mut |_| {})
}

#[track_caller]
fn assert_takes(case: Case, profile: &Profile, machine: Machine, expected_s: f64) {
    let modelled_s = time_s(&case.plans(profile), profile, &machine);
    assert!((modelled_s / expected_s - 1.0).abs() < 1e-6, "{modelled_s} is not {expected_s}");
}

#[test]
fn tiles_run_in_waves_of_one_for_each_core() {
    let machine = Machine { flops_per_s: 1e12, ..ideal(Machine::A2) };
    let (profile, tile_s) = (Profile::a2(1, BANK_BYTES, 4), 2.0 * 128.0 * 256.0 * 1000.0 / 1e12);
    assert_takes(case(2, 4 * 128, 1000, Some(512)), &profile, machine, 2.0 * tile_s);
    assert_takes(case(2, 5 * 128, 1000, Some(512)), &profile, machine, 3.0 * tile_s);
}

#[test]
fn an_npu_loads_while_it_multiplies_and_a_cpu_does_not() {
    let (tile, arithmetic_s, loads_s) = (case(2, 128, 1000, Some(128)), 32.768e-3, 1.024e-3);
    let slow = |machine| Machine { flops_per_s: 1e9, load_bytes_per_s: 1e9, ..ideal(machine) };
    assert_takes(tile, &Profile::a2(1, BANK_BYTES, 2), slow(Machine::A2), arithmetic_s);
    let one_core = Profile::cpu(1, BANK_BYTES, 1, 0);
    assert_takes(tile, &one_core, slow(Machine::CPU), arithmetic_s + loads_s);
}

#[test]
fn peers_share_a_port_but_not_their_own_links() {
    let (gather, shard_bytes) = (case(0, 1024, 1024, None), 4.0 * 1024.0 * 1024.0);
    let slow = |machine| Machine { link_bytes_per_s: 1e9, ..ideal(machine) };
    assert_takes(gather, &Profile::a2(4, BANK_BYTES, 20), slow(Machine::A2), shard_bytes / 1e9);
    let through_port_s = 3.0 * shard_bytes / 1e9;
    assert_takes(gather, &Profile::a3(4, BANK_BYTES, 24), slow(Machine::A3), through_port_s);
}

#[test]
fn one_thread_runs_the_lanes_in_turn_and_two_side_by_side() {
    let machine = Machine { flops_per_s: 1e9, copy_bytes_per_s: 1e6, ..ideal(Machine::CPU) };
    let kept = Case { keep_gathered: true, ..case(0, 512, 512, Some(512)) };
    let (matmul_s, copy_s) = (2.0 * 512_f64.powi(3) / 1e9, 4.0 * 512.0 * 512.0 / 1e6);
    let profile = Profile::cpu(1, BANK_BYTES, 1, 0);
    assert_takes(kept, &profile, machine, matmul_s + copy_s);
    assert_takes(kept, &profile, Machine { threads: Some(2), ..machine }, matmul_s.max(copy_s));
}

#[test]
fn the_network_sends_while_the_only_thread_multiplies() {
    let profile = Profile::cpu(2, BANK_BYTES, 1, 0).across(Hosts::new([0, 1]), 1e6);
    let own_rows_s = 2.0 * 64_f64.powi(3) / 1e6;
    let profile = Profile { batch_rows: 1, ..profile };
    for transfer_s in [0.5 * own_rows_s, 3.0 * own_rows_s] {
        let link_bytes_per_s = 4.0 * 64.0 * 64.0 / transfer_s;
        let machine = Machine { flops_per_s: 1e6, link_bytes_per_s, ..ideal(Machine::CPU) };
        // The peer's rows are multiplied after their transfer, or before it.
        for pattern in [0, 1] {
            let expected_s = own_rows_s.max(transfer_s) + own_rows_s;
            assert_takes(case(pattern, 64, 64, Some(64)), &profile, machine, expected_s);
        }
    }
}

#[test]
fn a_call_that_never_ends_takes_for_ever() {
    let profile = Profile::cpu(2, BANK_BYTES, 1, 0);
    let mut plans = case(2, 8, 8, Some(8)).plans(&profile);
    let vector_lanes = plans[1].lanes.iter_mut().filter(|lane| lane.core == Core::Vector);
    vector_lanes.for_each(|lane| lane.steps.retain(|step| !matches!(step, Step::Signal(_))));
    assert_eq!(time_s(&plans, &profile, &Machine::CPU), f64::INFINITY);
}

#[test]
fn rank_0_stands_for_all() {
    for target in [Target::a2(4, BANK_BYTES, 6), Target::a3(4, BANK_BYTES, 6)] {
        for pattern in 0..3 {
            let plans = case(pattern, 2048, 1024, Some(1024)).plans(&target.profile);
            let [all, one] = [4, 1].map(|n| time_s(&plans[..n], &target.profile, &target.machine));
            assert!((one / all - 1.0).abs() < 0.02, "{one} is not {all}");
        }
    }
}

#[test]
fn tuning_beats_the_usual_sizes_and_is_shared_by_like_batches() {
    let target = Target::a2(8, BANK_BYTES, 20);
    let mut tuner = Tuner::new(target.clone());
    for pattern in 0..2 {
        let [tuned, like] = [512, 384]
            .map(|m| tuner.profile_for(&case(pattern, m, 2048, Some(2048)).problem(8)).clone());
        assert_eq!(tuned, like);
        let [tuned_s, usual_s] = [&tuned, &target.profile].map(|profile| {
            time_s(&case(pattern, 512, 2048, Some(2048)).plans(profile), profile, &target.machine)
        });
        assert!(tuned_s < 0.99 * usual_s, "{tuned_s} against {usual_s}");
    }
}

/// The operators and shapes, of those with these rows on each rank, that are slower fused.
fn slower_fused(ranks: usize, shard_rows: &[usize], layers: &[[usize; 2]]) -> Vec<String> {
    let mut slower = Vec::new();
    for target in [Target::a2(ranks, BANK_BYTES, 20), Target::a3(ranks, BANK_BYTES, 24)] {
        for name in ["allgather_matmul", "matmul_reduce_scatter", "matmul_allreduce"] {
            let operator = operators::named(name).unwrap();
            for (rows, &[k, n]) in
                shard_rows.iter().flat_map(|m| layers.iter().map(move |l| (m, l)))
            {
                let sample = Sample::new([ranks * rows, k, n], DType::BF16, ranks);
                let times = target.estimate(&[problem(
                    operator,
                    &operator.sample(&sample).unwrap(),
                    0,
                    ranks,
                )]);
                let speedup = (times.matmul_s + times.comm_s) / times.fused_s;
                if speedup < 1.0 {
                    let blocks = target.profile.cube_lanes;
                    slower.push(format!(
                        "{name} {ranks} x {rows} x {k} x {n}, {blocks} blocks: {speedup:.3}"
                    ));
                }
            }
        }
    }
    slower
}

#[test]
fn shards_that_end_in_a_partly_empty_tile_are_no_slower_fused() {
    assert_eq!(slower_fused(8, &[33, 65, 129], &[[28672, 8192], [8192, 7168]]), [""; 0]);
}

#[test]
fn a_large_problem_leaves_a_budget_for_every_choice() {
    assert_eq!(slower_fused(2, &[1025], &[[1024, 8192]]), [""; 0]);
}

#[test]
#[ignore = "it takes minutes"]
fn no_shape_is_slower_fused() {
    let rows = [1, 3, 17, 33, 65, 113, 129, 200, 257, 513, 1025];
    let layers = [[28672, 8192], [8192, 28672], [8192, 1280], [1024, 8192]];
    let slower = [8, 2].map(|ranks| slower_fused(ranks, &rows, &layers)).concat();
    assert!(slower.is_empty(), "{slower:#?}");
}

proptest! {
    #![proptest_config(seeded(40))]

    /// Each rank has a tuner of its own, as in a real group.
    #[test]
    fn chosen_plans_pass_the_verifier(
        chip in 0..2_usize,
        ranks in 1..6_usize,
        blocks in 2..12_usize,
        workspace_mib in prop::sample::select(&[1, 4, 64][..]),
        case in cases(700),
    ) {
        let target = [Target::a2, Target::a3][chip](ranks, workspace_mib << 19, blocks);
        let problem = case.problem(ranks);
        let plan = |rank| problem.plan(&target.profile_for(&problem), rank);
        let profile = target.profile_for(&problem);
        // The heap was laid out for the usual profile.
        prop_assert_eq!(profile.scratch_bytes(), target.profile.scratch_bytes());
        prop_assert_eq!(verify(&[(0..ranks).map(plan).collect()], &profile), Ok(()));
    }
}

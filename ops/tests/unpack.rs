//! Plans in which an NPU's vector lanes unpack a quantised weight.

#[expect(dead_code, reason = "these tests need only some of the helpers")]
mod common;

use common::{problem, seeded};
use proptest::prelude::*;
use shmem_ops::analysis::model::{Machine, simulate};
use shmem_ops::analysis::verify::{Violation, verify};
use shmem_ops::call::{Operator, Problem, Sample};
use shmem_ops::ir::{Flag, Hosts, Plan, Profile, Step, TableStep};
use shmem_ops::operators::*;
use shmem_ops::tensor::{DType, Tensor};

const OPERATORS: [&Operator; 4] = [
    &allgather_matmul::OPERATOR,
    &matmul_reduce_scatter::OPERATOR,
    &matmul_allreduce::OPERATOR,
    &matmul_allreduce_rms_norm::OPERATOR,
];

/// Each rank has `m` rows, and an int4 weight with zeros.
fn plan(
    operator: &Operator,
    [m, k, n]: [usize; 3],
    groups: usize,
    on: &Profile,
    rank: usize,
) -> Plan {
    let ranks = on.ranks;
    let sample = Sample { bias: m % 2 == 1, ..Sample::new([ranks * m, k, n], DType::BF16, ranks) };
    let arguments = (operator.sample(&sample).unwrap())
        .with("b", Tensor::meta(DType::named("uint8").unwrap(), &[k / 2, n]))
        .with("b_scale", Tensor::meta(DType::F32, &[groups, n, 2]));
    problem(operator, &arguments, rank, ranks).plan(on, rank)
}

/// A call of `moe_ffn`. Each weight is int4 with zeros if `are_int4` says so, and else floats.
fn layer([m, k, n]: [usize; 3], are_int4: [bool; 2], on: &Profile, rank: usize) -> Problem {
    let (operator, experts) = (&moe_ffn::OPERATOR, 3);
    let sample = Sample { experts, ..Sample::new([on.ranks * m, k, n], DType::BF16, on.ranks) };
    let mut arguments = operator.sample(&sample).unwrap();
    let weights = [("gate_up", "gate_up_scale", k, 2 * n), ("down", "down_scale", n, k)];
    for ((name, scale, k, n), _) in weights.into_iter().zip(are_int4).filter(|own| own.1) {
        arguments = arguments
            .with(name, Tensor::meta(DType::named("uint8").unwrap(), &[experts, k / 2, n]))
            .with(scale, Tensor::meta(DType::F32, &[experts, 2, n, 2]));
    }
    problem(operator, &arguments, rank, on.ranks)
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn back_to_back_calls_pass(
        (ranks, blocks) in (1..5_usize, prop::sample::select(&[2, 3, 5, 20][..])),
        operators in prop::array::uniform2(prop::sample::select(&OPERATORS[..])),
        (m, group_pairs, groups, n) in (0..200_usize, 0..90_usize, 1..5_usize, 0..600_usize),
        (sends_ahead, stacked_rows) in (any::<bool>(), prop::sample::select(&[0, 128][..])),
        servers in prop_oneof![Just([0; 4]), prop::array::uniform4(0..2_u8)],
    ) {
        let (hosts, usual) = (Hosts::new(&servers[..ranks]), Profile::a2(ranks, 1 << 19, blocks));
        let profile = Profile { hosts, sends_ahead, stacked_rows, ..usual };
        let sides = [m, 2 * group_pairs * groups, n];
        let calls: [Vec<_>; 2] = operators
            .map(|own| (0..ranks).map(|rank| plan(own, sides, groups, &profile, rank)).collect());
        prop_assert_eq!(verify(&calls, &profile), Ok(()));
    }
}

#[test]
fn experts_pass_in_any_forms_and_phases() {
    for (servers, blocks, sides) in
        [(&[0][..], 20, [4, 520, 260]), (&[0, 0], 2, [60, 600, 8]), (&[0, 1, 0], 5, [60, 300, 40])]
    {
        let usual = Profile::a2(servers.len(), 1 << 19, blocks);
        let profile = Profile { hosts: Hosts::new(servers), chunk_bytes: 16 << 10, ..usual };
        let calls = [[true, true], [false, true], [true, false]].map(|forms| {
            (0..profile.ranks)
                .map(|rank| layer(sides, forms, &profile, rank).plan(&profile, rank))
                .collect::<Vec<_>>()
        });
        assert_eq!(verify(&calls, &profile), Ok(()));
    }
}

#[test]
fn experts_fall_back_unless_their_messages_have_room_beside_the_ring() {
    for (ranks, bank_bytes, fits) in
        [(51, 1 << 19, true), (52, 1 << 19, false), (64, 1 << 20, true)]
    {
        let profile = Profile::a3(ranks, bank_bytes, 2);
        let problem = layer([2, 3840, 8], [true; 2], &profile, 0);
        assert_eq!(problem.npu_obstacle(&profile).is_none(), fits);
        assert!(!fits || problem.plan(&profile, 0).staging_bytes <= bank_bytes);
    }
}

#[test]
fn an_expert_that_is_unpacked_before_the_sort_is_rejected() {
    let profile = Profile::a2(1, 1 << 19, 3);
    let mut plan = layer([2, 8, 8], [true; 2], &profile, 0).plan(&profile, 0);
    let unpacks = |step: &Step| matches!(step, Step::Unpack { .. });
    let sorts = |step: &Step| matches!(step, Step::Table(TableStep::Sort { .. }));
    let sorter = Flag::Lane(plan.lanes.iter().position(|own| own.steps.iter().any(sorts)).unwrap());
    let lane = plan.lanes.iter_mut().find(|own| own.steps.iter().any(unpacks)).unwrap();
    lane.steps.retain(|step| !matches!(step, Step::Wait(event) if event.flag == sorter));
    let verdict = verify(&[vec![plan]], &profile);
    assert!(matches!(verdict, Err(Violation::Race(..) | Violation::Uninitialised(_))));
}

#[test]
fn large_groups_have_room_beside_the_ring_and_cut_no_byte() {
    for (ranks, operator) in
        [32, 64].into_iter().flat_map(|ranks| OPERATORS.map(|own| (ranks, own)))
    {
        let plan = plan(operator, [16, 4086, 2], 3, &Profile::a3(ranks, 1 << 19, 2), 0);
        for step in plan.lanes.iter().flat_map(|lane| &lane.steps) {
            if let Step::Unpack { scales, dst, .. } = *step {
                assert!(scales.splits_no_byte(dst.height(), 2), "{step:?}");
            }
        }
    }
}

#[test]
fn a_stage_that_is_filled_again_too_soon_is_rejected() {
    let profile = Profile::a2(1, 1 << 19, 3);
    let mut plans = vec![plan(OPERATORS[2], [2, 1024, 200], 1, &profile, 0)];
    let unpacks = |step: &Step| matches!(step, Step::Unpack { .. });
    for lane in plans[0].lanes.iter_mut().filter(|lane| lane.steps.iter().any(unpacks)) {
        lane.steps.retain(
            |step| !matches!(step, Step::Wait(event) if matches!(event.flag, Flag::Lane(_))),
        );
    }
    assert!(matches!(verify(&[plans], &profile), Err(Violation::Race(..))));
}

#[test]
fn most_strips_are_unpacked_while_cubes_multiply() {
    let profile = Profile::a2(2, 32 << 20, 20);
    let plans = [plan(OPERATORS[1], [512, 4096, 4096], 32, &profile, 0)];
    let (mut unpacks, mut products) = (Vec::new(), Vec::new());
    simulate(&plans, &profile, &Machine::A2, &mut |work| match plans[0].lanes[work.lane].steps
        [work.step]
    {
        Step::Unpack { .. } => unpacks.push(work.start_s),
        Step::Matmul { .. } => products.push(work.start_s..work.end_s),
        _ => {}
    });
    let hidden = unpacks.iter().filter(|at_s| products.iter().any(|tile| tile.contains(at_s)));
    assert!(hidden.count() * 10 > unpacks.len() * 8);
}

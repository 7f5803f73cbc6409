//! Plans for the NPU profiles: relayed through each block's vector lanes, within the flags' limit.

#[expect(dead_code, reason = "this test uses only some of the helpers")]
mod common;

use std::collections::{BTreeMap, BTreeSet};

use common::{Case, PATTERNS, cases, seeded, tiny_profile};
use proptest::prelude::*;
use shmem_ops::analysis::verify::{Violation, verify};
use shmem_ops::ir::{Event, Flag, Hosts, Plan, Profile, Step};

fn tiny_npu(ranks: usize, blocks: usize, flag_limit: usize) -> Profile {
    Profile {
        send_lanes: blocks / 2,
        receive_lanes: blocks - blocks / 2,
        flag_limit: Some(flag_limit),
        cube_adds: false,
        async_puts: false,
        max_tile: [8, 8],
        ..tiny_profile(ranks, blocks, false, 256)
    }
}

fn long_case(pattern: usize, side: usize) -> Case {
    let (pattern, n) = (PATTERNS[pattern], Some(side));
    Case {
        pattern,
        m: side,
        k: side,
        n,
        bias: true,
        keep_gathered: true,
        turns: 0,
        in_place: false,
    }
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn back_to_back_calls_pass(
        ranks in 1..6_usize,
        blocks in 2..6_usize,
        flag_limit in prop::sample::select(&[1, 2, 3, 15][..]),
        sends_ahead: bool,
        cases in prop::collection::vec(cases(40), 3),
        servers in prop_oneof![Just([0; 5]), prop::array::uniform5(0..3_u8)],
    ) {
        let hosts = Hosts::new(&servers[..ranks]);
        let profile = Profile { hosts, sends_ahead, ..tiny_npu(ranks, blocks, flag_limit) };
        let calls: Vec<_> = cases.iter().map(|case| case.plans(&profile)).collect();
        prop_assert_eq!(verify(&calls, &profile), Ok(()));
        // A queue pair takes one core at a time.
        for (rank, plan) in calls.iter().flat_map(|plans| plans.iter().enumerate()) {
            for peer in (0..ranks).filter(|&peer| !hosts.together(rank, peer)) {
                let sends = |step: &Step| step.recipient() == Some(peer);
                let senders = plan.lanes.iter().filter(|lane| lane.steps.iter().any(sends));
                prop_assert!(senders.count() <= 1);
            }
        }
    }
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn real_sizes_pass_on_a2_and_a3(
        (chip, ranks) in prop_oneof![(Just(0), 1..9_usize), (Just(1), 1..17_usize)],
        blocks in prop::sample::select(&[20, 24, 25][..]),
        workspace_mib in prop::sample::select(&[1, 64][..]),
        stacked_rows in prop::sample::select(&[0, 0, 128, 256][..]),
        case in cases(900),
    ) {
        let profile = [Profile::a2, Profile::a3][chip](ranks, workspace_mib << 19, blocks);
        let profile = Profile { stacked_rows, ..profile };
        prop_assert_eq!(verify(&[case.plans(&profile)], &profile), Ok(()));
    }
}

#[test]
fn every_link_has_sending_lanes_of_its_own() {
    let profiles = [Profile::a2(8, 32 << 20, 20), Profile::a3(16, 32 << 20, 24)];
    for (profile, pattern) in profiles.iter().flat_map(|p| [0, 1, 2].map(|index| (p, index))) {
        let plan = &long_case(pattern, 2048).plans(profile)[3];
        let mut peers_by_lane = BTreeMap::<_, BTreeSet<_>>::new();
        for (lane, steps) in plan.lanes.iter().map(|lane| &lane.steps).enumerate() {
            let targets = steps.iter().filter_map(|step| Some(step.writes()?.in_heap()?.0.rank));
            peers_by_lane.entry(lane).or_default().extend(targets.filter(|&rank| rank != 3));
        }
        assert!(peers_by_lane.values().all(|peers| peers.len() <= 1));
        let served: BTreeSet<_> = peers_by_lane.into_values().flatten().collect();
        assert_eq!(served.len(), profile.ranks - 1);
    }
}

#[test]
fn long_staged_rows_are_aligned_and_tiles_share_their_columns() {
    let plan = &Case { bias: false, ..long_case(0, 1100) }.plans(&Profile::a2(2, 32 << 20, 20))[0];
    let regions = plan.lanes.iter().flat_map(|lane| &lane.steps).filter_map(Step::writes);
    let strides: BTreeSet<_> =
        regions.filter_map(|dst| Some(dst.in_heap()?.0.stride_elems)).collect();
    assert_eq!(strides, BTreeSet::from([1152]));
    let [first, second] = [0, 1].map(|lane| plan.lanes[lane].steps[1].writes().unwrap().block);
    assert_eq!((first.cols, first.rows.end()), (second.cols, second.rows.start));
}

#[test]
fn a_cube_core_has_its_next_job_before_the_last_is_passed_on() {
    let plan = &Case { bias: false, ..long_case(1, 2048) }.plans(&Profile::a2(8, 32 << 20, 20))[0];
    let relay = &plan.lanes[40].steps;
    let at = |step| relay.iter().position(|other| *other == step).unwrap();
    for count in 1..20 {
        let flag = |count| Event { flag: Flag::Partners, count };
        assert!(at(Step::Signal(flag(count + 1))) < at(Step::Wait(flag(count))));
    }
}

/// The verdict on a long plan, made for flags that count to 4, after `damage`.
fn verdict(flag_limit: usize, damage: impl FnOnce(&mut Plan)) -> Result<(), Violation> {
    let mut plans = long_case(1, 24).plans(&tiny_npu(2, 2, 4));
    damage(&mut plans[0]);
    verify(&[plans], &tiny_npu(2, 2, flag_limit))
}

fn complaint(damage: impl FnOnce(&mut Plan)) -> &'static str {
    match verdict(4, damage) {
        Err(Violation::Malformed(_, complaint)) => complaint,
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_flag_past_its_limit_is_rejected() {
    assert_eq!(verdict(4, |_| {}), Ok(()));
    assert!(matches!(verdict(3, |_| {}), Err(Violation::FlagOverflow(_))));
}

#[test]
fn what_the_hardware_cannot_do_is_rejected() {
    let wait = Step::Wait(Event { flag: Flag::Lane(2), count: 1 });
    let polls = complaint(|plan| plan.lanes[0].steps.push(wait));
    assert_eq!(polls, "a cube core reaches only its own block");
    let extra_lane = complaint(|plan| plan.lanes.push(plan.lanes[5].clone()));
    assert_eq!(extra_lane, "the lanes are not the device's cores");
    let unconsumed = complaint(|plan| _ = plan.lanes[2].steps.pop());
    assert_eq!(unconsumed, "it leaves a cross-core flag set");
    let adds = complaint(|plan| {
        let Step::Matmul { epilogue, dst, .. } = &mut plan.lanes[0].steps[1] else {
            unreachable!()
        };
        epilogue.addend = Some(*dst);
    });
    assert_eq!(adds, "a cube core can only multiply");
}

#[test]
fn a_signal_passed_on_before_its_job_is_done_is_rejected() {
    let early = verdict(4, |plan| {
        let relay = &mut plan.lanes[4].steps;
        let passes_on = |step: &Step| matches!(step, Step::Signal(e) if e.flag == Flag::Lane(4));
        let at = relay.iter().position(passes_on).unwrap();
        relay.swap(at - 1, at);
    });
    assert!(matches!(early, Err(Violation::Race(..) | Violation::Uninitialised(_))), "{early:?}");
}

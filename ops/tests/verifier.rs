//! The verifier accepts what the planners make, and rejects it once it is damaged.

mod common;

use common::{Case, PATTERNS, Pattern, cases, profiles, seeded, tiny_profile};
use proptest::prelude::*;
use shmem_ops::analysis::verify::{Violation, verify, verify_with_banks};
use shmem_ops::ir::{Buffer, Core, Event, Flag, Plan, Profile, Step};

fn verify_cases(cases: &[Case], profile: &Profile) -> Result<(), Violation> {
    verify(&cases.iter().map(|case| case.plans(profile)).collect::<Vec<_>>(), profile)
}

proptest! {
    #![proptest_config(seeded(1500))]

    #[test]
    fn back_to_back_calls_pass(
        profile in profiles(1..7_usize),
        cases in prop::collection::vec(cases(40), 3),
    ) {
        prop_assert_eq!(verify_cases(&cases, &profile), Ok(()));
    }
}

proptest! {
    #![proptest_config(seeded(4))]

    #[test]
    fn every_group_size_passes(cases in prop::collection::vec(cases(12), 64 * 3), shared: bool) {
        for (ranks, cases) in (1..=64).zip(cases.chunks(3)) {
            let profile = tiny_profile(ranks, 1, shared, 256);
            prop_assert_eq!(verify_cases(cases, &profile), Ok(()), "{} ranks", ranks);
        }
    }
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn real_sizes_pass_on_the_cpu_profile(
        ranks in prop_oneof![4 => 1..9_usize, 1 => Just(16)],
        workspace_mib in prop::sample::select(&[1, 64][..]),
        threads in 1..4_usize,
        case in cases(1500),
    ) {
        let profile = Profile::cpu(ranks, workspace_mib << 19, threads, 0);
        prop_assert_eq!(verify_cases(&[case], &profile), Ok(()));
    }
}

/// A case with enough rounds to reuse every stage.
fn long_case(pattern: Pattern, n: Option<usize>) -> Case {
    Case { pattern, m: 48, k: 16, n, bias: true, keep_gathered: true, turns: 0, in_place: false }
}

/// The verdicts on every way to remove one of rank 1's steps that `chosen` picks.
fn without_each(
    case: Case,
    profile: &Profile,
    chosen: impl Fn(&Step) -> bool,
) -> Vec<Result<(), Violation>> {
    let plans = case.plans(profile);
    let mut verdicts = Vec::new();
    for (lane, steps) in plans[1].lanes.iter().map(|lane| &lane.steps).enumerate() {
        for index in (0..steps.len()).filter(|&index| chosen(&steps[index])) {
            let mut damaged = plans.clone();
            damaged[1].lanes[lane].steps.remove(index);
            verdicts.push(verify(&[damaged], profile));
        }
    }
    assert!(!verdicts.is_empty(), "nothing to remove from {case:?}");
    verdicts
}

fn every_operator() -> impl Iterator<Item = (Case, Profile)> {
    let cases = PATTERNS.into_iter().flat_map(|p| [long_case(p, None), long_case(p, Some(24))]);
    cases.flat_map(|case| [2, 3].map(|ranks| (case, tiny_profile(ranks, 1, true, 512))))
}

fn is_ack(event: &Event) -> bool {
    matches!(event.flag, Flag::Peer { signal, .. } if signal % 2 == 1)
}

#[test]
fn every_wait_is_needed() {
    for (case, profile) in every_operator() {
        // In two exchanges, a peer's sum also shows that it has read our part, and the reverse.
        let implied = matches!(case.pattern, Pattern::AllReduce) && profile.ranks > 2;
        let chosen = |step: &Step| matches!(step, Step::Wait(event) if !(implied && is_ack(event)));
        for verdict in without_each(case, &profile, chosen) {
            let caught = matches!(verdict, Err(Violation::Race(..) | Violation::Uninitialised(_)));
            assert!(caught, "{verdict:?} for {case:?} on {} ranks", profile.ranks);
        }
    }
}

#[test]
fn every_acknowledgement_is_needed() {
    for (case, profile) in every_operator() {
        for verdict in without_each(
            case,
            &profile,
            |step| matches!(step, Step::Signal(event) if is_ack(event)),
        ) {
            assert!(
                matches!(verdict, Err(Violation::Deadlock(_) | Violation::Malformed(..))),
                "{case:?}"
            );
        }
    }
}

#[test]
fn a_missing_piece_of_a_result_is_rejected() {
    for (case, profile) in every_operator() {
        let writes_result = |step: &Step| step.writes().is_some_and(|dst| dst.in_heap().is_none());
        for verdict in without_each(case, &profile, writes_result) {
            assert!(matches!(verdict, Err(Violation::Unproduced { rank: 1, .. })), "{case:?}");
        }
    }
}

fn damaged(damage: impl Fn(&mut Vec<Step>, usize)) -> Violation {
    let profile = tiny_profile(2, 1, true, 512);
    let mut plans = long_case(Pattern::AllGather, Some(24)).plans(&profile);
    let steps = &mut plans[0].lanes[0].steps;
    let first_matmul = steps.iter().position(|step| matches!(step, Step::Matmul { .. })).unwrap();
    damage(steps, first_matmul);
    verify(&[plans], &profile).unwrap_err()
}

#[test]
fn a_repeated_tile_is_rejected() {
    assert!(matches!(
        damaged(|steps, at| steps.insert(at, steps[at])),
        Violation::ProducedTwice(..)
    ));
}

#[test]
fn a_region_out_of_bounds_is_rejected() {
    let flaw = damaged(|steps, at| {
        let Step::Matmul { dst, .. } = &mut steps[at] else { unreachable!() };
        dst.block.rows.start += 1000;
    });
    assert!(matches!(flaw, Violation::Malformed(_, "a region is out of bounds")));
}

#[test]
fn a_circular_wait_is_rejected() {
    // The peer sends its fourth message only after we have multiplied its second.
    let late = Event { flag: Flag::Peer { rank: 1, signal: 0 }, count: 4 };
    assert!(matches!(
        damaged(|steps, at| steps.insert(at, Step::Wait(late))),
        Violation::Deadlock(_)
    ));
}

fn in_place_plans(profile: &Profile) -> Vec<Plan> {
    let plans = Case { in_place: true, ..long_case(Pattern::AllReduce, None) }.plans(profile);
    assert_eq!(plans[0].operands.0.len(), 1, "the input is the result");
    assert_eq!(verify(std::slice::from_ref(&plans), profile), Ok(()));
    plans
}

#[test]
fn an_in_place_plan_that_races_is_rejected() {
    let profile = tiny_profile(2, 1, true, 512);
    let mut plans = in_place_plans(&profile);
    // A sum may then overwrite a tile while another lane is still copying it out for the peer.
    let is_local = |step: &Step| matches!(step, Step::Wait(Event { flag: Flag::Lane(_), .. }));
    plans[0].lanes[2].steps.retain(|step| !is_local(step));
    assert!(matches!(verify(&[plans], &profile), Err(Violation::Race(..))));
}

#[test]
fn a_read_of_an_overwritten_input_is_rejected() {
    let profile = tiny_profile(2, 1, true, 512);
    let mut plans = in_place_plans(&profile);
    let first_copy = *plans[0].lanes[1].steps.iter().find(|step| step.writes().is_some()).unwrap();
    plans[0].lanes[2].steps.push(first_copy);
    assert!(matches!(verify(&[plans], &profile), Err(Violation::Overwritten(..))));
}

#[test]
fn consecutive_calls_cannot_share_a_bank() {
    let profile = tiny_profile(3, 1, true, 512);
    let calls = [Pattern::AllGather, PATTERNS[1], PATTERNS[2]]
        .map(|p| long_case(p, Some(24)).plans(&profile));
    assert_eq!(verify(&calls, &profile), Ok(()));
    assert!(matches!(verify_with_banks(&calls, &profile, |_| 0), Err(Violation::Race(..))));
}

fn cube_steps(plan: &Plan) -> impl Iterator<Item = &Step> {
    plan.lanes.iter().filter(|lane| lane.core == Core::Cube).flat_map(|lane| &lane.steps)
}

#[test]
fn matmuls_overlap_communication() {
    let profile = Profile::cpu(4, 32 << 20, 1, 0);
    let case = |pattern| Case { m: 4096, k: 1024, ..long_case(pattern, Some(1024)) };

    // Our own rows need no wait, and each chunk from a peer waits for its own signal alone.
    let plan = &case(Pattern::AllGather).plans(&profile)[1];
    let steps: Vec<_> = cube_steps(plan).filter(|step| !matches!(step, Step::Signal(_))).collect();
    assert!(matches!(steps[0], Step::Matmul { a, .. } if a.buffer == Buffer::Operand(0)));
    assert!(steps.windows(2).all(|pair| pair.iter().any(|step| step.writes().is_some())));
    assert!(steps.iter().filter(|step| matches!(step, Step::Wait(_))).count() > 3);

    // Tiles are written straight to their owners, in rotation, and announced one by one.
    let plan = &case(PATTERNS[1]).plans(&profile)[1];
    let owners = cube_steps(plan).filter_map(|step| Some(step.writes()?.in_heap()?.0.rank));
    assert_eq!(owners.take(5).collect::<Vec<_>>(), [2, 3, 0, 1, 2]);
    let steps: Vec<_> = cube_steps(plan).collect();
    assert!(
        steps
            .windows(2)
            .all(|pair| pair[0].writes().is_none() || matches!(pair[1], Step::Signal(_)))
    );
}

#[test]
fn comm_turn_sets_the_number_of_chunks() {
    let profile = Profile::cpu(2, 32 << 20, 1, 0);
    for (pattern, turns) in PATTERNS.into_iter().flat_map(|p| [2, 5, 7].map(|turns| (p, turns))) {
        let plan = &Case { turns, m: 200, ..long_case(pattern, Some(24)) }.plans(&profile)[0];
        let is_ready = |step: &&Step| {
            matches!(step, Step::Signal(Event { flag: Flag::Peer { signal: 0, .. }, .. }))
        };
        assert_eq!(plan.lanes.iter().flat_map(|lane| &lane.steps).filter(is_ready).count(), turns);
    }
}

//! Plans that follow tables, and the size of plans for many experts.

#[expect(dead_code, reason = "these tests need only some of the helpers")]
mod common;

use common::problem;
use shmem_ops::analysis::verify::{Violation, verify};
use shmem_ops::call::{Operator, Sample};
use shmem_ops::ir::{Hosts, Plan, Profile, Step, TableStep};
use shmem_ops::operators::*;
use shmem_ops::tensor::DType;

fn plans(operator: &Operator, sides: [usize; 3], experts: usize, profile: &Profile) -> Vec<Plan> {
    let ranks = profile.ranks;
    let sample = Sample { experts, ..Sample::new(sides, DType::BF16, ranks) };
    let arguments = operator.sample(&sample).unwrap();
    (0..ranks).map(|rank| problem(operator, &arguments, rank, ranks).plan(profile, rank)).collect()
}

fn steps(plan: &Plan) -> impl Iterator<Item = &Step> + Clone {
    plan.lanes.iter().flat_map(|lane| &lane.steps)
}

#[test]
fn plans_of_several_phases_pass_on_hosts_and_on_npus() {
    let hosts = Profile::cpu(3, 1 << 20, 2, 0).across(Hosts::new([0, 1, 0]), 1e6);
    for profile in [hosts, Profile { chunk_bytes: 64 << 10, ..Profile::a2(3, 1 << 20, 3) }] {
        let plans = plans(&moe_ffn::OPERATOR, [300, 1100, 8], 4, &profile);
        let groups = steps(&plans[0]).filter_map(|step| match step {
            Step::Table(TableStep::Matmul(product)) => Some(product.groups.block.cols.start),
            _ => None,
        });
        assert!(groups.clone().min() < groups.max(), "it has one phase");
        assert_eq!(verify(&[plans.clone(), plans], &profile), Ok(()));
    }
}

#[test]
fn between_hosts_many_rows_start_and_end_with_phases_of_a_rank_s_own() {
    let profile = Profile::cpu(2, 1 << 20, 2, 0).across(Hosts::new([0, 1]), 1e6);
    for (tokens, has_own_ends) in [(60, false), (64, true), (150, true)] {
        let plans = plans(&moe_ffn::OPERATOR, [2 * tokens, 4096, 8], 4, &profile);
        let tables = steps(&plans[0]).find_map(|step| match step {
            Step::Table(TableStep::Sort { tables, .. }) => Some(*tables),
            _ => None,
        });
        assert_eq!(tables.unwrap().has_own_ends, has_own_ends, "{tokens} tokens");
        assert_eq!(verify(&[plans.clone(), plans], &profile), Ok(()));
    }
}

#[test]
fn a_plan_that_only_some_tables_would_make_race_is_rejected() {
    let profile = Profile::cpu(2, 1 << 19, 1, 0);
    let good = plans(&moe_ffn::OPERATOR, [8, 4, 4], 2, &profile);
    let mut early = good.clone();
    early[0].lanes[0].steps.retain(|step| !matches!(step, Step::Wait(_)));
    assert!(matches!(
        verify(&[early], &profile),
        Err(Violation::Race(..) | Violation::Uninitialised(_))
    ));

    // The sort gives two ranks' rows different places, but other tables might not.
    let mut unordered = good;
    let [_, send, receive] = &mut unordered[0].lanes[..] else { panic!("there are three lanes") };
    let expands = |step: &Step| matches!(step, Step::Table(TableStep::Move(rows)) if rows.from.and(rows.to).is_some());
    let own = receive.steps.remove(receive.steps.iter().position(expands).unwrap());
    let gathers = |step: &Step| matches!(step, Step::Table(TableStep::Move(_)));
    let announcement = send.steps.iter().position(gathers).unwrap() + 1;
    send.steps.insert(announcement + 1, own);
    assert!(matches!(verify(&[unordered], &profile), Err(Violation::Race(..))));
}

#[test]
fn rows_without_elements_take_no_steps() {
    for operator in [&alltoallv_grouped_matmul::OPERATOR, &grouped_matmul_alltoallv::OPERATOR] {
        let plans = plans(operator, [1 << 40, 0, 0], 8, &Profile::cpu(2, 1 << 19, 1, 0));
        assert_eq!(steps(&plans[0]).count(), 0);
    }
}

/// Planning that looked at every earlier step for each new one would take minutes here.
#[test]
fn a_hundred_thousand_experts_take_a_few_steps_each() {
    const EXPERTS: usize = 100_000;
    for operator in [&alltoallv_grouped_matmul::OPERATOR, &grouped_matmul_alltoallv::OPERATOR] {
        let plans = plans(operator, [2 * EXPERTS, 8, 8], EXPERTS, &Profile::cpu(2, 1 << 19, 1, 0));
        assert!((EXPERTS..10 * EXPERTS).contains(&steps(&plans[0]).count()));
    }
}

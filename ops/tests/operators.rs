//! The verifier accepts the plans of every registered operator.

#[expect(dead_code, reason = "these tests need only some of the helpers")]
mod common;

use common::{problem, profiles, seeded};
use proptest::prelude::*;
use proptest::test_runner::TestRng;
use shmem_ops::analysis::verify::{Violation, verify};
use shmem_ops::call::{Arguments, Indices, NoMemory, Operator, Sample, Value};
use shmem_ops::ir::{Plan, Profile, Step};
use shmem_ops::operators::{REGISTRY, kv_shuffle};
use shmem_ops::tensor::{DType, Tensor};

fn plans(
    operator: &Operator,
    profile: &Profile,
    arguments: impl Fn(usize) -> Arguments,
) -> Vec<Plan> {
    let plan = |rank| problem(operator, &arguments(rank), rank, profile.ranks).plan(profile, rank);
    (0..profile.ranks).map(plan).collect()
}

/// Each operator's name and plans, in float32 and in int8 if it takes that. `count` says how many
/// rows a rank has for an expert of a rank.
fn every_operator(
    profile: &Profile,
    sides: [usize; 3],
    experts: usize,
    mut count: impl FnMut() -> i64,
) -> (Vec<&'static str>, Vec<Vec<Plan>>) {
    let ranks = profile.ranks;
    let sent: Vec<Vec<_>> =
        (0..ranks).map(|_| (0..ranks * experts).map(|_| count()).collect()).collect();
    // Samples have even counts and blocks in order, which are the easy cases.
    let scramble = |arguments: Arguments, rank: usize, [m, k, _]: [usize; 3]| {
        let received = sent.iter().flat_map(|all| &all[rank * experts..][..experts]);
        let rows = sent[rank].iter().sum::<i64>() as usize;
        match (arguments.get("send_counts"), arguments.get("src_blocks")) {
            (Value::Ints(_), _) => arguments
                .with("a", Tensor::meta(DType::F32, &[rows, k]))
                .with("send_counts", &sent[rank][..])
                .with("recv_counts", &received.copied().collect::<Vec<_>>()[..]),
            (_, Value::Indices(_)) => arguments
                .with("src_blocks", Indices::new(&[m], (0..m as i64).map(|at| at / 2).collect()))
                .with("dst_blocks", Indices::new(&[m], (0..m as i64).rev().collect())),
            _ => arguments,
        }
    };
    let call = |(operator, dtype): (&'static Operator, DType)| {
        // Each operator deals out some of its sizes, which must then be multiples of the ranks.
        let scaled = |axis| std::array::from_fn(|i| sides[i] * if i == axis { ranks } else { 1 });
        let sample = |sides| Sample { bias: true, experts, ..Sample::new(sides, dtype, ranks) };
        let found = [3, 0, 1, 2]
            .map(scaled)
            .into_iter()
            .find_map(|sides| Some((sides, operator.sample(&sample(sides)).ok()?)));
        let (sides, arguments) = found.expect("some sizes suit it");
        let is_valid = operator.check(&arguments, 0, ranks, &mut NoMemory::default()).is_ok();
        (dtype == DType::F32 || is_valid).then(|| {
            (
                operator.name,
                plans(operator, profile, |rank| scramble(arguments.clone(), rank, sides)),
            )
        })
    };
    let typed = REGISTRY.iter().flat_map(|&own| [(own, DType::F32), (own, DType::I8)]);
    let (names, calls): (Vec<_>, _) = typed.filter_map(call).unzip();
    for dense in ["allgather_matmul", "matmul_reduce_scatter", "matmul_allreduce"] {
        assert_eq!(names.iter().filter(|&&name| name == dense).count(), 2, "{dense} takes int8");
    }
    (names, calls)
}

/// Mostly none or a few, and now and then many.
fn skewed(rng: &mut TestRng) -> i64 {
    [0, 0, 0, 1, 2, 3, 5, 40][rng.next_u32() as usize % 8]
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn back_to_back_calls_pass(
        profile in profiles(1..6_usize),
        sides in prop::array::uniform3(0..20_usize),
        experts in 1..4_usize,
        mut rng in Just(()).prop_perturb(|(), rng| rng),
    ) {
        // A second cache, or scales, take a channel of their own.
        let profile = Profile { bank_bytes: 4 * profile.bank_bytes, ..profile };
        let (_, calls) = every_operator(&profile, sides, experts, || skewed(&mut rng));
        prop_assert_eq!(verify(&calls, &profile), Ok(()));
    }
}

#[test]
fn large_groups_and_many_experts_pass_in_the_smallest_workspace() {
    for (ranks, experts, sides) in [(64, 1, [1, 8, 8]), (2, 256, [300, 700, 500])] {
        let (profile, mut counts) = (Profile::cpu(ranks, 1 << 19, 1, 0), (0..7).cycle());
        let (_, calls) = every_operator(&profile, sides, experts, || counts.next().unwrap());
        assert_eq!(verify(&calls, &profile), Ok(()));
    }
}

#[test]
fn npu_plans_pass() {
    for (ranks, sides) in [(2, [300, 700, 500]), (3, [5, 0, 9]), (8, [40, 64, 300])] {
        let (profile, mut counts) = (Profile::a2(ranks, 1 << 20, 4), (0..150).step_by(37).cycle());
        let (_, calls) = every_operator(&profile, sides, 3, || counts.next().unwrap());
        assert_eq!(verify(&calls, &profile), Ok(()));
    }
}

#[test]
fn adjacent_blocks_take_few_steps_in_whatever_order_they_are_listed() {
    let blocks = Indices::new(&[4096], (0..4096).map(|index| index * 77 % 4096).collect());
    let sample = kv_shuffle::OPERATOR.sample(&Sample::new([4096, 16, 0], DType::F32, 2)).unwrap();
    let arguments = sample.with("src_blocks", blocks.clone()).with("dst_blocks", blocks);
    let profile = Profile::cpu(2, 32 << 20, 1, 0);
    for plan in plans(&kv_shuffle::OPERATOR, &profile, |_| arguments.clone()) {
        assert!(plan.lanes.iter().map(|lane| lane.steps.len()).sum::<usize>() < 16);
    }
}

#[test]
fn scattered_blocks_take_few_steps_too() {
    let blocks = Indices::new(&[2048], (0..2048).map(|index| 2 * index).collect());
    let sample = kv_shuffle::OPERATOR.sample(&Sample::new([4096, 16, 0], DType::F32, 2)).unwrap();
    let arguments = sample.with("src_blocks", blocks.clone()).with("dst_blocks", blocks);
    for profile in [Profile::cpu(2, 1 << 19, 2, 0), Profile::a2(2, 1 << 19, 4)] {
        let plans = plans(&kv_shuffle::OPERATOR, &profile, |_| arguments.clone());
        assert!(plans.iter().flat_map(|plan| &plan.lanes).all(|lane| lane.steps.len() < 100));
        assert_eq!(verify(&[plans], &profile), Ok(()));
    }
}

#[test]
fn a_matmul_that_does_not_wait_for_its_arrivals_is_rejected() {
    let profile = Profile::cpu(2, 1 << 19, 1, 0);
    let (names, calls) = every_operator(&profile, [4, 4, 4], 2, || 3);
    for name in ["alltoall_matmul", "alltoallv_grouped_matmul"] {
        let mut plans = calls[names.iter().position(|&own| own == name).unwrap()].clone();
        plans[0].lanes[0].steps.retain(|step| !matches!(step, Step::Wait(_)));
        assert!(matches!(
            verify(&[plans], &profile),
            Err(Violation::Race(..) | Violation::Uninitialised(_))
        ));
    }
}

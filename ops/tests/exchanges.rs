//! The verifier accepts the plans of the all-to-all operators, of those that follow a routing, and
//! of int8 products.

#[expect(dead_code, reason = "these operators need only the profiles")]
mod common;

use common::{profiles, seeded};
use proptest::prelude::*;
use proptest::test_runner::TestRng;
use shmem_ops::analysis::verify::{Violation, verify};
use shmem_ops::ir::plan::Step;
use shmem_ops::semantics::{Allocator, Experts, Indices, Matmul, Refusal, Request, Shuffle};
use shmem_ops::tensor::{DType, Device, Tensor};
use shmem_ops::{Plan, Profile, planners};

struct NoMemory;

impl Allocator for NoMemory {
    fn allocate(&mut self, _: &[usize], _: DType) -> Result<*mut u8, Refusal> {
        Ok(std::ptr::null_mut())
    }
}

fn tensor(shape: &[usize]) -> Tensor {
    Tensor::contiguous(std::ptr::null_mut(), DType::F32, Device::CPU, shape.into())
}

fn plans<'a>(profile: &Profile, request: impl Fn(usize) -> Request<'a>) -> Vec<Plan> {
    let plan = |rank| {
        let call = request(rank).check(rank, profile.ranks, &mut NoMemory).unwrap();
        planners::plan(&call.problem(), profile, rank)
    };
    (0..profile.ranks).map(plan).collect()
}

/// One call of each operator. `count` says how many rows a rank has for an expert of a rank.
fn every_operator(
    profile: &Profile,
    [m, k, n]: [usize; 3],
    experts: usize,
    mut count: impl FnMut() -> i64,
) -> Vec<Vec<Plan>> {
    let ranks = profile.ranks;
    let sent: Vec<Vec<_>> =
        (0..ranks).map(|_| (0..ranks * experts).map(|_| count()).collect()).collect();
    let from_all =
        |rank| sent.iter().flat_map(|all| &all[rank * experts..][..experts]).copied().collect();
    let received: Vec<Vec<_>> = (0..ranks).map(from_all).collect();
    let grouped = |send_counts, recv_counts| Experts {
        a: tensor(&[<[i64]>::iter(send_counts).sum::<i64>() as usize, k]),
        b: tensor(&[experts, k, n]),
        send_counts,
        recv_counts,
    };
    let matmul =
        |m, depth, n| Matmul::new(tensor(&[m, k]), tensor(&[depth, n]), Some(tensor(&[n])));
    // Even ranks send to the next, and a last one without a partner is idle.
    let role = |rank: i64| [if rank ^ 1 < ranks as i64 { rank ^ 1 } else { -1 }, rank % 2];
    let shuffle = Shuffle {
        k_cache: tensor(&[m, k]),
        v_cache: tensor(&[m, n]),
        shuffle_table: Indices::new(&[ranks, 2], (0..ranks as i64).flat_map(role).collect()),
        src_blocks: Indices::new(&[m], (0..m as i64).map(|block| block / 2).collect()),
        dst_blocks: Indices::new(&[m], (0..m as i64).rev().collect()),
    };
    let int8 = |m| Matmul {
        a_scale: Some(tensor(&[m])),
        b_scale: Some(tensor(&[n])),
        a: Tensor { dtype: DType::I8, ..tensor(&[m, k]) },
        b: Tensor { dtype: DType::I8, ..tensor(&[k, n]) },
        ..matmul(m, k, n)
    };
    vec![
        plans(profile, |_| Request::AllToAll { x: tensor(&[ranks * m, k]) }),
        plans(profile, |_| Request::AlltoallMatmul {
            matmul: matmul(ranks * m, ranks * k, n),
            exchange_output: true,
        }),
        plans(profile, |_| Request::MatmulAlltoall { matmul: matmul(m, k, ranks * n) }),
        plans(profile, |rank| Request::AlltoallvGroupedMatmul {
            experts: grouped(&sent[rank], &received[rank]),
            exchange_output: false,
        }),
        plans(profile, |rank| Request::GroupedMatmulAlltoallv {
            experts: grouped(&received[rank], &sent[rank]),
        }),
        plans(profile, |_| Request::KvShuffle(shuffle.clone())),
        plans(profile, |_| Request::AllgatherMatmul {
            matmul: int8(m),
            gather_dim: 0,
            gather_index: 0,
            gather_output: true,
        }),
        plans(profile, |_| Request::MatmulReduceScatter {
            matmul: int8(ranks * m),
            scatter_dim: 0,
            reduce_op: "sum",
        }),
        plans(profile, |_| Request::MatmulAllreduce { matmul: int8(m), reduce_op: "avg" }),
    ]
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
        let calls = every_operator(&profile, sides, experts, || skewed(&mut rng));
        prop_assert_eq!(verify(&calls, &profile), Ok(()));
    }
}

#[test]
fn large_groups_and_many_experts_pass_in_the_smallest_workspace() {
    for (ranks, experts, sides) in [(64, 1, [1, 8, 8]), (2, 256, [300, 700, 500])] {
        let (profile, mut counts) = (Profile::cpu(ranks, 1 << 19, 1, 0), (0..7).cycle());
        let calls = every_operator(&profile, sides, experts, || counts.next().unwrap());
        assert_eq!(verify(&calls, &profile), Ok(()));
    }
}

#[test]
fn npu_plans_pass() {
    for (ranks, sides) in [(2, [300, 700, 500]), (3, [5, 0, 9]), (8, [40, 64, 300])] {
        let (profile, mut counts) = (Profile::a2(ranks, 1 << 20, 4), (0..150).step_by(37).cycle());
        let calls = every_operator(&profile, sides, 3, || counts.next().unwrap());
        assert_eq!(verify(&calls, &profile), Ok(()));
    }
}

#[test]
fn adjacent_blocks_take_few_steps_in_whatever_order_they_are_listed() {
    let blocks = Indices::new(&[4096], (0..4096).map(|index| index * 77 % 4096).collect());
    let shuffle = Shuffle {
        k_cache: tensor(&[4096, 16]),
        v_cache: tensor(&[4096, 16]),
        shuffle_table: Indices::new(&[2, 2], vec![1, 0, 0, 1]),
        src_blocks: blocks.clone(),
        dst_blocks: blocks,
    };
    for plan in plans(&Profile::cpu(2, 32 << 20, 1, 0), |_| Request::KvShuffle(shuffle.clone())) {
        assert!(plan.lanes.iter().map(|lane| lane.steps.len()).sum::<usize>() < 16);
    }
}

#[test]
fn a_matmul_that_does_not_wait_for_its_arrivals_is_rejected() {
    let profile = Profile::cpu(2, 1 << 19, 1, 0);
    let calls = every_operator(&profile, [4, 4, 4], 2, || 3);
    for mut plans in [calls[1].clone(), calls[3].clone()] {
        plans[0].lanes[0].steps.retain(|step| !matches!(step, Step::Wait(_)));
        assert!(matches!(
            verify(&[plans], &profile),
            Err(Violation::Race(..) | Violation::Uninitialised(_))
        ));
    }
}

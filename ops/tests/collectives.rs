//! The verifier accepts the plans of `torch.distributed`'s collectives, and they send little.

#[expect(dead_code, reason = "the operators' cases are for other tests")]
mod common;

use common::{profiles, seeded, tiny_profile};
use proptest::prelude::*;
use shmem_ops::analysis::verify::{Violation, verify};
use shmem_ops::collectives::{Collective, Pattern};
use shmem_ops::ir::{Elem, Event, Flag, Hosts, Plan, Profile, Reduction, Step};

#[derive(Clone, Debug)]
struct Case {
    pattern: Pattern,
    /// Of each tensor, or in an all-to-all what the pairs' lengths are drawn from.
    lens: Vec<usize>,
    root: usize,
    is_in_place: bool,
    least_loan_bytes: usize,
}

impl Case {
    fn new(pattern: Pattern, len: usize) -> Self {
        Self { pattern, lens: vec![len], root: 0, is_in_place: true, least_loan_bytes: 1 }
    }

    fn plans(&self, profile: &Profile) -> Vec<Plan> {
        let (pattern, lens, ranks) = (self.pattern, &self.lens, profile.ranks);
        let (root, is_uneven) = (self.root % ranks, pattern == Pattern::AllToAll);
        let plan = |rank: usize| {
            let parts = pattern.parts(rank == root, ranks);
            let part = |side: usize, peer: usize| {
                let [from, to] = if side == 0 { [rank, peer] } else { [peer, rank] };
                if is_uneven { vec![lens[(2 * from + to) % lens.len()]] } else { lens.clone() }
            };
            let side = |side: usize| (0..parts[side]).flat_map(|peer| part(side, peer)).collect();
            let collective = Collective {
                pattern,
                dtype: "float32",
                elem: Elem::F32,
                reduction: Reduction::Avg,
                root,
                tensors: if is_uneven { 1 } else { lens.len() },
                lens_elems: [side(0), side(1)],
                is_in_place: self.is_in_place && !parts.contains(&0),
                is_uneven,
            };
            collective.plan(profile, rank, self.least_loan_bytes, &|| Ok(())).unwrap()
        };
        (0..ranks).map(plan).collect()
    }
}

fn cases() -> impl Strategy<Value = Case> {
    let lens = prop::collection::vec(prop_oneof![0..4_usize, 0..400_usize], 1..4);
    let loans = prop::sample::select(&[1, 200, usize::MAX][..]);
    (0..Pattern::ALL.len(), lens, 0..8_usize, any::<bool>(), loans).prop_map(
        |(index, lens, root, is_in_place, least_loan_bytes)| Case {
            pattern: Pattern::ALL[index].1,
            lens,
            root,
            is_in_place,
            least_loan_bytes,
        },
    )
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn back_to_back_collectives_pass(
        profile in profiles(1..7_usize),
        labels in prop::option::of(prop::array::uniform8(0..3_u8)),
        cases in prop::collection::vec(cases(), 3),
    ) {
        let hosts = labels.map_or(profile.hosts, |labels| Hosts::new(&labels[..profile.ranks]));
        // A reduction to a root has two channels with a ring for each rank.
        let bank_bytes = profile.bank_bytes * if labels.is_some() { 4 } else { 2 };
        let profile = Profile { shared_memory: true, hosts, bank_bytes, ..profile };
        let calls: Vec<_> = cases.iter().map(|case| case.plans(&profile)).collect();
        prop_assert_eq!(verify(&calls, &profile), Ok(()));
    }
}

#[test]
fn a_lender_must_wait_for_its_reader() {
    let profile = tiny_profile(2, 1, true, 512);
    let mut plans = Case::new(Pattern::AllToAll, 100).plans(&profile);
    assert_eq!(verify(std::slice::from_ref(&plans), &profile), Ok(()));
    let is_ack =
        |step: &Step| matches!(step, Step::Wait(Event { flag: Flag::Peer { signal: 1, .. }, .. }));
    plans[0].lanes.iter_mut().for_each(|lane| lane.steps.retain(|step| !is_ack(step)));
    assert!(matches!(verify(&[plans], &profile), Err(Violation::Race(..))));
}

#[test]
fn no_host_sends_more_of_an_all_reduce_than_in_a_ring() {
    let len = 3 << 20;
    for sizes in [&[1, 1][..], &[1, 1, 1, 1], &[2, 2], &[8, 8], &[4, 4, 4, 4], &[13, 1, 1, 1]] {
        let labels = sizes.iter().enumerate().flat_map(|(host, &size)| vec![host; size]);
        let (hosts, ranks) = (Hosts::new(labels), sizes.iter().sum());
        let profile = Profile::cpu(ranks, 32 << 20, 1, 0).across(hosts, 1e9);
        let mut sent_elems = vec![0; ranks];
        for (rank, plan) in Case::new(Pattern::AllReduce, len).plans(&profile).iter().enumerate() {
            for dst in plan.lanes.iter().flat_map(|lane| &lane.steps).filter_map(Step::writes) {
                if dst.in_heap().is_some_and(|(stage, _)| !hosts.together(stage.rank, rank)) {
                    sent_elems[hosts.first(rank)] += dst.block.elems();
                }
            }
        }
        let most_elems = sent_elems.into_iter().max().unwrap();
        assert!((len..=2 * (ranks - 1) * len / ranks).contains(&most_elems), "{sizes:?}");
    }
}

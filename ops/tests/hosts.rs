//! Plans for ranks on several hosts.

#[expect(dead_code, reason = "each test file uses a part")]
mod common;

use common::{Case, Pattern};
use shmem_ops::analysis::verify::{Violation, verify};
use shmem_ops::ir::{Event, Flag, Hosts, Plan, Profile, Step};

const GATHER: Case = Case {
    pattern: Pattern::AllGather,
    m: 512,
    k: 4096,
    n: Some(256),
    bias: false,
    keep_gathered: true,
    turns: 0,
    in_place: false,
};

fn cpus(labels: &[u8], link_bytes_per_s: f64) -> Profile {
    Profile::cpu(labels.len(), 32 << 20, 1, 0).across(Hosts::new(labels), link_bytes_per_s)
}

/// The sizes of rank 0's puts to other hosts.
fn crossings_bytes(plan: &Plan, hosts: Hosts) -> Vec<usize> {
    let writes = plan.lanes.iter().flat_map(|lane| &lane.steps).filter_map(Step::writes);
    let crosses = |dst: &shmem_ops::ir::Region| {
        dst.in_heap().is_some_and(|(stage, _)| !hosts.together(0, stage.rank))
    };
    writes.filter(crosses).map(|dst| dst.size_bytes()).collect()
}

#[test]
fn gathered_rows_cross_to_each_host_once() {
    let profile = cpus(&[0, 0, 1, 1, 1, 2, 2], 1e9);
    let plans = GATHER.plans(&profile);
    let crossed_bytes: usize = crossings_bytes(&plans[0], profile.hosts).iter().sum();
    assert_eq!(crossed_bytes, 2 * GATHER.m * GATHER.k * size_of::<f32>());
    assert_eq!(verify(&[plans], &profile), Ok(()));
}

#[test]
fn a_faster_link_gets_larger_messages() {
    let sizes_mib = |link_bytes_per_s| {
        let profile = cpus(&[0, 1], link_bytes_per_s);
        let sizes_bytes = crossings_bytes(&GATHER.plans(&profile)[0], profile.hosts);
        sizes_bytes.into_iter().map(|size_bytes| size_bytes >> 20).collect::<Vec<_>>()
    };
    assert_eq!(sizes_mib(1.25e9), [4, 2, 1, 1]);
    assert_eq!(sizes_mib(25e9), [4, 2, 2]);
}

#[test]
fn a_put_may_read_its_source_until_it_is_acknowledged() {
    let profile = cpus(&[0, 1], 1e9);
    let mut plans =
        Case { pattern: common::PATTERNS[1], n: Some(512), k: 8, ..GATHER }.plans(&profile);
    assert_eq!(verify(&[plans.clone()], &profile), Ok(()));
    // The cube lane then refills an outbox as soon as the put from it has been started.
    let is_ack =
        |step: &Step| matches!(step, Step::Wait(Event { flag: Flag::Peer { signal: 1, .. }, .. }));
    plans[0].lanes[0].steps.retain(|step| !is_ack(step));
    assert!(matches!(verify(&[plans], &profile), Err(Violation::Race(..))));
}

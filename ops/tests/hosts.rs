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

/// The sizes of rank 0's puts to other hosts, with any gaps between their rows.
fn crossings_bytes(plan: &Plan, hosts: Hosts) -> Vec<usize> {
    let writes = plan.lanes.iter().flat_map(|lane| &lane.steps).filter_map(Step::writes);
    let crossings =
        writes.filter_map(|dst| dst.in_heap()).filter(|at| !hosts.together(0, at.0.rank));
    crossings.map(|(_, bytes)| bytes.len).collect()
}

#[test]
fn nothing_crosses_but_the_payload() {
    let profile = cpus(&[0, 1], 1e9);
    for (pattern, m) in common::PATTERNS.into_iter().flat_map(|own| [(own, 20), (own, 300)]) {
        let plan = &Case { pattern, m, k: 4000, n: Some(4000), ..GATHER }.plans(&profile)[0];
        let sizes_bytes = crossings_bytes(plan, profile.hosts);
        assert!(sizes_bytes.len() > 2);
        assert_eq!(sizes_bytes.iter().sum::<usize>(), m * 4000 * size_of::<f32>());
    }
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
    let sizes_kib = |link_bytes_per_s| {
        let profile = cpus(&[0, 1], link_bytes_per_s);
        let plan = &Case { n: Some(8), ..GATHER }.plans(&profile)[0];
        let sizes_bytes = crossings_bytes(plan, profile.hosts);
        sizes_bytes.into_iter().map(|size_bytes| size_bytes >> 10).collect::<Vec<_>>()
    };
    assert_eq!(sizes_kib(1.25e9), [2048, 2048, 2048, 1024, 512, 512]);
    assert_eq!(sizes_kib(25e9), [2048, 2048, 2048, 2048]);
}

/// The rows, depth and columns of each of rank 0's matmuls.
fn tiles(plan: &Plan) -> Vec<[usize; 3]> {
    let tile = |step: &Step| match step {
        Step::Matmul { a, dst, .. } => Some([dst.height(), a.width(), dst.width()]),
        _ => None,
    };
    plan.lanes.iter().flat_map(|lane| &lane.steps).filter_map(tile).collect()
}

#[test]
fn few_rows_are_cut_along_k_or_n_and_the_weight_is_read_once() {
    let profile = cpus(&[0, 1], 1.25e9);
    for pattern in common::PATTERNS {
        let m = if pattern == Pattern::AllReduce { 32 } else { 16 };
        let plans = Case { pattern, m, n: Some(4096), ..GATHER }.plans(&profile);
        let tiles = tiles(&plans[0]);
        assert!(tiles.len() >= 4 && tiles.iter().all(|tile| tile[0] == 32), "{tiles:?}");
        assert_eq!(tiles.iter().map(|tile| tile[1] * tile[2]).sum::<usize>(), 4096 * 4096);
        assert_eq!(verify(&[plans], &profile), Ok(()));
    }
}

#[test]
fn a_reduce_scatter_starts_with_a_short_message_and_does_its_own_rows_last() {
    let profile = cpus(&[0, 1], 1.25e9);
    let case = Case { pattern: Pattern::ReduceScatter, m: 256, n: Some(1024), ..GATHER };
    let sixteenths = |tile: &[usize; 3]| 16 * tile[0] * tile[2] / (256 * 1024);
    let sizes: Vec<_> = tiles(&case.plans(&profile)[0]).iter().map(sixteenths).collect();
    assert_eq!(sizes, [[1, 1, 2, 4, 8]; 2].concat());
}

#[test]
fn a_put_may_read_its_source_until_it_is_acknowledged() {
    let profile = cpus(&[0, 1], 1e9);
    let mut plans = Case { pattern: common::PATTERNS[1], m: 8192, n: Some(512), k: 8, ..GATHER }
        .plans(&profile);
    assert_eq!(verify(&[plans.clone()], &profile), Ok(()));
    // The cube lane then refills an outbox as soon as the put from it has been started.
    let is_ack =
        |step: &Step| matches!(step, Step::Wait(Event { flag: Flag::Peer { signal: 1, .. }, .. }));
    plans[0].lanes[0].steps.retain(|step| !is_ack(step));
    assert!(matches!(verify(&[plans], &profile), Err(Violation::Race(..))));
}

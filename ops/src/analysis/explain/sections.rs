//! The parts of an explanation.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};
use shmem_symm::BANKS;

use crate::analysis::model::{Estimate, Interval, Machine};
use crate::analysis::verify::verify;
use crate::ir::{Lane, Plan, Profile, Step};

/// The most memory that the verifier may take for its clocks.
const MAX_CLOCKS_BYTES: usize = 2 << 30;

pub fn topology(target: &str, profile: &Profile, machine: &Machine) -> Value {
    let firsts = (0..profile.ranks).filter(|&rank| profile.hosts.first(rank) == rank);
    let hosts: Vec<Vec<_>> =
        firsts.map(|first| profile.hosts.beside(first, profile.ranks).collect()).collect();
    json!({
        "target": target,
        "ranks": profile.ranks,
        "hosts": hosts,
        "wiring": machine.wiring,
        "link_gbit_s": machine.link_bytes_per_s * 8e-9,
        "roce_gbit_s": (!profile.shared_memory).then_some(machine.roce_bytes_per_s * 8e-9),
        "threads": machine.threads,
        "cube_lanes": profile.cube_lanes,
        "send_lanes": profile.send_lanes,
        "receive_lanes": profile.receive_lanes,
    })
}

/// The stages in `rank`'s heap, as runs of adjacent ones that are used in the same way.
pub fn memory(plans: &[Plan], rank: usize, profile: &Profile) -> Value {
    #[derive(Default)]
    struct Use {
        size_bytes: usize,
        /// The ranks that write it, and those that read it.
        ranks: [BTreeSet<usize>; 2],
    }
    let mut stages = BTreeMap::<usize, Use>::new();
    for (user, plan) in plans.iter().enumerate() {
        for step in plan.lanes.iter().flat_map(|lane| &lane.steps) {
            let reads = step.reads(&plan.parts).map(|region| (1, region));
            for (access, region) in reads.chain(step.writes().map(|region| (0, region))) {
                if let Some((stage, bytes)) = region.in_heap().filter(|at| at.0.rank == rank) {
                    let used = stages.entry(stage.offset_bytes).or_default();
                    used.size_bytes = used.size_bytes.max(bytes.end() - stage.offset_bytes);
                    used.ranks[access].insert(user);
                }
            }
        }
    }
    let stages: Vec<_> = stages.into_iter().collect();
    let is_scratch = |offset_bytes: usize| offset_bytes >= profile.bank_bytes;
    let runs =
        stages.chunk_by(|a, b| (is_scratch(a.0), &a.1.ranks) == (is_scratch(b.0), &b.1.ranks));
    let run = |run: &[(usize, Use)]| {
        json!({
            "offset_bytes": run[0].0,
            "count": run.len(),
            "largest_bytes": run.iter().map(|(_, used)| used.size_bytes).max(),
            "is_scratch": is_scratch(run[0].0),
            "writers": run[0].1.ranks[0],
            "readers": run[0].1.ranks[1],
        })
    };
    json!({
        "workspace_bytes": BANKS * profile.bank_bytes,
        "bank_bytes": profile.bank_bytes,
        "staging_bytes": plans[rank].staging_bytes,
        "plan_bytes": plans[rank].size_bytes(),
        "stages": runs.map(run).collect::<Vec<_>>(),
    })
}

pub fn schedule(plan: &Plan, rank: usize, profile: &Profile, timeline: &[Interval]) -> Value {
    let lane = |(index, lane): (usize, &Lane)| {
        let own = timeline.iter().filter(|interval| interval.lane == index && !interval.is_queued);
        // How many steps, and how many bytes they write.
        let mut work = BTreeMap::<_, [usize; 2]>::new();
        for step in &lane.steps {
            if let Some(dst) = step.usual_work().0.writes() {
                let [steps, size_bytes] = work.entry(step.kind(rank)).or_default();
                (*steps, *size_bytes) = (*steps + 1, *size_bytes + dst.size_bytes());
            }
        }
        let work = work.into_iter().map(|(kind, [steps, size_bytes])| {
            json!({"kind": kind, "steps": steps, "written_bytes": size_bytes})
        });
        let peers = |pick: fn(&Step) -> bool| -> BTreeSet<_> {
            lane.steps.iter().filter(|step| pick(step)).filter_map(|step| step.peer(rank)).collect()
        };
        json!({
            "name": profile.lane_name(index),
            "steps": lane.steps.len(),
            "work": work.collect::<Vec<_>>(),
            "sends_to": peers(|step| step.writes().is_some()),
            "signals": peers(|step| matches!(step, Step::Signal(_))),
            "waits_for": peers(|step| matches!(step, Step::Wait(_))),
            "busy_us": own.fold(0.0, |sum_us, work| sum_us + (work.end_s - work.start_s) * 1e6),
        })
    };
    let interval = |interval: &Interval| {
        let step = &plan.lanes[interval.lane].steps[interval.step];
        json!({
            "lane": if interval.is_queued { "network".into() } else { profile.lane_name(interval.lane) },
            "kind": step.kind(rank),
            "peer": step.peer(rank),
            "start_us": interval.start_s * 1e6,
            "end_us": interval.end_s * 1e6,
        })
    };
    let tiles = plan.lanes.iter().flat_map(|lane| &lane.steps).filter_map(|step| {
        match step.usual_work().0 {
            Step::Matmul { a, dst, .. } => Some([dst.height(), a.width(), dst.width()]),
            _ => None,
        }
    });
    json!({
        "rank": rank,
        "depth": profile.depth,
        "largest_tile": tiles.max_by_key(|tile| tile.iter().product::<usize>()),
        "lanes": plan.lanes.iter().enumerate().map(lane).collect::<Vec<_>>(),
        "timeline": timeline.iter().map(interval).collect::<Vec<_>>(),
    })
}

pub fn correctness(plans: Vec<Plan>, profile: &Profile, is_wanted: bool) -> Value {
    let lanes = plans.iter().flat_map(|plan| &plan.lanes);
    let steps = lanes.clone().flat_map(|lane| &lane.steps);
    // Each signal keeps a clock, with an entry for each lane, and for its puts to each host.
    let signals = steps.clone().filter(|step| matches!(step, Step::Signal(_))).count();
    let hosts = if profile.hosts.are_several() { profile.ranks } else { 0 };
    let (clocks_bytes, steps) = (signals * lanes.count() * (1 + hosts) * 4, steps.count());
    let (verdict, reason) = match is_wanted {
        false => ("skipped", Some("it was not asked for".into())),
        true if clocks_bytes > MAX_CLOCKS_BYTES => {
            ("skipped", Some(format!("it would need {} GiB or more", clocks_bytes >> 30)))
        }
        true => verify(&[plans], profile)
            .map_or_else(|flaw| ("failed", Some(flaw.to_string())), |()| ("passed", None)),
    };
    json!({"verdict": verdict, "reason": reason, "steps": steps})
}

pub fn performance(estimate: Estimate, machine: &Machine) -> Value {
    let Estimate { matmul_s, comm_s, fused_s } = estimate;
    json!({
        "basis": "modelled",
        "matmul_us": matmul_s * 1e6,
        "comm_us": comm_s * 1e6,
        "fused_us": fused_s * 1e6,
        "overlap": (matmul_s > 0.0).then(|| estimate.overlap()),
        "speedup": (matmul_s + comm_s) / fused_s,
        "machine": machine,
    })
}

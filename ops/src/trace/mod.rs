//! `SHMEM_OPS_TRACE`: a timeline of real calls, in the Chrome format that Perfetto reads.
//!
//! Each rank of each group is a process there. Its first track has the calls, and each lane has
//! another. A call's steps are written when it ends, so no more than one call's are in memory.

mod file;

use std::fmt::{Display, Write};
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::{SystemTime, UNIX_EPOCH};

pub(crate) use file::prepare;
use serde_json::{Value, json};

use crate::ir::{Plan, Profile, Step};

/// One rank's writer for one group. A failure to write ends the trace, and never a call.
pub(crate) struct Trace {
    file: File,
    path: PathBuf,
    rank: usize,
    /// The id of its process and its first track. The lanes' tracks have the next ones.
    id: u64,
    /// The names that the lanes' tracks have been given.
    lane_names: Vec<String>,
    calls: u64,
    lines: String,
}

/// When each step of one call ran, as its lane, its index, its start and its end.
#[derive(Default)]
pub struct Steps(Mutex<Vec<(usize, usize, u64, u64)>>);

impl Steps {
    /// Runs `body` as that step of that lane.
    pub(crate) fn time(&self, lane: usize, step: usize, body: impl FnOnce()) {
        let start_us = now_us();
        body();
        let entry = (lane, step, start_us, now_us().max(start_us));
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(entry);
    }
}

impl Trace {
    /// Joins this run's file, if there is a folder for traces.
    pub fn open(folder: Option<&Path>, rank: usize, ranks: usize) -> Option<Self> {
        let folder = folder?;
        let (file, path) = file::join(folder).inspect_err(|error| complain(folder, error)).ok()?;
        let (machine, pid) = (file::machine(), std::process::id());
        // Random, as ranks on other machines and of other groups choose theirs without asking.
        let id = 1 + RandomState::new().hash_one(pid) % (1 << 30);
        let (lane_names, lines) = Default::default();
        let mut trace = Self { file, path, rank, id, lane_names, calls: 0, lines };
        let name = format!("rank {rank} of {ranks} ({machine}, pid {pid})");
        trace.describe("process_name", 0, json!({"name": name}));
        trace.describe("process_sort_index", 0, json!({"sort_index": rank}));
        trace.describe("thread_name", 0, json!({"name": "calls"}));
        Some(trace)
    }

    /// Starts a call. That is written at once, so the trace shows where a rank died or hung.
    pub fn begin(slot: &mut Option<Self>, fingerprint: &str) {
        let Some(trace) = slot else { return };
        trace.calls += 1;
        let operator = fingerprint.split('(').next();
        let args = json!({"call": fingerprint, "number": trace.calls});
        trace.add(0, json!({"ph": "B", "name": operator, "ts": now_us(), "args": args}));
        slot.take_if(|trace| !trace.flush());
    }

    /// Ends the call that was begun.
    pub fn end(slot: &mut Option<Self>, error: Option<&impl Display>) {
        let Some(trace) = slot else { return };
        let args = error.map_or(json!({}), |error| json!({"error": error.to_string()}));
        trace.add(0, json!({"ph": "E", "ts": now_us(), "args": args}));
        slot.take_if(|trace| !trace.flush());
    }

    /// Adds the steps that have run. A wait lasts from the lane's previous step.
    pub fn add_steps(&mut self, plan: &Plan, profile: &Profile, steps: Steps) {
        self.name_lanes(plan.lanes.len(), profile);
        let steps = steps.0.into_inner().unwrap_or_else(PoisonError::into_inner);
        let first_us = steps.iter().map(|&(_, _, start_us, _)| start_us).min().unwrap_or(0);
        let mut free_us = vec![first_us; plan.lanes.len()];
        for (lane, index, start_us, end_us) in steps {
            let step = &plan.lanes[lane].steps[index];
            let since_us = std::mem::replace(&mut free_us[lane], end_us).min(start_us);
            let (kind, peer) = (step.kind(self.rank), step.peer(self.rank));
            let start_us = match (step, peer) {
                (Step::Signal(_), None) => continue,
                (Step::Wait(_), _) => since_us,
                _ => start_us,
            };
            // By hand, as there are many, and nothing in them needs escaping.
            let (id, track, length_us) = (self.id, self.id + 1 + lane as u64, end_us - start_us);
            let peer = peer.map_or(String::new(), |peer| format!(" (rank {peer})"));
            let shape = step.writes().map_or(String::new(), |dst| {
                format!(r#","rows":{},"cols":{}"#, dst.height(), dst.width())
            });
            let _ = writeln!(
                self.lines,
                "{{\"ph\":\"X\",\"name\":\"{kind}{peer}\",\"pid\":{id},\"tid\":{track},\
                 \"ts\":{start_us},\"dur\":{length_us},\"args\":{{\"step\":{index}{shape}}}}},"
            );
        }
    }

    fn name_lanes(&mut self, lanes: usize, profile: &Profile) {
        self.lane_names.resize(lanes, String::new());
        for (lane, name) in (0..lanes).map(|lane| (lane, profile.lane_name(lane))) {
            if self.lane_names[lane] != name {
                self.describe("thread_name", 1 + lane, json!({"name": name}));
                self.lane_names[lane] = name;
            }
        }
    }

    fn describe(&mut self, what: &str, track: usize, args: Value) {
        self.add(track, json!({"ph": "M", "name": what, "args": args}));
    }

    fn add(&mut self, track: usize, mut event: Value) {
        (event["pid"], event["tid"]) = (self.id.into(), (self.id + track as u64).into());
        let _ = writeln!(self.lines, "{event},");
    }

    /// Says whether the trace can go on.
    fn flush(&mut self) -> bool {
        let written = file::append(&self.file, &std::mem::take(&mut self.lines), file::LIMIT_BYTES);
        written.inspect_err(|error| complain(&self.path, error)).is_ok()
    }
}

fn complain(path: &Path, error: &std::io::Error) {
    // Unlike `eprintln`, this cannot panic if the same full disk holds the log.
    let text = format!("shmem-ops: the trace in {} ends here: {error}\n", path.display());
    let _ = std::io::Write::write_all(&mut std::io::stderr(), text.as_bytes());
}

/// The wall clock, which is the one clock that all processes and machines have in common.
fn now_us() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_micros() as u64)
}

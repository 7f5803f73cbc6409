//! Chooses a problem's chunk sizes and split of cores, by simulating a few of each.

use std::num::NonZeroUsize;

use lru::LruCache;

use super::{Machine, Target, Wiring, simulate};
use crate::call::Problem;
use crate::ir::{Matrix, Profile, Role};
use crate::operators::allgather_matmul;

/// The search ends once it has planned this many steps, which bounds its time.
const BUDGET_STEPS: usize = 150_000;
/// A smaller problem fits one message to each peer, so there is little to choose.
const LEAST_BYTES: usize = 256 << 10;
/// More rows than make a matrix this large only repeat the same rounds.
const SAMPLE_ELEMS: usize = 32 << 20;
/// The model cannot tell smaller differences, so they do not justify leaving the usual sizes.
const LEAST_GAIN: f64 = 0.001;

/// The ways to vary a profile, each with its alternatives. They are tried one after the other.
const CHOICES: [fn(&Problem, &Profile) -> Vec<Profile>; 6] =
    [tiles, orders, chunks, depths, splits, stacks];

/// Chooses profiles for a target, and remembers its latest choices.
pub struct Tuner {
    target: Target,
    choices: LruCache<Problem, Profile>,
}

impl Tuner {
    /// One that has chosen nothing yet.
    pub fn new(target: Target) -> Self {
        Self { target, choices: LruCache::new(NonZeroUsize::new(256).expect("it is not 0")) }
    }

    /// The profile to plan `problem` with. It depends on nothing else, so ranks agree on it.
    pub fn profile_for(&mut self, problem: &Problem) -> &Profile {
        let Target { profile, machine } = &self.target;
        // Only NPUs within one server have been calibrated.
        let is_known = machine.wiring != Wiring::Hosts && !profile.hosts.are_several();
        match sample(problem, profile.ranks).filter(|_| is_known) {
            Some(sample) => {
                self.choices.get_or_insert_ref(&sample, || best(&sample, profile, machine))
            }
            None => profile,
        }
    }
}

/// The problem that is tuned in this one's place, if it is worth tuning. Its rows are rounded to a
/// power of two, so that a program whose batches vary has few of them.
fn sample(problem: &Problem, ranks: usize) -> Option<Problem> {
    let mut sample = problem.clone();
    (problem.operator.normalise)(&mut sample);
    let data =
        sample.operands.0.iter().filter(|entry| entry.0.role == Role::Rows).map(|entry| entry.1);
    // A routing is new with every call, and differs between ranks.
    if problem.routing.is_some()
        || problem.top_k.is_some()
        || data.clone().map(Matrix::size_bytes).max()? < LEAST_BYTES
    {
        return None;
    }
    let rows = data.clone().map(|x| x.rows).min().filter(|&rows| rows > 0)?;
    // Rows that can be dealt out to the ranks stay so.
    let rows = if rows.is_multiple_of(ranks) { rows / ranks } else { rows };
    let row_elems = data.map(|x| x.rows / rows * x.cols).max()?;
    let sample_rows = rows.min(SAMPLE_ELEMS / row_elems).next_power_of_two();

    for (operand, matrix) in &mut sample.operands.0 {
        if !matches!(operand.role, Role::Weight | Role::ColScales | Role::GroupScales) {
            matrix.rows = matrix.rows / rows * sample_rows;
        }
    }
    Some(sample)
}

/// The fastest profile found. Only rank 0's plan is simulated, so all ranks find the same one.
fn best(problem: &Problem, usual: &Profile, machine: &Machine) -> Profile {
    let attempt = |profile: &Profile| {
        let plan = problem.plan(profile, 0);
        let steps: usize = plan.lanes.iter().map(|lane| lane.steps.len()).sum();
        (simulate(&[plan], profile, machine, &mut |_| {}), steps)
    };
    let (mut best, (mut best_s, mut spent_steps)) = (usual.clone(), attempt(usual));
    for choice in CHOICES {
        for profile in choice(problem, &best) {
            if spent_steps > BUDGET_STEPS {
                return best;
            }
            let (time_s, steps) = attempt(&profile);
            spent_steps += steps;
            if time_s < best_s * (1.0 - LEAST_GAIN) {
                (best, best_s) = (profile, time_s);
            }
        }
    }
    best
}

fn chunks(_: &Problem, profile: &Profile) -> Vec<Profile> {
    let scaled = |eighths: usize| Profile {
        chunk_bytes: profile.chunk_bytes * eighths / 8,
        product_bytes: profile.product_bytes * eighths / 8,
        chunk_rows: (profile.chunk_rows * eighths / 8).max(profile.granule),
        ..profile.clone()
    };
    [2, 1].map(scaled).into()
}

/// Whole tiles load less for each product, and narrow ones occupy more cores.
fn tiles(problem: &Problem, profile: &Profile) -> Vec<Profile> {
    let whole = Profile { min_tile: profile.max_tile, ..profile.clone() };
    Vec::from_iter(problem.operands.weight().map(|_| whole))
}

/// Stacked rounds are short, so they may need more stages, and narrower tiles to occupy the cores.
fn stacks(problem: &Problem, profile: &Profile) -> Vec<Profile> {
    let [rows, cols] = profile.max_tile;
    let stacked = |(stacked_rows, depth, cols)| Profile {
        stacked_rows,
        depth,
        min_tile: [rows, cols],
        ..profile.clone()
    };
    let variants =
        [(rows, 2, cols / 4), (rows, 4, cols), (2 * rows, 2, cols / 2), (2 * rows, 2, cols)];
    let applies = problem.operator.name == allgather_matmul::OPERATOR.name && profile.ranks > 1;
    variants.into_iter().filter(|_| applies).map(stacked).collect()
}

fn orders(_: &Problem, profile: &Profile) -> Vec<Profile> {
    vec![Profile { sends_ahead: true, ..profile.clone() }]
}

/// The same number of sending lanes for each peer.
fn splits(_: &Problem, profile: &Profile) -> Vec<Profile> {
    let (workers, peers) = (profile.send_lanes + profile.receive_lanes, profile.ranks - 1);
    let split =
        |send_lanes| Profile { send_lanes, receive_lanes: workers - send_lanes, ..profile.clone() };
    let counts = [1, 2, 4].map(|each| each * peers).into_iter();
    counts
        .filter(|&count| (1..workers).contains(&count) && count != profile.send_lanes)
        .map(split)
        .collect()
}

fn depths(_: &Problem, profile: &Profile) -> Vec<Profile> {
    let has_room = profile.bank_bytes / profile.ranks >= LEAST_BYTES;
    has_room.then(|| Profile { depth: 2 * profile.depth, ..profile.clone() }).into_iter().collect()
}

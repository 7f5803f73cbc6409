//! Chooses a problem's chunk sizes and split of cores, by simulating a few of each.

use std::num::NonZeroUsize;

use lru::LruCache;
use shmem_symm::Result;

use super::machine::FRACTAL_SIDE;
use super::{Machine, Target, Wiring, simulate};
use crate::builder::Check;
use crate::call::Problem;
use crate::ir::{Matrix, Profile, Role};
use crate::operators::{allgather_matmul, matmul_reduce_scatter};

/// A search ends once it has planned this many steps, which bounds its time.
const BUDGET_STEPS: usize = 150_000;
/// A smaller problem fits one message to each peer, so there is little to choose.
const LEAST_BYTES: usize = 256 << 10;
/// More rows than make a matrix this large only repeat the same rounds.
const SAMPLE_ELEMS: usize = 32 << 20;
/// After this many whole tiles, a partly empty one matters little.
const RAGGED_TILES: usize = 8;
/// The model cannot tell smaller differences, so they do not justify leaving the usual sizes.
const LEAST_GAIN: f64 = 0.001;

/// A way to vary a profile, which gives the alternatives.
type Choice = fn(&Problem, &Profile) -> Vec<Profile>;
/// They are tried one after the other. Each group has a budget of its own, or the plans of a large
/// problem would use it up before the later choices.
const SEARCHES: [&[Choice]; 4] = [&[tiles, orders], &[chunks], &[depths, splits], &[stacks]];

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
        self.try_profile_for(problem, &|| Ok(())).expect("the check never fails")
    }

    /// The same, unless `check` ends the making of a plan that it tries.
    pub(crate) fn try_profile_for(&mut self, problem: &Problem, check: Check) -> Result<&Profile> {
        let Target { profile, machine } = &self.target;
        // Only NPUs within one server have been calibrated.
        let is_known = machine.wiring != Wiring::Hosts && !profile.hosts.are_several();
        match sample(problem, profile).filter(|_| is_known) {
            Some(sample) => self
                .choices
                .try_get_or_insert_ref(&sample, || best(&sample, profile, machine, check)),
            None => Ok(profile),
        }
    }
}

/// The problem that is tuned in this one's place, if it is worth tuning. Its rows are rounded, so
/// that a program whose batches vary has few of them.
fn sample(problem: &Problem, profile: &Profile) -> Option<Problem> {
    let ranks = profile.ranks;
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
    // Count one rank's rows, so that rows that can be dealt out to the ranks stay so.
    let is_shard = data.clone().any(|x| x.rows != rows);
    let rows = if is_shard { rows } else { rows.div_ceil(ranks) };
    let row_elems = data.map(|x| x.rows.div_ceil(rows) * x.cols).max()?;
    let most_rows = (SAMPLE_ELEMS / row_elems).next_power_of_two();
    let sample_rows = match sample.operands.weight() {
        Some(_) => ragged_like(rows, most_rows, profile.max_tile[0]),
        None => rows.next_power_of_two().min(most_rows),
    };

    for (operand, matrix) in &mut sample.operands.0 {
        if !matches!(operand.role, Role::Weight | Role::ColScales | Role::GroupScales) {
            matrix.rows = matrix.rows.div_ceil(rows) * sample_rows;
        }
    }
    Some(sample)
}

/// A power of two of whole tiles, within about `most_rows`, and a last tile that is as wasteful as
/// that of `rows`: it has as many fractals, and unless they are full, one row in the last.
fn ragged_like(rows: usize, most_rows: usize, tile_rows: usize) -> usize {
    let (tiles, rest) = (rows / tile_rows, rows % tile_rows);
    if rows <= FRACTAL_SIDE || rest == 0 || tiles >= RAGGED_TILES {
        return rows.next_power_of_two().min(most_rows);
    }
    let whole_rows = tiles.checked_ilog2().map_or(0, |log| tile_rows << log);
    whole_rows.min(most_rows.next_multiple_of(tile_rows)) + rest
        - (rest % FRACTAL_SIDE).saturating_sub(1)
}

/// The fastest profile found. Only rank 0's plan is simulated, so all ranks find the same one.
fn best(problem: &Problem, usual: &Profile, machine: &Machine, check: Check) -> Result<Profile> {
    let attempt = |profile: &Profile| -> Result<_> {
        let plan = problem.try_plan(profile, 0, check)?;
        let steps: usize = plan.lanes.iter().map(|lane| lane.steps.len()).sum();
        Ok((simulate(&[plan], profile, machine, &mut |_| {}), steps))
    };
    let (mut best, (mut best_s, mut spent_steps)) = (usual.clone(), attempt(usual)?);
    for search in SEARCHES {
        for choice in search {
            for profile in choice(problem, &best) {
                if spent_steps > BUDGET_STEPS {
                    break;
                }
                let (time_s, steps) = attempt(&profile)?;
                spent_steps += steps;
                if time_s < best_s * (1.0 - LEAST_GAIN) {
                    (best, best_s) = (profile, time_s);
                }
            }
        }
        spent_steps = 0;
    }
    Ok(best)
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
    let strips = |(product_bytes, cols)| Profile { product_bytes, ..stacked((rows, 2, cols)) };
    let operator = problem.operator;
    if profile.ranks == 1 || problem.operands.weight().is_none() {
        Vec::new()
    } else if *operator == allgather_matmul::OPERATOR {
        [(rows, 2, cols / 4), (rows, 4, cols), (2 * rows, 2, cols / 2), (2 * rows, 2, cols)]
            .map(stacked)
            .into()
    } else if *operator == matmul_reduce_scatter::OPERATOR {
        [(4 << 20, cols / 2), (2 << 20, cols), (512 << 10, cols)].map(strips).into()
    } else {
        Vec::from_iter(problem.reduction.map(|_| Profile { stacked_rows: rows, ..profile.clone() }))
    }
}

fn orders(_: &Problem, profile: &Profile) -> Vec<Profile> {
    vec![Profile { sends_ahead: true, ..profile.clone() }]
}

/// The same number of sending lanes for each peer. Or so few that peers take turns, which lets the
/// first messages through a shared port sooner.
fn splits(_: &Problem, profile: &Profile) -> Vec<Profile> {
    let (workers, peers) = (profile.send_lanes + profile.receive_lanes, profile.ranks - 1);
    let split =
        |send_lanes| Profile { send_lanes, receive_lanes: workers - send_lanes, ..profile.clone() };
    let counts = [peers, 2 * peers, 4 * peers, peers.min(3), peers.min(2)].into_iter();
    counts
        .filter(|&count| (1..workers).contains(&count) && count != profile.send_lanes)
        .map(split)
        .collect()
}

fn depths(_: &Problem, profile: &Profile) -> Vec<Profile> {
    let has_room = profile.bank_bytes / profile.ranks >= LEAST_BYTES;
    has_room.then(|| Profile { depth: 2 * profile.depth, ..profile.clone() }).into_iter().collect()
}

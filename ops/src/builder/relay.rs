//! Fits a program to cube cores that can only wait for, and signal, their own two vector cores.
//!
//! A cube lane becomes a list of jobs, each between a start flag and a done flag. One vector lane
//! of its block, the relay, makes the job's waits before it sets the start flag, and passes its
//! signal on after the done flag. The other, the worker, has steps of its own. But a start needs
//! both, and a done flag reaches both, so the worker sets its starts early and takes its done
//! flags late, as far as the flags can count.

use std::collections::HashMap;

use crate::ir::{Event, Flag, Step};

/// What a cube core does between two flags.
#[derive(Default)]
struct Job {
    /// Where it starts in the program.
    position: usize,
    waits: Vec<Event>,
    tiles: Vec<Step>,
    signal: Option<Event>,
}

/// Turns the steps of `blocks` cube lanes and as many workers, each with its lane and in program
/// order, into the cube lanes, the workers and the relays.
pub fn lanes(program: Vec<(usize, Step)>, blocks: usize, flag_limit: usize) -> Vec<Vec<Step>> {
    let relayed = |event: Event| match event.flag {
        Flag::Lane(lane) if lane < blocks => Event { flag: Flag::Lane(2 * blocks + lane), ..event },
        _ => event,
    };
    let mut jobs: Vec<Vec<Job>> = (0..blocks).map(|_| Vec::new()).collect();
    let mut work = vec![Vec::new(); blocks];
    let mut signalled_at = HashMap::new();
    for (position, (lane, mut step)) in program.into_iter().enumerate() {
        if let Step::Wait(event) | Step::Signal(event) = &mut step {
            *event = relayed(*event);
        }
        if let Step::Signal(event) = step {
            signalled_at.insert(for_any_peer(event), position);
        }
        match jobs.get_mut(lane) {
            Some(jobs) => extend(jobs, position, step),
            None => work[lane - blocks].push((position, step)),
        }
    }
    let workers = jobs.iter().zip(work).map(|(jobs, work)| worker(jobs, work, flag_limit));
    let relays = jobs.iter().map(|jobs| relay(jobs, &signalled_at, flag_limit));
    jobs.iter().map(|jobs| cube(jobs)).chain(workers).chain(relays).collect()
}

/// A cube lane waits for a peer only in plans that are alike on all ranks. So the peer's signal
/// depends on nothing that comes after this rank's own signal of that round.
fn for_any_peer(event: Event) -> Event {
    match event.flag {
        Flag::Peer { signal, .. } => Event { flag: Flag::Peer { rank: 0, signal }, ..event },
        _ => event,
    }
}

/// Adds a step to the last job if it fits there, or else to a new one.
fn extend(jobs: &mut Vec<Job>, position: usize, step: Step) {
    let waits = matches!(step, Step::Wait(_));
    if jobs.last().is_none_or(|job| job.signal.is_some() || waits && !job.tiles.is_empty()) {
        jobs.push(Job { position, ..Job::default() });
    }
    let job = jobs.last_mut().expect("there is one now");
    match step {
        Step::Wait(event) => job.waits.push(event),
        Step::Signal(event) => job.signal = Some(event),
        _ => job.tiles.push(step),
    }
}

/// The start flag or the done flag of a job: which one depends on the lane.
fn flag(job: usize) -> Event {
    let count = u32::try_from(job + 1).expect("no plan that long fits in memory");
    Event { flag: Flag::Partners, count }
}

fn cube(jobs: &[Job]) -> Vec<Step> {
    let mut steps = Vec::new();
    for (index, job) in jobs.iter().enumerate() {
        steps.push(Step::Wait(flag(index)));
        steps.extend(&job.tiles);
        steps.push(Step::Signal(flag(index)));
    }
    steps
}

fn relay(jobs: &[Job], signalled_at: &HashMap<Event, usize>, flag_limit: usize) -> Vec<Step> {
    let mut steps = Vec::new();
    let (mut started, mut done) = (0, 0);
    let mut finish = |steps: &mut Vec<Step>, jobs: usize| {
        steps.extend((done..jobs).map(|index| Step::Wait(flag(index))));
        done = done.max(jobs);
    };
    for (index, job) in jobs.iter().enumerate() {
        // The cube core should not idle while we pass a signal on, so the next job starts first,
        // unless that signal may be what it is waiting for.
        let is_earlier = |event: &Event| {
            signalled_at.get(&for_any_peer(*event)).is_some_and(|&at| at < job.position)
        };
        let runs_on = |next: &Job| flag_limit > 1 && next.waits.iter().all(is_earlier);
        let due = index + 1 + usize::from(jobs.get(index + 1).is_some_and(runs_on));
        while started < due {
            finish(&mut steps, (started + 1).saturating_sub(flag_limit));
            steps.extend(jobs[started].waits.iter().copied().map(Step::Wait));
            steps.push(Step::Signal(flag(started)));
            started += 1;
        }
        if let Some(signal) = job.signal {
            finish(&mut steps, index + 1);
            steps.push(Step::Signal(signal));
        }
    }
    finish(&mut steps, jobs.len());
    steps
}

fn worker(jobs: &[Job], mut work: Vec<(usize, Step)>, flag_limit: usize) -> Vec<Step> {
    let mut flags = Vec::new();
    for index in 0..jobs.len().min(flag_limit) {
        flags.push((0, Step::Signal(flag(index))));
    }
    for index in 0..jobs.len() {
        if index + flag_limit < jobs.len() {
            // Halfway between the two jobs, so that either core can be well ahead of the other.
            let position = jobs[index + flag_limit.div_ceil(2)].position;
            flags.push((position, Step::Wait(flag(index))));
            flags.push((position, Step::Signal(flag(index + flag_limit))));
        } else {
            flags.push((usize::MAX, Step::Wait(flag(index))));
        }
    }
    flags.append(&mut work);
    flags.sort_by_key(|&(position, _)| position);
    flags.into_iter().map(|(_, step)| step).collect()
}

//! Deals steps to lanes, and keeps only the waits and signals that tell somebody something.

use std::collections::{HashMap, HashSet};

use crate::Profile;
use crate::plan::{Core, Event, Flag, Lane, Step};

/// Lanes that share a job. Sending has its own, so that it never queues behind a wait for a peer's
/// data.
#[derive(Clone, Copy)]
pub enum Pool {
    Cube,
    Send,
    Receive,
}

pub struct Lanes {
    drafts: Vec<Draft>,
    /// How many lanes each pool has.
    counts: [usize; 3],
    /// How many steps each pool has been dealt.
    dealt: [usize; 3],
    awaited: HashSet<Event>,
}

#[derive(Default)]
struct Draft {
    steps: Vec<Step>,
    /// The highest count of each flag that the lane is known to be past.
    seen: HashMap<Flag, u32>,
}

impl Lanes {
    pub fn new(profile: &Profile) -> Self {
        let counts = [profile.cube_lanes, profile.send_lanes, profile.receive_lanes];
        let drafts = (0..counts.iter().sum()).map(|_: usize| Draft::default()).collect();
        Self { drafts, counts, dealt: [0; 3], awaited: HashSet::new() }
    }

    pub fn count(&self, pool: Pool) -> usize {
        self.counts[pool as usize]
    }

    /// The pool's lane for `key`, which is always the same one.
    pub fn fixed(&self, pool: Pool, key: usize) -> usize {
        self.counts[..pool as usize].iter().sum::<usize>() + key % self.count(pool)
    }

    /// The pool's lanes in turn.
    pub fn next(&mut self, pool: Pool) -> usize {
        self.dealt[pool as usize] += 1;
        self.fixed(pool, self.dealt[pool as usize] - 1)
    }

    /// Makes `lane` wait for those of `events` that it is not already past.
    pub fn wait(&mut self, lane: usize, events: impl IntoIterator<Item = Event>) {
        let mut events: Vec<_> = events.into_iter().collect();
        // A flag's highest count implies the others.
        events.sort_by_key(|event| std::cmp::Reverse(event.count));
        let draft = &mut self.drafts[lane];
        for event in events {
            let seen = draft.seen.entry(event.flag).or_default();
            if *seen < event.count {
                *seen = event.count;
                draft.steps.push(Step::Wait(event));
                self.awaited.insert(event);
            }
        }
    }

    /// Adds a step that does work, and returns the event of its completion.
    pub fn run(&mut self, lane: usize, step: Step) -> Event {
        let (draft, flag) = (&mut self.drafts[lane], Flag::Lane(lane));
        let count = draft.seen.entry(flag).or_default();
        *count += 1;
        let done = Event { flag, count: *count };
        draft.steps.extend([step, Step::Signal(done)]);
        done
    }

    /// Adds a signal to a peer.
    pub fn signal(&mut self, lane: usize, event: Event) {
        self.drafts[lane].steps.push(Step::Signal(event));
    }

    pub fn finish(self) -> Vec<Lane> {
        let needed = |step: &Step| match step {
            Step::Signal(event @ Event { flag: Flag::Lane(_), .. }) => self.awaited.contains(event),
            _ => true,
        };
        let lane = |(index, Draft { mut steps, .. })| {
            steps.retain(needed);
            steps.shrink_to_fit();
            let cube = index < self.counts[Pool::Cube as usize];
            Lane { core: if cube { Core::Cube } else { Core::Vector }, steps }
        };
        self.drafts.into_iter().enumerate().map(lane).collect()
    }
}

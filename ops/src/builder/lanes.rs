//! Deals steps to lanes, and keeps only the waits and signals that tell somebody something.

use fnv::{FnvHashMap, FnvHashSet};

use super::relay;
use crate::ir::{Core, Event, Flag, Lane, Profile, Step};

/// Lanes that share a job. Sending has its own, so that it never queues behind a wait for a peer's
/// data, and so has unpacking.
#[derive(Clone, Copy)]
pub enum Pool {
    Cube,
    Send,
    Receive,
    Unpack,
}

pub struct Lanes {
    /// Every step with its lane, in program order.
    program: Vec<(usize, Step)>,
    /// The highest count of each flag that each lane is known to be past.
    seen: Vec<FnvHashMap<Flag, u32>>,
    /// How many lanes each pool has.
    counts: [usize; 4],
    /// How many steps each pool has been dealt.
    dealt: [usize; 4],
    /// How much work each cube lane has been dealt, where a lane is a core.
    cube_work: Vec<usize>,
    awaited: FnvHashSet<Event>,
}

impl Lanes {
    /// A plan that `unpacks` a weight has more of that to do than of anything else, so it takes lanes
    /// from the other vector pools, but none that a link needs.
    pub fn new(profile: &Profile, unpacks: bool) -> Self {
        let (mut send, mut receive) = (profile.send_lanes, profile.receive_lanes);
        if unpacks {
            send = send.div_ceil(2).max(send.min(profile.ranks - 1));
            receive = receive.div_ceil(4);
        }
        let unpack = profile.send_lanes + profile.receive_lanes - send - receive;
        let counts = [profile.cube_lanes, send, receive, unpack];
        let seen = vec![FnvHashMap::default(); counts.iter().sum()];
        let (program, cube_work) = (Vec::with_capacity(64), vec![0; profile.cube_lanes]);
        Self { program, seen, counts, dealt: [0; 4], cube_work, awaited: FnvHashSet::default() }
    }

    pub fn count(&self, pool: Pool) -> usize {
        self.counts[self.serving(pool)]
    }

    /// The pool whose lanes do that one's job. With too few to spare any, those that receive unpack.
    fn serving(&self, pool: Pool) -> usize {
        (if self.counts[pool as usize] == 0 { Pool::Receive } else { pool }) as usize
    }

    /// The pool's lane for `key`, which is always the same one.
    pub fn fixed(&self, pool: Pool, key: usize) -> usize {
        self.counts[..self.serving(pool)].iter().sum::<usize>() + key % self.count(pool)
    }

    /// The pool's lanes in turn.
    pub fn next(&mut self, pool: Pool) -> usize {
        self.dealt[pool as usize] += 1;
        self.fixed(pool, self.dealt[pool as usize] - 1)
    }

    /// The cube lane that has the least to do, which then has a tile of that size more.
    pub fn idlest_cube(&mut self, [rows, depth, cols]: [usize; 3]) -> usize {
        /// An NPU loads a line of a factor in the time that it takes for this many sums.
        const SUMS_PER_LINE: usize = 50;
        let lanes = self.cube_work.iter_mut().enumerate();
        let (lane, work) = lanes.min_by_key(|(_, work)| **work).expect("there is a lane");
        *work += depth * (rows * cols).max(SUMS_PER_LINE * (rows + cols));
        lane
    }

    /// Makes `lane` wait for those of `events` that it is not already past.
    pub fn wait(&mut self, lane: usize, events: impl IntoIterator<Item = Event>) {
        let mut events: Vec<_> = events.into_iter().collect();
        // A flag's highest count implies the others.
        events.sort_by_key(|event| std::cmp::Reverse(event.count));
        for event in events {
            let seen = self.seen[lane].entry(event.flag).or_default();
            if *seen < event.count {
                *seen = event.count;
                self.program.push((lane, Step::Wait(event)));
                self.awaited.insert(event);
            }
        }
    }

    /// Adds a step that does work, and returns the event of its completion.
    pub fn run(&mut self, lane: usize, step: Step) -> Event {
        let flag = Flag::Lane(lane);
        let count = self.seen[lane].entry(flag).or_default();
        *count += 1;
        let done = Event { flag, count: *count };
        self.program.push((lane, step));
        self.signal(lane, done);
        done
    }

    /// Adds a signal to a peer.
    pub fn signal(&mut self, lane: usize, event: Event) {
        self.program.push((lane, Step::Signal(event)));
    }

    pub fn finish(self, flag_limit: Option<usize>) -> Vec<Lane> {
        let is_needed = |(_, step): &&(usize, Step)| match step {
            Step::Signal(event @ Event { flag: Flag::Lane(_), .. }) => self.awaited.contains(event),
            _ => true,
        };
        let program = self.program.iter().filter(is_needed);
        let cubes = self.count(Pool::Cube);
        let lanes = match flag_limit {
            Some(limit) => relay::lanes(program.copied().collect(), cubes, limit),
            None => {
                // Steps are large, so no lane is grown.
                let mut lens = vec![0; self.seen.len()];
                program.clone().for_each(|(lane, _)| lens[*lane] += 1);
                let mut lanes: Vec<_> = lens.into_iter().map(Vec::with_capacity).collect();
                program.for_each(|(lane, step)| lanes[*lane].push(*step));
                lanes
            }
        };
        let lane = |(index, mut steps): (_, Vec<_>)| {
            steps.shrink_to_fit();
            Lane { core: if index < cubes { Core::Cube } else { Core::Vector }, steps }
        };
        lanes.into_iter().enumerate().map(lane).collect()
    }
}

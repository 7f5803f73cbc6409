//! Plays plans through, event by event.
//!
//! It uses only the four basic operations on floats, in a fixed order, so every machine gets the
//! same bits. Ranks rely on that when each chooses a plan by itself.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};

use shmem_symm::SIGNALS_PER_PEER;

use super::link::SharedLink;
use super::machine::{Machine, Prices, Wiring};
use crate::ir::{Core, Event, Flag, Plan, Profile, Step};

/// When a step does its work.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Interval {
    /// The rank.
    pub rank: usize,
    /// The index of the lane.
    pub lane: usize,
    /// The index of the step.
    pub step: usize,
    /// Whether it is the network that works, while the lane goes on.
    pub is_queued: bool,
    /// When it starts, from the start of the call.
    pub start_s: f64,
    /// When it ends.
    pub end_s: f64,
}

/// How long a call takes, or infinity if it never ends. `observe` is told of each piece of work.
///
/// `plans` are those of all ranks, or just rank 0's if every rank does the same for the peers in
/// its own rotation. What rank 0 sends `i` ranks ahead then arrives from `i` ranks behind.
pub fn simulate(
    plans: &[Plan],
    profile: &Profile,
    machine: &Machine,
    observe: &mut dyn FnMut(Interval),
) -> f64 {
    let lanes = plans.iter().map(|plan| plan.lanes.len()).max().unwrap_or(0);
    let flags = 2 * lanes + profile.ranks * SIGNALS_PER_PEER;
    let rank = |plan| Rank {
        prices: Prices::new(machine, plan),
        idle_threads: machine.threads.map_or(lanes, |threads| threads.min(plan.useful_cores)),
        ready: BTreeSet::new(),
        counters: vec![Counter::default(); flags],
    };
    let mut run = Simulation {
        plans,
        profile,
        machine,
        observe,
        lanes,
        now_s: machine.launch_s,
        agenda: BinaryHeap::new(),
        ranks: plans.iter().map(rank).collect(),
        cursors: vec![Cursor::default(); plans.len() * lanes],
        links: plans.iter().flat_map(|_| links(profile.ranks, machine)).collect(),
        networks_free_s: vec![0.0; profile.ranks],
    };
    run.play()
}

/// A rank's links: one for each rank, then its RoCE card.
fn links(ranks: usize, machine: &Machine) -> impl Iterator<Item = SharedLink> {
    let direct = SharedLink::new(machine.link_bytes_per_s, machine.copy_bytes_per_s);
    std::iter::repeat_n(direct, ranks)
        .chain([SharedLink::new(machine.roce_bytes_per_s, f64::INFINITY)])
}

struct Simulation<'a> {
    plans: &'a [Plan],
    profile: &'a Profile,
    machine: &'a Machine,
    observe: &'a mut dyn FnMut(Interval),
    /// A lane's id is its rank times this, plus its index.
    lanes: usize,
    now_s: f64,
    /// By the bits of their times, which are in the times' own order.
    agenda: BinaryHeap<Reverse<(u64, SimEvent)>>,
    ranks: Vec<Rank<'a>>,
    cursors: Vec<Cursor>,
    links: Vec<SharedLink>,
    /// When each host's network will have sent all that is queued.
    networks_free_s: Vec<f64>,
}

struct Rank<'a> {
    prices: Prices<'a>,
    idle_threads: usize,
    /// Lanes that lack only a thread, by whether they multiply and then by their id.
    ready: BTreeSet<(bool, usize)>,
    /// Each lane's progress, each lane's cross-core flag, then each peer's signals.
    counters: Vec<Counter>,
}

#[derive(Clone, Default)]
struct Counter {
    count: u32,
    waiters: Vec<usize>,
}

#[derive(Clone, Default)]
struct Cursor {
    step: usize,
    since_s: f64,
    /// Whether it has had its matmul since it got its thread.
    has_multiplied: bool,
    /// When its latest queued put to each host has left.
    sent_s: Vec<f64>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum SimEvent {
    Signal { rank: usize, counter: usize, count: u32 },
    PutEnds { link: usize, version: usize },
    StepEnds { id: usize },
}

impl<'a> Simulation<'a> {
    fn play(&mut self) -> f64 {
        (0..self.cursors.len()).for_each(|id| self.wake(id));
        (0..self.ranks.len()).for_each(|rank| self.dispatch(rank));
        let mut end_s = self.now_s;
        while let Some(Reverse((time, happening))) = self.agenda.pop() {
            self.now_s = f64::from_bits(time);
            let rank = match happening {
                SimEvent::Signal { rank, counter, count } => {
                    self.raise(rank, counter, count);
                    rank
                }
                SimEvent::PutEnds { link, version } if version != self.links[link].version => {
                    continue;
                }
                SimEvent::PutEnds { link, .. } => {
                    let id = self.links[link].finish(self.now_s);
                    self.forecast(link);
                    self.end_step(id)
                }
                SimEvent::StepEnds { id } => self.end_step(id),
            };
            self.dispatch(rank);
            end_s = self.now_s;
        }
        match (0..self.cursors.len()).all(|id| self.next_step(id).is_none()) {
            true => end_s,
            false => f64::INFINITY,
        }
    }

    fn next_step(&self, id: usize) -> Option<&'a Step> {
        self.plans[id / self.lanes].lanes.get(id % self.lanes)?.steps.get(self.cursors[id].step)
    }

    fn wake(&mut self, id: usize) {
        if self.next_step(id).is_some() {
            let core = self.plans[id / self.lanes].lanes[id % self.lanes].core;
            self.ranks[id / self.lanes].ready.insert((core == Core::Cube, id));
        }
    }

    /// Gives idle threads to the lanes that can move, vector lanes first.
    fn dispatch(&mut self, rank: usize) {
        while self.ranks[rank].idle_threads > 0
            && let Some((_, id)) = self.ranks[rank].ready.pop_first()
        {
            self.ranks[rank].idle_threads -= 1;
            self.cursors[id].has_multiplied = false;
            self.advance(id);
        }
    }

    /// Ends the lane's present step, and returns its rank.
    fn end_step(&mut self, id: usize) -> usize {
        self.report(id, false, self.cursors[id].since_s, self.now_s);
        self.cursors[id].step += 1;
        self.advance(id);
        id / self.lanes
    }

    /// Moves a lane that has a thread on to its next piece of work, or else frees the thread.
    fn advance(&mut self, id: usize) {
        let rank = id / self.lanes;
        while let Some(step) = self.next_step(id) {
            let (step, repeats) = &step.usual_work();
            let receiver = step.writes().and_then(|dst| Some((dst.in_heap()?.0.rank, dst)));
            match (*step, receiver) {
                (Step::Wait(event), _) if !self.passes(id, event) => break,
                (Step::Wait(_), _) => {}
                (Step::Signal(event), _) => self.signal(id, event),
                (Step::Matmul { .. }, _) if self.cursors[id].has_multiplied => {
                    self.wake(id);
                    break;
                }
                (_, Some((to, dst)))
                    if self.profile.async_puts && !self.profile.hosts.together(rank, to) =>
                {
                    self.queue(id, to, dst.size_bytes());
                }
                (_, Some((to, dst))) if to != rank && !self.profile.shared_memory => {
                    return self.put(id, to, dst.size_bytes());
                }
                _ => {
                    let cursor = &mut self.cursors[id];
                    cursor.has_multiplied |= matches!(step, Step::Matmul { .. });
                    cursor.since_s = self.now_s;
                    let end_s = self.now_s + self.ranks[rank].prices.step_s(step) * *repeats as f64;
                    return self.schedule(end_s, SimEvent::StepEnds { id });
                }
            }
            self.cursors[id].step += 1;
        }
        self.ranks[rank].idle_threads += 1;
    }

    /// Whether the event has happened. If not, the lane is woken when its flag next rises.
    fn passes(&mut self, id: usize, Event { flag, count }: Event) -> bool {
        let (lane, blocks) = (id % self.lanes, self.profile.cube_lanes);
        let awaited = match flag {
            Flag::Lane(lane) => [lane; 2],
            Flag::Partners if lane < blocks => [1, 2].map(|aiv| self.lanes + aiv * blocks + lane),
            Flag::Partners => [self.lanes + lane % blocks; 2],
            Flag::Peer { rank, signal } => [self.inbox(rank, signal); 2],
        };
        let counters = &mut self.ranks[id / self.lanes].counters;
        let late = awaited.into_iter().find(|&index| counters[index].count < count);
        late.inspect(|&index| counters[index].waiters.push(id)).is_none()
    }

    fn signal(&mut self, id: usize, Event { flag, count }: Event) {
        let (from, ranks, hosts) = (id / self.lanes, self.profile.ranks, &self.profile.hosts);
        let near_s = self.now_s + self.machine.flag_s;
        let (rank, counter, at_s) = match flag {
            // The thread that raises it sees it, when it next looks for a lane.
            Flag::Lane(lane) if self.machine.threads.is_some() => {
                return self.raise(from, lane, count);
            }
            Flag::Lane(lane) => (from, lane, near_s),
            Flag::Partners => (from, self.lanes + id % self.lanes, near_s),
            Flag::Peer { rank: to, signal } => {
                let sent_s = self.cursors[id].sent_s.get(hosts.first(to)).copied().unwrap_or(0.0);
                let at_s = match self.profile.shared_memory && hosts.together(from, to) {
                    true => near_s,
                    false if !self.profile.shared_memory && !hosts.together(from, to) => {
                        self.now_s + self.machine.roce_signal_s
                    }
                    false => self.now_s.max(sent_s) + self.machine.signal_s,
                };
                match self.plans.len() == ranks {
                    true => (to, self.inbox(from, signal), at_s),
                    false => (0, self.inbox(ranks - to, signal), at_s),
                }
            }
        };
        self.schedule(at_s, SimEvent::Signal { rank, counter, count });
    }

    fn raise(&mut self, rank: usize, counter: usize, count: u32) {
        let counter = &mut self.ranks[rank].counters[counter];
        counter.count = counter.count.max(count);
        std::mem::take(&mut counter.waiters).into_iter().for_each(|id| self.wake(id));
    }

    fn inbox(&self, writer: usize, signal: usize) -> usize {
        2 * self.lanes + writer * SIGNALS_PER_PEER + signal
    }

    /// Starts a put that the lane's own core carries out.
    fn put(&mut self, id: usize, to: usize, size_bytes: usize) {
        let (from, ranks) = (id / self.lanes, self.profile.ranks);
        let own = match self.machine.wiring {
            _ if !self.profile.hosts.together(from, to) => ranks,
            Wiring::Pairs => to,
            _ => 0,
        };
        let link = from * (ranks + 1) + own;
        self.cursors[id].since_s = self.now_s;
        self.links[link].start(id, size_bytes, self.now_s);
        self.forecast(link);
    }

    /// Hands a put to the host's network, which sends one at a time.
    fn queue(&mut self, id: usize, to: usize, size_bytes: usize) {
        let hosts = &self.profile.hosts;
        let free_s = &mut self.networks_free_s[hosts.first(id / self.lanes)];
        let start_s = free_s.max(self.now_s);
        let end_s = start_s + size_bytes as f64 / self.machine.link_bytes_per_s;
        *free_s = end_s;
        self.cursors[id].sent_s.resize(self.profile.ranks, 0.0);
        self.cursors[id].sent_s[hosts.first(to)] = end_s;
        self.report(id, true, start_s, end_s);
    }

    fn forecast(&mut self, link: usize) {
        if let Some(end_s) = self.links[link].forecast_s() {
            self.schedule(end_s, SimEvent::PutEnds { link, version: self.links[link].version });
        }
    }

    fn schedule(&mut self, at_s: f64, happening: SimEvent) {
        self.agenda.push(Reverse((at_s.to_bits(), happening)));
    }

    fn report(&mut self, id: usize, is_queued: bool, start_s: f64, end_s: f64) {
        let (rank, lane, step) = (id / self.lanes, id % self.lanes, self.cursors[id].step);
        (self.observe)(Interval { rank, lane, step, is_queued, start_s, end_s });
    }
}

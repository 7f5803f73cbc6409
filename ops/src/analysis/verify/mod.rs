//! Proves a sequence of calls correct for every timing, given all ranks' plans.
//!
//! Flags only rise and each has one writer, so whether a wait ends does not depend on timing, and
//! one simulated run decides deadlock. That run carries a vector clock along each lane, which
//! tells whether two steps are ordered in every run or only in this one.
//!
//! No wait or signal depends on a table, and a step that follows one is taken to touch all that it
//! might. So the proof holds whatever the tables hold, but not that each row read was one written.

mod access_log;
mod clock;
mod partners;
mod table_steps;
mod well_formed;

use std::collections::HashMap;
use std::fmt;

use access_log::AccessLog;
use clock::{Clock, Timestamp};
use partners::Partners;

use crate::ir::{Access, Buffer, Event, Flag, Plan, Profile, Region, Span, Step};

/// A step of one of the plans.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StepId {
    /// The index of the call.
    pub call: usize,
    /// The rank.
    pub rank: usize,
    /// The index of the lane.
    pub lane: usize,
    /// The index of the step.
    pub step: usize,
}

impl fmt::Display for StepId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { call, rank, lane, step } = self;
        write!(f, "call {call}, rank {rank}, lane {lane}, step {step}")
    }
}

/// What is wrong with some plans.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Violation {
    /// A step makes no sense by itself.
    #[error("{0}: {1}")]
    Malformed(StepId, &'static str),
    /// A wait never ends.
    #[error("{0} waits for ever")]
    Deadlock(StepId),
    /// A cross-core flag may be set more often than it can count.
    #[error("{0} may set a cross-core flag past its count")]
    FlagOverflow(StepId),
    /// Two steps touch the same bytes, one of them writing, in no fixed order.
    #[error("{0} races with {1}")]
    Race(StepId, StepId),
    /// A step reads bytes of the heap or of a result that nothing wrote in this call.
    #[error("{0} reads what nothing has written")]
    Uninitialised(StepId),
    /// A step reads an input that has been overwritten in place.
    #[error("{0} reads an input that {1} has overwritten")]
    Overwritten(StepId, StepId),
    /// An element of a result is produced twice.
    #[error("{0} produces an element that {1} produced too")]
    ProducedTwice(StepId, StepId),
    /// An element of a result is never produced.
    #[error("rank {rank} leaves part of {operand} unwritten")]
    Unproduced {
        /// The rank.
        rank: usize,
        /// The result.
        operand: &'static str,
    },
}

/// Checks back-to-back calls, each given as its plans in rank order.
pub fn verify(calls: &[Vec<Plan>], profile: &Profile) -> Result<(), Violation> {
    verify_with_banks(calls, profile, |call| shmem_symm::bank_of(call as u64 + 1))
}

/// The same, with call `i` in the bank `bank_of(i)` and not where the protocol puts it.
pub fn verify_with_banks(
    calls: &[Vec<Plan>],
    profile: &Profile,
    bank_of: impl Fn(usize) -> usize,
) -> Result<(), Violation> {
    let lanes = calls.iter().flatten().map(|plan| plan.lanes.len()).max().unwrap_or(0);
    let mut heaps = vec![AccessLog::default(); profile.ranks];
    let hosts = if profile.hosts.are_several() { profile.ranks } else { 0 };
    let mut starts = vec![Clock::new(profile.ranks * lanes * (1 + hosts)); profile.ranks];
    for (call, plans) in calls.iter().enumerate() {
        let bank_start_bytes = bank_of(call) * (profile.bank_bytes + profile.scratch_bytes());
        let (signals, partners, operands, loans) = Default::default();
        let mut run = Proof {
            plans,
            profile,
            bank_start_bytes,
            heaps: &mut heaps,
            signals,
            partners,
            operands,
            loans,
        };
        let cursors = run.simulate(call, &starts, lanes, hosts)?;
        run.partners.check_spent(profile.cube_lanes)?;
        run.check_results()?;
        run.end_loans(&cursors)?;

        // A rank moves on when its own lanes are done and it has every peer's header (rule 6).
        let mut headers = starts[0].clone();
        starts.iter().for_each(|start| headers.join(start));
        starts.fill(headers);
        for cursor in &cursors {
            let clocks = cursor.puts.values().chain([&cursor.clock]);
            clocks.for_each(|clock| starts[cursor.place.rank].join(clock));
        }
    }
    Ok(())
}

/// A lane's position in the simulation.
struct Cursor {
    place: StepId,
    /// Its index in every clock.
    id: usize,
    clock: Clock,
    /// For each other host, the clock of the lane's puts to it, which the lane does not wait for.
    puts: HashMap<usize, Clock>,
}

impl Cursor {
    /// What the lane and its puts to `host` know between them.
    fn toward(&self, host: usize) -> Clock {
        let mut clock = self.clock.clone();
        self.puts.get(&host).inspect(|puts| clock.join(puts));
        clock
    }
}

/// A flag as both ends see it: the writer's rank, and the flag as the writer names it.
type Wire = (usize, Flag);

struct Proof<'a> {
    plans: &'a [Plan],
    profile: &'a Profile,
    bank_start_bytes: usize,
    heaps: &'a mut [AccessLog],
    /// Each flag's writer, and the counts that it has set, with what it knew at the time.
    signals: HashMap<Wire, (usize, Vec<(u32, Clock)>)>,
    partners: Partners,
    /// By rank and index, the operands that plans may write.
    operands: HashMap<(usize, usize), AccessLog>,
    /// By lender and reader.
    loans: HashMap<(usize, usize), AccessLog>,
}

impl Proof<'_> {
    fn simulate(
        &mut self,
        call: usize,
        starts: &[Clock],
        lanes: usize,
        hosts: usize,
    ) -> Result<Vec<Cursor>, Violation> {
        let plans = self.plans;
        let cursor = |rank: usize, lane| Cursor {
            place: StepId { call, rank, lane, step: 0 },
            id: (rank * lanes + lane) * (1 + hosts),
            clock: starts[rank].clone(),
            puts: HashMap::new(),
        };
        let lanes_of =
            |rank: usize| (0..plans[rank].lanes.len()).map(move |lane| cursor(rank, lane));
        let mut cursors: Vec<_> = (0..plans.len()).flat_map(lanes_of).collect();
        let next = |place: StepId| plans[place.rank].lanes[place.lane].steps.get(place.step);

        let mut moved = true;
        while std::mem::take(&mut moved) {
            for cursor in &mut cursors {
                while let Some(step) = next(cursor.place) {
                    if !self.attempt(step, cursor)? {
                        break;
                    }
                    cursor.place.step += 1;
                    moved = true;
                }
            }
        }
        match cursors.iter().find(|cursor| next(cursor.place).is_some()) {
            Some(stuck) => Err(Violation::Deadlock(stuck.place)),
            None => Ok(cursors),
        }
    }

    /// Runs a step, unless it is a wait that cannot end yet.
    fn attempt(&mut self, step: &Step, cursor: &mut Cursor) -> Result<bool, Violation> {
        let (place, plan) = (cursor.place, &self.plans[cursor.place.rank]);
        let malformed = |why| Violation::Malformed(place, why);
        well_formed::check(step, plan, place, self.profile).map_err(malformed)?;
        let (blocks, hosts) = (self.profile.cube_lanes, self.profile.hosts);
        match *step {
            Step::Wait(Event { flag: Flag::Partners, count }) => {
                return self.partners.wait(cursor, count, blocks);
            }
            Step::Signal(Event { flag: Flag::Partners, count }) => {
                let limit = self.profile.flag_limit.expect("the flag exists");
                self.partners.set(cursor, count, blocks, limit)?;
            }
            Step::Wait(Event { flag, count }) => {
                let wire = match flag {
                    Flag::Lane(_) | Flag::Partners => (place.rank, flag),
                    Flag::Peer { rank, signal } => (rank, Flag::Peer { rank: place.rank, signal }),
                };
                let history = self.signals.get(&wire).map_or(&[][..], |(_, history)| history);
                match history.get(history.partition_point(|&(set, _)| set < count)) {
                    None => return Ok(false),
                    Some((set, clock)) if *set == count => cursor.clock.join(clock),
                    Some(_) => return Err(malformed("it waits for a count that is skipped")),
                }
            }
            Step::Signal(Event { flag, count }) => {
                let entry = self.signals.entry((place.rank, flag));
                let (writer, history) = entry.or_insert((place.lane, Vec::new()));
                if *writer != place.lane || history.last().map_or(0, |last| last.0) >= count {
                    return Err(malformed("a flag must have one writer, and only rise"));
                }
                let reader = if let Flag::Peer { rank, .. } = flag { rank } else { place.rank };
                history.push((count, cursor.toward(hosts.first(reader))));
            }
            _ if let Some((src, dst @ Region { buffer: Buffer::Heap(stage), .. })) =
                step.plain_copy()
                && self.profile.async_puts
                && !hosts.together(stage.rank, place.rank) =>
            {
                // Its count is read by the lane itself.
                let now = cursor.clock.tick(cursor.id, place);
                for count in step.reads(&plan.parts).skip(1) {
                    self.read(count, now, &cursor.clock)?;
                }
                let host = hosts.first(stage.rank);
                let mut clock = cursor.toward(host);
                let now = clock.tick(cursor.id + 1 + host, place);
                self.read(src, now, &clock)?;
                self.write(dst, false, now, &clock)?;
                cursor.puts.insert(host, clock);
            }
            _ => {
                let now = cursor.clock.tick(cursor.id, place);
                let dst = step.writes().expect("the step does work");
                // Only a reduction can read an element and then write it.
                let is_in_place = |src: &Region| {
                    matches!(step, Step::Reduce { .. })
                        && *src == dst
                        && self.is_input(dst, place.rank)
                };
                let reads: Vec<_> =
                    step.reads(&plan.parts).filter(|src| !is_in_place(src)).collect();
                for region in reads {
                    self.read(region, now, &cursor.clock)?;
                }
                self.write(dst, matches!(step, Step::Table(_)), now, &cursor.clock)?;
            }
        }
        Ok(true)
    }

    fn read(&mut self, region: Region, now: Timestamp, clock: &Clock) -> Result<(), Violation> {
        let rank = now.place.rank;
        let mut runs = self.runs(region, rank);
        match region.buffer {
            Buffer::Heap(stage) => {
                runs.try_for_each(|bytes| self.heaps[stage.rank].read(bytes, now, clock))
            }
            Buffer::Loan { lender, reader } => {
                let log = self.loans.entry((lender, reader)).or_default();
                runs.try_for_each(|bytes| log.read(bytes, now, clock))
            }
            Buffer::Operand(index) => {
                let log = self.operands.entry((rank, index)).or_default();
                runs.try_for_each(|bytes| match self.plans[rank].operands.0[index].0.access {
                    Access::Read => Ok(()),
                    Access::Write | Access::Partial => log.read(bytes, now, clock),
                    Access::InPlace | Access::Update => log.read_input(bytes, now, clock),
                })
            }
        }
    }

    /// A step that `follows_table` names more than it writes, and so may name the same again.
    fn write(
        &mut self,
        region: Region,
        follows_table: bool,
        now: Timestamp,
        clock: &Clock,
    ) -> Result<(), Violation> {
        let rank = now.place.rank;
        self.runs(region, rank).try_for_each(|bytes| match region.buffer {
            Buffer::Heap(stage) => self.heaps[stage.rank].write(bytes, now, clock),
            Buffer::Loan { lender, reader } => {
                self.loans.entry((lender, reader)).or_default().produce(bytes, now, clock)
            }
            Buffer::Operand(index) => {
                let log = self.operands.entry((rank, index)).or_default();
                match self.plans[rank].operands.0[index].0.access {
                    Access::Partial => log.write(bytes, now, clock),
                    Access::Update if follows_table => log.write(bytes, now, clock),
                    _ => log.produce(bytes, now, clock),
                }
            }
        })
    }

    /// Whether it is in an operand that holds the caller's data until the plan overwrites that.
    fn is_input(&self, region: Region, rank: usize) -> bool {
        let Buffer::Operand(index) = region.buffer else { return false };
        self.plans[rank].operands.0[index].0.access != Access::Write
    }

    /// A region's contiguous runs of bytes, within its heap or its operand.
    fn runs(&self, region: Region, rank: usize) -> impl Iterator<Item = Span> + use<> {
        let (base_bytes, stride_elems) = match region.buffer {
            Buffer::Heap(stage) => (self.bank_start_bytes + stage.offset_bytes, stage.stride_elems),
            Buffer::Operand(index) => (0, self.plans[rank].operands.0[index].1.cols),
            Buffer::Loan { .. } => (0, 0),
        };
        let (block, elem_bytes) = (region.block, region.elem.size_bytes());
        let rows_per_run = if block.cols.len == stride_elems { block.rows.len.max(1) } else { 1 };
        block.rows.iter().step_by(rows_per_run).map(move |row| Span {
            start: base_bytes + (row * stride_elems + block.cols.start) * elem_bytes,
            len: rows_per_run * block.cols.len * elem_bytes,
        })
    }

    /// A lender's caller may overwrite what was lent as soon as the call ends (rule 13).
    fn end_loans(&mut self, cursors: &[Cursor]) -> Result<(), Violation> {
        self.loans.iter_mut().try_for_each(|(&(lender, _), log)| {
            let mut own = cursors.iter().filter(|cursor| cursor.place.rank == lender);
            let first = own.next().expect("a lane made the loan");
            let mut clock = first.clock.clone();
            own.for_each(|cursor| clock.join(&cursor.clock));
            log.write(Span::to(log.written_bytes()), clock.tick(first.id, first.place), &clock)
        })
    }

    fn check_results(&self) -> Result<(), Violation> {
        for (rank, plan) in self.plans.iter().enumerate() {
            for (index, (operand, matrix)) in plan.operands.0.iter().enumerate() {
                let written_bytes =
                    self.operands.get(&(rank, index)).map_or(0, AccessLog::written_bytes);
                let is_due = matches!(operand.access, Access::Write | Access::InPlace);
                if is_due && written_bytes != matrix.size_bytes() {
                    return Err(Violation::Unproduced { rank, operand: operand.name });
                }
            }
        }
        Ok(())
    }
}

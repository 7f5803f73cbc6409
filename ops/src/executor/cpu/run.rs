//! Runs a plan on CPU threads.
//!
//! No thread belongs to a lane. Each takes any lane that can move, vector lanes first because
//! peers are waiting for them, and hands it back when it blocks. So any number of threads
//! finishes any plan, even if the pool runs them one after another.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering};

use shmem_cpu::Engine;
use shmem_symm::{ActiveCall, Awaited, Error, Result};
use smallvec::SmallVec;

use super::compute::compute;
use super::framework::CpuFramework;
use super::memory::Memory;
use super::table_steps;
use crate::ir::{Buffer, Core, Event, Flag, Plan, Region, Span, Step, TableStep};
use crate::tensor::View;
use crate::trace::Steps;

/// Who else takes part in a call.
#[derive(Clone, Copy)]
pub enum Peers<'a> {
    /// A team's other ranks.
    Team(&'a ActiveCall<'a>),
    /// Nobody, so that no step of the plan waits for another.
    None {
        /// Says whether to give up.
        interrupted: &'a (dyn Fn() -> bool + Sync),
    },
}

/// Runs `plan` as this rank's part of a call, and notes its steps' times in `trace`. Returns what
/// is wrong with the values that it was given, which does not keep a plan from running to its end.
///
/// # Safety
/// The plan, with its peers', must be one that the verifier accepts. The views must be of live
/// memory that nothing else writes, with outputs that nothing else reads or overlaps.
pub unsafe fn run(
    plan: &Plan,
    views: &[View],
    peers: Peers<'_>,
    engine: &dyn Engine,
    framework: &dyn CpuFramework,
    trace: Option<&Steps>,
) -> Result<Option<Error>> {
    let heaps = if let Peers::Team(call) = peers { Some(call) } else { None };
    let run = Run {
        plan,
        peers,
        memory: Memory { views, heaps },
        engine,
        workers: framework.thread_count().min(plan.useful_cores),
        lanes: plan.lanes.iter().map(|_| LaneState::default()).collect(),
        failure: OnceLock::new(),
        rejection: OnceLock::new(),
        trace,
    };
    match run.workers {
        1 => run.work(0),
        workers => framework.parallel_for(workers, &|worker| run.work(worker)),
    }
    match run.failure.get() {
        Some(error) => Err(error.clone()),
        None if run.is_over() => Ok(run.rejection.get().cloned()),
        None => Err(Error::Local("the thread pool did not run the call".into())),
    }
}

struct Run<'a> {
    plan: &'a Plan,
    peers: Peers<'a>,
    memory: Memory<'a>,
    engine: &'a dyn Engine,
    workers: usize,
    lanes: SmallVec<[LaneState; 3]>,
    failure: OnceLock<Error>,
    rejection: OnceLock<Error>,
    trace: Option<&'a Steps>,
}

#[derive(Default)]
#[repr(align(128))]
struct LaneState {
    /// Whether a thread holds the lane. Taking it acquires the previous holder's writes.
    taken: AtomicBool,
    next_step: AtomicUsize,
    /// The value of [`Flag::Lane`].
    count: AtomicU32,
}

impl Run<'_> {
    fn work(&self, worker: usize) {
        let can_move = || (0..self.lanes.len()).any(|lane| self.can_move(lane));
        let work = || {
            while !self.is_over() {
                if !self.preference(worker).any(|lane| self.advance(lane)) {
                    // Without peers, the threads that hold the remaining lanes finish them.
                    let Peers::Team(call) = self.peers else { break };
                    call.wait_until(|| can_move() || self.is_over(), || self.blocking_signal())?;
                }
            }
            Ok(())
        };
        // A panic must neither unwind into the pool nor leave the other threads waiting.
        let result = shmem_cpu::with_denormals(|| catch_unwind(AssertUnwindSafe(work)))
            .unwrap_or_else(|panic| Err(Error::from_panic(&*panic)));
        self.fail_on(result);
    }

    /// Ends the run on every thread if `result` is an error. Says whether the run has failed.
    fn fail_on(&self, result: Result<()>) -> bool {
        if let Err(error) = result {
            // The first error is the cause.
            let _ = self.failure.set(error);
            self.wake_workers();
        }
        self.failure.get().is_some()
    }

    /// Vector lanes, then cube lanes. Each worker starts elsewhere, and so tends to keep its own.
    fn preference(&self, worker: usize) -> impl Iterator<Item = usize> {
        let cubes = self.plan.lanes.partition_point(|lane| lane.core == Core::Cube);
        let from =
            move |first, count| (0..count).map(move |index| first + (worker + index) % count);
        from(cubes, self.lanes.len() - cubes).chain(from(0, cubes))
    }

    /// Runs `lane` until it blocks, or for one matmul. Says whether it got the lane.
    fn advance(&self, lane: usize) -> bool {
        let state = &self.lanes[lane];
        if !self.can_move(lane) || state.taken.swap(true, Ordering::Acquire) {
            return false;
        }
        let mut multiplied = false;
        while let Some(step) = self.next_step(lane).filter(|step| self.is_ready(step)) {
            let multiplies = step.multiplies();
            if multiplies && multiplied {
                break;
            }
            multiplied |= multiplies;
            let index = state.next_step.load(Ordering::Relaxed);
            match self.trace {
                None => self.execute(lane, step),
                Some(trace) => trace.time(lane, index, || self.execute(lane, step)),
            }
            state.next_step.store(index + 1, Ordering::Relaxed);
            if step.writes().is_some() && self.fail_on(self.peers.check()) {
                break;
            }
        }
        state.taken.store(false, Ordering::Release);
        self.wake_workers();
        true
    }

    fn execute(&self, lane: usize, step: &Step) {
        match *step {
            Step::Wait(_) => {}
            Step::Signal(Event { flag: Flag::Peer { rank, signal }, count }) => {
                self.team().signal_from(lane, rank, signal, count);
            }
            Step::Signal(Event { flag: Flag::Lane(lane), count }) => {
                self.lanes[lane].count.store(count, Ordering::Release);
                self.wake_workers();
            }
            Step::Signal(Event { flag: Flag::Partners, .. }) => panic!("a CPU has no such flag"),
            Step::Copy { src, dst: dst @ Region { buffer: Buffer::Heap(stage), .. } }
                if !self.team().is_local(stage.rank) =>
            {
                let bytes = |end: Region| end.in_heap().expect("both ends are in heaps").1;
                let (source, target) = (bytes(src), bytes(dst));
                // SAFETY: the plan's signals order it as the verifier has it (rules 2, 4 and 10).
                unsafe { self.team().send(lane, source.iter(), stage.rank, target.start) };
            }
            Step::Copy { src, dst: Region { buffer: Buffer::Loan { reader, .. }, .. } } => {
                self.team().lend(reader, self.memory.locate(src).row());
            }
            Step::Copy { src: src @ Region { buffer: Buffer::Loan { lender, .. }, .. }, dst } => {
                let offset_bytes = src.block.cols.start * src.elem.size_bytes();
                let data = self.memory.locate(dst).row();
                // SAFETY: the plan has waited for the loan, and no other step touches `dst`.
                self.fail_on(unsafe { self.team().read_loan(lender, offset_bytes, data) });
            }
            Step::Table(TableStep::Move(rows))
                if rows
                    .dst
                    .in_heap()
                    .is_some_and(|(stage, _)| !self.team().is_local(stage.rank)) =>
            {
                // SAFETY: the plan's waits order this step after the one that fills its table.
                let used = Span::to(unsafe { table_steps::moved_rows(rows, &self.memory) });
                if used.len > 0 {
                    self.execute(
                        lane,
                        &Step::Copy { src: rows.src.rows(used), dst: rows.dst.rows(used) },
                    );
                }
            }
            Step::Table(ref step) => {
                let has_failed = || self.fail_on(self.peers.check());
                // SAFETY: as below. Tables are in operands, where no peer can change them.
                let verdict =
                    unsafe { table_steps::compute(step, &self.memory, self.engine, &has_failed) };
                verdict.unwrap_or_else(|error| drop(self.rejection.set(error)));
            }
            // SAFETY: `run`'s caller keeps the operands alive, and the plan's waits order this step
            // against every other that touches these regions (protocol rules 2, 4 and 6). A peer
            // that disagrees may still write a stage. So the kernels make no reference to an operand
            // or a stage, and only sum or copy its bytes, into results that are thrown away (rule 5).
            _ => unsafe { compute(step, &self.plan.parts, &self.memory, self.engine) },
        }
    }

    fn team(&self) -> &ActiveCall<'_> {
        self.memory.heaps.expect("the plan has peers")
    }

    fn wake_workers(&self) {
        if let (Peers::Team(call), 2..) = (self.peers, self.workers) {
            call.wake();
        }
    }

    fn next_step(&self, lane: usize) -> Option<&Step> {
        self.plan.lanes[lane].steps.get(self.lanes[lane].next_step.load(Ordering::Relaxed))
    }

    fn is_ready(&self, step: &Step) -> bool {
        match *step {
            Step::Wait(Event { flag: Flag::Lane(lane), count }) => {
                self.lanes[lane].count.load(Ordering::Acquire) >= count
            }
            _ => awaited(step).is_none_or(|awaited| self.team().test(awaited)),
        }
    }

    fn can_move(&self, lane: usize) -> bool {
        !self.lanes[lane].taken.load(Ordering::Acquire)
            && self.next_step(lane).is_some_and(|step| self.is_ready(step))
    }

    fn is_over(&self) -> bool {
        self.failure.get().is_some()
            || (0..self.lanes.len()).all(|lane| self.next_step(lane).is_none())
    }

    /// The peer's signal that this rank is stuck on, unless one of its own threads is busy.
    fn blocking_signal(&self) -> Option<Awaited> {
        if self.lanes.iter().any(|lane| lane.taken.load(Ordering::Acquire)) {
            return None;
        }
        let waits = (0..self.lanes.len()).filter_map(|lane| awaited(self.next_step(lane)?));
        waits.into_iter().find(|&awaited| !self.team().test(awaited))
    }
}

fn awaited(step: &Step) -> Option<Awaited> {
    match *step {
        Step::Wait(Event { flag: Flag::Peer { rank, signal }, count }) => {
            Some(Awaited { rank, signal, count })
        }
        _ => None,
    }
}

//! Keeps a group's calls in the order in which they were made, whichever thread runs them.
//!
//! A blocking call takes a place in the queue, and runs on its own thread when that comes first.
//! An asynchronous one leaves a job there, which the queue's thread runs, unless a thread that
//! waits for it gets there first. The lock is never held during a call, or with the interpreter.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use shmem_symm::{Error, Result};

use crate::torch::interrupt;

/// How often a waiting thread runs Python's signal handlers.
const WATCH_EVERY: Duration = Duration::from_millis(50);

thread_local! {
    /// Whether this thread runs asynchronous calls, and so must not use torch's thread pool.
    pub static IS_BACKGROUND: Cell<bool> = const { Cell::new(false) };
}

/// An asynchronous call. It must not panic.
type Job = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub struct Queue {
    state: Mutex<State>,
    /// For the queue's thread.
    job_is_due: Condvar,
    /// For all others.
    moved: Condvar,
}

#[derive(Default)]
struct State {
    /// The calls that have not ended. A blocking one has no job, nor has one that is running.
    calls: VecDeque<(Option<Job>, Vec<Py<PyAny>>)>,
    /// The number of the first of them.
    first: u64,
    /// The thread that is running it.
    runner: Option<ThreadId>,
    /// How many threads wait on `moved`. Notifying is a system call even if none does.
    waiters: usize,
    has_thread: bool,
    is_closed: bool,
}

/// The right to run the first call. Dropping it ends the call.
pub struct Head<'a>(&'a Queue);

impl Queue {
    /// Waits for all earlier calls. Returns nothing to a thread that is within a call already.
    pub fn enter(&self) -> Result<Option<Head<'_>>> {
        let (me, mut state) = (thread::current().id(), self.lock());
        if state.runner == Some(me) {
            return Ok(None);
        }
        let number = state.push(None, Vec::new());
        if state.first < number {
            drop(state);
            let outcome = self.wait(number, None);
            state = self.lock();
            if let Err(error) = outcome {
                let place = (number - state.first) as usize;
                state.calls[place].0 = Some(Box::new(|| {}));
                self.job_is_due.notify_one();
                return Err(error);
            }
        }
        state.runner = Some(me);
        Ok(Some(Head(self)))
    }

    /// Adds a job, and keeps `tensors` alive for it. Returns the number that follows its own.
    pub fn submit(self: &Arc<Self>, job: Job, tensors: Vec<Py<PyAny>>) -> Result<u64> {
        let mut state = self.lock();
        if !state.has_thread {
            let queue = Arc::clone(self);
            let thread = thread::Builder::new().name("shmem-ops-queue".into());
            let started = thread.spawn(move || queue.serve());
            started.map_err(|error| Error::Local(format!("cannot start a thread: {error}")))?;
            state.has_thread = true;
        }
        let (is_due, end) = (state.calls.is_empty(), state.push(Some(job), tensors) + 1);
        drop(state);
        if is_due {
            self.job_is_due.notify_one();
        }
        Ok(end)
    }

    /// The number that the next call will have.
    pub fn end(&self) -> u64 {
        let state = self.lock();
        state.first + state.calls.len() as u64
    }

    /// Waits for the calls with numbers below `end`, and says whether they ended in time.
    pub fn wait(&self, end: u64, timeout: Option<Duration>) -> Result<bool> {
        let (start, mut next_watch, mut state) = (Instant::now(), WATCH_EVERY, self.lock());
        while state.first < end {
            if state.runner == Some(thread::current().id()) {
                return Err(Error::Local(
                    "a signal handler waited for the call that it is in".into(),
                ));
            }
            let waited = start.elapsed();
            let left = timeout.unwrap_or(Duration::MAX).saturating_sub(waited);
            if left.is_zero() {
                return Ok(false);
            } else if timeout.is_none() && state.has_job_due() {
                state = self.run_first(state);
            } else if waited < next_watch {
                state.waiters += 1;
                let woken = self.moved.wait_timeout(state, left.min(next_watch - waited));
                state = woken.unwrap_or_else(PoisonError::into_inner).0;
                state.waiters -= 1;
            } else {
                drop(state);
                if interrupt::poll() {
                    return Err(Error::Interrupted);
                }
                (state, next_watch) = (self.lock(), waited + WATCH_EVERY);
            }
        }
        Ok(true)
    }

    /// The tensors of the jobs that have not ended.
    pub fn tensors(&self, py: Python<'_>) -> Vec<Py<PyAny>> {
        self.lock().calls.iter().flat_map(|call| &call.1).map(|held| held.clone_ref(py)).collect()
    }

    /// Ends the queue's thread once it is idle.
    pub fn close(&self) {
        self.lock().is_closed = true;
        self.job_is_due.notify_one();
    }

    fn serve(&self) {
        IS_BACKGROUND.set(true);
        let mut state = self.lock();
        while !state.is_closed {
            state = match state.has_job_due() {
                true => self.run_first(state),
                false => self.job_is_due.wait(state).unwrap_or_else(PoisonError::into_inner),
            };
        }
    }

    fn run_first<'a>(&'a self, mut state: MutexGuard<'a, State>) -> MutexGuard<'a, State> {
        let (job, head) = (state.calls[0].0.take().expect("it is due"), Head(self));
        state.runner = Some(thread::current().id());
        drop(state);
        job();
        drop(head);
        self.lock()
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn push(&mut self, job: Option<Job>, tensors: Vec<Py<PyAny>>) -> u64 {
        self.calls.push_back((job, tensors));
        self.first + self.calls.len() as u64 - 1
    }

    fn has_job_due(&self) -> bool {
        self.calls.front().is_some_and(|call| call.0.is_some())
    }
}

impl Drop for Head<'_> {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        let ended = state.calls.pop_front();
        (state.first, state.runner) = (state.first + 1, None);
        let (has_waiters, has_job) = (state.waiters > 0, state.has_job_due());
        drop(state);
        drop(ended);
        if has_waiters {
            self.0.moved.notify_all();
        }
        if has_job {
            self.0.job_is_due.notify_one();
        }
    }
}

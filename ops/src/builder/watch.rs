//! Lets a caller end planning that takes long, as on Ctrl-C.
//!
//! It unwinds the planner, so that planners stay plain programs whose actions cannot fail.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::{Duration, Instant};

use shmem_symm::{Error, Result};

/// Most plans have fewer steps, and never read the clock.
const CLOCK_EVERY_STEPS: usize = 1024;
/// Polling for an interrupt can take as long as another thread's time slice.
const CHECK_EVERY: Duration = Duration::from_millis(100);

/// Ends planning by failing.
pub type Check<'a> = &'a dyn Fn() -> Result<()>;

pub struct Watch<'a> {
    check: Check<'a>,
    steps: usize,
    checked: Option<Instant>,
}

impl<'a> Watch<'a> {
    pub fn new(check: Check<'a>) -> Self {
        Self { check, steps: 0, checked: None }
    }

    /// Counts a step. If a check is due and fails, it returns from the enclosing [`catch`].
    pub fn step(&mut self) {
        self.steps += 1;
        if cfg!(panic = "unwind")
            && self.steps.is_multiple_of(CLOCK_EVERY_STEPS)
            && self.checked.get_or_insert_with(Instant::now).elapsed() >= CHECK_EVERY
        {
            (self.check)().unwrap_or_else(|error| resume_unwind(Box::new(error)));
            self.checked = Some(Instant::now());
        }
    }
}

/// Runs `body`, and returns the error of a check that ends it.
pub fn catch(body: impl FnOnce()) -> Result<()> {
    catch_unwind(AssertUnwindSafe(body)).map_err(|payload| {
        *payload.downcast::<Error>().unwrap_or_else(|panic| resume_unwind(panic))
    })
}

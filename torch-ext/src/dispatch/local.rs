//! Runs an operator that has no group.

use std::cell::RefCell;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use shmem_ops::call::Call;
use shmem_ops::executor::cpu::Runner;
use shmem_ops::settings::Settings;
use shmem_ops::tensor::Device;
use shmem_symm::Process;

use crate::torch::interrupt;
use crate::torch::invocation::Invocation;

/// Polling for an interrupt can take as long as another thread's time slice.
const POLL_EVERY: Duration = Duration::from_millis(200);

thread_local! {
    /// With the process that made it, because a fork must not write to its parent's trace.
    static RUNNER: RefCell<Option<(Process, Runner)>> = const { RefCell::new(None) };
}

pub fn run(call: &Call, invocation: &Invocation) -> Result<()> {
    ensure!(call.device == Device::CPU, "a is on device {}, but must be on cpu", call.device);
    let process = Process::current();
    let mut runner = match RUNNER.take() {
        Some((maker, runner)) if maker == process => runner,
        _ => Runner::new(Settings::from_env().map_err(|reason| anyhow!(reason))?, 0, 1),
    };
    let (caller, last_poll) = (std::thread::current().id(), Mutex::new(Instant::now()));
    let interrupted = || {
        let is_due = |last: &mut Instant| {
            last.elapsed() > POLL_EVERY && {
                *last = Instant::now();
                true
            }
        };
        std::thread::current().id() == caller
            && last_poll.lock().is_ok_and(|mut last| is_due(&mut last))
            && interrupt::poll()
    };
    // SAFETY: the invocation holds the arguments and results until this returns.
    unsafe { runner.run_alone(call, &interrupted, invocation) }?;
    RUNNER.set(Some((process, runner)));
    Ok(())
}

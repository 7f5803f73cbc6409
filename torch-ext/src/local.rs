//! Runs an operator that has no group, as the only rank of a team that each thread has to itself.

use std::cell::RefCell;
use std::time::Duration;

use shmem_ops::semantics::Call;
use shmem_ops::tensor::Device;
use shmem_ops::{Group, Settings};
use shmem_symm::{Connection, MemoryStore, Process, TeamConfig, TeamOptions, WaitPolicy};

use crate::dispatch::Result;
use crate::host::Torch;
use crate::interrupt;

/// A rank on its own stages nothing, so this is the least that a team takes.
const WORKSPACE_BYTES: usize = 1 << 20;

thread_local! {
    /// With the process that made it, because a team does not survive a fork.
    static ALONE: RefCell<Option<(Process, Group)>> = const { RefCell::new(None) };
}

pub fn run(call: &Call) -> Result<()> {
    if call.device != Device::CPU {
        return Err(format!("a is on device {}, but must be on cpu", call.device).into());
    }
    // A call that fails drops the team, so the next starts afresh.
    let process = Process::current();
    let mut group = match ALONE.take() {
        Some((maker, group)) if maker == process => group,
        _ => connect()?,
    };
    // SAFETY: the caller holds the arguments and results until this returns.
    unsafe { group.run(call, &Torch, Some(&Torch)) }?;
    ALONE.set(Some((process, group)));
    Ok(())
}

fn connect() -> Result<Group> {
    let settings = Settings::from_env()?;
    let offer =
        Ok(TeamOptions { workspace_bytes: WORKSPACE_BYTES, declined: None, ..settings.offer() });
    let patience =
        WaitPolicy { interrupted: Box::new(interrupt::poll), ..WaitPolicy::new(Duration::MAX) };
    let config = TeamConfig { rank: 0, size: 1, offer, patience };
    match shmem_symm::connect(&MemoryStore::default(), config)? {
        Connection::Team(team) => Ok(Group::new(team, settings)),
        Connection::Fallback(reason) => Err(reason.into()),
    }
}

//! Finds groups by name. Its lock is never held while waiting for anything.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use pyo3::prelude::*;
use shmem_symm::{Error, Process, Result};

use super::group::Group;
use crate::bootstrap::Member;
use crate::torch::python::attached;

/// One process's groups, by every name that each has been called.
struct Registry {
    process: Process,
    groups: Mutex<BTreeMap<String, Arc<Group>>>,
    /// A forked child starts afresh, since any of its parent's locks may be held for ever.
    fork: OnceLock<Box<Registry>>,
}

/// The group with this name, where `""` is the default group.
pub fn find(name: &str) -> Result<Arc<Group>> {
    if let Some(group) = groups().get(name) {
        return Ok(Arc::clone(group));
    }
    let new = Group::new(attached(|py| {
        Member::new(&py.import("shmem_ops._runtime.groups")?.call_method1("resolve", (name,))?)
    })?);
    let mut groups = groups();
    let group = Arc::clone(groups.entry(new.member.name.clone()).or_insert(Arc::clone(&new)));
    groups.insert(name.into(), Arc::clone(&group));
    Ok(group)
}

/// Takes in a process group that has just been made, so that its other ranks notice if this one
/// dies before its first call.
pub fn register(member: Member) {
    let group = Group::new(member);
    // Without it they notice at their timeout, and the program may never use the group with us.
    let _ = group.member.with_store(|store| group.member.liveness.register(store));
    let _replaced = groups().insert(group.member.name.clone(), group);
}

/// Forgets a group, or all of them, and ends any call that another thread is making on it.
pub fn release(name: Option<&str>) {
    let is_named =
        |_: &_, group: &mut Arc<Group>| name.is_none_or(|name| group.member.name == name);
    // Dropping a group can run Python code, so it happens after the lock is given back.
    let released: Vec<_> = groups().extract_if(.., is_named).collect();
    for (_, group) in released {
        group.member.poison(Error::Local("the group was destroyed during the call".into()));
    }
}

fn groups() -> MutexGuard<'static, BTreeMap<String, Arc<Group>>> {
    static FIRST: OnceLock<Box<Registry>> = OnceLock::new();
    let (process, mut slot) = (Process::current(), &FIRST);
    loop {
        let new =
            || Box::new(Registry { process, groups: Mutex::default(), fork: OnceLock::new() });
        let registry = slot.get_or_init(new);
        if registry.process == process {
            return registry.groups.lock().unwrap_or_else(PoisonError::into_inner);
        }
        slot = &registry.fork;
    }
}

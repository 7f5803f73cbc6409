//! Picks an executor and connects it. Nothing else knows which there are.

#[cfg(feature = "ascend")]
pub mod npu;
pub mod process_group;

use std::sync::Arc;
use std::time::Duration;

use process_group::ProcessGroupExecutor;
use shmem_ops::executor::cpu::CpuExecutor;
use shmem_ops::executor::{self, Executor, Fallback};
use shmem_ops::settings::Settings;
use shmem_ops::tensor::Device;
use shmem_symm::{Error, Rendezvous, Result};

use crate::bootstrap::Member;
use crate::torch::invocation::Invocation;

/// Whether this build has the Ascend executor.
pub const HAS_ASCEND: bool = cfg!(feature = "ascend");

pub type AnyExecutor = dyn Executor<Invocation>;

type Connected = std::result::Result<Box<AnyExecutor>, Fallback>;

/// Connects the group's CPUs, or its NPUs if given this rank's. For the twin that is the CPU.
/// `timeout` is that of the call that connects, if it has its own.
pub fn connect(
    member: &Arc<Member>,
    npu: Option<Device>,
    timeout: Option<Duration>,
) -> Result<Box<AnyExecutor>> {
    if member.is_simulated {
        let why =
            Fallback { is_serial: true, ..String::from("the process group is a fake one").into() };
        return Ok(Box::new(ProcessGroupExecutor::new(Arc::clone(member), why)));
    }
    let settings = Settings::from_env();
    let policy = member.wait_policy(settings.as_ref().ok())?;
    let kind = npu.map_or("cpu", |device| device.kind);
    let connected = member.with_store(|store| {
        let mut rendezvous = Rendezvous::new(store, &member.liveness, policy);
        rendezvous.timeout = timeout.unwrap_or(rendezvous.timeout);
        let connect = || -> Result<Connected> {
            let settings = match executor::agree(&rendezvous, member.size, settings, kind)? {
                Ok(settings) => settings,
                Err(fallback) => return Ok(Err(fallback)),
            };
            #[cfg(feature = "ascend")]
            if let Some(device) = npu {
                return npu::connect(&rendezvous, member, settings, device);
            }
            Ok(CpuExecutor::connect(rendezvous, settings)?.map(|cpus| Box::new(cpus) as _))
        };
        connect().inspect_err(|error| {
            if !error.is_recoverable() {
                member.liveness.leave(store, error);
            }
        })
    })?;
    connected.or_else(|why| match member.has_process_group {
        true => Ok(Box::new(ProcessGroupExecutor::new(Arc::clone(member), why)) as _),
        false => {
            Err(Error::Local(format!("there is no process group to fall back on: {}", why.reason)))
        }
    })
}

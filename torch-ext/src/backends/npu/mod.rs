//! The Ascend executor under torch, on NPUs or on the twin.

mod framework;
mod known_answer;

use std::any::Any;
use std::path::PathBuf;
use std::sync::OnceLock;

pub use framework::TorchDevice;
use framework::{ask, helpers};
use pyo3::prelude::*;
use shmem_ops::call::Call;
use shmem_ops::executor::ascend::{AscendExecutor, Library};
use shmem_ops::executor::{Executor, Fallback, Outcome};
use shmem_ops::settings::Settings;
use shmem_ops::tensor::Device;
use shmem_symm::{Error, Rendezvous, Team};

use super::AnyExecutor;
use crate::bootstrap::Member;
use crate::torch::invocation::Invocation;

/// Gives each call the framework for its device and tensors.
struct NpuExecutor {
    inner: AscendExecutor,
    device: Device,
}

/// Connects, and keeps the executor only if it passes the known-answer run on every rank.
pub fn connect(
    rendezvous: &Rendezvous<'_>,
    member: &Member,
    settings: Settings,
    device: Device,
) -> Result<Result<Box<dyn Executor<Invocation>>, Fallback>, Error> {
    let is_safe = ask(|py| helpers(py)?.call_method0("check_cores_are_free").map(drop));
    let library = is_safe.and_then(|()| library(device == Device::CPU));
    let index = device.index.unwrap_or(0) as i32;
    let connected = AscendExecutor::connect(
        rendezvous,
        settings,
        library,
        member.rank,
        index,
        member.timeout(),
    );
    let mut inner = match connected? {
        Ok(inner) => inner,
        Err(fallback) => return Ok(Err(fallback)),
    };
    let Some(flaw) = known_answer::run(&mut inner, member, device).transpose() else {
        let arguments = (device.index, std::mem::take(&mut inner.warnings));
        ask(|py| helpers(py)?.call_method1("connected", arguments).map(drop))
            .map_err(Error::Local)?;
        return Ok(Ok(Box::new(NpuExecutor { inner, device })));
    };
    inner.abandon();
    flaw.map(|reason| Err(reason.into())).map_err(Error::Local)
}

impl Executor<Invocation> for NpuExecutor {
    unsafe fn run(&mut self, call: &Call, invocation: &mut Invocation) -> Result<Outcome, Error> {
        let torch = &mut TorchDevice::new(self.device, invocation.tensors().collect());
        // SAFETY: the caller vouches for the tensors. torch gives their memory to nothing that runs
        // before this call on the stream.
        unsafe { self.inner.run(call, torch) }
    }

    fn take_turn(&mut self, header: Result<&str, &str>, _: &mut Invocation) -> Result<(), Error> {
        self.inner.take_turn(header, &mut TorchDevice::new(self.device, Vec::new()))
    }

    fn gather(
        &mut self,
        fingerprint: &str,
        mine: &[u8],
        device: Device,
        _: &mut Invocation,
    ) -> Result<Vec<u8>, Error> {
        let torch = &mut TorchDevice::new(self.device, Vec::new());
        Executor::gather(&mut self.inner, fingerprint, mine, device, torch)
    }

    fn give_up(&mut self, error: Error) -> Error {
        Executor::<TorchDevice>::give_up(&mut self.inner, error)
    }

    fn team(&mut self) -> Result<&mut Team, &str> {
        Executor::<TorchDevice>::team(&mut self.inner)
    }
}

/// Runs `body`, which works on users' symmetric memory, if the group's calls run on the kernel.
pub fn one_sided<T>(
    executor: &mut AnyExecutor,
    device: Device,
    body: impl FnOnce(&mut AscendExecutor, &mut TorchDevice) -> Result<T, Error>,
) -> anyhow::Result<T> {
    let Some(own) = (&mut *executor as &mut dyn Any).downcast_mut::<NpuExecutor>() else {
        let reason = executor.team().err().unwrap_or("the group is of CPUs");
        anyhow::bail!("the ranks cannot reach each other's memory: {reason}");
    };
    anyhow::ensure!(
        device == own.device,
        "the device is {device}, but the group's is {}",
        own.device
    );
    Ok(body(&mut own.inner, &mut TorchDevice::new(device, Vec::new()))?)
}

pub fn library(is_twin: bool) -> Result<Library, String> {
    static LIBRARIES: [OnceLock<Result<Library, String>>; 2] = [const { OnceLock::new() }; 2];
    let path: PathBuf = ask(|py| helpers(py)?.call_method1("library", (is_twin,))?.extract())?;
    // SAFETY: that is where this package's own build puts it.
    LIBRARIES[usize::from(is_twin)].get_or_init(|| unsafe { Library::open(&path) }).clone()
}

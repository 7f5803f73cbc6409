//! A group's link between NPUs, or between twins.

mod torch;
mod trial;

use std::path::PathBuf;
use std::sync::{Mutex, OnceLock, PoisonError};

use cxx::UniquePtr;
use pyo3::prelude::*;
use shmem_ops::executor::ascend::{self, Config, Library};
use shmem_ops::semantics::Call;
use shmem_ops::tensor::Device;
use shmem_ops::{Backend, Settings};
use shmem_symm::{Error, Rendezvous};
use torch::{Torch, ask, helpers};

use crate::arguments::{Arguments, Value};
use crate::bridge::ffi;
use crate::dispatch::Result;
use crate::python::PythonGroup;
use crate::tensors;

/// Which of a group's calls are for this link, rather than for the one between CPUs.
#[derive(Default)]
pub struct Route {
    is_twin: OnceLock<bool>,
    /// The NPU of the latest call, which a refusal that has no tensors is taken to share.
    latest: Mutex<Option<Device>>,
}

impl Route {
    /// The device of a call, valid or not, if it is for this link.
    pub fn device(&self, arguments: Option<&Arguments<'_>>) -> Option<Device> {
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(arguments) = arguments {
            let devices = tensors_of(arguments).filter_map(|x| tensors::describe("", x).ok());
            *latest = devices.map(|tensor| tensor.device).find(|device| device.kind == "npu");
        }
        let is_twin = || Settings::from_env().is_ok_and(|found| found.backend == Backend::Twin);
        latest.or(self.is_twin.get_or_init(is_twin).then_some(Device::CPU))
    }
}

pub struct Npu {
    pub group: ascend::Group,
    device: Device,
}

impl Npu {
    /// Meets the other ranks. The inner error is why the group must run serially.
    pub fn connect(
        meeting: &Rendezvous<'_>,
        python: &PythonGroup,
        settings: Result<Settings, String>,
        device: Device,
    ) -> Result<Result<Self, String>, Error> {
        let config = Config {
            rank: python.rank,
            settings,
            library: library(device == Device::CPU),
            device: device.index.unwrap_or(0) as i32,
            timeout: python.timeout(),
        };
        Ok(ascend::connect(meeting, config)?.map(|group| Self { group, device }))
    }

    /// Keeps the link only if it passes the known-answer run on every rank.
    pub fn proven(mut self, python: &PythonGroup) -> Result<Result<Self, String>, Error> {
        let Some(flaw) = trial::run(&mut self.group, python, self.device).transpose() else {
            return Ok(Ok(self));
        };
        self.group.abandon();
        flaw.map(Err).map_err(Error::Local)
    }

    /// Queues the call, or says why it has to run serially.
    pub fn run(
        &mut self,
        call: &Call,
        arguments: &Arguments<'_>,
        results: &[UniquePtr<ffi::Tensor>],
    ) -> Result<Option<String>> {
        let (given, own) = (call.device, self.device);
        if given != own {
            self.refuse()?;
            Err(format!("its tensors are on device {given}, but the group's are on {own}"))?;
        }
        let torch = &mut Torch::new(own, tensors_of(arguments).chain(results).collect());
        // SAFETY: the tensors are on the group's device. torch gives their memory to nothing that
        // runs before this call on the stream, and the twin is done with it when the call returns.
        Ok(unsafe { self.group.run(call, torch) }?)
    }

    /// Takes this rank's turn in a call that it cannot make.
    pub fn refuse(&mut self) -> Result<()> {
        Ok(self.group.refuse(&mut Torch::on(self.device))?)
    }
}

fn library(is_twin: bool) -> Result<Library, String> {
    static LIBRARIES: [OnceLock<Result<Library, String>>; 2] = [const { OnceLock::new() }; 2];
    let path: PathBuf = ask(|py| helpers(py)?.call_method1("library", (is_twin,))?.extract())?;
    // SAFETY: that is where this package's own build puts it.
    LIBRARIES[usize::from(is_twin)].get_or_init(|| unsafe { Library::open(&path) }).clone()
}

fn tensors_of<'a>(
    arguments: &'a Arguments<'_>,
) -> impl Iterator<Item = &'a UniquePtr<ffi::Tensor>> {
    arguments.0.iter().filter_map(|(_, value)| match value {
        Value::Tensor(tensor) => Some(tensor),
        _ => None,
    })
}

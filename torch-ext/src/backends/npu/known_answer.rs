//! The known-answer run, which an executor must pass before it takes any of the user's calls.

use std::time::Duration;

use pyo3::prelude::*;
use shmem_ops::call::{Allocator, Arguments, Refusal};
use shmem_ops::executor::Executor;
use shmem_ops::executor::ascend::AscendExecutor;
use shmem_ops::operators;
use shmem_ops::tensor::{DType, Device, Tensor};

use super::framework::{TorchDevice, ask};
use crate::bootstrap::Member;

/// The ranks have only just connected, so a run that takes longer has hung.
const TIMEOUT: Duration = Duration::from_secs(60);

/// A `shmem_ops._ops._known_answer.KnownAnswerRun`, which owns the tensors and knows the answers.
struct KnownAnswerRun(Py<PyAny>);

/// An argument's name, address, type, shape and strides.
type Description = (String, usize, String, Vec<usize>, Vec<usize>);

/// Says what is wrong with the executor, if anything is on any rank.
pub fn run(
    executor: &mut AscendExecutor,
    member: &Member,
    device: Device,
) -> Result<Option<String>, String> {
    let arguments = (&member.handle, device.to_string());
    let object = ask(|py| {
        let module = py.import("shmem_ops._ops._known_answer")?;
        Ok(module.call_method1("KnownAnswerRun", arguments)?.unbind())
    })?;
    let calls: Vec<(String, Vec<Description>)> =
        ask(|py| object.call_method0(py, "calls")?.extract(py))?;
    let (run, timeout) = (&mut KnownAnswerRun(object), executor.timeout);
    executor.timeout = timeout.min(TIMEOUT);
    let outcome = calls.into_iter().try_for_each(|(name, tensors)| -> anyhow::Result<()> {
        let operator = operators::named(&name).expect("it is one of ours");
        let mut arguments = Arguments::default();
        for (name, address, dtype, shape, strides) in tensors {
            let name = operator.parameters().find(|own| own.name == name).expect("it has one").name;
            let dtype = DType::named(&dtype).expect("the kernel takes it");
            let (data, shape, strides_elems) = (address as *mut u8, shape.into(), strides.into());
            arguments = arguments.with(name, Tensor { data, dtype, device, shape, strides_elems });
            // Scaled sums are too large to be exact in 16 bits.
            if name == "a_scale" {
                arguments = arguments.with("out_dtype", dtype);
            }
        }
        let call = operator.check(&operator.complete(arguments), member.rank, member.size, run)?;
        // SAFETY: the run keeps its tensors until its verdict, which waits for the stream.
        unsafe { executor.run(&call, &mut TorchDevice::new(device, Vec::new())) }?;
        Ok(())
    });
    let error =
        outcome.and_then(|()| Ok(executor.synchronize()?)).err().map(|error| error.to_string());
    executor.timeout = timeout;
    ask(|py| run.0.call_method1(py, "verdict", (error,))?.extract(py))
}

impl Allocator for KnownAnswerRun {
    fn allocate(&mut self, shape: &[usize], dtype: DType) -> Result<*mut u8, Refusal> {
        let address =
            ask(|py| self.0.call_method1(py, "allocate", (shape, dtype.name))?.extract(py));
        address.map(|address: usize| address as *mut u8).map_err(Refusal)
    }
}

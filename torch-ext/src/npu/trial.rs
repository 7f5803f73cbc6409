//! The known-answer run, which a link must pass before it takes any of the user's calls.

use std::time::Duration;

use pyo3::prelude::*;
use shmem_ops::executor::ascend::Group;
use shmem_ops::semantics::{Allocator, Matmul, Refusal, Request};
use shmem_ops::tensor::{DType, Device, Tensor};

use super::torch::{Torch, ask, helpers};
use crate::dispatch::Result;
use crate::python::PythonGroup;
use crate::tensors;

/// The ranks have only just met, so a run that takes longer has hung.
const TIMEOUT: Duration = Duration::from_secs(60);

/// A `shmem_ops._runtime.npu.KnownAnswerRun`, which owns the tensors and knows the answers.
struct Trial(Py<PyAny>);

/// A tensor's address, type, shape and strides.
type Description = (usize, String, Vec<usize>, Vec<usize>);

/// Says what is wrong with the link, if anything is on any rank.
pub fn run(
    group: &mut Group,
    python: &PythonGroup,
    device: Device,
) -> Result<Option<String>, String> {
    let arguments = (&python.object, device.to_string());
    let trial =
        &mut Trial(ask(|py| Ok(helpers(py)?.call_method1("KnownAnswerRun", arguments)?.unbind()))?);
    let requests = [
        Request::AllgatherMatmul {
            matmul: trial.matmul("allgather_matmul", device)?,
            gather_dim: 0,
            gather_index: 0,
            gather_output: true,
        },
        Request::MatmulReduceScatter {
            matmul: trial.matmul("matmul_reduce_scatter", device)?,
            scatter_dim: 0,
            reduce_op: "sum",
        },
        Request::MatmulAllreduce {
            matmul: trial.matmul("matmul_allreduce", device)?,
            reduce_op: "sum",
        },
    ];
    let timeout = group.timeout;
    group.timeout = timeout.min(TIMEOUT);
    let outcome = requests.iter().try_for_each(|request| -> Result<()> {
        let call = request.check(python.rank, python.size, trial)?;
        // SAFETY: the trial keeps its tensors until its verdict, which waits for the stream.
        unsafe { group.run(&call, &mut Torch::on(device)) }?;
        Ok(())
    });
    let error =
        outcome.and_then(|()| Ok(group.synchronize()?)).err().map(|error| error.to_string());
    group.timeout = timeout;
    ask(|py| trial.0.call_method1(py, "verdict", (error,))?.extract(py))
}

impl Trial {
    fn matmul(&self, operator: &str, device: Device) -> Result<Matmul, String> {
        let tensor = |(address, dtype, shape, strides_elems): Description| Tensor {
            data: address as *mut u8,
            dtype: tensors::named(&dtype).expect("the kernel multiplies it"),
            device,
            shape: shape.into(),
            strides_elems: strides_elems.into(),
        };
        let operands: Vec<Description> =
            ask(|py| self.0.call_method1(py, "operands", (operator,))?.extract(py))?;
        let mut tensors = operands.into_iter().map(tensor);
        let [a, b, bias, a_scale, b_scale] = std::array::from_fn(|_| tensors.next());
        let (a, b) = a.zip(b).expect("every call has two factors");
        let out_dtype = a_scale.as_ref().map(|scale| scale.dtype);
        Ok(Matmul { a, b, bias, a_scale, b_scale, comm_turn: 0, out_dtype })
    }
}

impl Allocator for Trial {
    fn allocate(&mut self, shape: &[usize], dtype: DType) -> Result<*mut u8, Refusal> {
        let address =
            ask(|py| self.0.call_method1(py, "allocate", (shape, dtype.name))?.extract(py));
        address.map(|address: usize| address as *mut u8).map_err(Refusal)
    }
}

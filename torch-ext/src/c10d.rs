//! What the `"shmem"` back end of `torch.distributed` asks of Rust.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyList, PyTuple, PyType};
use shmem_ops::call::Refusal;
use shmem_ops::collectives::{Options, Pattern, Request};
use shmem_ops::executor::cpu::{CpuExecutor, CpuFramework, ScopedThreads};
use shmem_ops::tensor::{Device, Tensor};
use shmem_symm::{Error, Process};
use smallvec::SmallVec;

use crate::dispatch::{message, stopwatch};
use crate::groups::{self, Group, IS_BACKGROUND, Queue};
use crate::torch::ffi::bridge;
use crate::torch::invocation::Invocation;
use crate::torch::{interrupt, tensors};

const BARRIER: &str = "barrier";

/// How many calls of each pattern have run as plans, and how many barriers.
static FUSED_CALLS: [AtomicU64; Pattern::ALL.len() + 1] = [const { AtomicU64::new(0) }; _];

/// A `shmem_ops._backend.calls.Call`, checked.
#[expect(clippy::large_enum_variant, reason = "a box would cost the smallest calls an allocation")]
enum Call {
    Collective(Request),
    Barrier,
    Refused(String),
}

/// A queued call.
#[pyclass(frozen)]
pub struct Ticket {
    process: Process,
    queue: Arc<Queue>,
    /// The number that follows the call's.
    end: u64,
    failure: Arc<OnceLock<PyErr>>,
}

#[pymethods]
impl Ticket {
    /// Says whether the call ended in time, well or not.
    fn wait(&self, py: Python<'_>, timeout: Option<Duration>) -> PyResult<bool> {
        let ended = py.detach(|| match self.process.is_current() {
            true => self.queue.wait(self.end, timeout),
            false => Err(Error::Forked),
        });
        interrupt::take()?;
        ended.map_err(|error| raised("wait", error))
    }

    /// Why it failed, if it has.
    fn failure(&self, py: Python<'_>) -> Option<PyErr> {
        self.failure.get().map(|error| error.clone_ref(py))
    }
}

/// Makes a blocking call. Returns false, having done nothing, if the group has no plans or a
/// tensor is not a plain one.
#[pyfunction]
pub fn run_collective(
    group: &str,
    call: &Bound<'_, PyTuple>,
    timeout: Option<Duration>,
) -> PyResult<bool> {
    let (name, group) = (name_of(call)?, find(group)?);
    let Some(mut checked) = check(name, call, &group)? else { return Ok(false) };
    // SAFETY: `call` holds the tensors. As with any collective, it is for the program not to touch
    // them meanwhile.
    let outcome = call.py().detach(|| unsafe { run(&group, name, &mut checked, timeout) });
    interrupt::take().and(outcome)
}

/// Queues a call. Returns nothing, having done nothing, if the group is not known to have plans or
/// a tensor is not a plain one. Invalid arguments raise at once.
#[pyfunction]
pub fn start_collective(
    group: &str,
    call: &Bound<'_, PyTuple>,
    timeout: Option<Duration>,
) -> PyResult<Option<Ticket>> {
    let (name, group) = (name_of(call)?, find(group)?);
    let Some(mut checked) = check(name, call, &group)? else { return Ok(None) };
    let refusal = match &checked {
        Call::Refused(reason) => Some(raised(name, reason)),
        _ if !group.runs_collectives.load(Relaxed) => return Ok(None),
        _ => None,
    };
    let mut held = Vec::new();
    for side in [1, 2] {
        held.extend(call.get_item(side)?.extract::<Vec<Py<PyAny>>>()?);
    }
    // A program may give a tensor other memory while its call is queued.
    let storage = |x: &Py<PyAny>| x.call_method0(call.py(), intern!(call.py(), "untyped_storage"));
    let (storages, own): (Vec<_>, _) =
        (held.iter().flat_map(storage).collect(), Arc::clone(&group));
    let job = move || {
        let _storages = storages;
        // SAFETY: the memory is held, and the program must not touch it until it has waited.
        unsafe { run(&own, name, &mut checked, timeout) }.map(drop)
    };
    let ticket = submit(&group, held, job)?;
    refusal.map_or(Ok(Some(ticket)), Err)
}

/// Queues a Python function, whose own calls on the group take its place in their order.
#[pyfunction]
pub fn start_function(
    group: &str,
    function: Py<PyAny>,
    tensors: Vec<Py<PyAny>>,
) -> PyResult<Ticket> {
    let job = move || Python::try_attach(|py| function.call0(py).map(drop)).unwrap_or(Ok(()));
    submit(&*find(group)?, tensors, job)
}

/// Calls a Python function after the group's earlier calls, and before its later ones.
#[pyfunction]
pub fn run_function(group: &str, function: &Bound<'_, PyAny>) -> PyResult<()> {
    let group = find(group)?;
    let head = function.py().detach(|| group.enter());
    interrupt::take()?;
    let _head = head.map_err(|error| raised("wait", error))?;
    function.call0().map(drop)
}

/// Checks that all ranks are handing the same call to Gloo, if the group has the means.
#[pyfunction]
pub fn announce_serial(py: Python<'_>, group: &str, name: &str) -> PyResult<()> {
    let (group, fingerprint) = (find(group)?, format!("{name}(tensors that only Gloo can take)"));
    let outcome = py.detach(|| {
        group.with_executor(None, |executor| match executor.team() {
            Ok(team) => Ok(team.call(&fingerprint, |_| Ok(()))?),
            Err(_) => Ok(()),
        })
    });
    interrupt::take()?;
    outcome.map_err(|error| raised(name, error))
}

/// The tensors of the group's queued calls, and a ticket for all of those calls.
#[pyfunction]
pub fn queued(py: Python<'_>, group: &str) -> PyResult<(Vec<Py<PyAny>>, Ticket)> {
    let (queue, process) = (Arc::clone(&find(group)?.queue), Process::current());
    Ok((queue.tensors(py), Ticket { process, end: queue.end(), queue, failure: Arc::default() }))
}

/// Makes the calls that this thread runs use no other thread.
#[pyfunction]
pub fn mark_background() {
    IS_BACKGROUND.set(true);
}

/// Sets the longest wait for a peer, for the group's later calls.
#[pyfunction]
pub fn set_timeout(group: &str, timeout: Duration) -> PyResult<()> {
    find(group).map(|group| group.member.set_timeout(timeout))
}

/// How many of the back end's calls of that name have run as plans.
#[pyfunction]
pub fn fused_collectives(name: &str) -> u64 {
    counter(name).map_or(0, |calls| calls.load(Relaxed))
}

fn names() -> impl Iterator<Item = &'static str> {
    Pattern::ALL.iter().map(|entry| entry.0).chain([BARRIER])
}

fn counter(name: &str) -> Option<&'static AtomicU64> {
    names().position(|known| known == name).map(|index| &FUSED_CALLS[index])
}

fn name_of(call: &Bound<'_, PyTuple>) -> PyResult<&'static str> {
    let given = call.get_borrowed_item(0)?;
    let given: &str = given.extract()?;
    names().find(|&name| name == given).ok_or_else(|| raised(given, "there is no such collective"))
}

fn find(group: &str) -> PyResult<Arc<Group>> {
    groups::find(group).map_err(|error| PyRuntimeError::new_err(format!("shmem-ops: {error}")))
}

fn raised(name: &str, reason: impl ToString) -> PyErr {
    PyRuntimeError::new_err(message(name, &reason.to_string()))
}

fn submit(
    group: &Group,
    tensors: Vec<Py<PyAny>>,
    job: impl FnOnce() -> PyResult<()> + Send + 'static,
) -> PyResult<Ticket> {
    let failure = Arc::new(OnceLock::new());
    let slot = Arc::clone(&failure);
    let job = Box::new(move || _ = job().map_err(|error| slot.set(error)));
    let end = group.queue.submit(job, tensors);
    // The peers would otherwise pair their call with this rank's next.
    let end = end.map_err(|error| raised("start", group.member.poison(error)))?;
    Ok(Ticket { process: Process::current(), queue: Arc::clone(&group.queue), end, failure })
}

/// Returns nothing if a tensor is not a plain one.
fn check(name: &str, call: &Bound<'_, PyTuple>, group: &Group) -> PyResult<Option<Call>> {
    let Some(&(_, pattern)) = Pattern::ALL.iter().find(|entry| entry.0 == name) else {
        return Ok(Some(Call::Barrier));
    };
    let lists = [call.get_item(1)?.cast_into::<PyList>()?, call.get_item(2)?.cast_into()?];
    let mut sides: [SmallVec<[Tensor; 2]>; 2] = Default::default();
    let given = if lists[0].is(&lists[1]) { 1 } else { 2 };
    for side in 0..given {
        for tensor in &lists[side] {
            match describe(["an input", "an output"][side], &tensor)? {
                Some(Ok(described)) => sides[side].push(described),
                Some(Err(refusal)) => return Ok(Some(Call::Refused(refusal.0))),
                None => return Ok(None),
            }
        }
    }
    let splits: Option<[Vec<i64>; 2]> = call.get_borrowed_item(5)?.extract()?;
    let reduce_op = call.get_borrowed_item(3)?;
    let options = Options {
        pattern,
        reduce_op: reduce_op.extract()?,
        root: call.get_borrowed_item(4)?.extract()?,
        splits: splits.as_ref().map_or([&[], &[]], |[inputs, outputs]| [inputs, outputs]),
    };
    let (rank, ranks) = (group.member.rank, group.member.size);
    Ok(Some(match Request::new(&options, [&sides[0], &sides[given - 1]], rank, ranks) {
        Ok(request) => Call::Collective(request),
        Err(refusal) => Call::Refused(refusal.0),
    }))
}

/// Returns nothing unless the tensor's memory holds its values.
fn describe(name: &str, object: &Bound<'_, PyAny>) -> PyResult<Option<Result<Tensor, Refusal>>> {
    static TENSOR: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    static IS_PLAIN: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = object.py();
    let class = TENSOR.import(py, "torch", "Tensor")?;
    if !object.is_instance(class)? {
        let given = object.get_type().name()?;
        return Ok(Some(Err(Refusal(format!("{name} is a {given}, but must be a tensor")))));
    }
    let address = object.getattr(intern!(py, "_cdata"))?.extract::<i64>()? as usize;
    // SAFETY: it is the implementation of a tensor that `object` keeps alive.
    let tensor = unsafe { bridge::from_implementation(address) };
    let described = tensors::describe(name, &*tensor.map_err(|error| raised(name, error))?, true);
    // Asking Python everything takes as long as a small call. Only a complex tensor is conjugated.
    let is_surely_plain = |x: &Tensor| {
        object.get_type().is(class)
            && x.device == Device::CPU
            && !x.dtype.name.starts_with("complex")
            && object
                .call_method0(intern!(py, "is_neg"))
                .is_ok_and(|is| is.is_truthy().is_ok_and(|is| !is))
    };
    let is_plain = described.as_ref().is_ok_and(is_surely_plain)
        || IS_PLAIN
            .import(py, "shmem_ops._torch_compat.process_group", "is_plain")?
            .call1((object,))?
            .extract()?;
    Ok(is_plain.then_some(described))
}

/// Says whether the group has plans, and so ran it.
///
/// # Safety
/// As for [`CpuExecutor::run_collective`].
unsafe fn run(
    group: &Group,
    name: &'static str,
    call: &mut Call,
    timeout: Option<Duration>,
) -> PyResult<bool> {
    let body = || {
        group.with_executor_within(timeout, None, |executor| {
            let Some(cpus) = (executor as &mut dyn Any).downcast_mut::<CpuExecutor>() else {
                return Ok(false);
            };
            group.runs_collectives.store(true, Relaxed);
            // A background call stays on one thread, as the program may be using torch's pool.
            let (pool, alone) = (Invocation::default(), ScopedThreads(1));
            let threads: &dyn CpuFramework = if IS_BACKGROUND.get() { &alone } else { &pool };
            stopwatch::lap(|| match call {
                // SAFETY: the caller vouches for the tensors.
                Call::Collective(request) => unsafe { cpus.run_collective(request, threads) },
                Call::Barrier => cpus.team.barrier(),
                Call::Refused(reason) => cpus.team.refuse(&message(name, reason)),
            })?;
            Ok(true)
        })
    };
    let outcome = catch_unwind(AssertUnwindSafe(body))
        .unwrap_or_else(|panic| Err(group.member.poison(Error::from_panic(&*panic)).into()));
    if let Call::Refused(reason) = call {
        return Err(raised(name, reason));
    }
    let has_run = outcome.map_err(|error| {
        let whose = if timeout.is_some() { "the call's own" } else { "the group's" };
        match error.downcast_ref() {
            Some(Error::Timeout { .. }) => {
                raised(name, format!("{error} (that timeout is {whose})"))
            }
            _ => raised(name, error),
        }
    })?;
    counter(name).expect("it is known").fetch_add(has_run.into(), Relaxed);
    Ok(has_run)
}

//! One call, from the dispatcher's stack to its results.

use std::error::Error;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;

use shmem_ops::semantics::Call;
use shmem_ops::tensor::Device;

use crate::arguments::Arguments;
use crate::bridge::ffi;
use crate::groups::{self, Link};
use crate::host::Torch;
use crate::operators::{OPERATORS, Operator};
use crate::tensors::Results;
use crate::{local, stopwatch};

/// Every failure ends as the text of a `RuntimeError`.
pub type Result<T, E = Box<dyn Error>> = std::result::Result<T, E>;

pub fn dispatch(index: usize, stack: Pin<&mut ffi::Stack>) -> Result<(), String> {
    let operator = &OPERATORS[index];
    let outcome = catch_unwind(AssertUnwindSafe(|| run(operator, stack)));
    let outcome =
        outcome.unwrap_or_else(|panic| Err(shmem_symm::Error::from_panic(&*panic).into()));
    crate::interrupt::stay_if_exiting();
    outcome.map_err(|error| message(operator.name, &error.to_string()))
}

/// Takes this rank's turn in a call that never reached the dispatcher's kernel.
pub fn refuse(operator: &str, group: &str, reason: &str) -> String {
    if let Ok(group) = groups::find(group) {
        group.refuse(None, &message(operator, reason));
    }
    message(operator, reason)
}

pub fn message(operator: &str, reason: &str) -> String {
    format!("shmem.{operator}: {reason}")
}

fn run(operator: &Operator, mut stack: Pin<&mut ffi::Stack>) -> Result<()> {
    let arguments = Arguments::take(&operator.parameters, stack.as_mut())?;
    let mut results = Results::beside(arguments.first_tensor());
    if operator.has_group {
        run_on_group(operator, &arguments, &mut results)?;
    } else {
        local::run(&(operator.request)(&arguments)?.check(0, 1, &mut results)?)?;
    }
    for (index, tensor) in results.tensors[..operator.results].iter().enumerate() {
        stack.as_mut().put_result(index, tensor)?;
    }
    Ok(())
}

fn run_on_group(operator: &Operator, arguments: &Arguments, results: &mut Results) -> Result<()> {
    let group = groups::find(arguments.str("group"))?;
    let call = (operator.request)(arguments)
        .and_then(|request| request.check(group.python.rank, group.python.size, results))
        .inspect_err(|refusal| {
            group.refuse(Some(arguments), &message(operator.name, &refusal.0))
        })?;

    let npu = group.npu_of(Some(arguments));
    group.with_link_on(npu, |link| {
        let is_apart = matches!(link, Link::Apart { .. });
        let Some(reason) = run_fused(link, &call, arguments, results)? else {
            operator.fused_calls.add();
            return Ok(());
        };
        let ran = group.python.run_serially(operator.name, &reason, arguments, &results.tensors);
        // The peers are left in a collective that this rank's next one must not complete. A group
        // that is apart sees to that itself.
        if let Err(error) = &ran
            && let Some(shmem_symm::Error::Local(reason)) = error.downcast_ref()
            && !is_apart
        {
            group.doom(reason);
        }
        ran.inspect(|()| operator.serial_calls.add())
    })
}

/// Runs the call, or says why it has to run serially. Either way all ranks are making it.
#[cfg_attr(not(feature = "ascend"), expect(unused_variables))]
fn run_fused(
    link: Link<'_>,
    call: &Call,
    arguments: &Arguments,
    results: &Results,
) -> Result<Option<String>> {
    match link {
        Link::Team(group) if call.device == Device::CPU => {
            // SAFETY: the arguments and results are held until the call returns. As with any
            // torch operator, it is for the program not to write to an argument meanwhile.
            stopwatch::lap(|| unsafe { group.run(call, &Torch, Some(&Torch)) })?;
            Ok(None)
        }
        Link::Team(group) => {
            group.team.call(&call.fingerprint, |_| Ok(()))?;
            Ok(Some(format!("this build has no fused back end for {} tensors", call.device.kind)))
        }
        #[cfg(feature = "ascend")]
        Link::Npu(npu) => npu.run(call, arguments, &results.tensors),
        Link::Apart { python, reason } => {
            python.agree(Ok(&call.fingerprint))?;
            Ok(Some(reason.into()))
        }
    }
}

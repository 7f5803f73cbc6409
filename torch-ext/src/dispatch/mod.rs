//! One call, from the dispatcher's stack to its results.

pub mod kernels;
mod local;
pub mod shapes;
pub mod stopwatch;

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::atomic::Ordering;

use anyhow::{Result, bail};
use kernels::{KERNELS, Registration};
use shmem_ops::executor::Outcome;
use shmem_ops::tensor::Device;
use shmem_symm::Error;

use crate::backends::process_group;
use crate::groups::{self, Group};
use crate::torch::ffi::bridge;
use crate::torch::interrupt;
use crate::torch::invocation::Invocation;

thread_local! {
    /// How many of this thread's calls have reached a group, or found that there is none.
    pub static TURNS: Cell<u64> = const { Cell::new(0) };
    /// The kind of the latest call's failure, which torch passes on only as text.
    pub static LAST_FAILURE: Cell<Option<&'static str>> = const { Cell::new(None) };
}

/// Runs the kernel with that index. Returns the text of a `RuntimeError`, or an empty one.
pub fn dispatch(index: usize, mut stack: Pin<&mut bridge::Stack>) -> String {
    let (kernel, mut invocation) = (&KERNELS[index], Invocation::default());
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        invocation = Invocation::take(kernel.operator, &kernel.parameters, stack.as_mut())?;
        match kernel.has_group {
            true => run_on_group(kernel, &mut invocation)?,
            false => local::run(&invocation.check(kernel.operator, 0, 1)?, &invocation)?,
        }
        put_results(kernel, stack.as_mut(), invocation.results.iter().map(|result| &**result))
    }));
    let outcome = outcome.unwrap_or_else(|panic| Err(Error::from_panic(&*panic).into()));
    interrupt::stay_if_exiting();
    LAST_FAILURE.set(outcome.as_ref().err().map(kind));
    let Err(error) = outcome else { return String::new() };
    // Nothing will see these results, so any tensor will do.
    let placeholders = invocation.tensors().take(1).flat_map(std::iter::repeat);
    match interrupt::raise_on_return() && put_results(kernel, stack, placeholders).is_ok() {
        true => String::new(),
        false => message(kernel.operator.name, &error.to_string()),
    }
}

/// Takes this rank's turn in a call that never reached the dispatcher's kernel.
pub fn refuse(operator: &str, group: &str, reason: &str) -> String {
    TURNS.set(TURNS.get() + 1);
    LAST_FAILURE.set(Some("other"));
    if let Ok(group) = groups::find(group) {
        group.refuse(None, &message(operator, reason));
    }
    message(operator, reason)
}

/// Takes this rank's turn between the group's CPUs, in a call that moves nothing. If it declines,
/// the call that its peers are making fails, be it this one or an operator.
pub fn take_turn(group: &str, declines: bool) -> Result<()> {
    TURNS.set(TURNS.get() + 1);
    // A refusal without a reason declines.
    let header = if declines { Err("") } else { Ok("take_turn()") };
    let group = groups::find(group)?;
    // On the twin, calls on CPU tensors go to the executor for NPUs.
    let twin = group.npu_of(None).filter(|&device| device == Device::CPU);
    let outcome = group.with_executor(twin, |executor| {
        Ok(executor.take_turn(header, &mut Invocation::default())?)
    });
    LAST_FAILURE.set(outcome.as_ref().err().map(kind));
    // Some executors report a rank's own refusal back to it.
    if declines && LAST_FAILURE.get() == Some("declined") { Ok(()) } else { outcome }
}

fn kind(error: &anyhow::Error) -> &'static str {
    match error.downcast_ref() {
        Some(Error::ArgumentsDiffer(_)) => "shapes_differ",
        Some(Error::Declined { .. }) => "declined",
        _ => "other",
    }
}

pub fn message(operator: &str, reason: &str) -> String {
    format!("shmem.{operator}: {reason}")
}

fn put_results<'a>(
    kernel: &Registration,
    mut stack: Pin<&mut bridge::Stack>,
    tensors: impl Iterator<Item = &'a bridge::Tensor>,
) -> Result<()> {
    let mut results = (0..kernel.results).zip(tensors);
    Ok(results.try_for_each(|(index, tensor)| stack.as_mut().put_result(index, tensor))?)
}

fn run_on_group(kernel: &Registration, invocation: &mut Invocation) -> Result<()> {
    TURNS.set(TURNS.get() + 1);
    let group = groups::find(invocation.arguments.str("group"))?;
    // Nobody knows whether a call that panicked has taken its turn.
    catch_unwind(AssertUnwindSafe(|| run_in_turn(kernel, invocation, &group)))
        .unwrap_or_else(|panic| Err(group.member.poison(Error::from_panic(&*panic)).into()))
}

fn run_in_turn(kernel: &Registration, invocation: &mut Invocation, group: &Group) -> Result<()> {
    let (operator, member) = (kernel.operator, &*group.member);
    if let Some((values, device)) = invocation.read_surveyed(operator) {
        group.with_executor(group.npu_of(Some(invocation)), |executor| {
            let mut arguments = invocation.arguments.clone();
            operator.survey(&mut arguments, &values, member.size, |fingerprint, mine| {
                executor.gather(fingerprint, mine, device, invocation)
            })?;
            invocation.arguments = arguments;
            Ok(())
        })?;
    }
    let call = invocation.check(operator, member.rank, member.size).inspect_err(|refusal| {
        group.refuse(Some(invocation), &message(operator.name, &refusal.0));
    })?;

    group.with_executor(group.npu_of(Some(invocation)), |executor| {
        // SAFETY: the invocation holds the arguments and results until the call returns. As with any
        // torch operator, it is for the program not to write to an argument meanwhile.
        let counter = match stopwatch::lap(|| unsafe { executor.run(&call, invocation) })? {
            Outcome::Fused => &kernel.fused_calls,
            Outcome::Fallback(why) => match process_group::run(member, &call, invocation, why) {
                Ok(None) => &kernel.serial_calls,
                Ok(Some(warning)) => bail!(warning),
                Err(error) if error.is_recoverable() => bail!(error),
                // The peers are left in a collective that this rank's next one must not complete.
                Err(error) => bail!(member.poison(executor.give_up(error))),
            },
        };
        counter.fetch_add(1, Ordering::Relaxed);
        Ok(())
    })
}

//! Runs plans on an Ascend NPU, as one launch each of the kernel in `kernels/ascend`.
//!
//! A call returns once it is queued. So if it fails, it is a later call that says so.

mod connect;
mod image;
mod one_sided;
mod operands;
mod reports;
mod table_steps;

use std::time::Duration;

pub use one_sided::Allocation;
use operands::Addresses;
pub use operands::{DeviceFramework, Placement};
use shmem_ascend::{DeviceContext, Program};
pub use shmem_ascend::{Library, sys};
use shmem_symm::{Error, Result, Team};

use super::cache::PlanCache;
use super::interface::{Executor, Outcome};
use crate::analysis::model::Tuner;
use crate::builder::Check;
use crate::call::{Call, Problem, checksum};
use crate::ir::{Elem, Matrix, Profile};
use crate::operators::all_gather;
use crate::tensor::Device;
use crate::trace::Trace;

/// For plans without a routing, and for those with one, which seldom comes again.
const PROGRAM_CACHE_BYTES: [usize; 2] = [64 << 20, 1 << 20];
/// How long SHMEM waits for the other ranks to release an instance.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(120);

/// A plan on the device.
struct Loaded {
    program: Program,
    /// Whether its tiles start at whole fractals of the weight: down its rows, and across.
    aligns_weight: [bool; 2],
}

/// One rank's part in a group of NPUs.
pub struct AscendExecutor {
    /// The longest that a lane waits.
    pub timeout: Duration,
    /// What the user should know of this connection.
    pub warnings: Vec<String>,
    context: DeviceContext,
    instance: u8,
    rank: usize,
    profile: Profile,
    tuner: Tuner,
    trace: Option<Trace>,
    /// `None` is the problem of a call that only takes its turn.
    programs: [PlanCache<Option<Problem>, Loaded>; 2],
    segments: Vec<one_sided::Allocated>,
    /// An earlier call's error, which the next call that can afford to fail will raise.
    unreported: Option<Error>,
    failure: Option<Error>,
}

impl<F: DeviceFramework> Executor<F> for AscendExecutor {
    unsafe fn run(&mut self, call: &Call, framework: &mut F) -> Result<Outcome> {
        Trace::begin(&mut self.trace, &call.fingerprint);
        // SAFETY: the caller vouches for the same.
        let result = unsafe { self.queue(call, framework) };
        Trace::end(&mut self.trace, result.as_ref().err());
        result
    }

    fn take_turn(
        &mut self,
        header: std::result::Result<&str, &str>,
        framework: &mut F,
    ) -> Result<()> {
        self.launch_header(header.map_or(sys::ASCEND_REFUSAL, digest), framework)?;
        header.map_or(Ok(()), |fingerprint| self.confirm(fingerprint))
    }

    fn gather(
        &mut self,
        fingerprint: &str,
        mine: &[u8],
        _: Device,
        framework: &mut F,
    ) -> Result<Vec<u8>> {
        self.check_usable()?;
        Self::gather(self, fingerprint, mine, framework)
    }

    fn give_up(&mut self, error: Error) -> Error {
        self.fail(error)
    }

    fn team(&mut self) -> std::result::Result<&mut Team, &str> {
        Err("they are NPUs")
    }
}

impl AscendExecutor {
    /// # Safety
    /// As for [`Executor::run`].
    unsafe fn queue(
        &mut self,
        call: &Call,
        framework: &mut impl DeviceFramework,
    ) -> Result<Outcome> {
        self.check_usable()?;
        if let Err(reason) = framework.accepts(call.device) {
            return Err(self.back_out(reason, framework));
        }
        call.validate(|mine| self.gather(&call.fingerprint, mine, framework))?;
        if let Some(obstacle) = call.problem.npu_obstacle(&self.profile) {
            self.take_turn(Ok(&call.fingerprint), framework)?;
            return Ok(Outcome::Fallback(obstacle.to_owned().into()));
        }
        if let Err(error) = call.problem.check_plan_size(|| self.profile.clone()) {
            return Err(self.back_out(error.to_string(), framework));
        }
        let problem = Some(call.problem.clone());
        let loaded = self.load_unless(&problem, &|| framework.check_interrupt());
        let prepared = loaded.and_then(|aligned| operands::locate(call, aligned, framework));
        let operands = prepared.map_err(|reason| self.back_out(reason, framework))?;
        // SAFETY: the operands are the problem's, and the caller vouches for their memory.
        unsafe { self.launch(&problem, operands, digest(&call.fingerprint), framework) }?;
        // Only now, because the peers may not know of a failure yet, and will make this call.
        self.status(false, &call.fingerprint)?;
        framework.copy_back().map_err(Error::Local).map(|()| Outcome::Fused)
    }

    /// Queues a call that only exchanges headers.
    fn launch_header(
        &mut self,
        fingerprint: u32,
        framework: &mut dyn DeviceFramework,
    ) -> Result<()> {
        self.check_usable()?;
        self.load(&None).map_err(|reason| self.fail(Error::Local(reason)))?;
        // SAFETY: the empty plan has no operands.
        unsafe { self.launch(&None, Addresses::default(), fingerprint, framework) }
    }

    /// Waits for the calls so far, and fails if one of them did.
    pub fn synchronize(&mut self) -> Result<()> {
        self.status(true, "")
    }

    /// Makes this rank leave without waiting for the others.
    pub fn abandon(&mut self) {
        self.context.is_abandoned = true;
    }

    /// Makes a call that returns every rank's `mine` to the host, and so waits for the device.
    fn gather(
        &mut self,
        fingerprint: &str,
        mine: &[u8],
        framework: &mut dyn DeviceFramework,
    ) -> Result<Vec<u8>> {
        let (ranks, cols) = (self.profile.ranks, mine.len());
        let own = Matrix { rows: 1, cols, elem: Elem::Bytes(1) };
        let problem = Some(all_gather::problem(own, ranks));
        let prepared = self.load(&problem).and_then(|_| framework.upload(&mine.repeat(1 + ranks)));
        let start = prepared.map_err(|reason| self.back_out(reason, framework))? as u64;
        let mut operands = Addresses::default();
        for (row, operand) in (0..2).zip(&mut operands) {
            let (address, stride_elems) = (start + row * cols as u64, cols as u64);
            *operand = sys::AscendOperand { address, stride_elems, ..Default::default() };
        }
        // SAFETY: the framework keeps the rows, which are the problem's two matrices.
        unsafe { self.launch(&problem, operands, digest(fingerprint), framework) }?;
        self.confirm(fingerprint)?;
        let rows = framework.download().map_err(|reason| self.fail(Error::Local(reason)))?;
        Ok(rows[cols..].into())
    }

    /// Takes this rank's turn in a call that it could not prepare.
    fn back_out(&mut self, reason: String, framework: &mut dyn DeviceFramework) -> Error {
        // The reason is what the caller reports. A failure here shows in the next call.
        let _ = self.launch_header(sys::ASCEND_REFUSAL, framework);
        Error::Local(reason)
    }

    fn check_usable(&self) -> Result<()> {
        match &self.failure {
            _ if self.context.is_forked() => Err(Error::Forked),
            Some(failure) => Err(Error::Broken(Box::new(failure.clone()))),
            None => Ok(()),
        }
    }

    /// Makes sure that the problem's plan is on the device. Returns its `aligns_weight`.
    fn load(&mut self, problem: &Option<Problem>) -> std::result::Result<[bool; 2], String> {
        self.load_unless(problem, &|| Ok(()))
    }

    /// The same for a plan that may take long to make, which `check` can end.
    fn load_unless(
        &mut self,
        problem: &Option<Problem>,
        check: Check,
    ) -> std::result::Result<[bool; 2], String> {
        let programs = &mut self.programs[cache_of(problem)];
        if let Some(loaded) = programs.get(problem) {
            return Ok(loaded.aligns_weight);
        }
        let image = match problem {
            Some(problem) => {
                let text = |error: Error| error.to_string();
                let profile = self.tuner.try_profile_for(problem, check).map_err(text)?;
                let plan = problem.try_plan(profile, self.rank, check).map_err(text)?;
                image::of(&plan, profile, self.rank)?
            }
            None => image::empty(&self.profile),
        };
        let program = self.context.upload(&image)?;
        let (size_bytes, aligns_weight) = (program.size_bytes, image::aligns_weight(&image));
        for displaced in
            programs.insert(problem.clone(), Loaded { program, aligns_weight }, size_bytes)
        {
            // SAFETY: this context uploaded it.
            unsafe { self.context.discard(displaced.program) }?;
        }
        Ok(aligns_weight)
    }

    /// # Safety
    /// The operands must fit the problem, and stay valid until the stream has run the call.
    unsafe fn launch(
        &mut self,
        problem: &Option<Problem>,
        operands: Addresses,
        fingerprint: u32,
        framework: &mut dyn DeviceFramework,
    ) -> Result<()> {
        let timeout_us = self.timeout_us();
        let call = sys::AscendCall { operands, fingerprint: fingerprint.into(), timeout_us };
        let program = &self.programs[cache_of(problem)].get(problem).expect("it is loaded").program;
        // SAFETY: this context uploaded the program from a planner's plan for the problem.
        let launch = |stream| unsafe { self.context.launch(program, &call, stream) };
        framework.stream().and_then(launch).map_err(|reason| self.fail(Error::Local(reason)))
    }

    fn timeout_us(&self) -> u64 {
        u64::try_from(self.timeout.as_micros()).unwrap_or(u64::MAX)
    }

    /// Makes a last call, to learn whether the peers are leaving too. SHMEM's own wait for them
    /// would ignore the group's timeout.
    fn leave_together(&mut self) -> bool {
        self.timeout = self.timeout.min(RELEASE_TIMEOUT);
        let (fingerprint, timeout_us) = (digest("destroy").into(), self.timeout_us());
        let call = sys::AscendCall { fingerprint, timeout_us, ..Default::default() };
        let launch = |this: &mut Self| {
            this.load(&None)?;
            let program = &this.programs[cache_of(&None)].get(&None).expect("it is loaded").program;
            // SAFETY: the empty plan has no operands, and null is the default stream.
            unsafe { this.context.launch(program, &call, sys::AscendStream::default()) }
        };
        launch(self).is_ok() && self.synchronize().is_ok()
    }

    /// Fails all later calls with `error`, and returns it.
    fn fail(&mut self, error: Error) -> Error {
        self.abandon();
        self.failure.get_or_insert(error).clone()
    }
}

impl Drop for AscendExecutor {
    fn drop(&mut self) {
        if self.context.is_abandoned || self.context.is_forked() {
            return;
        }
        // No later call is left to report it.
        if let Err(error) = self.synchronize() {
            eprintln!("shmem-ops: {error}");
        }
        // An abandoned instance is never finalised, so it stays taken.
        if !self.context.is_abandoned && self.leave_together() {
            connect::instances().remove(&self.instance);
        } else {
            self.abandon();
        }
    }
}

fn cache_of(problem: &Option<Problem>) -> usize {
    problem.as_ref().is_some_and(|problem| problem.routing.is_some()).into()
}

/// A fingerprint in a signal's count bits, where 0 is a refusal.
fn digest(fingerprint: &str) -> u32 {
    (checksum(fingerprint) % ((1 << sys::ASCEND_COUNT_BITS) - 1)) as u32 + 1
}

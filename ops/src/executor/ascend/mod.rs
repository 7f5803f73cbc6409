//! Runs plans on an Ascend NPU, as one launch each of the kernel in `kernels/ascend`.
//!
//! A call returns once it is queued. So if it fails, it is a later call that says so.

mod connect;
mod image;
mod operands;
mod reports;

use std::time::Duration;

pub use connect::{Config, connect};
use lru::LruCache;
pub use operands::Framework;
use operands::Operands;
pub use shmem_ascend::Library;
use shmem_ascend::{DeviceContext, Program, sys};
use shmem_cpu::Elem;
use shmem_symm::{Error, Result};

use crate::analysis::model::{Target, Tuner};
use crate::semantics::Call;
use crate::trace::Trace;
use crate::{Matrix, Operand, Pattern, Problem, Profile, planners};

const PROGRAM_CACHE_BYTES: usize = 64 << 20;

/// One rank's part in a group of NPUs.
pub struct Group {
    /// The longest that a lane waits.
    pub timeout: Duration,
    link: DeviceContext,
    instance: u8,
    rank: usize,
    profile: Profile,
    tuner: Tuner,
    trace: Option<Trace>,
    /// Whether each launch returns only once its call has ended.
    waits: bool,
    /// `None` is the problem of a call that only takes its turn.
    programs: LruCache<Option<Problem>, Program>,
    programs_bytes: usize,
    /// An earlier call's error, which the next call that can afford to fail will raise.
    untold: Option<Error>,
    failure: Option<Error>,
}

impl Group {
    fn new(
        link: DeviceContext,
        instance: u8,
        rank: usize,
        target: Target,
        timeout: Duration,
        waits: bool,
    ) -> Self {
        let (programs, programs_bytes, untold, failure) = (LruCache::unbounded(), 0, None, None);
        Self {
            timeout,
            link,
            instance,
            rank,
            profile: target.profile.clone(),
            tuner: Tuner::new(target),
            trace: None,
            waits,
            programs,
            programs_bytes,
            untold,
            failure,
        }
    }

    /// Queues a call, or takes its turn and says why it has to run serially.
    ///
    /// # Safety
    /// The tensors that `call` was made from must be on this group's device and as described. They
    /// must stay so, and be left alone, until the framework's stream has run the call.
    pub unsafe fn run(
        &mut self,
        call: &Call,
        framework: &mut dyn Framework,
    ) -> Result<Option<String>> {
        Trace::begin(&mut self.trace, &call.fingerprint);
        // SAFETY: the caller vouches for the same.
        let result = unsafe { self.queue(call, framework) };
        Trace::end(&mut self.trace, result.as_ref().err());
        result
    }

    /// # Safety
    /// As for [`Self::run`].
    unsafe fn queue(
        &mut self,
        call: &Call,
        framework: &mut dyn Framework,
    ) -> Result<Option<String>> {
        self.check_usable()?;
        let problem = call.problem();
        let obstacle = problem.npu_obstacle().map(String::from);
        if obstacle.is_none() {
            call.validate(|mine| self.gather(&call.fingerprint, mine, framework))?;
        }
        let problem = obstacle.is_none().then_some(problem);
        let prepared = self.load(&problem).and_then(|()| match problem {
            Some(_) => operands::locate(&call.views, framework),
            None => Ok(Operands::default()),
        });
        let operands = prepared.map_err(|reason| self.back_out(reason, framework))?;
        // SAFETY: the operands are the problem's, and the caller vouches for their memory.
        unsafe { self.launch(&problem, operands, digest(&call.fingerprint), framework) }?;
        // Only now, because the peers may not know of a failure yet, and will make this call.
        match obstacle {
            None => self.status(false, &call.fingerprint)?,
            Some(_) => self.confirm(&call.fingerprint)?,
        }
        framework.copy_back().map_err(Error::Local).map(|()| obstacle)
    }

    /// Takes this rank's turn in a call that it cannot make, so that the others fail too.
    pub fn refuse(&mut self, framework: &mut dyn Framework) -> Result<()> {
        self.check_usable()?;
        self.load(&None).map_err(|reason| self.give_up(Error::Local(reason)))?;
        // SAFETY: the empty plan has no operands.
        unsafe { self.launch(&None, Operands::default(), sys::ASCEND_REFUSAL, framework) }
    }

    /// Waits for the calls so far, and fails if one of them did.
    pub fn synchronize(&mut self) -> Result<()> {
        self.status(true, "")
    }

    /// Makes this rank leave without waiting for the others.
    pub fn abandon(&mut self) {
        self.link.is_abandoned = true;
    }

    /// Makes a call that returns every rank's `mine` to the host, and so waits for the device.
    fn gather(
        &mut self,
        fingerprint: &str,
        mine: &[u8],
        framework: &mut dyn Framework,
    ) -> Result<Vec<u8>> {
        let (ranks, cols) = (self.profile.ranks, mine.len());
        let [own, all] = [1, ranks].map(|rows| Some(Matrix { rows, cols, elem: Elem::Bytes(1) }));
        let problem = Some(Problem::new(Pattern::AllGather, &[own, None, None, None, all]));
        let prepared = self.load(&problem).and_then(|()| framework.upload(&mine.repeat(1 + ranks)));
        let start = prepared.map_err(|reason| self.back_out(reason, framework))? as u64;
        let mut operands = Operands::default();
        for (operand, row) in [(Operand::A, 0), (Operand::Exchanged, 1)] {
            let (address, stride_elems) = (start + row * cols as u64, cols as u64);
            operands[operand as usize] =
                sys::AscendOperand { address, stride_elems, column_major: 0 };
        }
        // SAFETY: the framework keeps the rows, which are the problem's two matrices.
        unsafe { self.launch(&problem, operands, digest(fingerprint), framework) }?;
        self.confirm(fingerprint)?;
        let rows = framework.download().map_err(|reason| self.give_up(Error::Local(reason)))?;
        Ok(rows[cols..].into())
    }

    /// Takes this rank's turn in a call that it could not prepare.
    fn back_out(&mut self, reason: String, framework: &mut dyn Framework) -> Error {
        // The reason is what the caller reports. A failure here shows in the next call.
        let _ = self.refuse(framework);
        Error::Local(reason)
    }

    fn check_usable(&self) -> Result<()> {
        match &self.failure {
            _ if self.link.is_forked() => Err(Error::Forked),
            Some(failure) => Err(Error::Broken(Box::new(failure.clone()))),
            None => Ok(()),
        }
    }

    /// Makes sure that the problem's plan is on the device.
    fn load(&mut self, problem: &Option<Problem>) -> std::result::Result<(), String> {
        if self.programs.get(problem).is_some() {
            return Ok(());
        }
        let image = match problem {
            Some(problem) => {
                let profile = self.tuner.profile_for(problem);
                image::of(&planners::plan(problem, profile, self.rank), profile, self.rank)?
            }
            None => image::empty(&self.profile),
        };
        let program = self.link.upload(&image)?;
        self.programs_bytes += program.size_bytes;
        self.programs.put(problem.clone(), program);
        // Discarding waits for the device, so make room for many plans at a time.
        let is_full = self.programs_bytes > PROGRAM_CACHE_BYTES;
        while is_full && self.programs_bytes > PROGRAM_CACHE_BYTES / 2 && self.programs.len() > 1 {
            let (_, oldest) = self.programs.pop_lru().expect("there are two or more");
            self.programs_bytes -= oldest.size_bytes;
            // SAFETY: this link uploaded it.
            unsafe { self.link.discard(oldest) }?;
        }
        Ok(())
    }

    /// # Safety
    /// The operands must fit the problem, and stay valid until the stream has run the call.
    unsafe fn launch(
        &mut self,
        problem: &Option<Problem>,
        operands: Operands,
        fingerprint: u32,
        framework: &mut dyn Framework,
    ) -> Result<()> {
        let timeout_us = u64::try_from(self.timeout.as_micros()).unwrap_or(u64::MAX);
        let call = sys::AscendCall { operands, fingerprint: fingerprint.into(), timeout_us };
        let program = self.programs.peek(problem).expect("it has been loaded");
        // SAFETY: this link uploaded the program from a planner's plan for the problem.
        let launch = |stream| unsafe { self.link.launch(program, &call, stream) };
        framework.stream().and_then(launch).map_err(|reason| self.give_up(Error::Local(reason)))
    }

    /// Fails all later calls with `error`, and returns it.
    pub fn give_up(&mut self, error: Error) -> Error {
        self.abandon();
        self.failure.get_or_insert(error).clone()
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        if self.link.is_abandoned || self.link.is_forked() {
            return;
        }
        // No later call is left to report it.
        if let Err(error) = self.synchronize() {
            eprintln!("shmem-ops: {error}");
        }
        // An abandoned instance is never finalised, so it stays taken.
        if !self.link.is_abandoned {
            connect::instances().remove(&self.instance);
        }
    }
}

/// A fingerprint in a signal's count bits: FNV-1a, which is the same in every build.
fn digest(fingerprint: &str) -> u32 {
    let mix = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    let hash = fingerprint.bytes().fold(0xcbf2_9ce4_8422_2325, mix);
    // 0 is a refusal.
    (hash % ((1 << sys::ASCEND_COUNT_BITS) - 1)) as u32 + 1
}

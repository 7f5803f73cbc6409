//! A team of ranks that runs operators.

mod memory;
mod run;

pub use run::{ScopedThreads, Threads, run};
use shmem_cpu::{Elem, Engine};
use shmem_symm::{Result, Team};

use crate::executor::cache::PlanCache;
use crate::semantics::Call;
use crate::trace::{Steps, Trace};
use crate::{Operand, Profile, Settings};

const PLAN_CACHE_BYTES: usize = 16 << 20;

/// One rank's part in a group.
pub struct Group {
    /// The ranks. A call that is refused, or run by other means, takes its turn here too.
    pub team: Team,
    settings: Settings,
    plans: PlanCache,
    trace: Option<Trace>,
}

impl Group {
    /// Runs operators on `team`.
    pub fn new(team: Team, settings: Settings) -> Self {
        let trace = Trace::open(&settings, team.rank(), team.size());
        Self { plans: PlanCache::new(team.rank(), PLAN_CACHE_BYTES), team, settings, trace }
    }

    /// Runs a call whose tensors are on the CPU. `framework` is the caller's own matmul, if it
    /// has one, for matrix units that we have no engine for.
    ///
    /// # Safety
    /// The tensors that `call` was made from must be alive and as described. Nothing else may
    /// write them, or read the results, until this returns.
    pub unsafe fn run(
        &mut self,
        call: &Call,
        threads: &dyn Threads,
        framework: Option<&dyn Engine>,
    ) -> Result<()> {
        let (ranks, bank_bytes) = (self.team.size(), self.team.bank_bytes());
        let profile = Profile::cpu(ranks, bank_bytes, threads.count(), self.settings.comm_threads)
            .across(self.team.hosts(), self.team.link_bytes_per_s());
        let elem = call.views[Operand::B as usize].as_ref().map_or(Elem::F32, |b| b.elem);
        let engine = self.settings.isa.engine(elem, framework);
        Trace::begin(&mut self.trace, &call.fingerprint);
        let validated = call.validate(|mine| self.team.gather(&call.fingerprint, mine));
        let mut timed = None;
        let result = validated.and_then(|()| {
            self.team.call(&call.fingerprint, |link| {
                let plan = self.plans.get(call.problem(), profile.clone());
                let steps = self.trace.is_some().then(Steps::default);
                // SAFETY: the plan is a planner's, for these views, and the caller vouches for them.
                let ran = unsafe { run(&plan, &call.views, link, engine, threads, steps.as_ref()) };
                timed = steps.map(|steps| (plan, steps));
                ran
            })
        });
        if let (Some(trace), Some((plan, steps))) = (&mut self.trace, timed) {
            trace.add_steps(&plan, &profile, steps);
        }
        Trace::end(&mut self.trace, result.as_ref().err());
        result
    }
}

//! Runs plans on CPUs, within and across hosts.

mod collective;
mod compute;
mod framework;
mod memory;
mod norm;
mod run;
mod sort;
mod table_steps;

use std::sync::Arc;

pub use framework::{CpuFramework, ScopedThreads};
pub use run::{Peers, run};
use shmem_symm::{Connection, Error, Rendezvous, Result, Team, TeamOptions};

use super::cache::PlanCache;
use super::interface::{Executor, Fallback, Outcome};
use crate::call::{Call, Problem};
use crate::collectives::Collective;
use crate::ir::{Elem, Plan, Profile};
use crate::settings::{Backend, Settings};
use crate::tensor::Device;
use crate::trace::{Steps, Trace};

const PLAN_CACHE_BYTES: usize = 16 << 20;

/// One rank's part in a group of CPUs.
pub struct CpuExecutor {
    /// The ranks.
    pub team: Team,
    runner: Runner,
    /// By the collective and the number of threads.
    collectives: PlanCache<(Collective, usize), Arc<collective::Planned>>,
}

/// Plans and runs calls. By itself it runs those of a rank that has no peers.
pub struct Runner {
    rank: usize,
    settings: Settings,
    /// By the problem and the number of threads.
    plans: PlanCache<(Problem, usize), Arc<(Plan, Profile)>>,
    trace: Option<Trace>,
}

impl CpuExecutor {
    /// Connects ranks that have [agreed](super::agree).
    pub fn connect(
        rendezvous: Rendezvous<'_>,
        settings: Settings,
    ) -> Result<std::result::Result<Self, Fallback>> {
        // A build that has the twin sends its operators there, and comes here only for `symm`.
        if settings.backend == Backend::Twin {
            let reason = "SHMEM_OPS_BACKEND is twin (for operators only, after `make twin`)";
            return Ok(Err(reason.to_owned().into()));
        }
        let (workspace_bytes, host) = (settings.workspace_bytes, settings.host.clone());
        Ok(match rendezvous.connect_team(TeamOptions { workspace_bytes, host })? {
            Connection::Fallback(reason) => Err(reason.into()),
            Connection::Team(team) => {
                let runner = Runner::new(settings, team.rank(), team.size());
                Ok(Self { team, runner, collectives: PlanCache::new(PLAN_CACHE_BYTES) })
            }
        })
    }
}

impl<F: CpuFramework> Executor<F> for CpuExecutor {
    unsafe fn run(&mut self, call: &Call, framework: &mut F) -> Result<Outcome> {
        let Self { team, runner, .. } = self;
        Trace::begin(&mut runner.trace, &call.fingerprint);
        let result = call.validate(|mine| team.gather(&call.fingerprint, mine)).and_then(|()| {
            if call.device != Device::CPU {
                team.call(&call.fingerprint, |_| Ok(()))?;
                let kind = call.device.kind;
                let reason = format!("this build has no fused back end for {kind} tensors");
                return Ok(Outcome::Fallback(reason.into()));
            }
            let (ranks, bank_bytes, comm_threads) =
                (team.size(), team.bank_bytes(), runner.settings.comm_threads);
            let (hosts, link_bytes_per_s) = (team.hosts(), team.link_bytes_per_s());
            let profile = |threads| {
                Profile::cpu(ranks, bank_bytes, threads, comm_threads)
                    .across(hosts, link_bytes_per_s)
            };
            if let Err(error) = call.problem.check_plan_size(|| profile(1)) {
                return team.refuse(&error.to_string()).and(Err(error));
            }
            team.call(&call.fingerprint, |active| {
                // SAFETY: the caller vouches for the tensors.
                unsafe { runner.run(call, profile, Peers::Team(active), framework) }
            })
            .and_then(|rejection| rejection.map_or(Ok(Outcome::Fused), Err))
        });
        Trace::end(&mut runner.trace, result.as_ref().err());
        result
    }

    fn take_turn(&mut self, header: std::result::Result<&str, &str>, _: &mut F) -> Result<()> {
        match header {
            Ok(fingerprint) => self.team.call(fingerprint, |_| Ok(())),
            Err(reason) => self.team.refuse(reason),
        }
    }

    fn gather(&mut self, fingerprint: &str, mine: &[u8], _: Device, _: &mut F) -> Result<Vec<u8>> {
        self.team.gather(fingerprint, mine)
    }

    fn give_up(&mut self, error: Error) -> Error {
        self.team.give_up(&error);
        error
    }

    fn team(&mut self) -> std::result::Result<&mut Team, &str> {
        Ok(&mut self.team)
    }
}

impl Runner {
    /// For `rank` of `ranks`.
    pub fn new(settings: Settings, rank: usize, ranks: usize) -> Self {
        let trace = Trace::open(settings.trace.as_deref(), rank, ranks);
        Self { rank, settings, plans: PlanCache::new(PLAN_CACHE_BYTES), trace }
    }

    /// Runs a call on CPU tensors that involves no other rank. `interrupted` is polled meanwhile.
    ///
    /// # Safety
    /// As for [`Executor::run`].
    pub unsafe fn run_alone(
        &mut self,
        call: &Call,
        interrupted: &(dyn Fn() -> bool + Sync),
        framework: &dyn CpuFramework,
    ) -> Result<()> {
        let profile = |threads| Profile::cpu(1, 0, threads, 0);
        call.problem.check_plan_size(|| profile(1))?;
        Trace::begin(&mut self.trace, &call.fingerprint);
        // SAFETY: the caller vouches for the tensors.
        let result = unsafe { self.run(call, profile, Peers::None { interrupted }, framework) };
        Trace::end(&mut self.trace, result.as_ref().err());
        result.map(drop)
    }

    /// Plans the call, unless its plan is cached, and returns what [`run()`] does.
    ///
    /// # Safety
    /// As for [`Executor::run`].
    unsafe fn run(
        &mut self,
        call: &Call,
        profile: impl FnOnce(usize) -> Profile,
        peers: Peers<'_>,
        framework: &dyn CpuFramework,
    ) -> Result<Option<Error>> {
        let planned = self.planned(&call.problem, framework.thread_count(), profile, peers)?;
        let (plan, profile) = &*planned;
        let (elem, shape) = plan.operands.weight().map_or((Elem::F32, (0, 0, 0)), |weight| {
            (weight.elem, (plan.operands.0[0].1.rows, weight.rows, weight.cols))
        });
        let engine = self.settings.isa.engine(memory::kernel_elem(elem), shape, framework.engine());
        let engine = if profile.batch_invariant { engine.batch_invariant() } else { engine };
        let steps = self.trace.is_some().then(Steps::default);
        // SAFETY: the plan is a planner's, for these views, and the caller vouches for them.
        let result = unsafe { run(plan, &call.views, peers, engine, framework, steps.as_ref()) };
        if let (Some(trace), Some(steps)) = (&mut self.trace, steps) {
            trace.add_steps(plan, profile, steps);
        }
        result
    }

    fn planned(
        &mut self,
        problem: &Problem,
        threads: usize,
        profile: impl FnOnce(usize) -> Profile,
        peers: Peers<'_>,
    ) -> Result<Arc<(Plan, Profile)>> {
        let key = (problem.clone(), threads);
        if let Some(planned) = self.plans.get(&key) {
            return Ok(Arc::clone(planned));
        }
        let profile =
            Profile { batch_invariant: self.settings.batch_invariant, ..profile(threads) };
        let planned =
            Arc::new((problem.try_plan(&profile, self.rank, &|| peers.check())?, profile));
        // A routing is new with every call, and a huge plan is for a call that dwarfs planning.
        let size_bytes = planned.0.size_bytes();
        if problem.routing.is_none() && size_bytes <= PLAN_CACHE_BYTES {
            self.plans.insert(key, Arc::clone(&planned), size_bytes);
        }
        Ok(planned)
    }
}

impl Peers<'_> {
    /// Fails if there is no point in going on.
    fn check(self) -> Result<()> {
        match self {
            Self::Team(call) => call.check_peers(),
            Self::None { interrupted } if interrupted() => Err(Error::Interrupted),
            Self::None { .. } => Ok(()),
        }
    }
}

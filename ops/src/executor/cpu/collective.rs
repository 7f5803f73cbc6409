//! Runs the collectives of `torch.distributed`.

use std::sync::Arc;

use shmem_symm::{Error, Result, Team};
use smallvec::SmallVec;

use super::memory::Memory;
use super::{CpuExecutor, CpuFramework, PLAN_CACHE_BYTES, Peers, run};
use crate::collectives::{Collective, Request};
use crate::ir::{Buffer, Plan, Profile, Region};
use crate::tensor::{Tensor, View};
use crate::trace::{Steps, Trace};

/// Within a host, a message fits in the level 2 cache beside the data that it is made of.
const CHUNK_BYTES: usize = 256 << 10;
const DEPTH: usize = 4;
/// Below this, two copies cost less than a system call and an acknowledgement.
const LEAST_LOAN_BYTES: usize = 64 << 10;

/// What every call of one [`Collective`] has in common.
pub struct Planned {
    fingerprint: String,
    plan: Plan,
    profile: Profile,
}

impl Planned {
    fn new(
        collective: &Collective,
        team: &Team,
        threads: usize,
        batch_invariant: bool,
    ) -> Result<Self> {
        let usual = Profile::cpu(team.size(), team.bank_bytes(), threads, 0);
        let profile = Profile { chunk_bytes: CHUNK_BYTES, depth: DEPTH, batch_invariant, ..usual }
            .across(team.hosts(), team.link_bytes_per_s());
        collective.check_plan_size(&profile)?;
        let least_loan_bytes = if team.makes_loans() { LEAST_LOAN_BYTES } else { usize::MAX };
        let plan =
            collective.plan(&profile, team.rank(), least_loan_bytes, &|| team.check_interrupt())?;
        Ok(Self { fingerprint: collective.to_string(), plan, profile })
    }
}

impl CpuExecutor {
    /// Runs a collective as the group's next call.
    ///
    /// # Safety
    /// The tensors that `request` was made from must be alive and as described. Nothing else may
    /// write them, or read the outputs, until this returns.
    pub unsafe fn run_collective(
        &mut self,
        request: &mut Request,
        framework: &dyn CpuFramework,
    ) -> Result<()> {
        let planned = match self.planned(&request.collective, framework.thread_count()) {
            Ok(planned) => planned,
            // As if it had come a moment later, within the call.
            Err(error @ Error::Interrupted) => {
                return self.team.call(&request.collective.to_string(), |_| Err(error));
            }
            Err(error) => return self.team.refuse(&error.to_string()).and(Err(error)),
        };
        let Planned { fingerprint, plan, profile } = &*planned;
        let (team, trace) = (&mut self.team, &mut self.runner.trace);
        Trace::begin(trace, fingerprint);
        let steps = trace.is_some().then(Steps::default);
        let validated = match request.pair_counts() {
            Some(counts) => counts.validate(|mine| team.gather(fingerprint, mine)),
            None => Ok(()),
        };
        let runs = request.addresses.iter().flatten().zip(&plan.operands.0);
        let views: SmallVec<[_; 4]> =
            runs.map(|(&data, (_, run))| View::row(data, run.elem, run.cols)).collect();
        let [inputs, outputs] = &mut request.copies;
        // SAFETY: the plan is a planner's, for these runs. They lie in the tensors, which the caller
        // vouches for, or in their copies, which are as large.
        let result = validated.and_then(|()| unsafe {
            team.call(fingerprint, |active| {
                inputs.iter_mut().for_each(|(input, room)| copy(input, &packed(input, room)));
                let engine = shmem_cpu::engines()[0];
                run(plan, &views, Peers::Team(active), engine, framework, steps.as_ref())
            })?;
            outputs.iter_mut().for_each(|(output, room)| copy(&packed(output, room), output));
            Ok(())
        });
        if let (Some(trace), Some(steps)) = (&mut *trace, steps) {
            trace.add_steps(plan, profile, steps);
        }
        Trace::end(trace, result.as_ref().err());
        result
    }

    fn planned(&mut self, collective: &Collective, threads: usize) -> Result<Arc<Planned>> {
        let key = (collective.clone(), threads);
        if let Some(planned) = self.collectives.get(&key) {
            return Ok(Arc::clone(planned));
        }
        let batch_invariant = self.runner.settings.batch_invariant;
        let planned = Arc::new(Planned::new(collective, &self.team, threads, batch_invariant)?);
        let size_bytes = planned.plan.size_bytes() + size_of_val(&*planned.plan.operands.0);
        if size_bytes <= PLAN_CACHE_BYTES {
            self.collectives.insert(key, Arc::clone(&planned), size_bytes);
        }
        Ok(planned)
    }
}

fn packed(like: &Tensor, room: &mut Vec<u8>) -> Tensor {
    Tensor::contiguous(room.as_mut_ptr(), like.dtype, like.device, like.shape.clone())
}

/// # Safety
/// The tensors must be alike, alive and apart, and nobody else may be using `dst` or writing `src`.
unsafe fn copy(src: &Tensor, dst: &Tensor) {
    let views = [src, dst].map(|x| View::new(x, x.shape.len().saturating_sub(1), None));
    let memory = Memory { views: &views, heaps: None };
    let [src, dst] =
        [0, 1].map(|index| memory.locate(Region::whole(Buffer::Operand(index), views[0].matrix())));
    // SAFETY: the caller vouches for the same.
    unsafe { shmem_cpu::copy(src.read(), dst.write()) };
}

//! The cost model: it plays real plans through on a [`Machine`]. Its times are modelled, never
//! measured.

mod link;
mod machine;
mod simulate;
mod tune;

pub use machine::{Machine, Wiring};
pub use simulate::{Interval, simulate};
pub use tune::Tuner;

use crate::call::Problem;
use crate::ir::{Hosts, Plan, Profile};

/// A group's hardware, as the planner and the model see it.
#[derive(Clone, Debug)]
pub struct Target {
    /// The cores, and the sizes that the planner starts from.
    pub profile: Profile,
    /// The rates.
    pub machine: Machine,
}

/// A call's modelled times.
#[derive(Clone, Copy, Debug)]
pub struct Estimate {
    /// Its products alone, on one rank.
    pub matmul_s: f64,
    /// The collective alone.
    pub comm_s: f64,
    /// The call itself.
    pub fused_s: f64,
}

impl Estimate {
    /// The share of the shorter half that the call hides.
    pub fn overlap(self) -> f64 {
        (self.matmul_s + self.comm_s - self.fused_s) / self.matmul_s.min(self.comm_s)
    }
}

impl Target {
    /// Atlas A2 cards.
    pub fn a2(ranks: usize, bank_bytes: usize, blocks: usize) -> Self {
        Self { profile: Profile::a2(ranks, bank_bytes, blocks), machine: Machine::A2 }
    }

    /// Atlas A3 dies.
    pub fn a3(ranks: usize, bank_bytes: usize, blocks: usize) -> Self {
        Self { profile: Profile::a3(ranks, bank_bytes, blocks), machine: Machine::A3 }
    }

    /// The profile that `problem` is planned with. It is the same on every rank.
    pub fn profile_for(&self, problem: &Problem) -> Profile {
        Tuner::new(self.clone()).profile_for(problem).clone()
    }

    /// Every rank's plan, given every rank's problem, and the profile that they were made with.
    pub fn plans(&self, problems: &[Problem]) -> (Vec<Plan>, Profile) {
        let profile = self.profile_for(&problems[0]);
        let plan = |(rank, problem): (_, &Problem)| problem.plan(&profile, rank);
        (problems.iter().enumerate().map(plan).collect(), profile)
    }

    /// The times of a call, given every rank's problem, or rank 0's as for [`simulate`].
    pub fn estimate(&self, problems: &[Problem]) -> Estimate {
        let alone = Profile { ranks: 1, hosts: Hosts::default(), ..self.profile.clone() };
        let alone = Self { profile: alone, ..*self };
        let halves = |problem: &Problem| problem.operator.halves.map(|halves| halves(problem));
        let transfer = |problem| halves(problem).map_or(problem.clone(), |own| own.communication);
        let transfers: Vec<_> = problems.iter().map(transfer).collect();
        Estimate {
            matmul_s: halves(&problems[0]).map_or(0.0, |own| alone.time_s(&[own.matmul])),
            comm_s: self.time_s(&transfers),
            fused_s: self.time_s(problems),
        }
    }

    fn time_s(&self, problems: &[Problem]) -> f64 {
        let (plans, profile) = self.plans(problems);
        simulate(&plans, &profile, &self.machine, &mut |_| {})
    }
}

//! Describes a call from its real plans, with no ranks and no device.

mod question;
mod sections;

use question::Question;
use serde_json::json;

use crate::analysis::model::{Interval, simulate};
use crate::call::Problem;
use crate::ir::Profile;

/// The most steps that are planned for all ranks together, by a rough count. Each takes 0.5 KB.
const MAX_STEPS: f64 = 1e6;

/// Takes the flags of `shmem-ops explain` as a JSON object, and returns what it prints as another.
/// The error names the flag that is wrong.
pub fn answer(question: &str) -> Result<String, String> {
    let question: Question = serde_json::from_str(question).map_err(|error| error.to_string())?;
    let (target, rank) = (question.target()?, question.rank);
    let asked =
        (0..question.ranks).map(|rank| question.ask(rank)).collect::<Result<Vec<_>, _>>()?;
    let problems: Vec<_> = asked.iter().map(|asked| asked.call.problem.clone()).collect();
    if !target.profile.shared_memory
        && let Some(obstacle) = problems[0].npu_obstacle(&target.profile)
    {
        return Err(format!("this call has no plan on an NPU, and would run serially: {obstacle}"));
    }
    if rough_steps(&problems[0], &target.profile) > MAX_STEPS {
        let remedy = "give smaller sizes, fewer ranks or a larger --workspace-mb";
        return Err(format!("the plans would be too large to hold at once: {remedy}"));
    }

    let estimate = target.estimate(&problems);
    let (plans, profile) = target.plans(&problems);
    let mut timeline = Vec::new();
    let own =
        &mut |interval: Interval| timeline.extend((interval.rank == rank).then_some(interval));
    simulate(&plans, &profile, &target.machine, own);

    let asked = &asked[rank];
    let answer = json!({
        "interface": {
            "operator": question.operator,
            "inputs": asked.inputs,
            "results": asked.results,
        },
        "topology": sections::topology(&question.target, &profile, &target.machine),
        "memory": sections::memory(&plans, rank, &profile),
        "schedule": sections::schedule(&plans[rank], rank, &profile, &timeline),
        "correctness": sections::correctness(plans, &profile, question.verify),
        "performance": sections::performance(estimate, &target.machine),
    });
    Ok(answer.to_string())
}

/// About how many steps all ranks' plans have, without making them.
fn rough_steps(problem: &Problem, profile: &Profile) -> f64 {
    // A shuffle's blocks are adjacent here, and so travel together.
    let by_expert = problem.routing.iter().filter(|routing| !routing.experts.is_empty());
    let spans = by_expert.flat_map(|routing| routing.sends.iter().flatten());
    let pieces = problem.turns * profile.ranks + spans.filter(|span| span.len > 0).count();
    4.0 * profile.ranks as f64 * problem.rough_pieces(profile).max(pieces as f64)
}

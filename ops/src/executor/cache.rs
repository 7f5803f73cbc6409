//! Keeps the most recently used plans, within a budget of memory.

use std::sync::Arc;

use lru::LruCache;

use crate::{Plan, Problem, Profile, planners};

pub struct PlanCache {
    rank: usize,
    plans: LruCache<(Problem, Profile), Arc<Plan>>,
    size_bytes: usize,
    limit_bytes: usize,
}

impl PlanCache {
    pub fn new(rank: usize, limit_bytes: usize) -> Self {
        Self { rank, plans: LruCache::unbounded(), size_bytes: 0, limit_bytes }
    }

    pub fn get(&mut self, problem: Problem, profile: Profile) -> Arc<Plan> {
        // A routing is new with every call, and would only push out plans that are used again.
        if problem.routing.is_some() {
            return Arc::new(planners::plan(&problem, &profile, self.rank));
        }
        let key = (problem, profile);
        if let Some(plan) = self.plans.get(&key) {
            return Arc::clone(plan);
        }
        let plan = Arc::new(planners::plan(&key.0, &key.1, self.rank));
        // A plan this large is for a call that dwarfs its planning.
        if plan.size_bytes() > self.limit_bytes {
            return plan;
        }
        self.size_bytes += plan.size_bytes();
        self.plans.put(key, Arc::clone(&plan));
        while self.size_bytes > self.limit_bytes {
            let (_, oldest) = self.plans.pop_lru().expect("some plan takes those bytes");
            self.size_bytes -= oldest.size_bytes();
        }
        plan
    }
}

#[cfg(test)]
mod tests {
    use shmem_cpu::Elem;

    use super::*;
    use crate::{Matrix, Pattern};

    fn get(cache: &mut PlanCache, cols: usize) -> Arc<Plan> {
        let x = Some(Matrix { rows: 1, cols, elem: Elem::F32 });
        let pattern = Pattern::AllReduce { average: false };
        let problem = Problem::new(pattern, &[x, None, None, x]);
        cache.get(problem, Profile::cpu(2, 1 << 20, 1, 0))
    }

    #[test]
    fn keeps_what_is_in_use_and_stays_within_its_budget() {
        let mut cache = PlanCache::new(0, 32 << 10);
        let (busy, idle) = (get(&mut cache, 1), get(&mut cache, 2));
        for cols in 3..1000 {
            get(&mut cache, cols);
            assert!(Arc::ptr_eq(&busy, &get(&mut cache, 1)));
            let held_bytes: usize = cache.plans.iter().map(|(_, plan)| plan.size_bytes()).sum();
            assert!(held_bytes <= 32 << 10);
        }
        assert!(!Arc::ptr_eq(&idle, &get(&mut cache, 2)));
    }
}

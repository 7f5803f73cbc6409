//! Keeps the most recently used plans, in whatever form an executor runs, within a budget of memory.

use std::hash::Hash;

use lru::LruCache;

pub struct PlanCache<K, V> {
    /// Each with its size.
    plans: LruCache<K, (V, usize)>,
    size_bytes: usize,
    limit_bytes: usize,
}

impl<K: Hash + Eq, V> PlanCache<K, V> {
    pub fn new(limit_bytes: usize) -> Self {
        Self { plans: LruCache::unbounded(), size_bytes: 0, limit_bytes }
    }

    pub fn get(&mut self, key: &K) -> Option<&V> {
        self.plans.get(key).map(|entry| &entry.0)
    }

    /// Keeps a new plan, and returns those that it displaces. Room is made for many at a time.
    pub fn insert(&mut self, key: K, plan: V, size_bytes: usize) -> Vec<V> {
        self.size_bytes += size_bytes;
        self.plans.put(key, (plan, size_bytes));
        let (is_full, mut displaced) = (self.size_bytes > self.limit_bytes, Vec::new());
        while is_full && self.size_bytes > self.limit_bytes / 2 && self.plans.len() > 1 {
            let (_, (oldest, size_bytes)) = self.plans.pop_lru().expect("there are two or more");
            self.size_bytes -= size_bytes;
            displaced.push(oldest);
        }
        displaced
    }
}

#[test]
fn keeps_what_is_in_use_and_stays_within_its_budget() {
    let (mut cache, mut displaced) = (PlanCache::new(32 << 10), 0);
    let [busy, idle] = [0, 1];
    for key in 0..1000 {
        displaced += cache.insert(key, key, 1 << 10).len();
        assert_eq!(cache.get(&busy), Some(&busy));
        assert!(cache.plans.len() <= 32 && cache.plans.len() + displaced == key + 1);
    }
    assert_eq!(cache.get(&idle), None);
}

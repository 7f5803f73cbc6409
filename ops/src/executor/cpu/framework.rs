//! What the caller's framework lends to the CPU executor.

use shmem_cpu::Engine;

/// The caller's thread pool, and its matmul.
pub trait CpuFramework {
    /// How many threads a call may use.
    fn thread_count(&self) -> usize;

    /// Calls `job` once with each index below `workers`, in parallel if it can, and waits.
    fn parallel_for(&self, workers: usize, job: &(dyn Fn(usize) + Sync));

    /// Its own matmul, for matrix units that we have no engine for.
    fn engine(&self) -> Option<&dyn Engine> {
        None
    }
}

/// That many threads, started anew for each call, for callers without a pool.
pub struct ScopedThreads(pub usize);

impl CpuFramework for ScopedThreads {
    fn thread_count(&self) -> usize {
        self.0
    }

    fn parallel_for(&self, workers: usize, job: &(dyn Fn(usize) + Sync)) {
        std::thread::scope(|scope| {
            for worker in 1..workers {
                scope.spawn(move || job(worker));
            }
            job(0);
        });
    }
}

//! Times the checking and planning of an MoE call, which no cache can save because its counts are
//! new: `cargo run --release --example planning`. Compare with the call's time in `shmem-ops bench`.

use std::hint::black_box;
use std::time::Instant;

use shmem_ops::semantics::{Allocator, Experts, Refusal, Request};
use shmem_ops::tensor::{DType, Device, Tensor};
use shmem_ops::{Profile, planners};

const RANKS: usize = 2;
const TOP_K: usize = 2;
const REPEATS: u32 = 200;

struct NoMemory;

impl Allocator for NoMemory {
    fn allocate(&mut self, _: &[usize], _: DType) -> Result<*mut u8, Refusal> {
        Ok(std::ptr::null_mut())
    }
}

fn main() -> Result<(), Refusal> {
    let tensor = |shape: &[usize]| {
        Tensor::contiguous(std::ptr::null_mut(), DType::BF16, Device::CPU, shape.into())
    };
    let profile = Profile::cpu(RANKS, 32 << 20, 1, 0);
    let shapes = [[2, 4096, 2048], [16, 1024, 1024], [128, 1024, 1024], [2048, 512, 4096]];
    for (experts, [m, k, n]) in
        [8, 256].into_iter().flat_map(|experts| shapes.map(|shape| (experts, shape)))
    {
        let rows = m / RANKS * TOP_K;
        let mut counts = vec![0; RANKS * experts];
        (0..rows).for_each(|row| counts[row * 9 % (RANKS * experts)] += 1);
        let (a, b) = (tensor(&[rows, k]), tensor(&[experts, k, n]));
        let arguments = Experts { a, b, send_counts: &counts, recv_counts: &counts };
        let there =
            Request::AlltoallvGroupedMatmul { experts: arguments.clone(), exchange_output: true };
        print!("{experts:>4} experts a rank, M,K,N {:>14}:", format!("{m},{k},{n}"));
        for (name, request) in
            [("there", there), ("back", Request::GroupedMatmulAlltoallv { experts: arguments })]
        {
            let start = Instant::now();
            for _ in 0..REPEATS {
                let problem = request.check(0, RANKS, &mut NoMemory)?.problem();
                black_box(planners::plan(&problem, &profile, 0));
            }
            print!("  {name} {:>8.1?}", start.elapsed() / REPEATS);
        }
        println!();
    }
    Ok(())
}

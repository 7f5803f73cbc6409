//! Times the checking and planning of an MoE call, which no cache can save because its counts are
//! new: `cargo run --release --example planning`. Compare with the call's time in `shmem-ops bench`.

use std::hint::black_box;
use std::time::Instant;

use shmem_ops::call::{NoMemory, Refusal, Sample};
use shmem_ops::ir::Profile;
use shmem_ops::operators::{alltoallv_grouped_matmul, grouped_matmul_alltoallv};
use shmem_ops::tensor::DType;

const RANKS: usize = 2;
const TOP_K: usize = 2;
const REPEATS: u32 = 200;

fn main() -> Result<(), Refusal> {
    let profile = Profile::cpu(RANKS, 32 << 20, 1, 0);
    let shapes = [[2, 4096, 2048], [16, 1024, 1024], [128, 1024, 1024], [2048, 512, 4096]];
    for (experts, [m, k, n]) in
        [8, 256].into_iter().flat_map(|experts| shapes.map(|shape| (experts, shape)))
    {
        let rows = m / RANKS * TOP_K;
        let mut counts = vec![0; RANKS * experts];
        (0..rows).for_each(|row| counts[row * 9 % (RANKS * experts)] += 1);
        let sample = Sample {
            experts,
            gather_output: true,
            ..Sample::new([rows, k, n], DType::BF16, RANKS)
        };
        print!("{experts:>4} experts a rank, M,K,N {:>14}:", format!("{m},{k},{n}"));
        for (name, operator) in [
            ("there", &alltoallv_grouped_matmul::OPERATOR),
            ("back", &grouped_matmul_alltoallv::OPERATOR),
        ] {
            let arguments = operator
                .sample(&sample)?
                .with("send_counts", &counts[..])
                .with("recv_counts", &counts[..]);
            let start = Instant::now();
            for _ in 0..REPEATS {
                let call = operator.check(&arguments, 0, RANKS, &mut NoMemory::default())?;
                black_box(call.problem.plan(&profile, 0));
            }
            print!("  {name} {:>8.1?}", start.elapsed() / REPEATS);
        }
        println!();
    }
    Ok(())
}

//! A tensor-parallel MLP on two processes, with no Python: `make example-rust`.

use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use shmem_ops::torch::{FolderStore, Gather, Group, Product, ReduceOp};
use tch::Tensor;
use tch::kind::FLOAT_CPU;

const RANKS: i64 = 2;

fn main() -> Result<()> {
    // The second process is this program again, with the store's folder as its argument.
    if let Some(folder) = std::env::args_os().nth(1) {
        return run_rank(1, FolderStore(folder.into()));
    }
    let folder = tempfile::tempdir()?;
    let mut peer = Command::new(std::env::current_exe()?).arg(folder.path()).spawn()?;
    let outcome = run_rank(0, FolderStore(folder.path().into()));
    ensure!(peer.wait()?.success(), "rank 1 failed");
    outcome
}

fn run_rank(rank: usize, store: FolderStore) -> Result<()> {
    let mut group = Group::connect(&store, rank, RANKS as usize, Duration::from_secs(60))?;
    tch::manual_seed(0);
    let [x, up, down] =
        [[64, 128], [128, 512], [512, 128]].map(|size| Tensor::randn(size, FLOAT_CPU) / 8);
    let shard = |whole: &Tensor, dim| whole.chunk(RANKS, dim).swap_remove(rank);

    let [hidden, _] =
        group.allgather_matmul(Product::new(&shard(&x, 0), &shard(&up, 1)), Gather::A(0), false)?;
    let y = group.matmul_reduce_scatter(
        Product::new(&hidden.relu(), &shard(&down, 0)),
        0,
        ReduceOp::Sum,
    )?;

    let expected = shard(&x.matmul(&up).relu().matmul(&down), 0);
    ensure!(
        y.allclose(&expected, 1e-4, 1e-5, false),
        "rank {rank}'s rows differ from the whole MLP's"
    );
    println!("rank {rank}: its {:?} rows match the whole MLP's", y.size());
    Ok(())
}

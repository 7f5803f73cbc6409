//! A tensor-parallel MLP on two processes, with no Python: `make example-rust`.

use std::error::Error;
use std::process::Command;
use std::time::Duration;

use shmem_ops::torch::{FolderStore, Gather, Group, Product, ReduceOp};
use tch::Tensor;
use tch::kind::FLOAT_CPU;

const RANKS: i64 = 2;

fn main() -> Result<(), Box<dyn Error>> {
    // The second process is this program again, with the meeting place as its argument.
    if let Some(folder) = std::env::args_os().nth(1) {
        return run_rank(1, FolderStore(folder.into()));
    }
    let folder = tempfile::tempdir()?;
    let mut peer = Command::new(std::env::current_exe()?).arg(folder.path()).spawn()?;
    let outcome = run_rank(0, FolderStore(folder.path().into()));
    if peer.wait()?.success() { outcome } else { Err("rank 1 failed".into()) }
}

fn run_rank(rank: usize, store: FolderStore) -> Result<(), Box<dyn Error>> {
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
    if !y.allclose(&expected, 1e-4, 1e-5, false) {
        return Err(format!("rank {rank}'s rows differ from the whole MLP's").into());
    }
    println!("rank {rank}: its {:?} rows match the whole MLP's", y.size());
    Ok(())
}

"""Races the plain collectives against MPICH through mpi4py, in float32, on one host.

    pip install mpich mpi4py
    mpiexec -n 2 -bind-to core python benches/mpich.py

Our operators return a new tensor. MPI is timed doing the same, and also into one that it reuses.
"""

import os
import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from mpi4py import MPI

from shmem_ops._cli import launch, timing, workloads
from shmem_ops._cli.bench import SIZES_BYTES

WORLD = MPI.COMM_WORLD
RIVALS = {
    "all_gather": WORLD.Allgather,
    "reduce_scatter": WORLD.Reduce_scatter_block,
    "all_reduce": WORLD.Allreduce,
    "all_to_all": WORLD.Alltoall,
}


def measure(operator: str, size_bytes: int) -> list[float]:
    """Our microseconds, then MPI's time over ours with a new result and with a reused one."""
    ours = workloads.collective(operator, torch.float32, size_bytes).fused
    expected = ours().numpy()
    x, rival, reused = ours.args[0].numpy(), RIVALS[operator], np.empty_like(expected)
    rival(x, reused)
    np.testing.assert_allclose(reused, expected, atol=1e-5)
    contenders = {
        "ours": ours,
        "new": lambda: rival(x, np.empty_like(reused)),
        "reused": partial(rival, x, reused),
    }
    times = timing.race(contenders, rounds=5)
    ratios = [timing.paired_ratio(times[name], times["ours"]) for name in ("new", "reused")]
    return [statistics.median(times["ours"]) * 1e6, *ratios]


@torch.inference_mode()
def main(folder: str) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    store = Path(WORLD.bcast(folder), "store").as_uri()
    dist.init_process_group("gloo", init_method=store, rank=WORLD.rank, world_size=WORLD.size)
    for operator in RIVALS:
        launch.say(f"\n{operator:>16}{'ours, us':>12}{'speed-up':>12}{'vs reused':>12}")
        rows = [measure(operator, size_bytes) for size_bytes in SIZES_BYTES]
        for size_bytes, row in zip(SIZES_BYTES, rows, strict=True):
            launch.say(f"{size_bytes:>16,}" + "".join(f"{value:>12.2f}" for value in row))
        means = [statistics.geometric_mean(row[index] for row in rows) for index in (1, 2)]
        launch.say(f"{'geometric mean':>16}{'':>12}" + "".join(f"{mean:>12.2f}" for mean in means))
    dist.destroy_process_group()
    WORLD.Barrier()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)

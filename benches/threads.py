"""One rank's speed-up from a second thread, as the median of paired ratios."""

import argparse
from functools import partial

import torch

import shmem_ops
from shmem_ops._cli import launch, timing
from shmem_ops._cli.bench import SUITE


def on_threads(threads, operator, a, b):
    torch.set_num_threads(threads)
    getattr(shmem_ops, operator)(a, b)


@torch.inference_mode()
def race(options):
    for dtype in (torch.bfloat16, torch.float32):
        for m, k, n in SUITE[-3:]:
            a, b = torch.randn(m, k).to(dtype), torch.randn(n, k).to(dtype).t()
            for operator in ("allgather_matmul", "matmul_allreduce"):
                calls = {
                    threads: partial(on_threads, threads, operator, a, b) for threads in (1, 2)
                }
                times = timing.race(calls, options.rounds)
                print(dtype, m, k, n, operator, f"{timing.paired_ratio(times[1], times[2]):.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=launch.positive, default=9)
    parser.set_defaults(ranks=1, threads=2)
    launch.on_ranks(race, parser.parse_args())

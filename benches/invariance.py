"""The time of `SHMEM_OPS_BATCH_INVARIANT=1` over the usual one, on the benchmark's suite."""

import argparse
import itertools
import os
import statistics
from functools import partial

import torch
import torch.distributed as dist

import shmem_ops
from shmem_ops._cli import launch, timing
from shmem_ops._cli.bench import SUITE, weights
from shmem_ops._ops import OPERATORS


@torch.inference_mode()
def race(options):
    groups, ratios = {}, []
    for setting in "01":
        # A group reads this when it connects.
        os.environ["SHMEM_OPS_BATCH_INVARIANT"] = setting
        groups[setting] = dist.new_group()
        shmem_ops.all_reduce(torch.ones(1), groups[setting])
    like = torch.empty(0, dtype=getattr(torch, options.dtype))
    dense = {name: operator for name, operator in OPERATORS.items() if operator.is_dense}
    for (name, operator), shape in itertools.product(dense.items(), SUITE):
        a, b = operator.case(shape, like).arguments.values()
        copies = weights.copies(b, shape[0])
        calls = {
            setting: weights.in_turn([partial(operator.function, a, b, group) for b in copies])
            for setting, group in groups.items()
        }
        times = timing.race(calls, options.rounds)
        ratios.append(timing.paired_ratio(times["1"], times["0"]))
        launch.say(f"{name:22}{','.join(map(str, shape)):>16}{ratios[-1]:7.2f}")
    assert not any(counts["serial"] for counts in shmem_ops.stats().values())
    launch.say(f"Geometric mean {statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    launch.add_arguments(parser)
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--rounds", type=launch.positive, default=5)
    launch.on_ranks(race, parser.parse_args())


if __name__ == "__main__":
    main()

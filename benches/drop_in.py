"""Race our tensor-parallel styles against torch's on Gloo, with the example's model in bf16.

`train` is a whole step on 512 tokens, optimizer included. `decode` is one token after 128 others.
Times are medians of the slowest rank's, and the speed-up is the median of the rounds' own ratios.
Peak memory is the largest rank's resident set, in a run of that side alone.
"""

import argparse
import resource
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import shmem_ops
from shmem_ops._cli import launch, timing

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import train_transformer as example

SIDES = ["torch", "shmem"]
Step = Callable[[], torch.Tensor]


def train(side: str, options: argparse.Namespace) -> Step:
    sizes = f"--hidden {options.hidden} --layers {options.layers} --batch 4 --length 128"
    arguments = f"--styles {side} --dtype bf16 --rate 1e-4 {sizes}".split()
    trainer = example.Trainer(example.parse(arguments), torch.device("cpu"))
    return lambda: torch.tensor(trainer.train_step())


def decode(side: str, options: argparse.Namespace) -> Step:
    torch.manual_seed(0)
    model = example.Transformer(options.hidden, options.layers).bfloat16()
    example.parallelize(model, init_device_mesh("cpu", (dist.get_world_size(),)), side, False)
    tokens = example.batch(0, 1, 128, torch.device("cpu"))
    pasts: list[list[torch.Tensor]] = [[] for _ in model.blocks]
    with torch.no_grad():
        model(tokens[:, :-1], pasts)
    # Converting the logits waits for them, which torch's styles leave to the first reader.
    return torch.no_grad()(
        lambda: model(tokens[:, -1:], [list(past) for past in pasts]).float() + 0
    )


WORKLOADS = {"train": train, "decode": decode}


def race(options: argparse.Namespace) -> None:
    steps = {side: WORKLOADS[options.workload](side, options) for side in SIDES}
    torch.testing.assert_close(*(step() for step in steps.values()), rtol=0.02, atol=0.05)
    times = timing.race(steps, options.rounds)
    serial = sum(counts["serial"] for counts in shmem_ops.stats().values())
    medians = ", ".join(f"{side} {statistics.median(times[side]) * 1e3:.2f} ms" for side in SIDES)
    speedup = timing.paired_ratio(times["torch"], times["shmem"])
    launch.say(f"{options.workload}: {medians}, speed-up {speedup:.2f}, {serial} serial calls")


def weigh(options: argparse.Namespace) -> None:
    step = WORKLOADS[options.workload](options.side, options)
    for _ in range(3):
        step()
    peak_kib = torch.tensor(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    dist.all_reduce(peak_kib, dist.ReduceOp.MAX)
    launch.say(f"{options.workload}: {options.side} peaks at {peak_kib.item() / 1024:.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    launch.add_arguments(parser)
    parser.add_argument("--only", choices=WORKLOADS, help="one workload (both)")
    parser.add_argument("--measure", choices=["time", "memory"], help="one measure (both)")
    parser.add_argument("--hidden", type=launch.positive, default=1024, help="hidden size (1024)")
    parser.add_argument("--layers", type=launch.positive, default=4, help="blocks (4)")
    parser.add_argument("--rounds", type=launch.positive, default=15, help="samples of each (15)")
    options = parser.parse_args()
    for workload in [options.only] if options.only else WORKLOADS:
        options.workload = workload
        if options.measure != "memory":
            launch.on_ranks(race, options)
        if options.measure != "time":
            for side in SIDES:
                options.side = side
                launch.on_ranks(weigh, options)


if __name__ == "__main__":
    main()

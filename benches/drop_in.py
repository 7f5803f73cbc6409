"""Race our tensor-parallel styles against torch's on Gloo, with the examples' models.

`train` is a whole step on 512 tokens, optimizer included. `llama` is one with torchtitan's plan.
`decode` is one token after 128 others. With `--link`, the two ranks are in network namespaces, and
their link is slowed until torch's styles spend about half of a step on it. That takes root.
Times are medians of the slowest rank's, and the speed-up is the median of the rounds' own ratios.
Peak memory is the largest rank's resident set, in a run of that side alone.
"""

import argparse
import functools
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import shmem_ops
from shmem_ops._cli import launch, timing

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import train_llama
import train_transformer as example
from support import network, ranks

# As on most cluster networks.
MTU_BYTES = 9000
UNSHAPED_BYTES_PER_S = 100e9
SIDES = ["torch", "shmem"]
Step = Callable[[], torch.Tensor]


def train(kind: Callable[..., example.Trainer], side: str, options: argparse.Namespace) -> Step:
    sizes = f"--hidden {options.hidden} --layers {options.layers} --batch 4 --length 128"
    arguments = f"--styles {side} --dtype {options.dtype} --rate 1e-4 {sizes}".split()
    trainer = kind(example.parse(arguments), torch.device("cpu"))
    return lambda: torch.tensor(trainer.train_step())


def decode(side: str, options: argparse.Namespace) -> Step:
    torch.manual_seed(0)
    model = example.Transformer(options.hidden, options.layers).to(example.DTYPES[options.dtype])
    example.parallelize(model, init_device_mesh("cpu", (dist.get_world_size(),)), side, False)
    tokens = example.batch(0, 1, 128, torch.device("cpu"))
    pasts: list[list[torch.Tensor]] = [[] for _ in model.blocks]
    with torch.no_grad():
        model(tokens[:, :-1], pasts)
    # Converting the logits waits for them, which torch's styles leave to the first reader.
    return torch.no_grad()(
        lambda: model(tokens[:, -1:], [list(past) for past in pasts]).float() + 0
    )


WORKLOADS = {
    "train": functools.partial(train, example.Trainer),
    "llama": functools.partial(train, functools.partial(train_llama.Trainer, recompute=False)),
    "decode": decode,
}


def race(options: argparse.Namespace) -> None:
    steps = {side: WORKLOADS[options.workload](side, options) for side in SIDES}
    torch.testing.assert_close(*(step() for step in steps.values()), rtol=0.02, atol=0.05)
    times = timing.race(steps, options.rounds)
    serial = sum(counts["serial"] for counts in shmem_ops.stats().values())
    medians = ", ".join(f"{side} {statistics.median(times[side]) * 1e3:.2f} ms" for side in SIDES)
    speedup = timing.paired_ratio(times["torch"], times["shmem"])
    launch.say(f"{options.workload}: {medians}, speed-up {speedup:.2f}, {serial} serial calls")


def race_on_a_link(hosts: network.Namespaces, options: argparse.Namespace) -> None:
    """A side's time on the unshaped link is taken as its time without any waiting for the link.

    Each round has both, as the machine's speed drifts by more than the time that is hidden.
    """
    steps, sent_bytes = {side: WORKLOADS[options.workload](side, options) for side in SIDES}, {}
    torch.testing.assert_close(*(step() for step in steps.values()), rtol=0.02, atol=0.05)
    for side, step in steps.items():
        before_bytes = hosts.sent_bytes()
        step()
        dist.barrier()
        sent_bytes[side] = hosts.sent_bytes() - before_bytes
    bytes_per_s = sent_bytes["torch"] / statistics.median(step_s(steps["torch"]) for _ in range(5))
    free_s, shaped_s = ({side: [] for side in SIDES} for _ in range(2))
    for _ in range(options.rounds):
        for rate, times in [(UNSHAPED_BYTES_PER_S, free_s), (bytes_per_s, shaped_s)]:
            if dist.get_rank() == 0:
                hosts.shape(rate, MTU_BYTES)
            for side, step in steps.items():
                times[side].append(step_s(step))
    ranks.assert_all_fused()
    ratios = sorted(t / s for t, s in zip(shaped_s["torch"], shaped_s["shmem"], strict=True))
    launch.say(
        f"{options.workload} at {bytes_per_s * 8e-6:.0f} Mbit/s: "
        f"speed-up {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    )
    for side in SIDES:
        whole_s, link_s = statistics.median(shaped_s[side]), sent_bytes[side] / bytes_per_s
        waits_s = sorted(s - f for s, f in zip(shaped_s[side], free_s[side], strict=True))
        waiting_s = statistics.median(waits_s)
        launch.say(
            f"  {side}: {whole_s * 1e3:.0f} ms ({statistics.median(free_s[side]) * 1e3:.0f} "
            f"unshaped), {sent_bytes[side] / 2**20:.1f} MiB sent, {waiting_s / whole_s:.0%} spent "
            f"waiting, {1 - waiting_s / link_s:.0%} of the link's time hidden "
            f"({1 - waits_s[-1] / link_s:.0%} to {1 - waits_s[0] / link_s:.0%})"
        )


def step_s(step: Step) -> float:
    """The slowest rank's time."""
    dist.barrier()
    start_s = time.perf_counter()
    step()
    slowest_s = torch.tensor(time.perf_counter() - start_s)
    dist.all_reduce(slowest_s, dist.ReduceOp.MAX)
    return slowest_s.item()


def on_a_link(options: argparse.Namespace) -> None:
    if not network.Namespaces.are_possible():
        raise SystemExit("it takes root and iproute2 to make network namespaces")
    torch.set_num_threads(1)
    cores = sorted(os.sched_getaffinity(0))

    def enter(rank: int) -> None:
        os.sched_setaffinity(0, [cores[rank % len(cores)]])
        hosts.enter(rank)

    with network.Namespaces(1, 1) as hosts:
        hosts.shape(UNSHAPED_BYTES_PER_S, MTU_BYTES)
        ranks.run(2, lambda _: race_on_a_link(hosts, options), enter=enter, deadline_s=3600)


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
    parser.add_argument("--only", choices=WORKLOADS, help="one workload (all)")
    parser.add_argument("--link", action="store_true", help="time training on a shaped link")
    parser.add_argument("--measure", choices=["time", "memory"], help="one measure (both)")
    parser.add_argument("--dtype", choices=example.DTYPES, default="bf16", help="(bf16)")
    parser.add_argument("--hidden", type=launch.positive, default=1024, help="hidden size (1024)")
    parser.add_argument("--layers", type=launch.positive, default=4, help="blocks (4)")
    parser.add_argument("--rounds", type=launch.positive, default=15, help="samples of each (15)")
    options = parser.parse_args()
    for workload in [options.only] if options.only else WORKLOADS:
        options.workload = workload
        if options.link:
            if workload != "decode":
                on_a_link(options)
            continue
        if options.measure != "memory":
            launch.on_ranks(race, options)
        if options.measure != "time":
            for side in SIDES:
                options.side = side
                launch.on_ranks(weigh, options)


if __name__ == "__main__":
    main()

"""Race the "shmem" back end against Gloo, MPICH and DeepSpeed, through `torch.distributed`.

Every side works in the same tensors, which are allocated beforehand, and an all-reduce is in place.
A size is that of the input or the result, whichever is larger. MPICH and DeepSpeed race where they
are installed and have the collective. With `--link`, the two ranks are in network namespaces, which
takes root. With `--llama`, a training step under FSDP over tensor parallelism is raced instead: our
styles on "shmem" against torch's on Gloo. Times are medians of the slowest rank's, and speed-ups
are medians of the rounds' own ratios.
"""

import argparse
import importlib
import os
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from shmem_ops._cli import launch, timing
from shmem_ops._cli.bench import SIZES_BYTES, mpich
from shmem_ops._cli.bench.deepspeed import DeepSpeed
from shmem_ops._torch_compat import all_gather_single, reduce_scatter_single

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import network, ranks

MAIN = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all"]
OTHERS = ["broadcast", "reduce", "gather", "scatter", "all_to_all_uneven", "barrier"]
Contender = Callable[[], object]


def through_torch(
    name: str, group: dist.ProcessGroup, x: torch.Tensor, y: torch.Tensor
) -> Contender:
    world, is_root = group.size(), group.rank() == 0
    share, parts = y.chunk(world)[0], list(x.chunk(world)) if is_root else None
    splits = [len(share)] * world
    function, *arguments = {
        "all_reduce": (dist.all_reduce, x),
        "all_gather": (all_gather_single, x, share),
        "reduce_scatter": (reduce_scatter_single, share, x),
        "all_to_all": (dist.all_to_all_single, y, x),
        "all_to_all_uneven": (dist.all_to_all_single, y, x, splits, splits),
        "broadcast": (dist.broadcast, x, 0),
        "reduce": (dist.reduce, x, 0),
        "gather": (dist.gather, share, parts, 0),
        "scatter": (dist.scatter, share, parts, 0),
        "barrier": (dist.barrier,),
    }[name]
    return partial(function, *arguments, group=group)


def through_mpi(name: str, x: torch.Tensor, y: torch.Tensor) -> Contender | None:
    mpi = importlib.import_module("mpi4py.MPI")
    world = mpi.COMM_WORLD
    whole, other, share = x.numpy(), y.numpy(), y.chunk(world.size)[0].numpy()
    return {
        "all_reduce": partial(world.Allreduce, mpi.IN_PLACE, whole),
        "all_gather": partial(world.Allgather, share, whole),
        "reduce_scatter": partial(world.Reduce_scatter_block, whole, share),
        "all_to_all": partial(world.Alltoall, whole, other),
    }.get(name)


def contenders(
    name: str, size_bytes: int, ours: dist.ProcessGroup, rivals: list[str]
) -> dict[str, Contender]:
    """Each has been checked against Gloo."""
    x, y = torch.empty(size_bytes // 4), torch.empty(size_bytes // 4)
    found = {
        "gloo": through_torch(name, dist.group.WORLD, x, y),
        "shmem": through_torch(name, ours, x, y),
    }
    if "mpich" in rivals and (call := through_mpi(name, x, y)):
        found["mpich"] = call
    if "deepspeed" in rivals and name == "all_reduce":
        found["deepspeed"] = partial(torch.ops.deepspeed.inference_all_reduce_.default, x)
    results = []
    for call in found.values():
        x.fill_(1 + dist.get_rank()), y.fill_(5 + dist.get_rank())
        call()
        results.append((x.sum().item(), y.sum().item()))
    # Gloo's reduce leaves the other ranks' tensors changed.
    assert len(set(results)) == 1 or (name == "reduce" and dist.get_rank() > 0), results
    # So that repeated sums stay finite.
    x.zero_(), y.zero_()
    return found


def race_collectives(options: argparse.Namespace) -> None:
    ours, over_best = dist.new_group(backend="shmem"), defaultdict(list)
    with launch.stdout_to_stderr():
        for rival in options.rivals:
            {"mpich": mpich.Mpich, "deepspeed": DeepSpeed}[rival]()
    for name in options.op:
        for size_bytes in options.bytes[: 1 if name == "barrier" else None]:
            times = timing.race(contenders(name, size_bytes, ours, options.rivals), options.rounds)
            own = times.pop("shmem")
            speedups = {side: timing.paired_ratio(theirs, own) for side, theirs in times.items()}
            cells = ", ".join(f"{side} {speedup:.2f}" for side, speedup in speedups.items())
            launch.say(
                f"{name} {size_bytes >> 10} KiB: {statistics.median(own) * 1e6:.1f} us, {cells}"
            )
            if len(speedups) > 1:
                over_best[f"{size_bytes >> 10} KiB"].append(min(speedups.values()))
    ranks.assert_all_fused()
    if over_best:
        over_best["all"] = [ratio for ratios in over_best.values() for ratio in ratios]
        means = (f"{size} {statistics.geometric_mean(x):.2f}" for size, x in over_best.items())
        launch.say(f"Geometric means over the best rival: {', '.join(means)}")


def race_llama(options: argparse.Namespace) -> None:
    llama_step = importlib.import_module("support.training").llama_step
    sizes = f"--hidden {options.hidden} --layers 4 --batch 4 --length 128 --rate 1e-4"
    steps = {
        backend: llama_step(
            backend, "fsdp+tp", f"{sizes} --dtype {options.llama} --styles {styles}"
        )
        for backend, styles in (("gloo", "torch"), ("shmem", "shmem"))
    }
    torch.testing.assert_close(*(step() for step in steps.values()), rtol=0.02, atol=0.05)
    times = timing.race(steps, options.rounds)
    ranks.assert_all_fused()
    medians = ", ".join(f"{side} {statistics.median(s) * 1e3:.0f} ms" for side, s in times.items())
    launch.say(f"{medians}, speed-up {timing.paired_ratio(times['gloo'], times['shmem']):.2f}")


def on_a_link(options: argparse.Namespace) -> None:
    if not network.Namespaces.are_possible():
        raise SystemExit("it takes root and iproute2 to make network namespaces")
    torch.set_num_threads(1)
    cores, options.rivals = sorted(os.sched_getaffinity(0)), []

    def enter(rank: int) -> None:
        os.sched_setaffinity(0, [cores[rank % len(cores)]])
        hosts.enter(rank)

    with network.Namespaces(1, 1) as hosts:
        hosts.shape(options.link * 1e6 / 8, 9000)
        ranks.run(2, lambda _: race_collectives(options), enter=enter, deadline_s=3600)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    launch.add_arguments(parser)
    positive = launch.positive
    parser.add_argument("--op", nargs="+", choices=MAIN + OTHERS, default=MAIN + OTHERS)
    parser.add_argument("--bytes", nargs="+", type=positive, default=SIZES_BYTES)
    parser.add_argument("--link", type=positive, metavar="MBIT_PER_S", help="race on a shaped link")
    parser.add_argument(
        "--llama", choices=["f32", "bf16"], help="race a training step in that type"
    )
    parser.add_argument("--hidden", type=positive, default=512, help="the Llama's (512)")
    parser.add_argument("--rounds", type=positive, default=9, help="samples of each (9)")
    options = parser.parse_args()
    if options.link:
        return on_a_link(options)
    # Ranks that MPICH starts import this file by its name.
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    module = importlib.import_module(Path(__file__).stem)
    if options.llama:
        return launch.on_ranks(module.race_llama, options)
    options.rivals = [
        name
        for name, library in (("mpich", mpich.Mpich), ("deepspeed", DeepSpeed))
        if library.is_installed() and not library.obstacle(launch.rank_count(options))
    ]
    launcher = mpich.mpiexec() if "mpich" in options.rivals else None
    launch.on_ranks(module.race_collectives, options, launcher)


if __name__ == "__main__":
    main()

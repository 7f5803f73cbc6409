"""Races contenders on a noisy machine: in turn, so that each round's times form a pair."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import torch
import torch.distributed as dist

from shmem_ops import _native

# Each sample repeats its call for this long, so that the skew of the barrier before it is small.
_SAMPLE_S = 0.02


def race(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int,
    drain: Callable[[], object] = lambda: None,
    gauges: Mapping[str, Callable[[], float]] | None = None,
) -> dict[str, list[float]]:
    """Each contender's seconds a call in each round, on the rank that was slowest.

    ``drain`` waits for a device to finish what the calls have queued. Each of the ``gauges``
    measures a time for itself, once a round. Under ``kernel`` is the part of the time of the
    contender called ``fused`` that it spent in the CPU executor.
    """
    repeats = {}
    for name, call in contenders.items():
        call()
        repeats[name] = math.ceil(_SAMPLE_S / _sample(call, 1, drain)[0])
    times: dict[str, list[float]] = defaultdict(list)
    names = list(contenders)
    for index in range(rounds):
        # Whoever runs first inherits the caches of the last, so they take turns at it.
        first = index % len(names)
        for name in names[first:] + names[:first]:
            whole_s, kernel_s = _sample(contenders[name], repeats[name], drain)
            times[name].append(whole_s)
            if name == "fused" and kernel_s:
                times["kernel"].append(kernel_s)
        for name, gauge in (gauges or {}).items():
            times[name] += _slowest(gauge())
    return dict(times)


def paired_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> float:
    return statistics.median(n / d for n, d in zip(numerators, denominators, strict=True))


def _sample(call: Callable[[], object], repeats: int, drain: Callable[[], object]) -> list[float]:
    """The seconds a call: in all, and in the CPU executor."""
    drain()
    dist.barrier()
    _native.time_kernels(True)
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    drain()
    return _slowest((time.perf_counter() - start) / repeats, _native.time_kernels(False) / repeats)


def _slowest(*own_s: float) -> list[float]:
    slowest_s = torch.tensor(own_s, dtype=torch.float64)
    dist.all_reduce(slowest_s, dist.ReduceOp.MAX)
    return slowest_s.tolist()

"""Races contenders on a noisy machine: in turn, so that each round's times form a pair."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch
import torch.distributed as dist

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
    measures a time for itself, once a round.
    """
    repeats = {}
    for name, call in contenders.items():
        call()
        repeats[name] = math.ceil(_SAMPLE_S / _sample(call, 1, drain))
    times: dict[str, list[float]] = {name: [] for name in [*contenders, *(gauges or {})]}
    names = list(contenders)
    for index in range(rounds):
        # Whoever runs first inherits the caches of the last, so they take turns at it.
        first = index % len(names)
        for name in names[first:] + names[:first]:
            times[name].append(_sample(contenders[name], repeats[name], drain))
        for name, gauge in (gauges or {}).items():
            times[name].append(_slowest(gauge()))
    return times


def paired_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> float:
    return statistics.median(n / d for n, d in zip(numerators, denominators, strict=True))


def _sample(call: Callable[[], object], repeats: int, drain: Callable[[], object]) -> float:
    drain()
    dist.barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    drain()
    return _slowest((time.perf_counter() - start) / repeats)


def _slowest(own_s: float) -> float:
    slowest_s = torch.tensor(own_s, dtype=torch.float64)
    dist.all_reduce(slowest_s, dist.ReduceOp.MAX)
    return slowest_s.item()

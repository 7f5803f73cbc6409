"""Races one workload, and works out the figures of its row in the benchmark."""

import statistics
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

import shmem_ops
from shmem_ops import _native
from shmem_ops._cli import rivals, timing
from shmem_ops._cli.bench.weights import Contender
from shmem_ops._cli.bench.workloads import Workload
from shmem_ops._cli.timing import paired_ratio
from shmem_ops._ops import OPERATORS
from shmem_ops._runtime import npu

Row = dict[str, Any]


def measure(
    operator: str,
    dtype: str,
    workload: Workload,
    libraries: Mapping[str, Contender],
    rounds: int,
    on_npu: bool,
) -> Row:
    """`libraries` are serial rivals besides the process group."""
    fused_before = shmem_ops.stats()[operator]["fused"]
    _check(operator, workload, libraries)
    is_fused = shmem_ops.stats()[operator]["fused"] > fused_before

    contenders = {
        "fused": workload.fused,
        "pipelined": workload.pipelined,
        "serial": workload.serial,
    }
    contenders |= libraries
    contenders |= workload.yardsticks | workload.halves
    if workload.read:
        contenders["read"] = workload.read
    gauges: dict[str, Callable[[], float]] = {}
    if "matmul" in workload.yardsticks and not on_npu:
        threads = torch.get_num_threads()
        gauges["peak"] = lambda: workload.flops / (_native.peak_gflops(dtype) * 1e9 * threads)
    drain = npu.torch_npu().npu.synchronize if on_npu else lambda: None
    times = timing.race(contenders, rounds, drain, gauges)

    fused = times["fused"]
    speedups = {name: paired_ratio(times[name], fused) for name in ["serial", *libraries]}
    row: Row = {
        **{"operator": operator, "dtype": dtype, **workload.sizes, "fused": is_fused},
        **{f"{name}_us": statistics.median(samples) * 1e6 for name, samples in times.items()},
        **{f"over_{name}": paired_ratio(fused, times[name]) for name in workload.yardsticks},
        "speedup": speedups["serial"],
        "speedup_pipelined": paired_ratio(times["pipelined"], fused),
        "pipelined_over_serial": paired_ratio(times["pipelined"], times["serial"]),
        **{f"speedup_{name}": speedups[name] for name in libraries},
        **({"speedup_best": min(speedups.values())} if libraries else {}),
        **{f"of_{name}": paired_ratio(times[name], fused) for name in {"peak", "read"} & {*times}},
    }
    row["bus_gb_s"] = workload.sent_bytes / row["fused_us"] / 1e3
    if workload.halves:
        rounds_s = zip(times["compute"], times["transfer"], fused, strict=True)
        row["overlap"] = statistics.median((c + t - f) / min(c, t) for c, t, f in rounds_s)
    if workload.flops:
        row["gflops"] = workload.flops / row["fused_us"] / 1e3
    return row


def _check(operator: str, workload: Workload, libraries: Mapping[str, Contender]) -> None:
    def result(call: Contender) -> Tensor:
        out = call()
        return torch.as_tensor(out[0] if isinstance(out, tuple) else out)

    expected, roundings = result(workload.serial), OPERATORS[operator].roundings
    rivals.check(operator, result(workload.fused), expected, roundings)
    rivals.check(f"the pipelined {operator}", result(workload.pipelined), expected, roundings)
    for name, call in libraries.items():
        rivals.check(f"{name}'s {operator}", result(call).view(expected.dtype), expected)

"""Check every operator against its serial version, and print a report to send us.

The exit status is 1 if a result is wrong, a call fails, or no call runs fused.
"""

import argparse
import itertools
import os
import platform
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import shmem_ops
from shmem_ops._cli import launch, rivals
from shmem_ops._ops import OPERATORS, _fallback
from shmem_ops._ops import _cases as cases
from shmem_ops._ops._rules import written
from shmem_ops._runtime import groups, npu
from shmem_ops._torch_compat import schema

Arguments = dict[str, Any]

# Rows for each rank, K and N: one row, ragged sides, and many tiles.
_SHAPES = [(1, 64, 64), (33, 130, 67), (256, 512, 384)]
# A stride that no single copy into L1 can take.
_LONG_STRIDE_ELEMS = 66_000
_SETTINGS = ("SHMEM_", "ASCEND_HOME_PATH", "HCCL_", "TASK_QUEUE_ENABLE")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    launch.add_arguments(parser)
    launch.add_device_argument(parser)


def run(options: argparse.Namespace) -> None:
    # A hang should end in a report, long before the process group's half an hour.
    os.environ.setdefault("SHMEM_OPS_TIMEOUT_S", "120")
    launch.on_ranks(_selftest, options)


@torch.inference_mode()
def _selftest(options: argparse.Namespace) -> None:
    torch.manual_seed(dist.get_rank())
    for name, value in _setup(options.device).items():
        launch.say(f"{name:>20}: {value}")
    launch.say("")
    counts = dict.fromkeys(["fused", "serial", "FAILED"], 0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for operator, label, arguments in _calls(options.device):
            path, flaw = _check(operator, arguments)
            counts[path] += 1
            launch.say(f"{path:>8}  {operator:<26}{label}{flaw}")
    launch.say("")
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        launch.say(f"warning: {message}")
    summary = "{fused} right and fused, {serial} right but serial, {FAILED} failed".format(**counts)
    launch.say(summary)
    # So that no rank ends the run before the report is out.
    dist.all_reduce(torch.zeros(1))
    if counts["FAILED"] or not counts["fused"]:
        raise RuntimeError(f"the self-test did not pass: {summary}")


def _setup(device: str) -> dict[str, object]:
    setup: dict[str, object] = {
        "shmem-ops": shmem_ops.__version__,
        "torch": torch.__version__,
        "python": f"{platform.python_version()} on {platform.platform()}",
        "ranks": f"{dist.get_world_size()} over {dist.get_backend()}",
        "device": "the twin (a host model, not an NPU)" if launch.is_twin() else device,
    }
    if device == "npu":
        torch_npu = npu.torch_npu()
        setup |= {"device": torch_npu.npu.get_device_name(), "torch_npu": torch_npu.__version__}
    return setup | {key: value for key, value in os.environ.items() if key.startswith(_SETTINGS)}


def _check(operator: str, arguments: Arguments) -> tuple[str, str]:
    """How the call ran, or FAILED with what went wrong on the first rank where anything did."""
    # Each side gets its own copy of what it writes.
    caches = {name: arguments[name].clone() for name in written(operator)}
    expected = _fallback.answers(groups.resolve(""), operator, arguments | caches)

    fused_before, flaw = shmem_ops.stats()[operator]["fused"], ""
    try:
        got = getattr(torch.ops.shmem, operator)(**arguments)
        results = [got] if isinstance(got, Tensor) else got or [arguments[name] for name in caches]
        for result, answer in zip(results, expected or caches.values(), strict=True):
            rivals.check("it", result.cpu(), answer.cpu(), OPERATORS[operator].roundings)
    except RuntimeError as error:
        flaw = f": on rank {dist.get_rank()}, {error}"
    flaws: list[Any] = [""] * dist.get_world_size()
    dist.all_gather_object(flaws, flaw)
    if any(flaws):
        return "FAILED", next(filter(None, flaws))
    return "fused" if shmem_ops.stats()[operator]["fused"] > fused_before else "serial", ""


def _calls(device: str) -> Iterator[tuple[str, str, Arguments]]:
    for (m, k, n), dtype in itertools.product(_SHAPES, [torch.bfloat16, torch.float16]):
        label = f"{str(dtype).removeprefix('torch.')} {m},{k},{n}"
        like = torch.empty(0, dtype=dtype, device=device)
        for operator in OPERATORS:
            yield operator, label, _call(operator, m, k, n, like)

    like = torch.empty(0, dtype=torch.bfloat16, device=device)
    for operator in (name for name, one in OPERATORS.items() if one.is_dense):
        arguments = _call(operator, 33, 130, 67, like)
        a, b = arguments["a"], arguments["b"]
        yield operator, "no bias, row-major weight", {"a": a, "b": b.contiguous()}
        yield operator, "8 chunks", arguments | {"comm_turn": 8}
        spread = a.new_empty(len(a), _LONG_STRIDE_ELEMS)[:, : a.shape[1]].copy_(a)
        yield operator, f"rows {_LONG_STRIDE_ELEMS} apart", arguments | {"a": spread}
        int8 = {"a": (30 * a).clamp(-128, 127).char(), "b": (300 * b).clamp(-128, 127).char()}
        sides = {"a_scale": len(a), "b_scale": b.shape[1]}
        scales = {name: torch.rand(count).to(device) / 100 for name, count in sides.items()}
        yield operator, "int8 33,130,67", arguments | int8 | scales


def _call(name: str, m: int, k: int, n: int, like: Tensor) -> Arguments:
    """The operator's case with `m` rows for each rank, and with a bias if it takes one."""
    operator, rows = OPERATORS[name], m * dist.get_world_size()
    shape = (rows, k, n) if operator.flops else (rows, k)
    arguments = operator.case(shape, like, **operator.variants[-1]).arguments
    if any(argument.name == "bias" for argument in schema(name).arguments):
        arguments["bias"] = cases.random(like, arguments["b"].shape[-1])
    return arguments

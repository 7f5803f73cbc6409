"""The serial path: each operator as the process group's collective plus torch's matmul.

The extension has already checked the arguments and allocated the results.
"""

import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shmem_ops import _serial_exchanges
from shmem_ops._groups import Group

_lent = threading.local()
_reasons_given: set[str] = set()

_library = torch.library.Library("shmem", "FRAGMENT")
_library.define("_lend(Tensor tensor) -> ()")
_library.impl("_lend", lambda tensor: setattr(_lent, "tensor", tensor), "CompositeExplicitAutograd")


def take_lent() -> Tensor:
    """The tensor that the extension has just passed to ``shmem::_lend`` on this thread."""
    tensor: Tensor = vars(_lent).pop("tensor")
    return tensor


def run(
    group: Group, operator: str, reason: str, results: list[Tensor], arguments: dict[str, Any]
) -> None:
    """Fills ``results``, and warns the first time that ``reason`` is the cause."""
    first = results[0] if results else next(iter(arguments.values()))
    with torch.no_grad(), torch.autocast(first.device.type, enabled=False):
        values = _OPERATORS[operator](group.process_group, first.dtype, **arguments)
        for result, value in zip(results, values, strict=False):
            result.copy_(value)
    # Last, because a warning can be set to raise, and the other ranks need our part.
    if reason not in _reasons_given:
        _reasons_given.add(reason)
        warnings.warn(f"shmem-ops is running calls serially: {reason}", RuntimeWarning, 3)


def _gather(x: Tensor, dim: int, group: dist.ProcessGroup) -> Tensor:
    # As bytes, because a back end knows only some of the types.
    mine = x.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
    shards = mine.new_empty(group.size(), mine.numel())
    if mine.numel():
        dist.all_gather(list(shards), mine, group)
    stacked = shards.view(-1).view(x.dtype).view(group.size(), *x.shape)
    dim %= x.dim()
    return stacked.movedim(0, dim).flatten(dim, dim + 1)


def _reduce(x: Tensor, reduce_op: str, group: dist.ProcessGroup, dim: int | None = None) -> Tensor:
    """The fp32 sum of all ranks' ``x``, or this rank's part of it along ``dim``."""
    total = x.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    if total.numel():
        dist.all_reduce(total, group=group)
    if dim is not None:
        total = total.tensor_split(group.size(), dim)[group.rank()]
    return total / group.size() if reduce_op == "avg" else total


def _matmul(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    return a @ b if dtype == a.dtype else a.float() @ b.float()


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


def _allgather_matmul(
    group: dist.ProcessGroup,
    dtype: torch.dtype,
    *,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    gather_dim: int,
    gather_index: int,
    gather_output: bool,
    **_: Any,
) -> list[Tensor]:
    if gather_index == 0:
        a = gathered = _gather(a, gather_dim, group)
    else:
        b = gathered = _gather(b, 1, group)
    out = _biased(_matmul(a, b, dtype), bias)
    return [out, gathered] if gather_output else [out]


def _matmul_reduce(
    group: dist.ProcessGroup,
    dtype: torch.dtype,
    *,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    reduce_op: str,
    scatter_dim: int | None = None,
    **_: Any,
) -> list[Tensor]:
    return [_biased(_reduce(_matmul(a, b, dtype), reduce_op, group, scatter_dim), bias)]


_OPERATORS: dict[str, Callable[..., list[Tensor]]] = {
    "allgather_matmul": _allgather_matmul,
    "matmul_reduce_scatter": _matmul_reduce,
    "matmul_allreduce": _matmul_reduce,
    "all_gather": lambda group, _, x, gather_dim: [_gather(x, gather_dim, group)],
    "reduce_scatter": lambda group, _, x, scatter_dim, reduce_op: [
        _reduce(x, reduce_op, group, scatter_dim)
    ],
    "all_reduce": lambda group, _, x, reduce_op: [_reduce(x, reduce_op, group)],
    **_serial_exchanges.OPERATORS,
}

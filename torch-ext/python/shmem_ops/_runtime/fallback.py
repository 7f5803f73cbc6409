"""The serial path: each operator as the process group's collective plus torch's matmul.

The extension has already checked the arguments and allocated the results.
"""

import functools
import math
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shmem_ops._runtime import fallback_exchanges
from shmem_ops._runtime.groups import GroupHandle, finish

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
    group: GroupHandle, operator: str, reason: str, results: list[Tensor], arguments: dict[str, Any]
) -> None:
    """Fills ``results``, and warns the first time that ``reason`` is the cause."""
    first = results[0] if results else next(iter(arguments.values()))
    values = _compute(group, operator, arguments, first)
    with torch.no_grad():
        for result, value in zip(results, values, strict=False):
            result.copy_(value)
    # Last, because a warning can be set to raise, and the other ranks need our part.
    warn_once(reason)


def warn_once(reason: str) -> None:
    if reason not in _reasons_given:
        _reasons_given.add(reason)
        warnings.warn(f"shmem-ops is running calls serially: {reason}", RuntimeWarning, 4)


def answers(group: GroupHandle, operator: str, arguments: dict[str, Any]) -> list[Tensor]:
    """What a valid call should return, to check a fused one by. It may leave defaults out."""
    schema = getattr(torch.ops.shmem, operator).default._schema
    defaults = {one.name: one.default_value for one in schema.arguments if one.name != "group"}
    return _compute(group, operator, defaults | arguments, next(iter(arguments.values())))


def _compute(
    group: GroupHandle, operator: str, arguments: dict[str, Any], like: Tensor
) -> list[Tensor]:
    """The results, not yet rounded, of a call whose first has the type and device of ``like``."""
    with torch.no_grad(), torch.autocast(like.device.type, enabled=False):
        return _OPERATORS[operator](group.process_group, like.dtype, **arguments)


def _gather(x: Tensor, dim: int, group: dist.ProcessGroup) -> Tensor:
    # As bytes, because a back end knows only some of the types.
    mine = x.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
    shards = mine.new_empty(group.size(), mine.numel())
    if mine.numel():
        finish(dist.all_gather(list(shards), mine, group, async_op=True), mine, group)
    stacked = shards.view(-1).view(x.dtype).view(group.size(), *x.shape)
    dim %= x.dim()
    return stacked.movedim(0, dim).flatten(dim, dim + 1)


def _reduce(x: Tensor, reduce_op: str, group: dist.ProcessGroup, dim: int | None = None) -> Tensor:
    """The fp32 sum of all ranks' ``x``, or this rank's part of it along ``dim``."""
    total = x.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    if total.numel():
        finish(dist.all_reduce(total, group=group, async_op=True), total, group)
    if dim is not None:
        total = total.tensor_split(group.size(), dim)[group.rank()]
    return total / group.size() if reduce_op == "avg" else total


def _matmul(a: Tensor, b: Tensor, dtype: torch.dtype, scales: list[Tensor | None]) -> Tensor:
    if a.is_floating_point():
        return a @ b if dtype == a.dtype else a.float() @ b.float()
    # Not every device multiplies integers, but float32 sums of this many products are exact.
    pieces = zip(a.split(1024, -1), b.split(1024), strict=True)
    product = functools.reduce(
        torch.add, ((x.float() @ y.float()).int() for x, y in pieces)
    ).float()
    return math.prod((scale for scale in scales if scale is not None), start=product)


def _scales(
    a: Tensor, b: Tensor, a_scale: Tensor | None, b_scale: Tensor | None
) -> list[Tensor | None]:
    """The scales in the shapes of ``a`` with one column, and of ``b`` with one row."""
    shapes = [(*a.shape[:-1], 1), (1, b.shape[1])]
    return [
        x if x is None else x.flatten().expand(math.prod(shape)).reshape(shape)
        for x, shape in zip((a_scale, b_scale), shapes, strict=True)
    ]


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


def _allgather_matmul(
    group: dist.ProcessGroup,
    dtype: torch.dtype,
    *,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    a_scale: Tensor | None,
    b_scale: Tensor | None,
    gather_dim: int,
    gather_index: int,
    gather_output: bool,
    **_: Any,
) -> list[Tensor]:
    scales = _scales(a, b, a_scale, b_scale)
    if (own := scales[gather_index]) is not None:
        scales[gather_index] = _gather(own, 1 if gather_index else gather_dim, group)
    if gather_index == 0:
        a = gathered = _gather(a, gather_dim, group)
    else:
        b = gathered = _gather(b, 1, group)
    if bias is not None and bias.dtype == a.dtype == dtype:
        # So that the product is not rounded before the bias is added.
        out = torch.addmm(bias, a.flatten(0, -2), b).view(*a.shape[:-1], b.shape[1])
    else:
        out = _biased(_matmul(a, b, dtype, scales), bias)
    return [out, gathered] if gather_output else [out]


def _matmul_reduce(
    group: dist.ProcessGroup,
    dtype: torch.dtype,
    *,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    a_scale: Tensor | None,
    b_scale: Tensor | None,
    reduce_op: str,
    scatter_dim: int | None = None,
    **_: Any,
) -> list[Tensor]:
    product = _matmul(a, b, dtype, _scales(a, b, a_scale, b_scale))
    return [_biased(_reduce(product, reduce_op, group, scatter_dim), bias)]


_OPERATORS: dict[str, Callable[..., list[Tensor]]] = {
    "allgather_matmul": _allgather_matmul,
    "matmul_reduce_scatter": _matmul_reduce,
    "matmul_allreduce": _matmul_reduce,
    "all_gather": lambda group, _, x, gather_dim: [_gather(x, gather_dim, group)],
    "reduce_scatter": lambda group, _, x, scatter_dim, reduce_op: [
        _reduce(x, reduce_op, group, scatter_dim)
    ],
    "all_reduce": lambda group, _, x, reduce_op: [_reduce(x, reduce_op, group)],
    **fallback_exchanges.OPERATORS,
}

"""What each operator returns for fake and meta tensors, which is how `torch.compile` sees it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shmem_ops._ops._rules import Call, Rule, shapes


def empty_results(operator: str, call: Call) -> list[Tensor]:
    """Uninitialised results for a call that has its group's size as ``ranks``."""
    results = _RULES[operator](call)
    return [results] if isinstance(results, Tensor) else list(results or [])


def _allgather_matmul(call: Call) -> tuple[Tensor, Tensor]:
    if call.gather_index == 1:
        shard, shard_dim, out_dim = call.b, -1, -1
    else:
        shard, shard_dim, out_dim = call.a, call.gather_dim, call.gather_dim
    kept = _gathered(shard.shape, shard_dim, call.ranks) if call.gather_output else [0]
    return _result(call, _gathered(_product(call), out_dim, call.ranks)), call.a.new_empty(kept)


def _matmul_reduce_scatter(call: Call) -> Tensor:
    return _result(call, _scattered(_product(call), call.scatter_dim, call.ranks))


def _matmul(call: Call) -> Tensor:
    return _result(call, _product(call))


def _all_gather(call: Call) -> Tensor:
    x: Tensor = call.x
    return x.new_empty(_gathered(x.shape, call.gather_dim, call.ranks))


def _reduce_scatter(call: Call) -> Tensor:
    x: Tensor = call.x
    return x.new_empty(_scattered(x.shape, call.scatter_dim, call.ranks))


def _like_x(call: Call) -> Tensor:
    x: Tensor = call.x
    return x.new_empty(x.shape)


def _alltoall_matmul_shapes(call: Call) -> tuple[Tensor, Tensor]:
    rows = [call.a.shape[0] // call.ranks, *call.a.shape[1:-1]]
    return _with_arrivals(call, rows, call.a.shape[-1] * call.ranks)


def _matmul_alltoall_shape(call: Call) -> Any:
    rows = [call.a.shape[0] * call.ranks, *call.a.shape[1:-1]]
    return call.a.new_empty([*rows, call.b.shape[-1] // call.ranks])


def _alltoallv_grouped_matmul_shapes(call: Call) -> tuple[Tensor, Tensor]:
    return _with_arrivals(call, [sum(call.recv_counts)], call.a.shape[-1])


def _grouped_matmul_alltoallv_shape(call: Call) -> Any:
    return call.a.new_empty([sum(call.recv_counts), call.b.shape[-1]])


def _with_arrivals(call: Call, rows: list[int], depth: int) -> tuple[Tensor, Tensor]:
    kept = [*rows, depth] if call.exchange_output else [0]
    return call.a.new_empty([*rows, call.b.shape[-1]]), call.a.new_empty(kept)


def _product(call: Call) -> list[int]:
    return [*call.a.shape[:-1], *call.b.shape[-1:]]


def _result(call: Call, shape: Sequence[int]) -> Tensor:
    a: Tensor = call.a
    usual = a.dtype if a.is_floating_point() else torch.bfloat16
    return a.new_empty(shape, dtype=call.out_dtype or usual)


def _gathered(shape: Sequence[int], dim: int, ranks: int) -> list[int]:
    return [n * ranks if dim in (i, i - len(shape)) else n for i, n in enumerate(shape)]


def _scattered(shape: Sequence[int], dim: int, ranks: int) -> list[int]:
    return [n // ranks if dim in (i, i - len(shape)) else n for i, n in enumerate(shape)]


_RULES: dict[str, Rule] = {
    "allgather_matmul": _allgather_matmul,
    "matmul_reduce_scatter": _matmul_reduce_scatter,
    "matmul_allreduce": _matmul,
    "_matmul": _matmul,
    "all_gather": _all_gather,
    "reduce_scatter": _reduce_scatter,
    "all_reduce": _like_x,
    "all_to_all": _like_x,
    "alltoall_matmul": _alltoall_matmul_shapes,
    "matmul_alltoall": _matmul_alltoall_shape,
    "alltoallv_grouped_matmul": _alltoallv_grouped_matmul_shapes,
    "grouped_matmul_alltoallv": _grouped_matmul_alltoallv_shape,
    "kv_shuffle": lambda _call: None,
}
for _operator, _rule in _RULES.items():
    shapes(_operator)(_rule)

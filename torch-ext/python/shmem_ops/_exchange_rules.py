"""Shapes and gradients of the all-to-all and MoE operators. Each goes back as its mirror image."""

from typing import Any

import torch
from torch import Tensor

from shmem_ops import _local
from shmem_ops._exchanges import (
    all_to_all,
    alltoall_matmul,
    alltoallv_grouped_matmul,
    grouped_matmul_alltoallv,
    matmul_alltoall,
)
from shmem_ops._groups import resolve
from shmem_ops._rules import Call, Named, autocast, gradient, shapes

for _operator in (
    alltoall_matmul,
    matmul_alltoall,
    alltoallv_grouped_matmul,
    grouped_matmul_alltoallv,
):
    autocast(_operator.__name__)


@shapes("all_to_all")
def _all_to_all_shape(call: Call) -> Any:
    return call.x.new_empty(call.x.shape)


@shapes("alltoall_matmul")
def _alltoall_matmul_shapes(call: Call) -> tuple[Tensor, Tensor]:
    rows = [call.a.shape[0] // call.ranks, *call.a.shape[1:-1]]
    return _with_arrivals(call, rows, call.a.shape[-1] * call.ranks)


@shapes("matmul_alltoall")
def _matmul_alltoall_shape(call: Call) -> Any:
    rows = [call.a.shape[0] * call.ranks, *call.a.shape[1:-1]]
    return call.a.new_empty([*rows, call.b.shape[-1] // call.ranks])


@shapes("alltoallv_grouped_matmul")
def _alltoallv_grouped_matmul_shapes(call: Call) -> tuple[Tensor, Tensor]:
    return _with_arrivals(call, [sum(call.recv_counts)], call.a.shape[-1])


@shapes("grouped_matmul_alltoallv")
def _grouped_matmul_alltoallv_shape(call: Call) -> Any:
    return call.a.new_empty([sum(call.recv_counts), call.b.shape[-1]])


def _with_arrivals(call: Call, rows: list[int], depth: int) -> tuple[Tensor, Tensor]:
    kept = [*rows, depth] if call.exchange_output else [0]
    return call.a.new_empty([*rows, call.b.shape[-1]]), call.a.new_empty(kept)


def _keep_factors(call: Call, _out: Tensor, arrivals: Tensor | None = None) -> dict[str, Any]:
    """The arrivals stand in for ``a``, if they were returned."""
    a = arrivals if arrivals is not None and call.exchange_output else call.a
    return {"a": a if "b" in call.needs else None, "b": call.b}


@gradient("all_to_all")
def _all_to_all(call: Call, grad: Tensor) -> Named:
    return {"x": all_to_all(grad, call.group)}


@gradient("alltoall_matmul", _keep_factors)
def _alltoall_matmul(call: Call, grad: Tensor | None, grad_arrivals: Tensor | None) -> Named:
    found, ranks = {}, resolve(call.group).size
    if grad_arrivals is not None and call.exchange_output and "a" in call.needs:
        found["a"] = all_to_all(torch.cat(grad_arrivals.tensor_split(ranks, -1)), call.group)
    if grad is None:
        return found
    if "a" in call.needs:
        _add(found, "a", matmul_alltoall(grad, call.b.t(), call.group))
    if "b" in call.needs:
        joined = call.a if call.exchange_output else _side_by_side(call, call.a)
        found["b"] = _grad_weight(call, joined, grad)
    if "bias" in call.needs:
        found["bias"] = _local.rows(grad).sum(0)
    return found


@gradient("matmul_alltoall", _keep_factors)
def _matmul_alltoall(call: Call, grad: Tensor) -> Named:
    found = {}
    if "a" in call.needs:
        found["a"], grad = alltoall_matmul(grad, call.b.t(), call.group)
    else:
        grad = _side_by_side(call, grad)
    if "b" in call.needs:
        found["b"] = _grad_weight(call, call.a, grad)
    if "bias" in call.needs:
        found["bias"] = _local.rows(grad).sum(0)
    return found


@gradient("alltoallv_grouped_matmul", _keep_factors)
def _to_experts(call: Call, grad: Tensor | None, grad_arrivals: Tensor | None) -> Named:
    found, there = {}, (call.send_counts, call.recv_counts, call.group)
    back = (call.recv_counts, call.send_counts, call.group)
    if grad_arrivals is not None and call.exchange_output and "a" in call.needs:
        found["a"] = _sent_home(call, grad_arrivals)
    if grad is None:
        return found
    if "a" in call.needs:
        _add(found, "a", grouped_matmul_alltoallv(grad, call.b.mT, *back))
    if "b" in call.needs:
        arrivals = call.a
        if not call.exchange_output:
            _, arrivals = alltoallv_grouped_matmul(call.a, call.b[..., :0], *there)
        found["b"] = _grad_experts(call, arrivals, grad, call.recv_counts)
    return found


@gradient("grouped_matmul_alltoallv", _keep_factors)
def _from_experts(call: Call, grad: Tensor) -> Named:
    # Experts without columns leave only the exchange.
    weights = call.b.mT if "a" in call.needs else call.b.mT[..., :0]
    grad_a, grad = alltoallv_grouped_matmul(
        grad, weights, call.recv_counts, call.send_counts, call.group
    )
    return {
        "a": grad_a if "a" in call.needs else None,
        "b": _grad_experts(call, call.a, grad, call.send_counts) if "b" in call.needs else None,
    }


def _add(found: dict[str, Tensor], name: str, term: Tensor) -> None:
    found[name] = found[name] + term if name in found else term


def _sent_home(call: Call, arrivals: Tensor) -> Tensor:
    """Undoes the exchange of `alltoallv_grouped_matmul`."""
    experts, ranks = len(call.b), resolve(call.group).size
    runs = arrivals.split([n for first in range(experts) for n in call.recv_counts[first::experts]])
    by_rank = torch.cat([run for first in range(ranks) for run in runs[first::ranks]])
    sent, received = (
        [sum(counts[rank * experts : (rank + 1) * experts]) for rank in range(ranks)]
        for counts in (call.recv_counts, call.send_counts)
    )
    # One expert without columns leaves only the exchange, in rank order.
    return alltoallv_grouped_matmul(by_rank, call.b[:1, :, :0], sent, received, call.group)[1]


def _side_by_side(call: Call, x: Tensor) -> Tensor:
    return torch.cat(all_to_all(x, call.group).tensor_split(resolve(call.group).size), -1)


def _grad_weight(call: Call, a: Tensor, grad: Tensor) -> Tensor:
    return _local.outer(grad, a).t() if call.b.stride(-2) == 1 else _local.outer(a, grad)


def _grad_experts(call: Call, a: Tensor, grad: Tensor, counts: list[int]) -> Tensor:
    """Laid out like ``b``, so that autograd can keep it without a transposing copy."""
    experts, transposed = len(call.b), call.b.stride(-2) == 1
    rows = [sum(counts[expert::experts]) for expert in range(experts)]
    left, right = (x.split(rows) for x in ((grad, a) if transposed else (a, grad)))
    stacked = torch.stack(list(map(_local.outer, left, right)))
    return stacked.mT if transposed else stacked

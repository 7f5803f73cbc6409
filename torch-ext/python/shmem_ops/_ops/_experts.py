"""What the two grouped matmuls share."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from shmem_ops._ops import local
from shmem_ops._ops._rules import Call
from shmem_ops._runtime.collectives import Collectives

_Entry = TypeVar("_Entry")


def sums(counts: Sequence[int], experts: int) -> tuple[list[int], list[int]]:
    """The rows of each rank, and of each expert, from the counts of each rank's experts."""
    by_rank = [sum(counts[first : first + experts]) for first in range(0, len(counts), experts)]
    return by_rank, [sum(counts[expert::experts]) for expert in range(experts)]


def by_expert(x: Tensor, counts: Sequence[int], experts: int, out: Tensor | None = None) -> Tensor:
    """Reorders rows that are ordered by rank and then expert, as ``counts`` is."""
    return torch.cat(_transposed(x.split(list(counts)), experts), out=out)


def by_rank(x: Tensor, counts: Sequence[int], experts: int) -> Tensor:
    """Undoes `by_expert`."""
    return torch.cat(_transposed(x.split(_transposed(counts, experts)), len(counts) // experts))


def _transposed(matrix: Sequence[_Entry], cols: int) -> list[_Entry]:
    return [entry for col in range(cols) for entry in matrix[col::cols]]


def multiply(a: Tensor, b: Tensor, rows: list[int], out: Tensor) -> Tensor:
    """Fills ``out`` with each expert's ``rows`` of ``a``, times its weight."""
    for weight, inputs, products in zip(b, a.split(rows), out.split(rows), strict=True):
        if len(inputs):
            torch.mm(inputs, weight, out=products)
    return out


def exchange(call: Call, collectives: Collectives, x: Tensor, out: Tensor | None = None) -> Tensor:
    """Sends rows by the call's counts, and returns the arrivals in rank order."""
    experts, sides = len(call.b), (call.send_counts, call.recv_counts)
    sent, received = (sums(side, experts)[0] for side in sides)
    return collectives.all_to_all_v(x, sent, received, out)


def grad_b(call: Call, a: Tensor, grad: Tensor, counts: list[int]) -> Tensor:
    """Laid out like ``b``, so that autograd can keep it without a transposing copy."""
    rows, pair = sums(counts, len(call.b))[1], (grad, a) if call.b_is_transposed else (a, grad)
    stacked = torch.stack(list(map(local.outer, *(x.split(rows) for x in pair))))
    return stacked.mT if call.b_is_transposed else stacked

"""What the two grouped matmuls share, and made-up routings for `selftest` and `bench`."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from shmem_ops._ops import _cases, local
from shmem_ops._ops._cases import Case, Shape
from shmem_ops._ops._rules import Call
from shmem_ops._runtime.collectives import Collectives

_Entry = TypeVar("_Entry")

EXPERTS, _TOP_K = 8, 2
# Expert i is chosen in proportion to 1 / (i + 1) to this power.
_SKEWS = {"even": 0.0, "skewed": 2.0}
ROUTINGS = [{"routing": name} for name in _SKEWS]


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


def choose(tokens: int, routing: str) -> Tensor:
    """Each token's random choices among all ranks' experts."""
    odds = torch.arange(1.0, dist.get_world_size() * EXPERTS + 1) ** -_SKEWS[routing]
    return odds.expand(tokens, -1).multinomial(_TOP_K)


class Routing:
    """Random choices of experts for M tokens, and the stock steps that follow them.

    The permutations are worked out beforehand, and so cost the stock steps no time.
    """

    def __init__(self, shape: Shape, like: Tensor, routing: str) -> None:
        (m, k, n), ranks = shape, dist.get_world_size()
        sent = choose(m // ranks, routing).flatten().bincount(minlength=ranks * EXPERTS)
        self.sent, self.received = sent.tolist(), _cases.all_to_all(sent).tolist()
        self._sizes = {"routing": routing, "m": m, "k": k, "n": n}
        self._b = _cases.weight(like, EXPERTS, k, n)
        self._rows = sums(self.received, EXPERTS)[1]
        order = by_expert(torch.arange(sum(self.received)), self.received, EXPERTS)
        self.order, self.order_back = order.to(like.device), order.argsort().to(like.device)

    def case(
        self, sent: list[int], received: list[int], width: int, stock: Callable[..., object]
    ) -> Case:
        """The call with these counts, whose rows travel with ``width`` elements."""
        a = _cases.random(self._b, sum(sent), self._b.shape[1])
        arguments = {"a": a, "b": self._b, "send_counts": sent, "recv_counts": received}
        sent_bytes = _cases.to_peers(sum(self.sent) * width * a.itemsize)
        return Case(self._sizes, arguments, stock, sent_bytes)

    def multiply(self, a: Tensor, b: Tensor) -> Tensor:
        return multiply(a, b, self._rows, a.new_empty(len(a), b.shape[2]))

    @staticmethod
    def exchange(x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        arrivals = x.new_empty(sum(received), x.shape[1])
        dist.all_to_all_single(arrivals, x, sums(received, EXPERTS)[0], sums(sent, EXPERTS)[0])
        return arrivals

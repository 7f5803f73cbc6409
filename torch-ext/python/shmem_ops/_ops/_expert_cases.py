"""Made-up routings to experts, for `selftest` and `bench`."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from shmem_ops._ops import _cases
from shmem_ops._ops._cases import Case, Shape
from shmem_ops._ops._experts import by_expert, multiply, sums

EXPERTS, _TOP_K = 8, 2
# Expert i is chosen in proportion to 1 / (i + 1) to this power.
_SKEWS = {"even": 0.0, "skewed": 2.0}
ROUTINGS = [{"routing": name} for name in _SKEWS]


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

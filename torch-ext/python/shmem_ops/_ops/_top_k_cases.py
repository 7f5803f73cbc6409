"""Made-up top-k choices for `selftest` and `bench`, and the steps that users write without us."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from shmem_ops._ops import _cases, _expert_cases
from shmem_ops._ops._cases import Shape

# Sends each rank its number of rows, and returns those that arrive, given how many each sends.
Exchange = Callable[[Tensor, list[int], list[int]], Tensor]

# The length of a token, where only the size of them all is given.
_WIDTH = 1024


def tokens(shape: Shape, like: Tensor, routing: str) -> tuple[Tensor, Tensor, Tensor]:
    """This rank's share of the tokens, their choices of experts, and their weights."""
    ranks = dist.get_world_size()
    rows, width = shape[:2] if len(shape) > 1 else (-(-shape[0] // _WIDTH), _WIDTH)
    ids = _expert_cases.choose(-(-rows // ranks), routing).to(like.device)
    return _cases.random(like, len(ids), width), ids, torch.rand(ids.shape).to(like.device)


def total_experts() -> int:
    return dist.get_world_size() * _expert_cases.EXPERTS


def sent_bytes(x: Tensor, ids: Tensor) -> float:
    return _cases.to_peers(x.nbytes * ids.shape[1])


def on_process_group(x: Tensor, sent: list[int], received: list[int]) -> Tensor:
    arrivals = x.new_empty(sum(received), *x.shape[1:])
    dist.all_to_all_single(arrivals, x, received, sent)
    return arrivals


class StockRouting:
    """Sorts the slots, exchanges the counts and brings them to the host."""

    def __init__(self, ids: Tensor, exchange: Exchange = on_process_group) -> None:
        ranks, experts = dist.get_world_size(), _expert_cases.EXPERTS
        self._exchange, self._slots = exchange, ids.flatten().argsort(stable=True)
        self._tokens = self._slots // ids.shape[1]
        sent = ids.flatten().bincount(minlength=ranks * experts)
        received = exchange(sent, [experts] * ranks, [experts] * ranks).view(ranks, experts)
        self.counts = received.sum(0)
        self._sizes = sent.view(ranks, experts).sum(1).tolist(), received.sum(1).tolist()
        local = torch.arange(experts, device=ids.device).repeat(ranks)
        self._order = local.repeat_interleave(received.flatten()).argsort(stable=True)

    def dispatch(self, x: Tensor) -> Tensor:
        arrivals = self._exchange(x.index_select(0, self._tokens), *self._sizes)
        return arrivals.index_select(0, self._order)

    def combine(self, y: Tensor, weights: Tensor) -> Tensor:
        sent = torch.empty_like(y).index_copy_(0, self._order, y)
        terms = self._exchange(sent, *self._sizes[::-1]) * weights.flatten()[self._slots, None]
        total = terms.new_zeros(len(weights), y.shape[1]).index_add_(0, self._tokens, terms)
        return total.to(y.dtype)


def handle(ids: Tensor) -> Tensor:
    """What `moe_dispatch` returns if all ranks have as many tokens."""
    padding = ids.new_full([-len(ids) % _expert_cases.EXPERTS, ids.shape[1]], -1)
    everybody = _cases.all_gather(torch.cat([ids, padding]).int())
    return everybody.view(dist.get_world_size(), _expert_cases.EXPERTS, -1, ids.shape[1])

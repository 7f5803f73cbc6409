"""What the operators on top-k choices share: their exchanges on the process group, and gradients.

A slot is one of a token's k choices. A handle is every rank's expert ids, padded with -1, in the
shape ``[ranks, experts a rank, tokens / experts a rank, k]``.
"""

import torch
from torch import Tensor

from shmem_ops._ops import _rules
from shmem_ops._ops._rules import Call, Named, shmem
from shmem_ops._runtime.collectives import Collectives
from shmem_ops._runtime.groups import resolve
from shmem_ops._runtime.header import HeadersDiffer


class Choices:
    """Every rank's expert ids, on the host, and the exchanges that follow from them."""

    def __init__(
        self, collectives: Collectives, ids: Tensor, experts: int, tokens: int, room: int = -1
    ) -> None:
        """``tokens`` is the most that a rank has, or 0. This one can take ``room`` rows, or any."""
        self._collectives, self._experts, self._device = collectives, experts, ids.device
        if not tokens:
            lengths = collectives.gather(ids.new_full([1], len(ids), dtype=torch.int64))()
            tokens = max(1, *map(int, lengths))
        own = ids.new_full([1 + tokens * ids.shape[1]], -1, dtype=torch.int64)
        own[0], own[1 : 1 + ids.numel()] = room, ids.flatten()
        everybody = torch.stack(list(collectives.gather(own)())).cpu()
        self.ids = everybody[:, 1:].reshape(collectives.size, tokens, ids.shape[1])
        self._owners = self.ids.div(experts, rounding_mode="floor")
        self._check(everybody[:, 0].tolist())
        self._is_here = self._owners == collectives.rank
        # The slots that come here are in the order of `ids`. This puts them in the experts'.
        local = self.ids[self._is_here] % experts
        self._order = local.argsort(stable=True)
        self.counts = local.bincount(minlength=experts)

    def dispatch(self, x: Tensor) -> Tensor:
        """The rows for this rank's experts. A token crosses to a rank once."""
        ranks = torch.arange(self._collectives.size).view(-1, 1, 1)
        goes = (self._owners[self._collectives.rank] == ranks).any(-1)
        comes = self._is_here.any(-1)
        sent = self._pick(x, goes.nonzero()[:, 1])
        arrivals = self._collectives.all_to_all_v(sent, goes.sum(1).tolist(), comes.sum(1).tolist())
        places = (comes.flatten().cumsum(0) - 1).view(*comes.shape, 1).expand_as(self.ids)
        return self._pick(arrivals, places[self._is_here][self._order])

    def combine(self, y: Tensor, weights: Tensor) -> Tensor:
        """Each of this rank's tokens' weighted sum, in float32."""
        owners = self._owners[self._collectives.rank]
        slots = owners.flatten().argsort(stable=True)[int((owners < 0).sum()) :]
        received = owners[owners >= 0].bincount(minlength=self._collectives.size).tolist()
        sent = self._pick(y, self._order.argsort())
        back = self._collectives.all_to_all_v(sent, self._is_here.sum((1, 2)).tolist(), received)
        places = torch.full([owners.numel()], -1).index_copy(0, slots, torch.arange(len(slots)))
        out = y.new_zeros(len(weights), y.shape[1], dtype=torch.float32)
        for j, rows in enumerate(places.view_as(owners)[: len(weights)].unbind(1)):
            tokens = (rows >= 0).nonzero()[:, 0]
            factors = self._pick(weights[:, j, None], tokens).float()
            out.index_add_(0, tokens.to(y.device), self._pick(back, rows[tokens]).float() * factors)
        return out

    def _pick(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows.to(self._device))

    def _check(self, rooms: list[int]) -> None:
        total, ordered = len(rooms) * self._experts, self.ids.sort(stable=True)
        is_repeat = (ordered.values == ordered.values.roll(1, -1)) & (ordered.values >= 0)
        is_repeat[..., :1] = False
        is_repeat = torch.empty_like(is_repeat).scatter(-1, ordered.indices, is_repeat)
        is_outside = (self.ids < -1) | (self.ids >= total)
        for rank, token, j in (is_outside | is_repeat).nonzero()[:1].tolist():
            rule = " again, but a token must not name an expert twice"
            if is_outside[rank, token, j]:
                rule = f", but must be -1 or in 0..={total - 1}"
            self._refuse(rank, f"expert_ids[{token}, {j}] is {int(self.ids[rank, token, j])}{rule}")
        arrivals = self._owners[self.ids >= 0].bincount(minlength=len(rooms)).tolist()
        for rank, (room, count) in enumerate(zip(rooms, arrivals, strict=True)):
            if 0 <= room < count:
                self._refuse(rank, f"it has {room} rows, but {count} tokens chose its experts")

    def _refuse(self, culprit: int, reason: str) -> None:
        """Every rank finds the same fault, so all stay in step."""
        raise HeadersDiffer([(rank != culprit, reason) for rank in range(self._collectives.size)])


def own_ids(handle: Tensor, rank: int) -> Tensor:
    return handle[rank].flatten(0, 1)


def slots_of_rows(handle: Tensor, group: str, rows: int) -> Tensor:
    """``[rows, k]``: true at the slot that each dispatched row is for, and nowhere in the rest."""
    experts, k = handle.shape[1], handle.shape[3]
    local = handle.flatten() - resolve(group).rank * experts
    keys, slots = local.where((local >= 0) & (local < experts), experts).sort(stable=True)
    first = torch.arange(rows, device=handle.device)
    is_slot = slots[first, None] % k == torch.arange(k, device=handle.device)
    return is_slot & (keys[first, None] < experts)


def sum_slots(y: Tensor, handle: Tensor, group: str, tokens: int) -> Tensor:
    """Each token's plain sum of its rows, which is the gradient of a dispatch."""
    total: Tensor = shmem.moe_combine(y, y.new_ones(tokens, handle.shape[3]), handle, group)
    return total


# A dispatch along an earlier handle, for gradients. Unlike `moe_dispatch`, its shape is known.
_rules.library.define("_moe_redispatch(Tensor x, Tensor handle, SymInt rows, str group) -> Tensor")


@torch.library.impl(_rules.library, "_moe_redispatch", "CompositeExplicitAutograd")
def _redispatch(x: Tensor, handle: Tensor, rows: int, group: str) -> Tensor:
    ids = own_ids(handle, resolve(group).rank)
    x = torch.cat([x, x.new_zeros(len(ids) - len(x), x.shape[1])])
    found: Tensor = shmem.moe_dispatch(x, ids, len(handle) * handle.shape[1], group)[0]
    padding = found.new_zeros(rows - len(found), x.shape[1])
    return torch.cat([found, padding]) if len(padding) else found


_rules.shapes("_moe_redispatch")(lambda call: call.x.new_empty(call.rows, call.x.shape[1]))


@_rules.gradient(
    "_moe_redispatch", lambda call, _: {"handle": call.handle, "tokens": call.x.shape[0]}
)
def dispatch_gradient(call: Call, grad: Tensor, *_others: None) -> Named:
    return {"x": sum_slots(grad, call.handle, call.group, call.tokens)}

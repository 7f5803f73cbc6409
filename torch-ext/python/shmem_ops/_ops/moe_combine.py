"""Returns experts' results to their tokens, which sum them."""

from typing import Any

import torch
from torch import Tensor

from shmem_ops._ops import _cases, _expert_cases, _top_k, _top_k_cases
from shmem_ops._ops._cases import Case, Shape
from shmem_ops._ops._operator import Operator
from shmem_ops._ops._rules import Call, Named, shmem
from shmem_ops._runtime.collectives import Collectives
from shmem_ops._runtime.groups import GroupLike, in_step, name_of


@in_step
def moe_combine(y: Tensor, weights: Tensor, handle: Tensor, group: GroupLike = None) -> Tensor:
    """Returns each row of ``y`` to its token, which gets the weighted sum of its rows.

    The sum is in float32, in the order of the token's choices.

    Args:
        y: A row of any width for each row that `moe_dispatch` returned.
        weights: ``[T, k]``, in float32 or the type of ``y``.
        handle: What `moe_dispatch` returned.
        group: A process group, its name, a 1-D mesh, or ``None`` for the default group.
    """
    out: Tensor = shmem.moe_combine.default(y, weights, handle, name_of("moe_combine", group))
    return out


def _keep(call: Call, _out: Tensor) -> dict[str, Any]:
    y = call.y if "weights" in call.needs else None
    return {"y": y, "weights": call.weights, "handle": call.handle, "rows": call.y.shape[0]}


def _gradient(call: Call, grad: Tensor) -> Named:
    along, found = (call.handle, call.rows, call.group), {}
    grad_rows = shmem._moe_redispatch(grad, *along).float()
    is_slot = _top_k.slots_of_rows(call.handle, call.group, call.rows)
    if "y" in call.needs:
        weights = shmem._moe_redispatch(call.weights.float(), *along)
        factors = weights.where(is_slot, 0).sum(1, keepdim=True)
        found["y"] = (grad_rows * factors).to(call.dtype)
    if "weights" in call.needs:
        # Rows past the counts may hold NaN.
        y = call.y.where(is_slot.any(1, keepdim=True), 0)
        slopes = torch.where(is_slot, (grad_rows * y).sum(1, keepdim=True), 0)
        total = _top_k.sum_slots(slopes, call.handle, call.group, call.weights.shape[0])
        found["weights"] = total.to(call.weights.dtype)
    return found


def _on_process_group(call: Call, collectives: Collectives, out: Tensor) -> None:
    ids = _top_k.own_ids(call.handle, collectives.rank)
    choices = _top_k.Choices(collectives, ids, call.handle.shape[1], len(ids), len(call.y))
    out.copy_(choices.combine(call.y, call.weights))


def _case(shape: Shape, like: Tensor, routing: str) -> Case:
    x, ids, weights = _top_k_cases.tokens(shape, like, routing)
    routes, handle = _top_k_cases.StockRouting(ids), _top_k_cases.handle(ids)
    y = _cases.random(like, int(routes.counts.sum()), x.shape[1])
    return Case(
        {"routing": routing, "bytes": x.nbytes * len(handle)},
        {"y": y, "weights": weights, "handle": handle},
        lambda y, weights, _handle: routes.combine(y, weights),
        _top_k_cases.sent_bytes(x, ids),
    )


Operator(
    moe_combine,
    _on_process_group,
    _case,
    _expert_cases.ROUTINGS,
    gradient=_gradient,
    keep=_keep,
    explain_flags=["experts"],
).register()

"""Sends each token to the experts that it has chosen."""

from typing import Any

import torch
from torch import Tensor

from shmem_ops._ops import _expert_cases, _top_k, _top_k_cases
from shmem_ops._ops._cases import Case, Shape
from shmem_ops._ops._operator import Operator
from shmem_ops._ops._rules import Call, shmem
from shmem_ops._runtime.collectives import Collectives
from shmem_ops._runtime.groups import GroupLike, in_step, name_of
from shmem_ops._torch_compat import FakeTensor

_Results = tuple[Tensor, Tensor, Tensor]


@in_step
def moe_dispatch(
    x: Tensor, expert_ids: Tensor, num_experts: int, group: GroupLike = None, *, max_tokens: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """Sends each token to the experts that it has chosen. Returns the rows, counts and a handle.

    The rows are ordered by expert, then source rank, then token. The counts say how many each of
    this rank's experts has. The handle is for `moe_combine`.

    Args:
        x: ``[T, H]``. T may differ between ranks.
        expert_ids: ``[T, k]``, int32 or int64. Experts are numbered rank by rank, and -1 is none.
        num_experts: How many there are on all ranks together.
        group: A process group, its name, a 1-D mesh, or ``None`` for the default group.
        max_tokens: If not 0, a bound on every rank's T. No shape then depends on data, and the rows
            past the sum of the counts hold anything.
    """
    name = name_of("moe_dispatch", group)
    results: _Results = shmem.moe_dispatch.default(
        x, expert_ids, num_experts, name, max_tokens=max_tokens
    )
    return results


def _results(call: Call) -> _Results:
    x, k = call.x, call.expert_ids.shape[-1] if call.expert_ids.ndim else 0
    experts, tokens = max(call.num_experts // call.ranks, 1), max(call.max_tokens, 0)
    rows, per_expert = call.ranks * tokens * torch.sym_min(k, experts), -(-tokens // experts)
    if not tokens and isinstance(x, FakeTensor):
        context = torch.library.get_ctx()
        rows, per_expert = context.new_dynamic_size(), context.new_dynamic_size(min=1)
    return (
        x.new_empty(rows, *x.shape[1:]),
        x.new_empty(experts, dtype=torch.int64),
        x.new_empty(call.ranks, experts, per_expert, k, dtype=torch.int32),
    )


def _keep(call: Call, _rows: Tensor, _counts: Tensor, handle: Tensor) -> dict[str, Any]:
    return {"handle": handle, "tokens": call.x.shape[0]}


def _on_process_group(
    call: Call, collectives: Collectives, rows: Tensor, counts: Tensor, handle: Tensor
) -> None:
    experts = len(counts)
    choices = _top_k.Choices(collectives, call.expert_ids, experts, call.max_tokens)
    found, (ranks, tokens, k) = choices.dispatch(call.x), choices.ids.shape
    if not call.max_tokens:
        # Without a bound, `_results` could not know these sizes, and left both empty.
        rows.resize_(found.shape)
        handle.resize_(ranks, experts, -(-tokens // experts), k)
    rows[: len(found)] = found
    counts.copy_(choices.counts)
    handle.fill_(-1).flatten(1, 2)[:, :tokens] = choices.ids


def _case(shape: Shape, like: Tensor, routing: str) -> Case:
    x, ids, _ = _top_k_cases.tokens(shape, like, routing)
    handle = _top_k_cases.handle(ids)

    def stock(x: Tensor, ids: Tensor, _total: int) -> _Results:
        routes = _top_k_cases.StockRouting(ids)
        return routes.dispatch(x), routes.counts, handle

    arguments = {"x": x, "expert_ids": ids, "num_experts": _top_k_cases.total_experts()}
    sizes = {"routing": routing, "bytes": x.nbytes * len(handle)}
    return Case(sizes, arguments, stock, _top_k_cases.sent_bytes(x, ids))


Operator(
    moe_dispatch,
    _on_process_group,
    _case,
    _expert_cases.ROUTINGS,
    results=_results,
    gradient=_top_k.dispatch_gradient,
    keep=_keep,
    explain_flags=["experts"],
).register()

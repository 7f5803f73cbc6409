"""The first half of a mixture of experts: rows go to their experts, and are multiplied there."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shmem_ops._ops._backward import accumulate, grad_experts, keep_arrivals
from shmem_ops._ops._rules import Call, Named, autocast, gradient, shmem
from shmem_ops._runtime.groups import GroupLike, in_step, name_of, resolve


@in_step
def alltoallv_grouped_matmul(
    a: Tensor,
    b: Tensor,
    send_counts: Sequence[int],
    recv_counts: Sequence[int],
    group: GroupLike = None,
    *,
    exchange_output: bool = True,
) -> tuple[Tensor, Tensor]:
    """Sends rows to their experts. Returns each arrival times its expert, and the arrivals.

    Both results are ordered by expert, then by the rank that sent the row.

    Args:
        a: ``[rows, K]``, in the order of ``send_counts``.
        b: This rank's experts, ``[E, K, N]``.
        send_counts: Entry ``r * E + e`` is how many rows go to expert ``e`` of rank ``r``.
        recv_counts: Entry ``r * E + e`` is how many come from rank ``r`` for our expert ``e``.
        group: A process group, its name, a 1-D mesh, or ``None`` for the default group.
        exchange_output: With ``False``, the second result is empty.
    """
    name = name_of("alltoallv_grouped_matmul", group)
    results: tuple[Tensor, Tensor] = torch.ops.shmem.alltoallv_grouped_matmul.default(
        a, b, send_counts, recv_counts, name, exchange_output=exchange_output
    )
    return results


@gradient("alltoallv_grouped_matmul", keep_arrivals)
def _gradient(call: Call, grad: Tensor | None, grad_arrivals: Tensor | None) -> Named:
    found, there = {}, (call.send_counts, call.recv_counts, call.group)
    back = (call.recv_counts, call.send_counts, call.group)
    if grad_arrivals is not None and call.exchange_output and "a" in call.needs:
        found["a"] = _reverse_exchange(call, grad_arrivals)
    if grad is None:
        return found
    if "a" in call.needs:
        accumulate(found, "a", shmem.grouped_matmul_alltoallv(grad, call.b.mT, *back))
    if "b" in call.needs:
        arrivals = call.a
        if not call.exchange_output:
            _, arrivals = shmem.alltoallv_grouped_matmul(call.a, call.b[..., :0], *there)
        found["b"] = grad_experts(call, arrivals, grad, call.recv_counts)
    return found


def _reverse_exchange(call: Call, arrivals: Tensor) -> Tensor:
    """Undoes the exchange of `alltoallv_grouped_matmul`."""
    experts, ranks = len(call.b), resolve(call.group).size
    runs = arrivals.split([n for first in range(experts) for n in call.recv_counts[first::experts]])
    by_rank = torch.cat([run for first in range(ranks) for run in runs[first::ranks]])
    sent, received = (
        [sum(counts[rank * experts : (rank + 1) * experts]) for rank in range(ranks)]
        for counts in (call.recv_counts, call.send_counts)
    )
    # One expert without columns leaves only the exchange, in rank order.
    empty = call.b[:1, :, :0]
    back: Tensor = shmem.alltoallv_grouped_matmul(by_rank, empty, sent, received, call.group)[1]
    return back


autocast("alltoallv_grouped_matmul")

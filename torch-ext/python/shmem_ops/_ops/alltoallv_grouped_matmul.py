"""The first half of a mixture of experts: rows go to their experts, and are multiplied there."""

from collections.abc import Sequence

from torch import Tensor

from shmem_ops._ops import _expert_cases, _experts
from shmem_ops._ops._backward import accumulate, keep_arrivals
from shmem_ops._ops._cases import Case, Shape
from shmem_ops._ops._operator import Operator, flops_after_exchange
from shmem_ops._ops._rules import Call, Named, shmem
from shmem_ops._runtime.collectives import Collectives
from shmem_ops._runtime.groups import GroupLike, in_step, name_of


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
    results: tuple[Tensor, Tensor] = shmem.alltoallv_grouped_matmul.default(
        a, b, send_counts, recv_counts, name, exchange_output=exchange_output
    )
    return results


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
        found["b"] = _experts.grad_b(call, arrivals, grad, call.recv_counts)
    return found


def _reverse_exchange(call: Call, arrivals: Tensor) -> Tensor:
    experts, empty = len(call.b), call.b[:1, :, :0]
    rows = _experts.by_rank(arrivals, call.recv_counts, experts)
    counts = (_experts.sums(side, experts)[0] for side in (call.recv_counts, call.send_counts))
    # One expert without columns leaves only the exchange, in rank order.
    back: Tensor = shmem.alltoallv_grouped_matmul(rows, empty, *counts, call.group)[1]
    return back


def _on_process_group(call: Call, collectives: Collectives, out: Tensor, arrivals: Tensor) -> None:
    rows, experts = _experts.exchange(call, collectives, call.a), len(call.b)
    kept = arrivals if call.exchange_output else None
    rows = _experts.by_expert(rows, call.recv_counts, experts, kept)
    _experts.multiply(rows, call.b, _experts.sums(call.recv_counts, experts)[1], out)


def _case(shape: Shape, like: Tensor, routing: str) -> Case:
    routes = _expert_cases.Routing(shape, like, routing)

    def stock(a: Tensor, b: Tensor, *counts: list[int]) -> tuple[Tensor, Tensor]:
        arrivals = routes.exchange(a, *counts).index_select(0, routes.order)
        return routes.multiply(arrivals, b), arrivals

    return routes.case(routes.sent, routes.received, shape[1], stock)


Operator(
    alltoallv_grouped_matmul,
    _on_process_group,
    _case,
    _expert_cases.ROUTINGS,
    gradient=_gradient,
    keep=keep_arrivals,
    flops=flops_after_exchange,
    explain_flags=["experts", "no_gather_output"],
).register()

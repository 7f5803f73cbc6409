"""The second half of a mixture of experts: rows are multiplied, and go back to their ranks."""

from collections.abc import Sequence

from torch import Tensor

from shmem_ops._ops import _expert_cases, _experts
from shmem_ops._ops._backward import keep_arrivals
from shmem_ops._ops._cases import Case, Shape
from shmem_ops._ops._operator import Operator, flops_before_exchange
from shmem_ops._ops._rules import Call, Named, shmem
from shmem_ops._runtime.collectives import Collectives
from shmem_ops._runtime.groups import GroupLike, in_step, name_of


@in_step
def grouped_matmul_alltoallv(
    a: Tensor,
    b: Tensor,
    send_counts: Sequence[int],
    recv_counts: Sequence[int],
    group: GroupLike = None,
) -> Tensor:
    """Multiplies rows by their experts, and sends them back to where they came from.

    ``a`` is ordered like the results of `alltoallv_grouped_matmul`, whose two lists of counts swap
    places here. The result has the order in which the rows first left this rank.
    """
    result: Tensor = shmem.grouped_matmul_alltoallv.default(
        a, b, send_counts, recv_counts, name_of("grouped_matmul_alltoallv", group)
    )
    return result


def _gradient(call: Call, grad: Tensor) -> Named:
    # Experts without columns leave only the exchange.
    weights = call.b.mT if "a" in call.needs else call.b.mT[..., :0]
    grad_a, grad = shmem.alltoallv_grouped_matmul(
        grad, weights, call.recv_counts, call.send_counts, call.group
    )
    return {
        "a": grad_a if "a" in call.needs else None,
        "b": _experts.grad_b(call, call.a, grad, call.send_counts) if "b" in call.needs else None,
    }


def _on_process_group(call: Call, collectives: Collectives, out: Tensor) -> None:
    experts, products = len(call.b), out.new_empty(len(call.a), out.shape[1])
    _experts.multiply(call.a, call.b, _experts.sums(call.send_counts, experts)[1], products)
    rows = _experts.by_rank(products, call.send_counts, experts)
    _experts.exchange(call, collectives, rows, out)


def _case(shape: Shape, like: Tensor, routing: str) -> Case:
    routes = _expert_cases.Routing(shape, like, routing)

    def stock(a: Tensor, b: Tensor, *counts: list[int]) -> Tensor:
        return routes.exchange(routes.multiply(a, b).index_select(0, routes.order_back), *counts)

    return routes.case(routes.received, routes.sent, shape[2], stock)


Operator(
    grouped_matmul_alltoallv,
    _on_process_group,
    _case,
    _expert_cases.ROUTINGS,
    gradient=_gradient,
    keep=keep_arrivals,
    flops=flops_before_exchange,
    explain_flags=["experts"],
).register()

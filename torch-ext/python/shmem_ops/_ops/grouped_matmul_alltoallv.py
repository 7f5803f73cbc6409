"""The second half of a mixture of experts: rows are multiplied, and go back to their ranks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shmem_ops._ops._backward import grad_experts, keep_arrivals
from shmem_ops._ops._rules import Call, Named, autocast, gradient, shmem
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
    result: Tensor = torch.ops.shmem.grouped_matmul_alltoallv.default(
        a, b, send_counts, recv_counts, name_of("grouped_matmul_alltoallv", group)
    )
    return result


@gradient("grouped_matmul_alltoallv", keep_arrivals)
def _gradient(call: Call, grad: Tensor) -> Named:
    # Experts without columns leave only the exchange.
    weights = call.b.mT if "a" in call.needs else call.b.mT[..., :0]
    grad_a, grad = shmem.alltoallv_grouped_matmul(
        grad, weights, call.recv_counts, call.send_counts, call.group
    )
    return {
        "a": grad_a if "a" in call.needs else None,
        "b": grad_experts(call, call.a, grad, call.send_counts) if "b" in call.needs else None,
    }


autocast("grouped_matmul_alltoallv")

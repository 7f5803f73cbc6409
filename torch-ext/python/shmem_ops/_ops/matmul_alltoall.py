"""A matmul that feeds an all-to-all."""

import torch
from torch import Tensor

from shmem_ops._ops import local
from shmem_ops._ops._backward import grad_weight, keep_arrivals, side_by_side
from shmem_ops._ops._rules import Call, Named, autocast, gradient, shmem
from shmem_ops._runtime.groups import GroupLike, in_step, name_of


@in_step
def matmul_alltoall(
    a: Tensor, b: Tensor, group: GroupLike = None, bias: Tensor | None = None
) -> Tensor:
    """Sends column block ``j`` of ``a @ b + bias`` to rank ``j``, and returns the arrivals.

    With W ranks, ``a`` is ``[M, ..., K]`` and ``b`` is ``[K, W * N]``. The arrivals are stacked in
    rank order, ``[W * M, ..., N]``.
    """
    result: Tensor = torch.ops.shmem.matmul_alltoall.default(
        a, b, name_of("matmul_alltoall", group), bias
    )
    return result


@gradient("matmul_alltoall", keep_arrivals)
def _gradient(call: Call, grad: Tensor) -> Named:
    found = {}
    if "a" in call.needs:
        found["a"], grad = shmem.alltoall_matmul(grad, call.b.t(), call.group)
    else:
        grad = side_by_side(call, grad)
    if "b" in call.needs:
        found["b"] = grad_weight(call, call.a, grad)
    if "bias" in call.needs:
        found["bias"] = local.rows(grad).sum(0)
    return found


autocast("matmul_alltoall")

"""An all-to-all that feeds a matmul."""

import torch
from torch import Tensor

from shmem_ops._ops import local
from shmem_ops._ops._backward import accumulate, grad_weight, keep_arrivals, side_by_side
from shmem_ops._ops._rules import Call, Named, autocast, gradient, shmem
from shmem_ops._runtime.groups import GroupLike, in_step, name_of, resolve


@in_step
def alltoall_matmul(
    a: Tensor,
    b: Tensor,
    group: GroupLike = None,
    bias: Tensor | None = None,
    *,
    exchange_output: bool = True,
) -> tuple[Tensor, Tensor]:
    """Sends row block ``j`` of ``a`` to rank ``j``, and returns ``(g @ b + bias, g)``.

    With W ranks, ``a`` is ``[W * M, ..., K]`` and ``b`` is ``[W * K, N]``. ``g`` is the arrivals
    side by side in rank order, ``[M, ..., W * K]``. With ``exchange_output=False`` the second
    result is empty.
    """
    results: tuple[Tensor, Tensor] = torch.ops.shmem.alltoall_matmul.default(
        a, b, name_of("alltoall_matmul", group), bias, exchange_output=exchange_output
    )
    return results


@gradient("alltoall_matmul", keep_arrivals)
def _gradient(call: Call, grad: Tensor | None, grad_arrivals: Tensor | None) -> Named:
    found, ranks = {}, resolve(call.group).size
    if grad_arrivals is not None and call.exchange_output and "a" in call.needs:
        found["a"] = shmem.all_to_all(torch.cat(grad_arrivals.tensor_split(ranks, -1)), call.group)
    if grad is None:
        return found
    if "a" in call.needs:
        accumulate(found, "a", shmem.matmul_alltoall(grad, call.b.t(), call.group))
    if "b" in call.needs:
        joined = call.a if call.exchange_output else side_by_side(call, call.a)
        found["b"] = grad_weight(call, joined, grad)
    if "bias" in call.needs:
        found["bias"] = local.rows(grad).sum(0)
    return found


autocast("alltoall_matmul")

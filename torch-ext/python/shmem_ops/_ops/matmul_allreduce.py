"""A matmul that feeds an all-reduce."""

import torch
from torch import Tensor

from shmem_ops._ops import local
from shmem_ops._ops._backward import begin, grad_b, keep_factors, of_one_term
from shmem_ops._ops._rules import Call, Named, autocast, gradient
from shmem_ops._runtime.groups import GroupLike, in_step, name_of


@in_step
def matmul_allreduce(
    a: Tensor,
    b: Tensor,
    group: GroupLike = None,
    bias: Tensor | None = None,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    *,
    reduce_op: str = "sum",
    comm_turn: int = 0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns the sum of every rank's ``a @ b``, plus ``bias`` once.

    Every rank gets the same bits. ``reduce_op`` is ``"sum"`` or ``"avg"``. The other arguments are
    as in `allgather_matmul`.
    """
    result: Tensor = torch.ops.shmem.matmul_allreduce.default(
        a,
        b,
        name_of("matmul_allreduce", group),
        bias,
        a_scale,
        b_scale,
        reduce_op=reduce_op,
        comm_turn=comm_turn,
        out_dtype=out_dtype,
    )
    return result


@gradient("matmul_allreduce", keep_factors)
@gradient("_matmul", keep_factors)
def _gradient(call: Call, grad: Tensor) -> Named:
    found, grad = begin(call, "matmul_allreduce", grad)
    grad = of_one_term(call, grad)
    if "a" in call.needs:
        found["a"] = local.matmul(grad, call.b.t())
    if "b" in call.needs:
        found["b"] = grad_b(call, call.a, grad)
    return found


autocast("matmul_allreduce")

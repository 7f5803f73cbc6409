"""A matmul that feeds an all-reduce."""

import torch
from torch import Tensor

from shmem_ops._ops import _cases
from shmem_ops._ops._backward import begin, factor_gradients, keep_factors, of_one_term
from shmem_ops._ops._cases import Case, Shape
from shmem_ops._ops._linear_backward import Exchange
from shmem_ops._ops._operator import Operator, count_flops, flops_before_exchange
from shmem_ops._ops._out import into
from shmem_ops._ops._pipeline import multiply_and_reduce
from shmem_ops._ops._rules import Call, Named, gradient, shmem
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
    out: Tensor | None = None,
) -> Tensor:
    """Returns the sum of every rank's ``a @ b``, plus ``bias`` once.

    Every rank gets the same bits. ``reduce_op`` is ``"sum"`` or ``"avg"``. The other arguments are
    as in `allgather_matmul`.
    """
    operator = shmem.matmul_allreduce.default if out is None else into("matmul_allreduce", out)
    result: Tensor = operator(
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


def _gradient(call: Call, grad: Tensor) -> Named:
    found, grad = begin(call, "matmul_allreduce", grad)
    exchange = Exchange.SUM_OUTPUT if hasattr(call, "group") else Exchange.NONE
    return found | factor_gradients(call, exchange, of_one_term(call, grad))


def stock(a: Tensor, b: Tensor) -> Tensor:
    return _cases.all_reduce_in_place(torch.matmul(a, b))


def _case(shape: Shape, like: Tensor) -> Case:
    return _cases.product_then("all_reduce", shape, like, stock, passes=2)


Operator(
    matmul_allreduce,
    multiply_and_reduce,
    _case,
    gradient=_gradient,
    keep=keep_factors,
    flops=flops_before_exchange,
    is_dense=True,
    takes_one_row=True,
    explain_flags=["bias", "comm_turn"],
).register()

# The local matmul is this operator on a group of one rank.
gradient("_matmul", keep_factors)(_gradient)
count_flops("_matmul", flops_before_exchange)

"""A matmul that feeds a reduce-scatter."""

import torch
from torch import Tensor

from shmem_ops._ops import _cases
from shmem_ops._ops._backward import begin, factor_gradients, keep_factors, of_one_term
from shmem_ops._ops._cases import Case, Shape
from shmem_ops._ops._linear_backward import Exchange
from shmem_ops._ops._operator import Operator, flops_before_exchange
from shmem_ops._ops._out import into
from shmem_ops._ops._pipeline import multiply_and_reduce
from shmem_ops._ops._rules import Call, Named, shmem
from shmem_ops._runtime.groups import GroupLike, in_step, name_of


@in_step
def matmul_reduce_scatter(
    a: Tensor,
    b: Tensor,
    group: GroupLike = None,
    bias: Tensor | None = None,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    *,
    scatter_dim: int = 0,
    reduce_op: str = "sum",
    comm_turn: int = 0,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Returns this rank's chunk of the sum of every rank's ``a @ b``, plus ``bias`` once.

    ``scatter_dim`` is any dimension of ``a`` but the last, and must divide by the number of ranks.
    ``reduce_op`` is ``"sum"`` or ``"avg"``. The other arguments are as in `allgather_matmul`.
    """
    operator = (
        shmem.matmul_reduce_scatter.default if out is None else into("matmul_reduce_scatter", out)
    )
    result: Tensor = operator(
        a,
        b,
        name_of("matmul_reduce_scatter", group),
        bias,
        a_scale,
        b_scale,
        scatter_dim=scatter_dim,
        reduce_op=reduce_op,
        comm_turn=comm_turn,
        out_dtype=out_dtype,
    )
    return result


def _gradient(call: Call, grad: Tensor) -> Named:
    found, grad = begin(call, "matmul_reduce_scatter", grad, exchanges=True)
    grad = of_one_term(call, grad)
    return found | factor_gradients(call, Exchange.SCATTER_OUTPUT, grad, dim=call.scatter_dim)


def stock(a: Tensor, b: Tensor) -> Tensor:
    return _cases.reduce_scatter(torch.matmul(a, b))


def _case(shape: Shape, like: Tensor) -> Case:
    return _cases.product_then("reduce_scatter", shape, like, stock)


Operator(
    matmul_reduce_scatter,
    multiply_and_reduce,
    _case,
    gradient=_gradient,
    keep=keep_factors,
    flops=flops_before_exchange,
    is_dense=True,
    explain_flags=["bias", "comm_turn"],
).register()

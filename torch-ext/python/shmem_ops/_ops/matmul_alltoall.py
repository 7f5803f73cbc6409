"""A matmul that feeds an all-to-all."""

import torch
import torch.distributed as dist
from torch import Tensor

from shmem_ops._ops import _cases, local
from shmem_ops._ops._backward import grad_b, keep_arrivals, side_by_side
from shmem_ops._ops._cases import Case, Shape
from shmem_ops._ops._operator import Operator, flops_before_exchange
from shmem_ops._ops._pipeline import (
    ALL,
    Steps,
    chunks,
    in_flight,
    matrix,
    multiply,
    part,
    run,
    shards,
)
from shmem_ops._ops._rules import Call, Named, shmem
from shmem_ops._runtime.collectives import Collectives
from shmem_ops._runtime.groups import GroupLike, in_step, name_of


@in_step
def matmul_alltoall(
    a: Tensor, b: Tensor, group: GroupLike = None, bias: Tensor | None = None
) -> Tensor:
    """Sends column block ``j`` of ``a @ b + bias`` to rank ``j``, and returns the arrivals.

    With W ranks, ``a`` is ``[M, ..., K]`` and ``b`` is ``[K, W * N]``. The arrivals are stacked in
    rank order, ``[W * M, ..., N]``.
    """
    result: Tensor = shmem.matmul_alltoall.default(a, b, name_of("matmul_alltoall", group), bias)
    return result


def _gradient(call: Call, grad: Tensor) -> Named:
    found = {}
    if "a" in call.needs:
        found["a"], grad = shmem.alltoall_matmul(grad, call.b.t(), call.group)
    else:
        grad = side_by_side(call, grad)
    if "b" in call.needs:
        found["b"] = grad_b(call, call.a, grad)
    if "bias" in call.needs:
        found["bias"] = local.rows(grad).sum(0)
    return found


def _on_process_group(call: Call, collectives: Collectives, out: Tensor) -> None:
    a, ranks = matrix(call.a), collectives.size
    m = a.shape[0]
    out = out.view(ranks, m, out.shape[-1])

    def steps(rows: slice) -> Steps:
        left = part(a, rows)
        product = multiply(a.new_empty(left.shape[0], call.b.shape[1]), left, call.b, call.bias)
        arrive = collectives.all_to_all(shards(product, 1, ranks), part(out, ALL, rows))
        yield from in_flight()
        arrive()

    run(map(steps, chunks(call, collectives, m, m, out.nbytes, multiplies_first=True)))


def _stock(a: Tensor, b: Tensor) -> Tensor:
    return _cases.all_to_all(torch.cat(torch.matmul(a, b).chunk(dist.get_world_size(), 1)))


def _case(shape: Shape, like: Tensor) -> Case:
    m, k, n = shape
    return _cases.product_then("all_to_all", (m, k, _cases.even(n)), like, _stock)


Operator(
    matmul_alltoall,
    _on_process_group,
    _case,
    gradient=_gradient,
    keep=keep_arrivals,
    flops=flops_before_exchange,
    explain_flags=["bias"],
).register()

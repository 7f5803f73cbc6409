"""An all-to-all that feeds a matmul."""

import torch
import torch.distributed as dist
from torch import Tensor

from shmem_ops._ops import _cases, local
from shmem_ops._ops._backward import accumulate, grad_b, keep_arrivals, side_by_side
from shmem_ops._ops._cases import Case, Shape
from shmem_ops._ops._operator import Operator, flops_after_exchange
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
    results: tuple[Tensor, Tensor] = shmem.alltoall_matmul.default(
        a, b, name_of("alltoall_matmul", group), bias, exchange_output=exchange_output
    )
    return results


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
        found["b"] = grad_b(call, joined, grad)
    if "bias" in call.needs:
        found["bias"] = local.rows(grad).sum(0)
    return found


def _on_process_group(call: Call, collectives: Collectives, out: Tensor, joined: Tensor) -> None:
    out, ranks = matrix(out), collectives.size
    m, k = out.shape[0], call.b.shape[0]
    a = call.a.reshape(ranks, m, k // ranks)
    joined = matrix(joined) if call.exchange_output else a.new_empty(m, k)

    def steps(rows: slice) -> Steps:
        arrive = collectives.all_to_all(part(a, ALL, rows), shards(part(joined, rows), 1, ranks))
        yield from in_flight()
        arrive()
        multiply(part(out, rows), part(joined, rows), call.b, call.bias)

    run(map(steps, chunks(call, collectives, m, m, a.nbytes)))


def _stock(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    joined = torch.cat(_cases.all_to_all(a).chunk(dist.get_world_size()), 1)
    return torch.matmul(joined, b), joined


def _case(shape: Shape, like: Tensor) -> Case:
    whole = _cases.random(like, shape[0], _cases.even(shape[1]))
    a = whole.view(dist.get_world_size() * len(whole), -1)
    return _cases.product(a, shape[2], _stock, (whole, "all_to_all", a), _cases.to_peers(a.nbytes))


Operator(
    alltoall_matmul,
    _on_process_group,
    _case,
    gradient=_gradient,
    keep=keep_arrivals,
    flops=flops_after_exchange,
    explain_flags=["bias", "no_gather_output"],
).register()

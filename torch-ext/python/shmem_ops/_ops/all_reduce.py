"""The plain all-reduce."""

import torch
from torch import Tensor

from shmem_ops._ops._backward import of_one_term
from shmem_ops._ops._rules import Call, Named, gradient
from shmem_ops._runtime.groups import GroupLike, in_step, name_of


@in_step
def all_reduce(x: Tensor, group: GroupLike = None, *, reduce_op: str = "sum") -> Tensor:
    """Returns the sum or average of every rank's ``x``, with the same bits on every rank."""
    result: Tensor = torch.ops.shmem.all_reduce.default(
        x, name_of("all_reduce", group), reduce_op=reduce_op
    )
    return result


@gradient("all_reduce")
def _gradient(call: Call, grad: Tensor) -> Named:
    return {"x": of_one_term(call, grad)}

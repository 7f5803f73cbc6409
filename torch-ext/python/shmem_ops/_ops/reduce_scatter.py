"""The plain reduce-scatter."""

import torch
from torch import Tensor

from shmem_ops._ops._backward import of_one_term
from shmem_ops._ops._rules import Call, Named, gradient, shmem
from shmem_ops._runtime.groups import GroupLike, in_step, name_of


@in_step
def reduce_scatter(
    x: Tensor, group: GroupLike = None, *, scatter_dim: int = 0, reduce_op: str = "sum"
) -> Tensor:
    """Returns this rank's chunk along ``scatter_dim`` of the sum or average of all ranks' ``x``."""
    result: Tensor = torch.ops.shmem.reduce_scatter.default(
        x, name_of("reduce_scatter", group), scatter_dim=scatter_dim, reduce_op=reduce_op
    )
    return result


@gradient("reduce_scatter")
def _gradient(call: Call, grad: Tensor) -> Named:
    return {"x": shmem.all_gather(of_one_term(call, grad), call.group, gather_dim=call.scatter_dim)}

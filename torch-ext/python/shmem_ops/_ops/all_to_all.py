"""The plain all-to-all."""

import torch
from torch import Tensor

from shmem_ops._ops._rules import Call, Named, gradient, shmem
from shmem_ops._runtime.groups import GroupLike, in_step, name_of


@in_step
def all_to_all(x: Tensor, group: GroupLike = None) -> Tensor:
    """Sends block ``j`` of dimension 0 to rank ``j``, and returns the arrivals in rank order."""
    result: Tensor = torch.ops.shmem.all_to_all.default(x, name_of("all_to_all", group))
    return result


@gradient("all_to_all")
def _gradient(call: Call, grad: Tensor) -> Named:
    return {"x": shmem.all_to_all(grad, call.group)}

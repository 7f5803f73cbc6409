"""The plain all-gather."""

import torch.distributed as dist
from torch import Tensor

from shmem_ops._ops import _cases, local
from shmem_ops._ops._cases import Case, Shape
from shmem_ops._ops._operator import Operator
from shmem_ops._ops._pipeline import shards
from shmem_ops._ops._rules import Call, Named, shmem
from shmem_ops._runtime.collectives import Collectives
from shmem_ops._runtime.groups import GroupLike, in_step, name_of, resolve


@in_step
def all_gather(x: Tensor, group: GroupLike = None, *, gather_dim: int = 0) -> Tensor:
    """Returns every rank's ``x``, of any type, joined along ``gather_dim``."""
    result: Tensor = shmem.all_gather.default(
        x, name_of("all_gather", group), gather_dim=gather_dim
    )
    return result


def _gradient(call: Call, grad: Tensor) -> Named:
    dim = call.gather_dim % grad.dim()
    if grad.dtype in local.FLOATS:
        return {"x": shmem.reduce_scatter(grad, call.group, scatter_dim=dim)}
    if grad.dtype.itemsize == 1:
        # Not even torch can sum float8.
        return {"x": shmem.reduce_scatter(grad.float(), call.group, scatter_dim=dim).to(grad.dtype)}
    # We can move float64 and complex numbers, but not sum them.
    group = resolve(call.group)
    total = shmem.all_gather(grad.unsqueeze(0), call.group).sum(0)
    return {"x": total.tensor_split(group.size, dim)[group.rank]}


def _on_process_group(call: Call, collectives: Collectives, out: Tensor) -> None:
    collectives.gather(call.x, shards(out, call.gather_dim, collectives.size))()


def _case(shape: Shape, like: Tensor) -> Case:
    x = _cases.random(like, shape[0] // dist.get_world_size(), *shape[1:])
    return _cases.plain(x, _cases.all_gather, x.nbytes * dist.get_world_size())


Operator(all_gather, _on_process_group, _case, gradient=_gradient).register()

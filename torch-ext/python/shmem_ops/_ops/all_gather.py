"""The plain all-gather."""

import torch
import torch.distributed as dist
from torch import Tensor

from shmem_ops._ops import _cases
from shmem_ops._ops._cases import Case, Shape
from shmem_ops._ops._operator import Operator
from shmem_ops._ops._out import into
from shmem_ops._ops._pipeline import shards
from shmem_ops._ops._rules import Call, Named, shmem
from shmem_ops._runtime.collectives import Collectives
from shmem_ops._runtime.groups import GroupLike, in_step, name_of


@in_step
def all_gather(
    x: Tensor, group: GroupLike = None, *, gather_dim: int = 0, out: Tensor | None = None
) -> Tensor:
    """Returns every rank's ``x``, of any type, joined along ``gather_dim``."""
    operator = shmem.all_gather.default if out is None else into("all_gather", out)
    result: Tensor = operator(x, name_of("all_gather", group), gather_dim=gather_dim)
    return result


def _gradient(call: Call, grad: Tensor) -> Named:
    dim = call.gather_dim % grad.dim()
    if grad.is_complex():
        parts = shmem.reduce_scatter(
            torch.view_as_real(grad.resolve_conj()), call.group, scatter_dim=dim
        )
        return {"x": torch.view_as_complex(parts)}
    # Not even torch can sum float8.
    terms = grad.float() if grad.itemsize == 1 else grad
    return {"x": shmem.reduce_scatter(terms, call.group, scatter_dim=dim).to(grad.dtype)}


def _on_process_group(call: Call, collectives: Collectives, out: Tensor) -> None:
    collectives.gather(call.x, shards(out, call.gather_dim, collectives.size))()


def _case(shape: Shape, like: Tensor) -> Case:
    x = _cases.random(like, shape[0] // dist.get_world_size(), *shape[1:])
    return _cases.plain(x, _cases.all_gather, x.nbytes * dist.get_world_size())


Operator(all_gather, _on_process_group, _case, gradient=_gradient).register()

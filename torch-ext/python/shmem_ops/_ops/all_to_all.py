"""The plain all-to-all."""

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
def all_to_all(x: Tensor, group: GroupLike = None, *, out: Tensor | None = None) -> Tensor:
    """Sends block ``j`` of dimension 0 to rank ``j``, and returns the arrivals in rank order."""
    operator = shmem.all_to_all.default if out is None else into("all_to_all", out)
    result: Tensor = operator(x, name_of("all_to_all", group))
    return result


def _gradient(call: Call, grad: Tensor) -> Named:
    return {"x": shmem.all_to_all(grad, call.group)}


def _on_process_group(call: Call, collectives: Collectives, out: Tensor) -> None:
    collectives.all_to_all(shards(call.x, 0, collectives.size), shards(out, 0, collectives.size))()


def _case(shape: Shape, like: Tensor) -> Case:
    x = _cases.random(like, *shape)
    return _cases.plain(x, _cases.all_to_all, x.nbytes)


Operator(all_to_all, _on_process_group, _case, gradient=_gradient).register()

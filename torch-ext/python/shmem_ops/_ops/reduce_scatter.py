"""The plain reduce-scatter."""

from torch import Tensor

from shmem_ops._ops import _cases
from shmem_ops._ops._backward import of_one_term
from shmem_ops._ops._cases import Case, Shape
from shmem_ops._ops._operator import Operator
from shmem_ops._ops._pipeline import reduce, run, shards
from shmem_ops._ops._rules import Call, Named, shmem
from shmem_ops._runtime.collectives import Collectives
from shmem_ops._runtime.groups import GroupLike, in_step, name_of


@in_step
def reduce_scatter(
    x: Tensor, group: GroupLike = None, *, scatter_dim: int = 0, reduce_op: str = "sum"
) -> Tensor:
    """Returns this rank's chunk along ``scatter_dim`` of the sum or average of all ranks' ``x``."""
    result: Tensor = shmem.reduce_scatter.default(
        x, name_of("reduce_scatter", group), scatter_dim=scatter_dim, reduce_op=reduce_op
    )
    return result


def _gradient(call: Call, grad: Tensor) -> Named:
    return {"x": shmem.all_gather(of_one_term(call, grad), call.group, gather_dim=call.scatter_dim)}


def _on_process_group(call: Call, collectives: Collectives, out: Tensor) -> None:
    arrivals = collectives.all_to_all(shards(call.x, call.scatter_dim, collectives.size))
    run([reduce(arrivals, out, call.reduce_op)])


def _case(shape: Shape, like: Tensor) -> Case:
    x = _cases.random(like, *shape)
    return _cases.plain(x, _cases.reduce_scatter, x.nbytes)


Operator(reduce_scatter, _on_process_group, _case, gradient=_gradient).register()

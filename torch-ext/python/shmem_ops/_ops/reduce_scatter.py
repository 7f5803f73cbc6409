"""The plain reduce-scatter."""

from typing import Any

from torch import Tensor

from shmem_ops._ops import _cases
from shmem_ops._ops._backward import keep_extremes, of_extreme, of_one_term
from shmem_ops._ops._cases import Case, Shape
from shmem_ops._ops._operator import Operator
from shmem_ops._ops._out import into
from shmem_ops._ops._pipeline import reduce, run, shards
from shmem_ops._ops._rules import Call, Named, shmem
from shmem_ops._runtime.collectives import Collectives
from shmem_ops._runtime.groups import GroupLike, in_step, name_of


@in_step
def reduce_scatter(
    x: Tensor,
    group: GroupLike = None,
    *,
    scatter_dim: int = 0,
    reduce_op: str = "sum",
    out: Tensor | None = None,
) -> Tensor:
    """Returns this rank's chunk along ``scatter_dim`` of all ranks' ``x`` combined.

    ``reduce_op`` is ``"sum"``, ``"avg"``, ``"max"`` or ``"min"``.
    """
    operator = shmem.reduce_scatter.default if out is None else into("reduce_scatter", out)
    result: Tensor = operator(
        x, name_of("reduce_scatter", group), scatter_dim=scatter_dim, reduce_op=reduce_op
    )
    return result


def _gradient(call: Call, grad: Tensor) -> Named:
    def gathered(x: Tensor) -> Any:
        return shmem.all_gather(x, call.group, gather_dim=call.scatter_dim)

    grad = gathered(of_one_term(call, grad))
    return {
        "x": grad if call.result is None else of_extreme(call, gathered(call.result.detach()), grad)
    }


def _on_process_group(call: Call, collectives: Collectives, out: Tensor) -> None:
    arrivals = collectives.all_to_all(shards(call.x, call.scatter_dim, collectives.size))
    run([reduce(arrivals, out, call.reduce_op)])


def _case(shape: Shape, like: Tensor) -> Case:
    x = _cases.random(like, *shape)
    return _cases.plain(x, _cases.reduce_scatter, x.nbytes)


Operator(
    reduce_scatter, _on_process_group, _case, gradient=_gradient, keep=keep_extremes
).register()

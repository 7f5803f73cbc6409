"""The plain all-reduce."""

from torch import Tensor

from shmem_ops._ops import _cases
from shmem_ops._ops._backward import of_one_term
from shmem_ops._ops._cases import Case, Shape
from shmem_ops._ops._linear_backward import with_summed_gradient
from shmem_ops._ops._operator import Operator
from shmem_ops._ops._pipeline import reduce_everywhere, run
from shmem_ops._ops._rules import Call, Named, shmem
from shmem_ops._runtime.collectives import Collectives
from shmem_ops._runtime.groups import GroupLike, in_step, name_of


@in_step
def all_reduce(x: Tensor, group: GroupLike = None, *, reduce_op: str = "sum") -> Tensor:
    """Returns the sum or average of every rank's ``x``, with the same bits on every rank."""
    result: Tensor = shmem.all_reduce.default(x, name_of("all_reduce", group), reduce_op=reduce_op)
    return result


def _gradient(call: Call, grad: Tensor) -> Named:
    return {"x": with_summed_gradient(of_one_term(call, grad), call.group)}


def _on_process_group(call: Call, collectives: Collectives, out: Tensor) -> None:
    run([reduce_everywhere(collectives, call.x, out, call.reduce_op)])


def _case(shape: Shape, like: Tensor) -> Case:
    x = _cases.random(like, *shape)
    return _cases.plain(x, lambda x: _cases.all_reduce_in_place(x.clone()), x.nbytes, passes=2)


Operator(all_reduce, _on_process_group, _case, gradient=_gradient).register()

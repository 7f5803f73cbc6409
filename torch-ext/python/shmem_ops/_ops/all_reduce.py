"""The plain all-reduce."""

from torch import Tensor

from shmem_ops._ops import _cases
from shmem_ops._ops._backward import keep_extremes, of_extreme, of_one_term
from shmem_ops._ops._cases import Case, Shape
from shmem_ops._ops._linear_backward import with_summed_gradient
from shmem_ops._ops._operator import Operator
from shmem_ops._ops._out import into
from shmem_ops._ops._pipeline import reduce_everywhere, run
from shmem_ops._ops._rules import Call, Named, shmem
from shmem_ops._runtime.collectives import Collectives
from shmem_ops._runtime.groups import GroupLike, in_step, name_of


@in_step
def all_reduce(
    x: Tensor, group: GroupLike = None, *, reduce_op: str = "sum", out: Tensor | None = None
) -> Tensor:
    """Returns every rank's ``x`` combined, with the same bits on every rank.

    ``reduce_op`` is ``"sum"``, ``"avg"``, ``"max"`` or ``"min"``. ``out`` may be ``x`` itself.
    """
    operator = shmem.all_reduce.default if out is None else into("all_reduce", out)
    result: Tensor = operator(x, name_of("all_reduce", group), reduce_op=reduce_op)
    return result


def _gradient(call: Call, grad: Tensor) -> Named:
    grad = with_summed_gradient(of_one_term(call, grad), call.group)
    return {"x": grad if call.result is None else of_extreme(call, call.result, grad)}


def _on_process_group(call: Call, collectives: Collectives, out: Tensor) -> None:
    run([reduce_everywhere(collectives, call.x, out, call.reduce_op)])


def _case(shape: Shape, like: Tensor) -> Case:
    x = _cases.random(like, *shape)
    return _cases.plain(x, lambda x: _cases.all_reduce_in_place(x.clone()), x.nbytes, passes=2)


Operator(all_reduce, _on_process_group, _case, gradient=_gradient, keep=keep_extremes).register()

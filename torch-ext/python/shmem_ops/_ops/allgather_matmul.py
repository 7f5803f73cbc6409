"""An all-gather that feeds a matmul."""

from typing import Any

import torch
from torch import Tensor

from shmem_ops._ops import local
from shmem_ops._ops._backward import begin, grad_b, keep_factors
from shmem_ops._ops._rules import Call, Named, autocast, gradient, shmem
from shmem_ops._runtime.groups import GroupLike, in_step, name_of


@in_step
def allgather_matmul(
    a: Tensor,
    b: Tensor,
    group: GroupLike = None,
    bias: Tensor | None = None,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    *,
    gather_dim: int = 0,
    gather_index: int = 0,
    gather_output: bool = True,
    comm_turn: int = 0,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns ``(g @ b + bias, g)``, where ``g`` is every rank's ``a`` joined on ``gather_dim``.

    Args:
        a: This rank's rows, ``[..., K]``.
        b: ``[K, N]``. Passing ``weight.t()`` costs no copy.
        group: A process group, its name, a 1-D mesh, or ``None`` for the default group.
        bias: One entry for each column of the result.
        a_scale: For int8 operands, in float32: one for each of this rank's rows, or one in all.
        b_scale: The same for the columns of ``b``.
        gather_dim: Any dimension of ``a`` but the last.
        gather_index: With 1, ``g`` is every rank's ``b`` joined along columns, and the first
            result is ``a @ g + bias``.
        gather_output: With ``False``, ``g`` is never built and the second result is empty.
        comm_turn: How many chunks each rank's rows travel in. 0 lets the planner choose.
        out_dtype: The first result's type, if not the operands' (for int8, bfloat16).
    """
    results: tuple[Tensor, Tensor] = torch.ops.shmem.allgather_matmul.default(
        a,
        b,
        name_of("allgather_matmul", group),
        bias,
        a_scale,
        b_scale,
        gather_dim=gather_dim,
        gather_index=gather_index,
        gather_output=gather_output,
        comm_turn=comm_turn,
        out_dtype=out_dtype,
    )
    return results


def _keep_gathered(call: Call, _out: Tensor, gathered: Tensor) -> dict[str, Any]:
    """The gathered factor is kept in place of its shard, if it was built."""
    kept, name = keep_factors(call), "ab"[call.gather_index]
    if call.gather_output and kept[name] is not None:
        kept[name] = gathered
    return kept


@gradient("allgather_matmul", _keep_gathered)
def _gradient(call: Call, grad: Tensor | None, grad_gathered: Tensor | None) -> Named:
    name, dim = ("b", 1) if call.gather_index == 1 else ("a", call.gather_dim)
    direct = None
    # First, so that ranks which differ in whether they used it find out at once.
    if grad_gathered is not None and call.gather_output and name in call.needs:
        direct = shmem.reduce_scatter(grad_gathered, call.group, scatter_dim=dim)
    if grad is None:
        return {name: direct}

    found, grad = begin(call, "allgather_matmul", grad)
    whole = getattr(call, name)
    if whole is not None and not call.gather_output:
        whole = shmem.all_gather(whole, call.group, gather_dim=dim)
    turn = call.comm_turn
    if name == "a":
        if "a" in call.needs:
            b_t = call.b.t()
            found["a"] = shmem.matmul_reduce_scatter(
                grad, b_t, call.group, scatter_dim=dim, comm_turn=turn
            )
        if "b" in call.needs:
            found["b"] = grad_b(call, whole, grad)
    else:
        if "a" in call.needs:
            found["a"] = local.matmul(grad, whole.t())
        if "b" in call.needs:
            grad_t, a = local.rows(grad).t(), local.rows(call.a)
            found["b"] = shmem.matmul_reduce_scatter(grad_t, a, call.group, comm_turn=turn).t()
    if direct is not None:
        found[name] = found[name] + direct
    return found


autocast("allgather_matmul")

"""The operators as typed functions, which also take a process group or a mesh as ``group``."""

import torch
from torch import Tensor

from shmem_ops._groups import GroupLike, in_step, name_of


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


@in_step
def matmul_reduce_scatter(
    a: Tensor,
    b: Tensor,
    group: GroupLike = None,
    bias: Tensor | None = None,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    *,
    scatter_dim: int = 0,
    reduce_op: str = "sum",
    comm_turn: int = 0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns this rank's chunk of the sum of every rank's ``a @ b``, plus ``bias`` once.

    ``scatter_dim`` is any dimension of ``a`` but the last, and must divide by the number of ranks.
    ``reduce_op`` is ``"sum"`` or ``"avg"``. The other arguments are as in `allgather_matmul`.
    """
    result: Tensor = torch.ops.shmem.matmul_reduce_scatter.default(
        a,
        b,
        name_of("matmul_reduce_scatter", group),
        bias,
        a_scale,
        b_scale,
        scatter_dim=scatter_dim,
        reduce_op=reduce_op,
        comm_turn=comm_turn,
        out_dtype=out_dtype,
    )
    return result


@in_step
def matmul_allreduce(
    a: Tensor,
    b: Tensor,
    group: GroupLike = None,
    bias: Tensor | None = None,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    *,
    reduce_op: str = "sum",
    comm_turn: int = 0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns the sum of every rank's ``a @ b``, plus ``bias`` once.

    Every rank gets the same bits. ``reduce_op`` is ``"sum"`` or ``"avg"``. The other arguments are
    as in `allgather_matmul`.
    """
    result: Tensor = torch.ops.shmem.matmul_allreduce.default(
        a,
        b,
        name_of("matmul_allreduce", group),
        bias,
        a_scale,
        b_scale,
        reduce_op=reduce_op,
        comm_turn=comm_turn,
        out_dtype=out_dtype,
    )
    return result


@in_step
def all_gather(x: Tensor, group: GroupLike = None, *, gather_dim: int = 0) -> Tensor:
    """Returns every rank's ``x``, of any type, joined along ``gather_dim``."""
    result: Tensor = torch.ops.shmem.all_gather.default(
        x, name_of("all_gather", group), gather_dim=gather_dim
    )
    return result


@in_step
def reduce_scatter(
    x: Tensor, group: GroupLike = None, *, scatter_dim: int = 0, reduce_op: str = "sum"
) -> Tensor:
    """Returns this rank's chunk along ``scatter_dim`` of the sum or average of all ranks' ``x``."""
    result: Tensor = torch.ops.shmem.reduce_scatter.default(
        x, name_of("reduce_scatter", group), scatter_dim=scatter_dim, reduce_op=reduce_op
    )
    return result


@in_step
def all_reduce(x: Tensor, group: GroupLike = None, *, reduce_op: str = "sum") -> Tensor:
    """Returns the sum or average of every rank's ``x``, with the same bits on every rank."""
    result: Tensor = torch.ops.shmem.all_reduce.default(
        x, name_of("all_reduce", group), reduce_op=reduce_op
    )
    return result

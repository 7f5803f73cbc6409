"""The typed functions of the operators in which a rank sends each peer something different."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shmem_ops._groups import GroupLike, in_step, name_of


@in_step
def alltoall_matmul(
    a: Tensor,
    b: Tensor,
    group: GroupLike = None,
    bias: Tensor | None = None,
    *,
    exchange_output: bool = True,
) -> tuple[Tensor, Tensor]:
    """Sends row block ``j`` of ``a`` to rank ``j``, and returns ``(g @ b + bias, g)``.

    With W ranks, ``a`` is ``[W * M, ..., K]`` and ``b`` is ``[W * K, N]``. ``g`` is the arrivals
    side by side in rank order, ``[M, ..., W * K]``. With ``exchange_output=False`` the second
    result is empty.
    """
    results: tuple[Tensor, Tensor] = torch.ops.shmem.alltoall_matmul.default(
        a, b, name_of("alltoall_matmul", group), bias, exchange_output=exchange_output
    )
    return results


@in_step
def matmul_alltoall(
    a: Tensor, b: Tensor, group: GroupLike = None, bias: Tensor | None = None
) -> Tensor:
    """Sends column block ``j`` of ``a @ b + bias`` to rank ``j``, and returns the arrivals.

    With W ranks, ``a`` is ``[M, ..., K]`` and ``b`` is ``[K, W * N]``. The arrivals are stacked in
    rank order, ``[W * M, ..., N]``.
    """
    result: Tensor = torch.ops.shmem.matmul_alltoall.default(
        a, b, name_of("matmul_alltoall", group), bias
    )
    return result


@in_step
def all_to_all(x: Tensor, group: GroupLike = None) -> Tensor:
    """Sends block ``j`` of dimension 0 to rank ``j``, and returns the arrivals in rank order."""
    result: Tensor = torch.ops.shmem.all_to_all.default(x, name_of("all_to_all", group))
    return result


@in_step
def alltoallv_grouped_matmul(
    a: Tensor,
    b: Tensor,
    send_counts: Sequence[int],
    recv_counts: Sequence[int],
    group: GroupLike = None,
    *,
    exchange_output: bool = True,
) -> tuple[Tensor, Tensor]:
    """Sends rows to their experts. Returns each arrival times its expert, and the arrivals.

    Both results are ordered by expert, then by the rank that sent the row.

    Args:
        a: ``[rows, K]``, in the order of ``send_counts``.
        b: This rank's experts, ``[E, K, N]``.
        send_counts: Entry ``r * E + e`` is how many rows go to expert ``e`` of rank ``r``.
        recv_counts: Entry ``r * E + e`` is how many come from rank ``r`` for our expert ``e``.
        group: A process group, its name, a 1-D mesh, or ``None`` for the default group.
        exchange_output: With ``False``, the second result is empty.
    """
    name = name_of("alltoallv_grouped_matmul", group)
    results: tuple[Tensor, Tensor] = torch.ops.shmem.alltoallv_grouped_matmul.default(
        a, b, send_counts, recv_counts, name, exchange_output=exchange_output
    )
    return results


@in_step
def grouped_matmul_alltoallv(
    a: Tensor,
    b: Tensor,
    send_counts: Sequence[int],
    recv_counts: Sequence[int],
    group: GroupLike = None,
) -> Tensor:
    """Multiplies rows by their experts, and sends them back to where they came from.

    ``a`` is ordered like the results of `alltoallv_grouped_matmul`, whose two lists of counts swap
    places here. The result has the order in which the rows first left this rank.
    """
    result: Tensor = torch.ops.shmem.grouped_matmul_alltoallv.default(
        a, b, send_counts, recv_counts, name_of("grouped_matmul_alltoallv", group)
    )
    return result


@in_step
def kv_shuffle(
    k_cache: Tensor,
    v_cache: Tensor,
    shuffle_table: Tensor,
    src_blocks: Tensor,
    dst_blocks: Tensor,
    group: GroupLike = None,
) -> None:
    """Copies each sender's blocks ``src_blocks[i]`` to its partner's blocks ``dst_blocks[i]``.

    Every rank of the group makes the call. If any argument is wrong on any, nothing is written.

    Args:
        k_cache: ``[blocks, ...]``, of any type. A receiver's is written in place.
        v_cache: The same, with as many blocks.
        shuffle_table: ``[W, 2]``, the same on all ranks: each rank's partner (-1 for none), and 0
            to send or 1 to receive.
        src_blocks: The sender's blocks. Both partners pass the same list.
        dst_blocks: The receiver's blocks, each named once. Both partners pass the same list.
        group: A process group, its name, a 1-D mesh, or ``None`` for the default group.
    """
    torch.ops.shmem.kv_shuffle.default(
        k_cache, v_cache, shuffle_table, src_blocks, dst_blocks, name_of("kv_shuffle", group)
    )

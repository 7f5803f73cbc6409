"""The backward pass of a tensor-parallel linear layer, for the operators and the drop-ins alike.

A replicated tensor has its whole gradient on every rank. Each step here keeps to that and can be
differentiated itself, so derivatives of any order are right.
"""

import contextlib
import enum
import functools
import os
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, TypeVar

import torch
from torch import Tensor

from shmem_ops import _native
from shmem_ops._ops import local
from shmem_ops._ops._rules import shmem
from shmem_ops._runtime.groups import resolve
from shmem_ops._torch_compat import modules

_W = TypeVar("_W")

# With a smaller gradient, waking a thread takes longer than the matmul that it would run.
_LEAST_BYTES_TO_OVERLAP = 64 << 10
# With more, a rank's own rows are too few to be worth a copy of the others'.
_MOST_RANKS_TO_SPLIT_ROWS = 4


class Exchange(enum.Enum):
    """What a layer communicates."""

    NONE = enum.auto()
    GATHER_INPUT = enum.auto()
    SUM_INPUT_GRADIENT = enum.auto()
    SCATTER_OUTPUT = enum.auto()
    SUM_OUTPUT = enum.auto()


def linear_backward(
    exchange: Exchange,
    group: str,
    grad: Tensor,
    x: Tensor | None,
    weight: Tensor | None,
    weight_gradient: Callable[[Tensor, Tensor], _W],
    *,
    dim: int = 0,
    x_is_shard: bool = False,
    grad_gathered: Tensor | None = None,
    comm_turn: int = 0,
    is_additive: bool = False,
) -> tuple[Tensor | None, _W | None]:
    """The gradients of ``x`` and ``weight`` in ``x @ weight.t()``. Each needs the other factor.

    Between hosts, as much of the weight's gradient as is known is computed while data moves.

    Args:
        weight_gradient: Given all rows of the output's gradient and of the input, multiplies them.
        dim: The dimension that is gathered or scattered.
        x_is_shard: Whether ``x`` is as it was before its gather, which is then repeated.
        grad_gathered: This rank's term of the gradient from other uses of the gathered ``x``.
        is_additive: Whether ``weight_gradient`` may be given the rows in parts, to be summed.
    """
    if x is not None and x_is_shard:
        x = shmem.all_gather.default(x, group, gather_dim=dim)
    elif x is not None and exchange is Exchange.SUM_INPUT_GRADIENT:
        x = with_summed_gradient(x, group)

    grad_x = None
    if exchange is Exchange.SUM_OUTPUT:
        grad = with_summed_gradient(grad, group)
    elif exchange is Exchange.SCATTER_OUTPUT and weight is not None:
        options = {"gather_dim": dim, "gather_output": x is not None, "comm_turn": comm_turn}
        if x is not None and is_additive and _waits_for_a_network(grad, group):
            place = resolve(group)
            if 1 < place.size <= _MOST_RANKS_TO_SPLIT_ROWS:
                own = x.chunk(place.size, dim)[place.rank]
                with _meanwhile(weight_gradient, grad, own) as pending:
                    grad_x, grad = shmem.allgather_matmul.default(grad, weight, group, **options)
                others = (_others_rows(y, dim, place.rank, place.size) for y in (grad, x))
                total: Any = pending.result()
                return grad_x, total.add_(weight_gradient(*others))
        grad_x, grad = shmem.allgather_matmul.default(grad, weight, group, **options)
    elif exchange is Exchange.SCATTER_OUTPUT and x is not None:
        grad = shmem.all_gather.default(grad, group, gather_dim=dim)

    def input_gradient(weight: Tensor) -> Any:
        if exchange is Exchange.SUM_INPUT_GRADIENT:
            return shmem.matmul_allreduce.default(grad, weight, group)
        if exchange is not Exchange.GATHER_INPUT:
            return local.matmul(grad, weight)
        if grad_gathered is not None:
            term = local.matmul(grad, weight) + grad_gathered
            return shmem.reduce_scatter.default(term, group, scatter_dim=dim)
        return shmem.matmul_reduce_scatter.default(
            grad, weight, group, scatter_dim=dim, comm_turn=comm_turn
        )

    if weight is not None and grad_x is None:
        sends = exchange in (Exchange.GATHER_INPUT, Exchange.SUM_INPUT_GRADIENT)
        if x is not None and sends and _waits_for_a_network(grad, group):
            with _meanwhile(weight_gradient, grad, x) as pending:
                return input_gradient(weight), pending.result()
        grad_x = input_gradient(weight)
    return grad_x, None if x is None else weight_gradient(grad, x)


def _waits_for_a_network(grad: Tensor, group: str) -> bool:
    """Whether a second thread could use the wait, unseen by autograd and by dispatch modes."""
    if modules.has_dispatch_mode() or torch.is_grad_enabled() or not grad.is_cpu:
        return False
    return grad.nbytes >= _LEAST_BYTES_TO_OVERLAP and _native.spans_hosts(group)


def _others_rows(x: Tensor, dim: int, rank: int, ranks: int) -> Tensor:
    return torch.cat([part for index, part in enumerate(x.chunk(ranks, dim)) if index != rank], dim)


@contextlib.contextmanager
def _meanwhile(function: Callable[..., _W], *args: Tensor) -> Iterator[futures.Future[_W]]:
    """Calls ``function`` on another thread, which is done by the end of the block."""
    pending = _worker(os.getpid()).submit(torch.no_grad()(function), *args)
    try:
        yield pending
    finally:
        futures.wait([pending])


@functools.cache
def _worker(_process_id: int) -> futures.ThreadPoolExecutor:
    """Cached by process, as a fork does not inherit the thread."""
    return futures.ThreadPoolExecutor(1, "shmem-ops weight gradient")


def is_differentiated(x: Tensor | None) -> bool:
    return x is not None and x.requires_grad and torch.is_grad_enabled()


def with_summed_gradient(x: Tensor, group: str) -> Tensor:
    """For a replicated tensor that is about to enter work of which each rank does its own part."""
    return _SumGradient.apply(x, group) if is_differentiated(x) else x  # type: ignore[no-untyped-call]


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: str) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return shmem.all_reduce.default(grad, ctx.group), None

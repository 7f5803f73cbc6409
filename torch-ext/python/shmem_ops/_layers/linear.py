"""Tensor-parallel linear layers as functions of this rank's tensors, for the drop-ins to share.

A weight is ``[out, in]``. With a ``sequence_dim``, the activations between a row layer and the next
column layer are sharded on that dimension. Without one they are replicated.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from shmem_ops import (
    all_gather,
    all_reduce,
    allgather_matmul,
    matmul_allreduce,
    matmul_reduce_scatter,
)
from shmem_ops._ops import local
from shmem_ops._ops._rules import autocasted
from shmem_ops._runtime.groups import GroupLike, name_of, resolve


class Place(NamedTuple):
    """This rank's place in a group. Unlike a process group, it can be copied with a module."""

    group: str
    rank: int
    ranks: int

    @staticmethod
    def of(user: str, group: GroupLike) -> "Place":
        found = resolve(name_of(user, group))
        return Place(found.name, found.rank, found.size)


def column(
    x: Tensor, weight: Tensor, bias: Tensor | None, place: Place, sequence_dim: int | None
) -> Tensor:
    """This rank's output features, for all rows."""
    if x.dim() == 1 and sequence_dim is None:
        return column(x[None], weight, bias, place, None)[0]
    if sequence_dim is not None:
        # Gathering again in the backward pass costs little, and only the shard is kept meanwhile.
        return allgather_matmul(
            x, weight.t(), place.group, bias, gather_dim=sequence_dim, gather_output=False
        )[0]
    x, weight, bias = autocasted(x), autocasted(weight), autocasted(bias)
    if not (torch.is_grad_enabled() and x.requires_grad):
        return local.matmul(x, weight.t(), bias)
    out: Tensor = _ReplicatedInput.apply(x, weight, bias, place.group)  # type: ignore[no-untyped-call]
    return out


def row(
    x: Tensor, weight: Tensor, bias: Tensor | None, place: Place, sequence_dim: int | None
) -> Tensor:
    """All output features, from this rank's input features."""
    if x.dim() == 1 and sequence_dim is None:
        return row(x[None], weight, bias, place, None)[0]
    if sequence_dim is None:
        return matmul_allreduce(x, weight.t(), place.group, bias)
    if bias is not None:
        bias = with_summed_gradient(bias, place.group)
    return matmul_reduce_scatter(x, weight.t(), place.group, bias, scatter_dim=sequence_dim)


def gather_features(x: Tensor, place: Place) -> Tensor:
    """Every rank's features, as a replicated tensor."""
    out: Tensor = _GatherFeatures.apply(x, place.group, place.rank, place.ranks)  # type: ignore[no-untyped-call]
    return out


def split_features(x: Tensor, place: Place) -> Tensor:
    """This rank's features of a replicated tensor."""
    out: Tensor = _SplitFeatures.apply(x, place.group, place.rank, place.ranks)  # type: ignore[no-untyped-call]
    return out


def with_summed_gradient(x: Tensor, group: str) -> Tensor:
    """For a replicated tensor that each rank applies to rows of its own."""
    out: Tensor = _SumGradient.apply(x, group)  # type: ignore[no-untyped-call]
    return out


class _ReplicatedInput(torch.autograd.Function):
    """A local matmul, whose input's gradient is a sum over the ranks."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, group: str) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        ctx.group, ctx.trains_bias = group, bias is not None and bias.requires_grad
        return local.matmul(x, weight.t(), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        return (
            matmul_allreduce(grad, weight, ctx.group),
            None if x is None else local.outer(grad, x),
            local.rows(grad).sum(0) if ctx.trains_bias else None,
            None,
        )


class _GatherFeatures(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: str, rank: int, ranks: int) -> Tensor:
        ctx.rank, ctx.ranks = rank, ranks
        return all_gather(x, group, gather_dim=-1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _features(grad, ctx.rank, ctx.ranks), None, None, None


class _SplitFeatures(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: str, rank: int, ranks: int) -> Tensor:
        ctx.group = group
        return _features(x, rank, ranks)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return all_gather(grad, ctx.group, gather_dim=-1), None, None, None


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: str) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return all_reduce(grad, ctx.group), None


def _features(x: Tensor, rank: int, ranks: int) -> Tensor:
    return torch.unflatten(x, -1, (ranks, -1)).select(-2, rank)

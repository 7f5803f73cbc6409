"""Tensor-parallel linear layers as functions of this rank's tensors, for the drop-ins to share.

A weight is ``[out, in]``. With a ``sequence_dim``, the activations between a row layer and the next
column layer are sharded on that dimension. Without one they are replicated.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from shmem_ops._ops import local
from shmem_ops._ops._linear_backward import (
    Exchange,
    is_differentiated,
    linear_backward,
    with_summed_gradient,
)
from shmem_ops._ops._quantised import QuantisedWeight
from shmem_ops._ops._rules import autocasted, shmem
from shmem_ops._ops.all_gather import all_gather
from shmem_ops._ops.allgather_matmul import allgather_matmul
from shmem_ops._ops.matmul_allreduce import matmul_allreduce
from shmem_ops._ops.matmul_reduce_scatter import matmul_reduce_scatter
from shmem_ops._runtime.groups import GroupLike, name_of, resolve
from shmem_ops._torch_compat import is_forward_ad_active

WeightGradient = Callable[[Tensor, Tensor], Tensor | None]

# With fewer rows, copying several weights side by side costs more than a gather takes.
_LEAST_ROWS_TO_JOIN = 64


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
    x: Tensor,
    weight: Tensor | QuantisedWeight,
    bias: Tensor | None,
    place: Place,
    sequence_dim: int | None,
    keep_gathered: bool = False,
) -> Tensor:
    """This rank's output features, for all rows.

    The weight's gradient needs all rows of ``x``. They are kept, or else gathered again.
    """
    if sequence_dim is None and isinstance(weight, QuantisedWeight):
        return product(with_summed_gradient(x, place.group), weight, bias)
    if sequence_dim is None and isinstance(weight, Tensor):
        return linear(x, weight, bias, Exchange.SUM_INPUT_GRADIENT, place.group)
    b, scale = _factor(weight)
    options: dict[str, Any] = {"b_scale": scale, "gather_dim": sequence_dim}
    keep = keep_gathered and is_differentiated(b)
    return allgather_matmul(x, b, place.group, bias, gather_output=keep, **options)[0]


def row(
    x: Tensor,
    weight: Tensor | QuantisedWeight,
    bias: Tensor | None,
    place: Place,
    sequence_dim: int | None,
) -> Tensor:
    """All output features, from this rank's input features."""
    if x.dim() == 1 and sequence_dim is None:
        return row(x[None], weight, bias, place, None)[0]
    b, scale = _factor(weight)
    if sequence_dim is None:
        return matmul_allreduce(x, b, place.group, bias, b_scale=scale)
    if bias is not None:
        bias = with_summed_gradient(bias, place.group)
    return matmul_reduce_scatter(x, b, place.group, bias, b_scale=scale, scatter_dim=sequence_dim)


def product(x: Tensor, weight: QuantisedWeight, bias: Tensor | None) -> Tensor:
    """A quantised layer that involves no other rank."""
    if x.dim() == 1:
        return product(x[None], weight, bias)[0]
    if x.is_cpu:
        out: Tensor = shmem._matmul.default(x, weight.values, bias, weight.scale)
        return out
    # On an NPU, only the operators that communicate unpack a weight as they multiply.
    out = weight.product(local.rows(x)).view(*x.shape[:-1], -1)
    return (out if bias is None else out + bias).to(x.dtype)


def _factor(weight: Tensor | QuantisedWeight) -> tuple[Tensor, Tensor | None]:
    return weight if isinstance(weight, QuantisedWeight) else (weight.t(), None)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    exchange: Exchange,
    group: str,
    weight_gradient: WeightGradient = local.outer,
    is_deferred: Callable[[], bool] = lambda: False,
) -> Tensor:
    """A layer with any exchange along dimension 0, and any way to find its weight's gradient.

    ``is_deferred`` tells the backward pass that ``weight_gradient`` will not read the input.
    """
    if x.dim() == 1:
        return linear(x[None], weight, bias, exchange, group, weight_gradient, is_deferred)[0]
    x, weight, bias = autocasted(x), autocasted(weight), autocasted(bias)
    if not _needs_backward(x, weight, bias):
        return _forward(x, weight, bias, exchange, group)
    out: Tensor = _Linear.apply(x, weight, bias, exchange, group, weight_gradient, is_deferred)  # type: ignore[no-untyped-call]
    return out


def gather_for_several(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], group: str, dim: int
) -> tuple[Tensor, list[Tensor]]:
    """``x`` gathered, and its product with each weight. Together the products hide the gather."""
    count = len(weights) if x.shape[:-1].numel() >= _LEAST_ROWS_TO_JOIN else 1
    first, bias = weights[:count], None
    if any(own is not None for own in biases[:count]):
        pairs = zip(first, biases, strict=False)
        bias = joined([w.new_zeros(len(w)) if own is None else own for w, own in pairs], 0)
    out, whole = allgather_matmul(x, joined(first, 0).t(), group, bias, gather_dim=dim)
    outs = [out]
    if count > 1:
        parts = out.split([len(weight) for weight in first], -1)
        outs = [part.clone(memory_format=torch.contiguous_format) for part in parts]
    later = zip(weights[count:], biases[count:], strict=True)
    return whole, outs + [local.matmul(whole, weight.t(), own) for weight, own in later]


def joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


def gather_features(x: Tensor, place: Place) -> Tensor:
    """Every rank's features, as a replicated tensor."""
    return _move_features(x, True, *place)


def split_features(x: Tensor, place: Place) -> Tensor:
    """This rank's features of a replicated tensor."""
    return _move_features(x, False, *place)


def _needs_backward(*operands: Tensor | None) -> bool:
    """False if any has a tangent, so that the operator refuses it by name, and on every rank."""
    tensors = [x for x in operands if x is not None]
    if is_forward_ad_active() and any(unpack_dual(x).tangent is not None for x in tensors):
        return False
    return any(is_differentiated(x) for x in tensors)


def _forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, exchange: Exchange, group: str
) -> Tensor:
    if exchange is Exchange.GATHER_INPUT:
        return allgather_matmul(x, weight.t(), group, bias, gather_output=False)[0]
    if exchange is Exchange.SCATTER_OUTPUT:
        return matmul_reduce_scatter(x, weight.t(), group, bias)
    if exchange is Exchange.SUM_OUTPUT:
        return matmul_allreduce(x, weight.t(), group, bias)
    return local.matmul(x, weight.t(), bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        exchange: Exchange,
        group: str,
        weight_gradient: WeightGradient,
        is_deferred: Callable[[], bool],
    ) -> Tensor:
        ctx.save_for_backward(
            x if weight.requires_grad else None, weight if x.requires_grad else None
        )
        ctx.exchange, ctx.group, ctx.weight_gradient = exchange, group, weight_gradient
        ctx.is_deferred = is_deferred
        ctx.trains_bias = bias is not None and bias.requires_grad
        return _forward(x, weight, bias, exchange, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        gathers = ctx.exchange is Exchange.GATHER_INPUT and not ctx.is_deferred()
        grad_x, grad_weight = linear_backward(
            ctx.exchange, ctx.group, grad, x, weight, ctx.weight_gradient, x_is_shard=gathers
        )
        grad_bias = local.rows(grad).sum(0) if ctx.trains_bias else None
        return grad_x, grad_weight, grad_bias, None, None, None, None


def _move_features(x: Tensor, gathers: bool, group: str, rank: int, ranks: int) -> Tensor:
    if _needs_backward(x):
        out: Tensor = _MoveFeatures.apply(x, gathers, group, rank, ranks)  # type: ignore[no-untyped-call]
        return out
    if gathers:
        return all_gather(x, group, gather_dim=-1)
    return torch.unflatten(x, -1, (ranks, -1)).select(-2, rank)


class _MoveFeatures(torch.autograd.Function):
    """Gathering and splitting are each other's backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gathers: bool, group: str, rank: int, ranks: int) -> Tensor:
        ctx.reverse = not gathers, group, rank, ranks
        return _move_features(x.detach(), gathers, group, rank, ranks)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _move_features(grad, *ctx.reverse), None, None, None, None

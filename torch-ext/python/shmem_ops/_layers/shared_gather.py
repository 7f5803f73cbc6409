"""One gather for all the column layers of a block.

To hide the gather, their products are computed with it, before the block asks for any. The block
gets the ordinary replicated DTensor, which carries the products. A layer takes its own if nothing
that went into it has changed since, and otherwise multiplies by itself.

Dynamo cannot follow that, so it leaves both functions for AOTAutograd to run.
"""

import contextlib
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate

from shmem_ops import all_gather, reduce_scatter
from shmem_ops._layers import linear, unfused
from shmem_ops._ops import local
from shmem_ops._ops._linear_backward import Exchange, is_differentiated, linear_backward
from shmem_ops._ops._rules import autocasted
from shmem_ops._torch_compat import dtensor, modules


class _Product(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    state: tuple[Any, ...]
    out: Tensor


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def gather(shard: DTensor, dim: int, group: str, *parameters: DTensor | None) -> DTensor:
    """``shard``, replicated. ``parameters`` are each layer's weight and bias, in turn."""
    with contextlib.ExitStack() as modes:
        # Otherwise a write to the result would go unnoticed.
        if torch.is_inference_mode_enabled():
            modes.enter_context(torch.inference_mode(False))
            modes.enter_context(torch.no_grad())
        own = [None if x is None else autocasted(dtensor.to_local(x)) for x in parameters]
        x, *outs = _Gather.apply(shard.to_local(), shard.device_mesh, dim, group, *own)  # type: ignore[no-untyped-call]
    layers: Any = zip(parameters[::2], parameters[1::2], outs, strict=True)
    x._shmem_products = [_Product(w, b, _state(x, w, b), out) for w, b, out in layers]
    return x  # type: ignore[no-any-return]


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def column(x: DTensor, weight: DTensor, bias: DTensor | None) -> Tensor:
    """This rank's output features. The gradient of ``x`` stays partial, to be summed once."""
    products: list[_Product] = getattr(x, "_shmem_products", [])
    for index, product in enumerate(products):
        if product.weight is weight and product.bias is bias:
            del products[index]
            # The product's gradient goes straight to the shard, past any hook on `x`.
            if product.state == _state(x, weight, bias) and not modules.has_gradient_hooks(x):
                return product.out
            break
    own_bias = None if bias is None else bias.to_local()
    own_x = x.to_local(grad_placements=[Partial()])
    return linear.linear(own_x, weight.to_local(), own_bias, Exchange.NONE, "")


def _state(*operands: Tensor | None) -> tuple[Any, ...]:
    """All that a product depends on, besides which tensors went into it."""
    tensors = [x for x in operands if x is not None]
    device = tensors[0].device.type
    return (
        [
            (modules.version(x), modules.version(modules.local_of(x)), x.requires_grad)
            for x in tensors
        ],
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
        torch.is_grad_enabled(),
        modules.saved_tensors_hooks(),
    )


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, shard: Tensor, mesh: Any, dim: int, group: str, *parameters: Any
    ) -> tuple[Tensor, ...]:
        weights, biases = parameters[::2], parameters[1::2]
        if shard.dtype == weights[0].dtype:
            whole, outs = linear.gather_for_several(shard, weights, biases, group, dim)
        else:
            # Under autocast, the block must still get its input in the type that it had.
            whole = all_gather(shard, group, gather_dim=dim)
            cast = whole.to(weights[0].dtype)
            outs = [local.matmul(cast, w.t(), b) for w, b in zip(weights, biases, strict=True)]
        x = DTensor.from_local(whole, mesh, [Replicate()], run_check=False)
        ctx.save_for_backward(
            x if any(weight.requires_grad for weight in weights) else None,
            *(weight if shard.requires_grad else None for weight in weights),
        )
        ctx.dim, ctx.group = dim, group
        ctx.set_materialize_grads(False)
        if not shard.requires_grad:
            frozen = [
                not (w.requires_grad or (b is not None and b.requires_grad))
                for w, b in zip(weights, biases, strict=True)
            ]
            ctx.mark_non_differentiable(
                x, *(out for out, is_frozen in zip(outs, frozen, strict=True) if is_frozen)
            )
        ctx.trains = [p is not None and p.requires_grad for p in parameters]
        return x, *outs

    @staticmethod
    def backward(ctx: Any, grad_x: DTensor | None, *grads: Any) -> tuple[Tensor | None, ...]:
        term = None if grad_x is None else _own_term(grad_x)
        if term is not None:
            # A peer whose gathered input had no other use has to sum as this rank does.
            unfused.decline(term, ctx.group)
        found: list[Tensor | None] = [None] * len(ctx.trains)
        if not (used := [index for index, grad in enumerate(grads) if grad is not None]):
            total = None if term is None else reduce_scatter(term, ctx.group, scatter_dim=ctx.dim)
            return total, None, None, None, *found

        def parameter_gradients(_joined: Tensor, x: Tensor) -> None:
            for index in used:
                if ctx.trains[2 * index]:
                    found[2 * index] = local.outer(grads[index], x)

        x, *weights = ctx.saved_tensors
        grad = linear.joined([grads[index] for index in used], -1)
        backward = functools.partial(
            linear_backward,
            Exchange.GATHER_INPUT,
            ctx.group,
            grad,
            None if x is None else x.to_local(grad_placements=[Partial()]).to(grad.dtype),
            None if weights[0] is None else linear.joined([weights[index] for index in used], 0),
            parameter_gradients,
            dim=ctx.dim,
        )
        total = None
        if term is None and weights[0] is not None:
            total = unfused.unless_declined(grad, None, lambda: backward()[0])
            term = grad.new_zeros(())
        if total is None:
            total = backward(grad_gathered=term)[0]
        for index in used:
            if ctx.trains[2 * index + 1]:
                found[2 * index + 1] = local.rows(grads[index]).sum(0)
        return total, None, None, None, *found


def _own_term(grad: DTensor) -> Tensor:
    """This rank's term of a sum that equals ``grad``."""
    # DTensor has no way to say that the gradient of a term's gradient is a term as well.
    if grad.placements == (Partial(),) and not is_differentiated(grad):
        return grad.to_local()
    whole = dtensor.redistributed(grad, [Replicate()]).to_local(grad_placements=[Partial()])
    return whole.masked_fill(whole.new_full((), grad.device_mesh.get_local_rank() != 0).bool(), 0)

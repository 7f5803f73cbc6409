"""Lets autograd follow the backward passes of DTensor's conversions, for higher derivatives.

torch computes some of them on local tensors, out of autograd's sight, so that a second derivative
silently lacks terms. Importing this replaces those, but only where a gradient is itself being
recorded, as under ``create_graph=True``. An ordinary backward pass stays torch's.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, _api, _redistribute
from torch.distributed.tensor.placement_types import _StridedShard

_Backward = Callable[[Any, Any], tuple[Any, ...]]


def shard_dim(placement: Any) -> int | None:
    """The dimension of a plain `Shard`. On 2.10, Dynamo gets `type(placement) is Shard` wrong."""
    is_plain = isinstance(placement, Shard) and not isinstance(placement, _StridedShard)
    return placement.dim if is_plain else None


def to_local(x: DTensor) -> Tensor:
    """If the result gets no gradient, neither does ``x``. 2.10 would give it zeros."""
    local: Any = x.to_local()
    if local.grad_fn is not None and torch.is_grad_enabled():
        local.grad_fn.set_materialize_grads(False)
    return local  # type: ignore[no-any-return]


def _when_recorded(function: Any, gradient: Callable[[Any, Any, _Backward], Tensor]) -> None:
    stock = function.backward

    def backward(ctx: Any, grad: Tensor | None) -> Any:
        nothing = [None] * len(ctx.needs_input_grad)
        if grad is None:
            return tuple(nothing)
        if not (grad.requires_grad and torch.is_grad_enabled()):
            return stock(ctx, grad)
        return gradient(ctx, grad, stock), *nothing[1:]

    function.backward = staticmethod(backward)


def _of_from_local(ctx: Any, grad: DTensor, _stock: _Backward) -> Tensor:
    given = getattr(ctx, "forward_input_placements", None) or ctx.previous_placement
    if wanted := getattr(ctx, "grad_placements", None):
        grad = grad.redistribute(placements=wanted)
    else:
        grad = redistributed(grad, given)
    # A term's gradient enters this rank's own work, so what comes back for it is a term too.
    return grad.to_local(grad_placements=given)


def _of_to_local(ctx: Any, grad: Tensor, stock: _Backward) -> Tensor:
    like = stock(ctx, grad)[0]
    whole = {"shape": like.shape, "stride": like.stride()}
    out = DTensor.from_local(grad, like.device_mesh, like.placements, run_check=False, **whole)
    return _with_whole_gradient(out, like)


def _of_redistribute(ctx: Any, grad: DTensor, _stock: _Backward) -> Tensor:
    return redistributed(grad, ctx.current_spec.placements).to(ctx.original_dtype)


def redistributed(grad: DTensor, placements: Sequence[Placement]) -> DTensor:
    """As the gradient of a tensor with those placements: each term of a sum gets the whole."""
    wanted = [Replicate() if placement.is_partial() else placement for placement in placements]
    out = grad.redistribute(placements=wanted)
    return _with_whole_gradient(out, grad) if out.requires_grad else out


def _with_whole_gradient(out: DTensor, source: DTensor) -> DTensor:
    """2.10 hands a partial gradient to the terms of a partial ``source`` without summing it."""
    if any(placement.is_partial() for placement in source.placements):
        out.register_hook(lambda grad: grad if grad is None else _summed(grad))
    return out


def _summed(grad: DTensor) -> DTensor:
    is_partial = any(placement.is_partial() for placement in grad.placements)
    return redistributed(grad, grad.placements) if is_partial else grad


# Every release from 2.10 to 2.16.
_when_recorded(_api._FromTorchTensor, _of_from_local)
# 2.10 needs these two as well, and 2.13 neither.
if torch.__version__ < "2.13":
    _when_recorded(_api._ToTorchTensor, _of_to_local)
if not hasattr(_redistribute, "NestedRedistribute"):
    _when_recorded(_redistribute.Redistribute, _of_redistribute)

"""Runs the expert-parallel layers of transformers on `moe_ffn`."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from shmem_ops._layers import unfused
from shmem_ops._ops._rules import shmem

_MODULE = "transformers.distributed.expert_parallel"
# By their names in transformers' table of activations.
_ACTIVATIONS = {"SiLUActivation": "silu", "SiLU": "silu", "GELUActivation": "gelu", "ReLU": "relu"}
_PLAIN = {
    "has_gate": True,
    "is_concatenated": True,
    "has_bias": False,
    "has_post_expert_norm": False,
}


def patch() -> None:
    """Wraps the two ways in which tokens reach their experts, in the releases that have them."""
    styles = importlib.import_module(_MODULE) if importlib.util.find_spec(_MODULE) else None
    for name in ("AllToAllEP", "AllReduceEP"):
        own: Any = getattr(styles, name, None)
        if own and not hasattr(own.__call__, "_shmem_ops"):
            own.__call__ = _fusing(own.__call__, may_be_captured=name == "AllReduceEP")


def _fusing(stock: Callable[..., Tensor], may_be_captured: bool) -> Callable[..., Tensor]:
    @functools.wraps(stock)
    def call(self: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        experts = getattr(self.experts_forward, "__self__", None)
        fused = functools.partial(_forward, self, experts, x, ids, weights, may_be_captured)
        if reason := _obstacle(experts, x):
            unfused.decline(x, self.ep_mesh.get_group().group_name)
        elif (out := unfused.unless_declined(x, None, fused)) is not None:
            return out
        unfused.note("moe_ffn", reason or unfused.DECLINED)
        return stock(self, x, ids, weights)

    vars(call)["_shmem_ops"] = True
    return call


def _obstacle(experts: Any, x: Tensor) -> str | None:
    if not isinstance(experts, nn.Module):
        return "something has replaced the experts' forward"
    name, activation = type(experts).__name__, getattr(experts, "act_fn", None)
    gate = getattr(getattr(experts, "_apply_gate", None), "__name__", None)
    tensors = dict(experts.named_parameters()) | dict(experts.named_buffers())
    if (
        any(getattr(experts, flag, None) is not usual for flag, usual in _PLAIN.items())
        or gate != "_default_apply_gate"
        or tensors.keys() != {"gate_up_proj", "down_proj"}
    ):
        return f"{name} is not a plain gated MLP"
    if type(activation).__name__ not in _ACTIVATIONS:
        return f"{name} has the activation {type(activation).__name__}"
    reasons = (unfused.operand_obstacle(x, getattr(experts, own), None) for own in tensors)
    return next(filter(None, reasons), None)


def _forward(
    style: Any, experts: Any, x: Tensor, ids: Tensor, weights: Tensor, may_be_captured: bool
) -> Tensor:
    """Tensor-parallel ranks have the same tokens, so each sends its share of them."""
    tokens, sharers = len(x), style.tp_mesh.size()
    if sharers > 1:
        place = (style.tp_mesh.get_group().group_name, style.tp_mesh.get_local_rank(), sharers)
        padding = (0, 0, 0, -tokens % sharers)
        x, weights = (_share(functional.pad(own, padding), *place) for own in (x, weights))
        ids = functional.pad(ids, padding, value=-1).tensor_split(sharers)[place[1]]
    gate_up, down = experts.gate_up_proj, experts.down_proj
    out: Tensor = shmem.moe_ffn.default(
        *(x, ids, weights.float()),
        *((gate_up, down) if experts.is_transposed else (gate_up.mT, down.mT)),
        style.ep_mesh.get_group().group_name,
        activation=_ACTIVATIONS[type(experts.act_fn).__name__],
        max_tokens=len(x) if may_be_captured else 0,
    )
    return _join(out, *place)[:tokens] if sharers > 1 else out


class _Share(torch.autograd.Function):
    """This rank's rows of a replicated tensor."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: str, rank: int, size: int) -> Tensor:
        ctx.place = group, rank, size
        return x.tensor_split(size)[rank]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _join(grad, *ctx.place), None, None, None


class _Join(torch.autograd.Function):
    """Every rank's rows, as a replicated tensor."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: str, rank: int, size: int) -> Tensor:
        ctx.place = group, rank, size
        joined: Tensor = shmem.all_gather.default(x, group)
        return joined

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _share(grad, *ctx.place), None, None, None


_share: Callable[..., Tensor] = _Share.apply
_join: Callable[..., Tensor] = _Join.apply

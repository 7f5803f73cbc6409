"""The hooks of our styles, which choose at each call between the fused path and torch's own hooks.

Like torch's, they leave the module's class and its `forward` alone.
"""

import copy
import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from shmem_ops._layers import linear, quantised, sharded, shared_gather, unfused
from shmem_ops._torch_compat import dtensor, modules

# Hooks from these modules ignore a layer's input, and whether its output is partial.
_INDIFFERENT = (
    __name__,
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel.style",
)
# So does `FlopCounterMode`'s on a layer. On a block, it hooks the gathered input.
_INDIFFERENT_ON_LAYERS = (*_INDIFFERENT, "torch.utils.module_tracker")


@dataclass(frozen=True)
class _Installed:
    layout: sharded.Layout
    pre_hook_id: int


class _Computed:
    """Takes the input's place, so that the one function that `forward` calls returns ``out``."""

    def __init__(self, out: Tensor) -> None:
        self.out = out

    @classmethod
    def __torch_function__(cls, _func: Any, _types: Any, args: Any, kwargs: Any = None) -> Any:
        return args[0].out


def install_on_layer(module: nn.Module, layout: sharded.Layout, obstacle: str | None) -> None:
    """Wraps the two hooks that torch's style has just registered."""
    stock_before, stock_after = modules.take_newest_hooks(module)

    def before(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if not args and "input" in kwargs:
            kwargs = dict(kwargs)
            args = (kwargs.pop("input"),)
        x = args[0]
        reason = obstacle or sharded.layout_obstacle(module, layout, x)
        if not reason and (kwargs or len(args) > 1):
            reason = "a layer takes more than one argument"
        if not reason:
            # Unlike the layouts, hooks and classes may differ between ranks.
            reason = _layer_obstacle(module, x)
            if (out := sharded.attempt(module, layout, x, reason)) is not None:
                return (_Computed(out),), kwargs
        unfused.note(layout.operator(module), reason or unfused.DECLINED)
        x = stock_before(module, (_with_whole_shape(module, layout, x), *args[1:]))
        return x if isinstance(x, tuple) else (x,), kwargs

    def after(module: nn.Module, args: Any, out: Any) -> Any:
        return out if args and isinstance(args[0], _Computed) else stock_after(module, args, out)

    handle = module.register_forward_pre_hook(before, with_kwargs=True)
    module.register_forward_hook(after)
    if not obstacle:
        vars(module)["_shmem_style"] = _Installed(layout, handle.id)


def install_on_block(module: nn.Module, mesh: DeviceMesh, style: Any, key: int | str) -> None:
    """For a `PrepareModuleInput` that gathers the argument at the position or keyword ``key``."""
    place, others = linear.Place.of("parallel", mesh), copy.copy(style)
    if isinstance(key, int):
        given = style.input_layouts[key]
        others.input_layouts = (*style.input_layouts[:key], None, *style.input_layouts[key + 1 :])
    else:
        given = style.input_kwarg_layouts[key]
        others.input_kwarg_layouts = {**style.input_kwarg_layouts, key: None}

    def before(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        args, kwargs = others._prepare_input_kwarg_fn(args, kwargs, mesh)
        if isinstance(key, int):
            return (*args[:key], prepare(module, args[key]), *args[key + 1 :]), kwargs
        return args, {**kwargs, key: prepare(module, kwargs[key])} if key in kwargs else kwargs

    def prepare(block: nn.Module, x: Any) -> Any:
        if isinstance(x, Tensor) and not isinstance(x, DTensor):
            x = DTensor.from_local(x, mesh, [given], run_check=False)
        if layers := _readers(block, x, place):
            reason = _observer(block, pre_hook_id, _INDIFFERENT)
            for layer in layers:
                reason = reason or sharded.layout_obstacle(layer, layer._shmem_style.layout, x)
                reason = reason or _layer_obstacle(layer, x)
                if not reason and quantised.is_torchao(layer.weight):
                    reason = "quantised layers share a gather"
                if not reason and layer.weight.dtype != layers[0].weight.dtype:
                    reason = "layers that share a gather differ in type"
            if reason:
                unfused.decline(x, place.group)
            else:
                parameters = [p for layer in layers for p in (layer.weight, layer.bias)]
                where = x.placements[0].dim, place.group
                fused = functools.partial(shared_gather.gather, x, *where, *parameters)
                if (whole := unfused.unless_declined(x, None, fused)) is not None:
                    return whole
            unfused.note("allgather_matmul", reason or unfused.DECLINED)
        return style._prepare_input_arg(x, mesh, given, Replicate())

    pre_hook_id = module.register_forward_pre_hook(before, with_kwargs=True).id


def _readers(block: Any, x: Any, place: linear.Place) -> list[Any]:
    """The block's own column layers that could take ``x``, if that is a shard to be gathered."""
    if not isinstance(x, DTensor) or dtensor.shard_dim(x.placements[0]) is None:
        return []
    return [
        layer
        for layer in block.children()
        if hasattr(layer, "_shmem_style")
        and layer._shmem_style.layout.columnwise
        and layer._shmem_style.layout.input.is_replicate()
        and layer._shmem_style.layout.place.group == place.group
        and layer.in_features == x.shape[-1]
    ]


def _layer_obstacle(module: Any, x: Tensor) -> str | None:
    installed: _Installed = module._shmem_style
    if "forward" in module.__dict__:
        return "a layer's forward method has been replaced"
    return _observer(
        module, installed.pre_hook_id, _INDIFFERENT_ON_LAYERS
    ) or sharded.module_obstacle(module, installed.layout, x)


def _observer(module: nn.Module, pre_hook_id: int, indifferent: tuple[str, ...]) -> str | None:
    """What would see the DTensors that torch's styles pass, which the fused path never makes."""
    is_watched = False
    for hook in modules.hooks_after(module, pre_hook_id):
        is_watched |= not (getattr(hook, "__module__", None) or "").startswith(indifferent)
    # A checkpoint must be recomputed on the path that it took, though the hook has gone since.
    if not torch.compiler.is_compiling() and modules.saved_tensors_hooks():
        if not modules.is_in_backward():
            vars(module)["_shmem_was_watched"] = is_watched
        is_watched |= vars(module).get("_shmem_was_watched", False)
    return "a hook watches a layer" if is_watched else None


def _with_whole_shape(module: Any, layout: sharded.Layout, x: Any) -> Any:
    """Left to itself, DTensor would take every rank's features to be as many as this rank's."""
    if isinstance(module, nn.Linear) and module.in_features % layout.place.ranks:
        is_local = isinstance(x, Tensor) and not isinstance(x, DTensor)
        if is_local and sharded.sharded_dim(layout.input, x.dim()) == x.dim() - 1:
            like = torch.empty(*x.shape[:-1], module.in_features, device="meta")
            whole: dict[str, Any] = {"shape": like.shape, "stride": like.stride()}
            return DTensor.from_local(x, layout.mesh, [layout.input], run_check=False, **whole)
    return x

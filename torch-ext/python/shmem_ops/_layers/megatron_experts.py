"""Runs Megatron-core's expert-parallel `MoELayer` on the operators for top-k choices.

Its router and shared experts stay its own. Plain gated experts run inside `moe_ffn`, and any others
run themselves, between `moe_dispatch` and `moe_combine`.
"""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shmem_ops._layers import unfused
from shmem_ops._ops import local
from shmem_ops._ops._rules import shmem
from shmem_ops._torch_compat import modules

_ACTIVATIONS = {functional.silu: "silu", functional.gelu: "gelu", functional.relu: "relu"}
# Options that change how tokens reach their experts.
_UNFUSED_OPTIONS = [
    *["moe_pad_expert_input_to_capacity", "moe_apply_probs_on_input", "moe_latent_size"],
    *["moe_shared_expert_overlap", "overlap_moe_expert_parallel_comm", "fp8", "fp4"],
    *["enable_cuda_graph", "external_cuda_graph"],
]
# Options that make an expert more than a gated MLP.
_EXPERT_OPTIONS = [
    *["add_bias_linear", "activation_func_clamp_value", "glu_linear_offset", "delay_wgrad_compute"],
]


def patch() -> None:
    layer = importlib.import_module("megatron.core.transformer.moe.moe_layer").MoELayer
    if not hasattr(layer.forward, "_shmem_ops"):
        layer.forward = _fusing(layer.forward)


def _fusing(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.config.expert_model_parallel_size == 1:
            return stock(self, hidden_states, *args, **kwargs)
        others = [*args, *(own for name, own in kwargs.items() if name != "padding_mask")]
        if reason := _obstacle(self, hidden_states, others):
            unfused.note("moe_ffn", reason)
            return stock(self, hidden_states, *args, **kwargs)
        run = functools.partial(_forward, self, padding_mask=kwargs.get("padding_mask"))
        if getattr(self, "moe_layer_recompute", False):
            checkpoint = importlib.import_module("megatron.core.tensor_parallel").checkpoint
            return checkpoint(run, False, hidden_states), None
        return run(hidden_states), None

    vars(forward)["_shmem_ops"] = True
    return forward


def _obstacle(layer: Any, x: Tensor, others: list[Any]) -> str | None:
    """It depends on the configuration alone, and so is the same on all ranks."""
    config = layer.config
    for option in _UNFUSED_OPTIONS:
        if getattr(config, option, None):
            return f"a Megatron MoE layer has {option}"
    if getattr(config, "cuda_graph_impl", "none") != "none" or any(x is not None for x in others):
        return "a Megatron MoE layer is run in parts"
    if config.expert_tensor_parallel_size > 1:
        return "a Megatron MoE layer's experts are tensor-parallel"
    if layer.training and config.tensor_model_parallel_size > 1 and not config.sequence_parallel:
        return "a Megatron MoE layer has tensor parallelism without sequence parallelism"
    return None if x.dtype in local.FLOATS else f"a Megatron MoE layer's input is {x.dtype}"


def _forward(layer: Any, hidden: Tensor, padding_mask: Tensor | None) -> Tensor:
    config, x = layer.config, hidden.flatten(0, -2)
    group = layer.token_dispatcher.ep_group.group_name
    masks = [] if padding_mask is None else [padding_mask.transpose(0, 1).bool()]
    probs, is_chosen = layer.router(hidden, *masks)
    # A token that the router has dropped has fewer choices.
    is_slot, ids = is_chosen.float().topk(config.moe_router_topk)
    weights, ids = probs.gather(1, ids).float(), ids.where(is_slot > 0, -1)
    out = None
    # Hooks may differ between ranks.
    if stacked := _gated_weights(layer.experts, config, x):
        options = {"group": group, "activation": _ACTIVATIONS[config.activation_func]}
        fused = functools.partial(shmem.moe_ffn.default, x, ids, weights, *stacked, **options)
        out = unfused.unless_declined(x, None, fused)
    else:
        unfused.decline(x, group)
    if out is None:
        rows, counts, handle = shmem.moe_dispatch.default(x, ids, config.num_moe_experts, group)
        takes_probs = "permuted_probs" in inspect.signature(layer.experts.forward).parameters
        ones = [probs.new_ones(len(rows))] if takes_probs else []
        y, bias = layer.experts(rows, counts.cpu(), *ones)
        out = shmem.moe_combine.default(y if bias is None else y + bias, weights, handle, group)
    out = out.view_as(hidden)
    if not layer.use_shared_expert:
        return out
    # Releases that can recompute them have a method for it.
    shared: Tensor = getattr(layer, "shared_experts_compute", layer.shared_experts)(hidden)
    return out + shared


def _gated_weights(experts: Any, config: Any, x: Tensor) -> list[Tensor]:
    """`moe_ffn`'s two weights, or none if the experts must run themselves."""
    if (
        not config.gated_linear_unit
        or config.activation_func not in _ACTIVATIONS
        # Megatron's fused GELU is the tanh approximation.
        or (config.bias_activation_fusion and config.activation_func is functional.gelu)
        or any(getattr(config, option, None) for option in _EXPERT_OPTIONS)
        # The distributed optimizer gathers parameters in such hooks.
        or any(map(modules.has_hooks, experts.modules()))
        or any(unfused.operand_obstacle(x, own, None) for own in experts.parameters())
    ):
        return []
    count, width = experts.num_local_experts, config.hidden_size
    if type(experts).__name__ == "GroupedMLP":
        return [experts.weight1.view(count, width, -1), experts.weight2.view(count, -1, width)]
    # Stacking copies every expert, which only a training step repays.
    if type(experts).__name__ != "SequentialMLP" or not torch.is_grad_enabled():
        return []
    pairs = [(own.linear_fc1, own.linear_fc2) for own in experts.local_experts]
    if any(len(list(own.parameters())) != 1 for pair in pairs for own in pair):
        return []
    return [torch.stack([own.weight for own in side]).mT for side in zip(*pairs, strict=True)]

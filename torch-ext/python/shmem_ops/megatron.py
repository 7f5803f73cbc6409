"""Makes Megatron-core's two parallel linear layers use the fused operators.

Megatron's own `forward` methods still run. We replace the functions that they call to multiply and
to communicate, and so see every option. One that we do not know must be at its default.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shmem_ops._layers import frameworks, linear, megatron_experts, unfused
from shmem_ops._ops import local
from shmem_ops._ops._linear_backward import Exchange, is_differentiated

__all__ = ["patch"]

_LINEARS = ["linear_with_frozen_weight", "linear_with_grad_accumulation_and_async_allreduce"]
_LINEAR_PARAMETERS = [
    *["input", "weight", "bias", "gradient_accumulation_fusion", "allreduce_dgrad"],
    *["sequence_parallel", "grad_output_buffer", "wgrad_deferral_limit"],
]
_REDUCTIONS = {
    "reduce_scatter_to_sequence_parallel_region": Exchange.SCATTER_OUTPUT,
    "reduce_from_tensor_model_parallel_region": Exchange.SUM_OUTPUT,
}
_GATHER = "gather_from_tensor_model_parallel_region"
_SPLIT = "scatter_to_tensor_model_parallel_region"
_OPERATORS = {
    Exchange.GATHER_INPUT: "allgather_matmul",
    Exchange.SCATTER_OUTPUT: "matmul_reduce_scatter",
    Exchange.SUM_INPUT_GRADIENT: "matmul_allreduce",
    Exchange.SUM_OUTPUT: "matmul_allreduce",
}


def patch() -> None:
    """Call it before building the model. Calling it again changes nothing."""
    layers: Any = frameworks.load(
        "megatron",
        "megatron-core",
        "0.12 to 0.21",
        "megatron.core.tensor_parallel.layers",
        parameters=dict.fromkeys(_LINEARS, _LINEAR_PARAMETERS)
        | {
            name: ["input_"]
            for name in [*_REDUCTIONS, _GATHER, _SPLIT, "RowParallelLinear.forward"]
        },
        uses={"RowParallelLinear.forward": ["_forward_impl", *_REDUCTIONS]},
    )
    if hasattr(layers, "_shmem_ops"):
        return
    replacements: dict[str, Callable[[_Call], Any]] = {_GATHER: _gather, _SPLIT: _split}
    replacements |= dict.fromkeys(_LINEARS, _multiply)
    replacements |= {name: functools.partial(_reduce, how) for name, how in _REDUCTIONS.items()}
    for name, replacement in replacements.items():
        setattr(layers, name, _replacing(getattr(layers, name), replacement))
    row = layers.RowParallelLinear
    # A method from 0.14 on, and until then an attribute that holds one of the two functions.
    own = [vars(row).get("_forward_impl"), *(getattr(layers, name) for name in _LINEARS)]
    row.forward = _deferring_the_product(row.forward, own)
    # Adding into `main_grad` no longer takes APEX, even for a layer that cannot be fused.
    if not layers._grad_accum_fusion_available:
        layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(
            wgrad_gemm_accum_fp32=_accumulate, wgrad_gemm_accum_fp16=_accumulate
        )
    layers._grad_accum_fusion_available = layers._shmem_ops = True
    megatron_experts.patch()


@dataclass
class _Call:
    """A call of one of Megatron's functions."""

    stock: Callable[..., Any]
    arguments: dict[str, Any]
    # Why it cannot be fused, if it sets an option that we do not know.
    obstacle: str | None

    def run_stock(self, **changes: Any) -> Any:
        return self.stock(**{**self.arguments, **changes})

    def place(self) -> linear.Place | None:
        """``None`` if there is nobody to communicate with."""
        group: dist.ProcessGroup | None = self.arguments.get(
            "tp_group", self.arguments.get("group")
        )
        if group is None:
            from megatron.core import parallel_state  # type: ignore[import-untyped]

            group = parallel_state.get_tensor_model_parallel_group(check_initialized=False)
        if group is None or group.size() == 1:
            return None
        return linear.Place(group.group_name, group.rank(), group.size())


@dataclass
class _RowInput:
    """What a row layer's `forward` carries in place of its input, until it reduces the product."""

    x: Tensor
    product: _Call | None = None

    @property
    def dtype(self) -> torch.dtype:
        return self.x.dtype


def _replacing(stock: Callable[..., Any], replacement: Callable[[_Call], Any]) -> Any:
    parameters = inspect.signature(stock).parameters
    names, known = list(parameters), {*_LINEAR_PARAMETERS, "input_", "group", "tp_group"}
    unknown = {name: parameters[name].default for name in names if name not in known}

    @functools.wraps(stock)
    def call(*args: Any, **kwargs: Any) -> Any:
        arguments, obstacle = dict(zip(names, args, strict=False), **kwargs), None
        for name, default in unknown.items():
            value = arguments.get(name, default)
            if isinstance(value, Tensor) or value != default:
                obstacle = f"a Megatron layer sets {name}"
        return replacement(_Call(stock, arguments, obstacle))

    return call


def _deferring_the_product(stock: Callable[..., Any], own_impls: list[Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def forward(layer: Any, input_: Tensor, *args: Any, **kwargs: Any) -> Any:
        impl = getattr(layer._forward_impl, "__func__", layer._forward_impl)
        if layer.explicit_expert_comm:
            return stock(layer, input_, *args, **kwargs)
        if layer.config._cpu_offloading_context is not None:
            reason = "Megatron offloads activations"
        elif impl not in own_impls:
            reason = f"{type(layer).__name__} has a _forward_impl of its own"
        else:
            return stock(layer, _RowInput(input_), *args, **kwargs)
        exchange = Exchange.SCATTER_OUTPUT if layer.sequence_parallel else Exchange.SUM_OUTPUT
        unfused.note(_OPERATORS[exchange], reason)
        return stock(layer, input_, *args, **kwargs)

    return forward


def _multiply(call: _Call) -> Any:
    x = call.arguments["input"]
    if isinstance(x, _RowInput):
        return _RowInput(x.x, call)
    exchange = Exchange.SUM_INPUT_GRADIENT if call.arguments["allreduce_dgrad"] else Exchange.NONE
    if call.arguments["sequence_parallel"]:
        exchange = Exchange.GATHER_INPUT
    out = _fused(call, x, exchange, call)
    return call.run_stock() if out is None else out


def _reduce(exchange: Exchange, call: _Call) -> Any:
    row = call.arguments["input_"]
    if not isinstance(row, _RowInput) or row.product is None:
        return call.run_stock()
    out = _fused(row.product, row.x, exchange, call)
    return call.run_stock(input_=row.product.run_stock(input=row.x)) if out is None else out


def _fused(product: _Call, x: Tensor, exchange: Exchange, collective: _Call) -> Tensor | None:
    """The layer's output, or ``None`` if it has to take Megatron's own path."""
    weight, bias = product.arguments["weight"], product.arguments["bias"]
    place = None if exchange is Exchange.NONE else collective.place()
    reason = product.obstacle or collective.obstacle or unfused.operand_obstacle(x, weight, bias)
    sink = _Sink(
        weight,
        product.arguments["gradient_accumulation_fusion"],
        product.arguments.get("grad_output_buffer"),
        product.arguments.get("wgrad_deferral_limit") or 0,
    )
    if place is None:
        if reason:
            return None
        return linear.linear(x, weight, bias, Exchange.NONE, "", sink.take, sink.defers)
    fused = functools.partial(
        linear.linear, x, weight, bias, exchange, place.group, sink.take, sink.defers
    )
    out = _on_all_ranks(x, place, reason, fused, exchange is Exchange.SUM_INPUT_GRADIENT)
    if out is None:
        unfused.note(_OPERATORS[exchange], reason or unfused.DECLINED)
    return out


def _on_all_ranks(
    x: Tensor,
    place: linear.Place,
    obstacle: str | None,
    fused: Callable[[], Tensor],
    only_later: bool,
) -> Tensor | None:
    """``fused()`` unless any rank has an obstacle. It may send nothing until its backward pass."""
    if only_later and not is_differentiated(x):
        return None if obstacle else fused()
    if obstacle:
        unfused.decline(x, place.group)
        return None
    return unfused.unless_declined(x, place.group if only_later else None, fused)


def _gather(call: _Call) -> Any:
    x = call.arguments["input_"]
    out = _move_features(linear.gather_features, x, call)
    return call.run_stock() if out is None else out


def _split(call: _Call) -> Any:
    row = call.arguments["input_"]
    if not isinstance(row, _RowInput):
        return call.run_stock()
    out = _move_features(linear.split_features, row.x, call)
    return _RowInput(call.run_stock(input_=row.x) if out is None else out)


def _move_features(
    move: Callable[[Tensor, linear.Place], Tensor], x: Tensor, call: _Call
) -> Tensor | None:
    if (place := call.place()) is None:
        return None
    obstacle = call.obstacle or unfused.operand_obstacle(x, x, None)
    return _on_all_ranks(x, place, obstacle, lambda: move(x, place), move is linear.split_features)


@dataclass
class _Sink:
    """Where a weight's gradient goes: to autograd, into ``main_grad``, or to Megatron for later."""

    weight: Any
    into_main_grad: bool
    deferred: list[Tensor] | None
    deferral_limit: int

    def defers(self) -> bool:
        """Whether Megatron has asked for the output's gradient instead, and has room for it."""
        return self.deferred is not None and not 0 < self.deferral_limit <= len(self.deferred)

    def take(self, grad: Tensor, x: Tensor) -> Tensor | None:
        """Returns what autograd is to see."""
        weight = self.weight
        if self.deferred is not None and self.defers():
            self.deferred.append(grad)
        elif not self.into_main_grad:
            return local.outer(grad, x)
        else:
            if hasattr(weight, "__fsdp_param__"):
                weight.main_grad = weight.get_main_grad().zero_()
            _accumulate(x, grad, weight.main_grad)
        if not (self.into_main_grad and hasattr(weight, "grad_added_to_main_grad")):
            return None
        # Megatron's data parallelism learns that `main_grad` is ready from any gradient.
        weight.grad_added_to_main_grad = True
        is_read = getattr(weight, "zero_out_wgrad", False)
        return torch.zeros_like(weight) if is_read else torch.empty_like(weight)


def _accumulate(x: Tensor, grad: Tensor, main_grad: Tensor) -> None:
    """The product is not rounded to the factors' type on the way."""
    main_grad.add_(local.outer(grad, x, main_grad.dtype))

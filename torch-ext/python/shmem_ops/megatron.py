"""Makes Megatron-core's two parallel linear layers use the fused operators."""

import enum
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shmem_ops import (
    all_gather,
    allgather_matmul,
    matmul_allreduce,
    matmul_reduce_scatter,
)
from shmem_ops._layers import frameworks, linear, unfused
from shmem_ops._ops import local
from shmem_ops._ops._rules import autocasted

__all__ = ["patch"]

_SEAMS = {
    "ColumnParallelLinear.forward": "self input_ weight runtime_gather_output",
    "ColumnParallelLinear._forward_impl": "self input weight args kwargs",
    "RowParallelLinear.forward": "self input_",
    "RowParallelLinear._forward_impl": "self input weight args kwargs",
    "gather_from_tensor_model_parallel_region": "input_ group",
    # What `_forward_impl` passes its arguments to.
    "linear_with_grad_accumulation_and_async_allreduce": (
        "input weight bias gradient_accumulation_fusion allreduce_dgrad sequence_parallel "
        "grad_output_buffer wgrad_deferral_limit async_grad_allreduce tp_group"
    ),
}


def patch() -> None:
    """Call it before building the model. Calling it again changes nothing."""
    layers: Any = frameworks.load(
        "megatron", "megatron-core", "0.16", "megatron.core.tensor_parallel.layers", _SEAMS
    )
    if hasattr(layers, "_shmem_ops"):
        return
    multiply = functools.wraps(layers.ColumnParallelLinear._forward_impl)(_forward_impl)
    layers.ColumnParallelLinear._forward_impl = layers.RowParallelLinear._forward_impl = multiply
    layers.RowParallelLinear.forward = _fusing_rows(layers.RowParallelLinear.forward)
    layers.gather_from_tensor_model_parallel_region = _gather_features
    # We add into `main_grad` ourselves, so that no longer takes APEX.
    layers._grad_accum_fusion_available = layers._shmem_ops = True


class _Exchange(enum.Enum):
    NONE = enum.auto()
    GATHER_INPUT = enum.auto()
    SUM_INPUT_GRADIENT = enum.auto()
    SCATTER_OUTPUT = enum.auto()
    SUM_OUTPUT = enum.auto()


def _forward_impl(
    layer: Any,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gradient_accumulation_fusion: bool,
    allreduce_dgrad: bool,
    sequence_parallel: bool,
    grad_output_buffer: list[Tensor] | None = None,
    wgrad_deferral_limit: int | None = 0,
    async_grad_allreduce: None = None,
    tp_group: dist.ProcessGroup | None = None,
) -> Tensor:
    exchange = _Exchange.SUM_INPUT_GRADIENT if allreduce_dgrad else _Exchange.NONE
    if sequence_parallel:
        exchange = _Exchange.GATHER_INPUT
    sink = _Sink(weight, gradient_accumulation_fusion, grad_output_buffer, wgrad_deferral_limit)
    return _apply(input, weight, bias, exchange, layer.tp_group, sink)


def _fusing_rows(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def forward(layer: Any, input_: Tensor) -> Any:
        group = layer.tp_group
        if layer.explicit_expert_comm or group is None or group.size() == 1:
            return stock(layer, input_)
        if layer.config._cpu_offloading_context is not None:
            out, bias = stock(layer, input_)
            operator = "matmul_reduce_scatter" if layer.sequence_parallel else "matmul_allreduce"
            unfused.note(out, group.group_name, operator, "Megatron offloads activations")
            return out, bias
        if not layer.input_is_parallel:
            input_ = linear.split_features(input_, _place(group))
        added, returned = (None, layer.bias) if layer.skip_bias_add else (layer.bias, None)
        exchange = _Exchange.SCATTER_OUTPUT if layer.sequence_parallel else _Exchange.SUM_OUTPUT
        sink = _Sink(layer.weight, layer.gradient_accumulation_fusion)
        return _apply(input_, layer.weight, added, exchange, group, sink), returned

    return forward


def _gather_features(input_: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    if group is None or group.size() == 1:
        return input_
    return linear.gather_features(input_, _place(group))


def _place(group: dist.ProcessGroup) -> linear.Place:
    return linear.Place(group.group_name, group.rank(), group.size())


class _Sink:
    """Where a weight's gradient goes: to autograd, into ``main_grad``, or to Megatron for later."""

    def __init__(
        self,
        weight: Any,
        into_main_grad: bool,
        deferred: list[Tensor] | None = None,
        deferral_limit: int | None = 0,
    ) -> None:
        self.weight, self.into_main_grad = weight, into_main_grad
        self.deferred, self.deferral_limit = deferred, deferral_limit

    def defer(self, grad: Tensor) -> bool:
        """Leaves the output's gradient for Megatron, if it has asked for that and has room."""
        if self.deferred is None or 0 < (self.deferral_limit or 0) <= len(self.deferred):
            return False
        self.deferred.append(grad)
        return True

    def take(self, grad: Tensor, x: Tensor) -> Tensor | None:
        """Returns what autograd is to see."""
        weight = self.weight
        if not self.into_main_grad:
            return local.outer(grad, x)
        if hasattr(weight, "__fsdp_param__"):
            weight.main_grad = weight.get_main_grad().zero_()
        weight.main_grad.add_(local.outer(grad, x, weight.main_grad.dtype))
        return self.placeholder()

    def placeholder(self) -> Tensor | None:
        """Megatron's data parallelism learns that ``main_grad`` is ready from any gradient."""
        if not (self.into_main_grad and hasattr(self.weight, "grad_added_to_main_grad")):
            return None
        self.weight.grad_added_to_main_grad = True
        is_read = getattr(self.weight, "zero_out_wgrad", False)
        return torch.zeros_like(self.weight) if is_read else torch.empty_like(self.weight)


def _apply(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    exchange: _Exchange,
    group: dist.ProcessGroup | None,
    sink: _Sink,
) -> Tensor:
    x, weight, bias = map(autocasted, (x, weight, bias))
    out: Tensor = _Linear.apply(x, weight, bias, exchange, group, sink)  # type: ignore[no-untyped-call]
    return out


class _Linear(torch.autograd.Function):
    """The operators' own gradients would round the weight's before it reached ``main_grad``."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        exchange: _Exchange,
        group: dist.ProcessGroup | None,
        sink: _Sink,
    ) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.exchange, ctx.group, ctx.sink = exchange, group, sink
        if exchange is _Exchange.GATHER_INPUT:
            return allgather_matmul(x, weight.t(), group, bias, gather_output=False)[0]
        if exchange is _Exchange.SCATTER_OUTPUT:
            return matmul_reduce_scatter(x, weight.t(), group, bias)
        if exchange is _Exchange.SUM_OUTPUT:
            return matmul_allreduce(x, weight.t(), group, bias)
        return local.matmul(x, weight.t(), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), exchange, group = ctx.saved_tensors, ctx.exchange, ctx.group
        # With sequence parallelism a row layer's is partial, and Megatron sums it.
        grad_bias = local.rows(grad).sum(0) if ctx.needs_input_grad[2] else None
        if exchange is _Exchange.GATHER_INPUT:
            grad_x = matmul_reduce_scatter(grad, weight, group)
        elif exchange is _Exchange.SUM_INPUT_GRADIENT:
            grad_x = matmul_allreduce(grad, weight, group)
        elif exchange is _Exchange.SCATTER_OUTPUT:
            grad_x, grad = allgather_matmul(grad, weight, group, gather_output=x is not None)
        else:
            grad_x = local.matmul(grad, weight)

        if x is None:
            grad_weight = None
        elif ctx.sink.defer(grad):
            grad_weight = ctx.sink.placeholder()
        else:
            whole = all_gather(x, group) if exchange is _Exchange.GATHER_INPUT else x
            grad_weight = ctx.sink.take(grad, whole)
        return grad_x, grad_weight, grad_bias, None, None, None

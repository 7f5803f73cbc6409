"""A whole expert-parallel layer of gated MLPs."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shmem_ops._ops import _cases, _expert_cases, _rules, _top_k, _top_k_cases, local
from shmem_ops._ops._backward import refuse
from shmem_ops._ops._cases import Case, Shape
from shmem_ops._ops._operator import Operator, count_flops
from shmem_ops._ops._quantised import QuantisedWeight
from shmem_ops._ops._rules import Call, Named, shmem
from shmem_ops._runtime.collectives import Collectives
from shmem_ops._runtime.groups import GroupLike, in_step, name_of, resolve

_aten = torch.ops.aten
# Each function, and its gradient given that of its result and its input.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "silu": (functional.silu, _aten.silu_backward),
    "gelu": (functional.gelu, _aten.gelu_backward),
    "relu": (functional.relu, lambda grad, x: _aten.threshold_backward(grad, x, 0)),
}
_wide_matmul = functools.partial(local.matmul, out_dtype=torch.float32)
_TENSORS = ("x", "expert_ids", "weights", "gate_up", "down", "gate_up_scale", "down_scale")


@in_step
def moe_ffn(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    group: GroupLike = None,
    gate_up_scale: Tensor | None = None,
    down_scale: Tensor | None = None,
    *,
    activation: str = "silu",
    max_tokens: int = 0,
) -> Tensor:
    """Each token's weighted sum of ``(activation(x @ gate) * (x @ up)) @ down`` over its experts.

    Args:
        x: ``[T, H]``. T may differ between ranks.
        expert_ids: ``[T, k]``, int32 or int64. Experts are numbered rank by rank, and -1 is none.
        weights: ``[T, k]``, in float32 or the type of ``x``.
        gate_up: This rank's experts' ``[E, H, 2 * I]``, the gate's columns first.
        down: ``[E, I, H]``. Either may be a transposed view.
        group: A process group, its name, a 1-D mesh, or ``None`` for the default group.
        gate_up_scale: For a quantised ``gate_up``: each expert's ``b_scale``, stacked.
        down_scale: The same for ``down``.
        activation: ``"silu"``, ``"gelu"`` or ``"relu"``.
        max_tokens: If not 0, a bound on every rank's T. The host then never waits for the device.
    """
    name = name_of("moe_ffn", group)
    out: Tensor = shmem.moe_ffn.default(
        *(x, expert_ids, weights, gate_up, down, name, gate_up_scale, down_scale),
        activation=activation,
        max_tokens=max_tokens,
    )
    return out


def _expert(call: Call, name: str, expert: int) -> Tensor | QuantisedWeight:
    """One expert's weight."""
    weight: Tensor = getattr(call, name)[expert]
    scale = getattr(call, f"{name}_scale")
    return weight if scale is None else QuantisedWeight(weight, scale[expert])


def _product(
    rows: Tensor, weight: Tensor | QuantisedWeight, multiply: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    return multiply(rows, weight) if isinstance(weight, Tensor) else weight.product(rows)


def _input_gradient(grad: Tensor, weight: Tensor | QuantisedWeight, dtype: torch.dtype) -> Tensor:
    if isinstance(weight, Tensor):
        return local.matmul(grad, weight.t(), out_dtype=dtype)
    return weight.input_gradient(grad.to(dtype))


def _trains(call: Call, weight: Tensor) -> bool:
    return call.trains_experts and weight.is_floating_point()


def _gradient(call: Call, grad: Tensor) -> Named:
    names = ("x", "weights", "gate_up", "down")
    for scale in sorted(call.needs & {"gate_up_scale", "down_scale"}):
        reason = f"{scale} has no gradient: pass {scale}.detach()"
        refuse(call, "moe_ffn", grad, reason, peers_call=bool(call.needs & {*names}))
    tensors, trains = (getattr(call, name) for name in _TENSORS), bool(call.needs & {*names[2:]})
    found = shmem._moe_ffn_backward(grad, *tensors, call.group, call.activation, trains)
    return {name: own for name, own in zip(names, found, strict=True) if name in call.needs}


# An operator, because compilers cannot trace a loop over counts.
_rules.library.define(
    "_moe_ffn_backward(Tensor grad, Tensor x, Tensor expert_ids, Tensor weights, Tensor gate_up, "
    "Tensor down, Tensor? gate_up_scale, Tensor? down_scale, str group, str activation, "
    "bool trains_experts) -> (Tensor, Tensor, Tensor, Tensor)"
)


@_rules.shapes("_moe_ffn_backward")
def _empty_gradients(call: Call) -> tuple[Tensor, ...]:
    """The experts' are laid out like them, so that autograd can keep them without a copy."""
    pair = (call.gate_up, call.down)
    experts = (torch.empty_like(own) if _trains(call, own) else own.new_empty(0) for own in pair)
    return call.x.new_empty(call.x.shape), call.weights.new_empty(call.weights.shape), *experts


@_rules.gradient("_moe_ffn_backward")
def _second_gradient(*_arguments: Any) -> Named:
    remedy = "write the layer with moe_dispatch and moe_combine, which have one"
    raise RuntimeError(f"shmem.moe_ffn has no second derivative: {remedy}")


@torch.library.impl(_rules.library, "_moe_ffn_backward", "CompositeExplicitAutograd")
def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    """Makes the first matmul again, as forward kept nothing but its arguments."""
    call = Call(**_rules.by_name("_moe_ffn_backward", arguments, {}))
    x, (activate, slope_of) = call.x, _ACTIVATIONS[call.activation]
    routing = (call.expert_ids, len(call.down) * resolve(call.group).size, call.group)
    pairs, counts, handle = shmem.moe_dispatch(torch.cat([x, call.grad], 1), *routing)
    is_slot = _top_k.slots_of_rows(handle, call.group, len(pairs))
    factors = shmem.moe_dispatch(call.weights.float(), *routing)[0]
    factors = factors.where(is_slot, 0).sum(1, keepdim=True)
    grad_rows, slopes = x.new_empty(len(pairs), x.shape[1]), torch.empty_like(factors).float()
    grad_experts, end = _empty_gradients(call)[2:], 0
    for expert, count in enumerate(counts.tolist()):
        own = slice(end, end := end + count)
        if not count:
            for stacked in filter(len, grad_experts):
                stacked[expert].zero_()
            continue
        rows, grad = pairs[own].tensor_split(2, 1)
        gate_up, down = (_expert(call, name, expert) for name in ("gate_up", "down"))
        gate, up = _product(rows, gate_up, _wide_matmul).tensor_split(2, 1)
        active, grad_hidden = activate(gate), _input_gradient(grad, down, torch.float32)
        hidden = active * up
        slopes[own] = (grad_hidden * hidden).sum(1, keepdim=True)
        grad_hidden *= factors[own]
        grad_both = torch.cat([slope_of(grad_hidden * up, gate), grad_hidden * active], 1).to(
            x.dtype
        )
        grad_rows[own] = _input_gradient(grad_both, gate_up, x.dtype)
        if _trains(call, call.gate_up):
            _store_outer(grad_experts[0][expert], rows, grad_both)
        if _trains(call, call.down):
            _store_outer(grad_experts[1][expert], (hidden * factors[own]).to(x.dtype), grad)
    grad_x = _top_k.sum_slots(grad_rows, handle, call.group, len(x))
    grad_weights = _top_k.sum_slots(slopes.where(is_slot, 0), handle, call.group, len(x))
    return grad_x, grad_weights.to(call.weights.dtype), *grad_experts


def _store_outer(out: Tensor, left: Tensor, right: Tensor) -> None:
    out.copy_(local.outer(right, left).t() if out.stride(0) == 1 else local.outer(left, right))


def _on_process_group(call: Call, collectives: Collectives, out: Tensor) -> None:
    choices = _top_k.Choices(collectives, call.expert_ids, len(call.down), call.max_tokens)
    rows, activate = choices.dispatch(call.x), _ACTIVATIONS[call.activation][0]
    for expert, own in enumerate(rows.split(choices.counts.tolist())):
        if len(own):
            gate_up, down = (_expert(call, name, expert) for name in ("gate_up", "down"))
            gate, up = _product(own, gate_up, torch.mm).float().tensor_split(2, 1)
            own.copy_(_product((activate(gate) * up).to(own.dtype), down, torch.mm))
    out.copy_(choices.combine(rows, call.weights))


def stock(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Any,
    down: Any,
    exchange: _top_k_cases.Exchange = _top_k_cases.on_process_group,
    multiply: Callable[[Tensor, Any], Tensor] = torch.mm,
) -> Tensor:
    """The layer as users write it, on any all-to-all and any matmul."""
    routes = _top_k_cases.StockRouting(ids, exchange)
    rows = routes.dispatch(x)
    for expert, own in enumerate(rows.split(routes.counts.tolist())):
        if len(own):
            gate, up = multiply(own, gate_up[expert]).chunk(2, 1)
            own.copy_(multiply(functional.silu(gate).mul_(up), down[expert]))
    return routes.combine(rows, weights)


def _case(shape: Shape, like: Tensor, routing: str) -> Case:
    """K is the tokens' length, and N the experts' inner one."""
    (m, k, n), (x, ids, weights) = shape, _top_k_cases.tokens(shape, like, routing)
    gate_up, down = (
        _cases.weight(like, _expert_cases.EXPERTS, *own) for own in ((k, 2 * n), (n, k))
    )
    arguments = {"x": x, "expert_ids": ids, "weights": weights, "gate_up": gate_up, "down": down}
    sizes = {"routing": routing, "m": m, "k": k, "n": n}
    return Case(sizes, arguments, stock, 2 * _top_k_cases.sent_bytes(x, ids))


def _flops_unit(call: Call, out: Any) -> Any:
    """Of one H x I matmul on this rank's tokens. What its own experts get depends on the data."""
    return call.expert_ids.shape[1] * out.numel() * call.gate_up.shape[2]


Operator(
    moe_ffn,
    _on_process_group,
    _case,
    _expert_cases.ROUTINGS,
    gradient=_gradient,
    keep=lambda call, _out: {name: getattr(call, name) for name in _TENSORS},
    flops=lambda call, out: 3 * _flops_unit(call, out),
    roundings=3,
    explain_flags=["experts"],
).register()

# The first matmul again, both inputs' gradients, and perhaps both weights'.
count_flops(
    "_moe_ffn_backward", lambda call, out: (5 + 3 * call.trains_experts) * _flops_unit(call, out)
)

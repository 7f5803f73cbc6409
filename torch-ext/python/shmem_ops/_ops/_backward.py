"""What the operators' backward passes share. They are fused too: gathers and scatters swap places.

The conventions are Megatron's. An all-reduce's result is replicated, so its gradient passes back
unsummed, and a bias gets this rank's part of its gradient.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from shmem_ops import _native, _torch_compat
from shmem_ops._ops import local
from shmem_ops._ops._linear_backward import Exchange, linear_backward, with_summed_gradient
from shmem_ops._ops._quantised import QuantisedWeight
from shmem_ops._ops._rules import Call, shmem
from shmem_ops._runtime.groups import resolve


def keep_factors(call: Call, *_results: Tensor) -> dict[str, Any]:
    """Each factor is needed only for the other's gradient."""
    return {
        "a": call.a if "b" in call.needs else None,
        "b": call.b if "a" in call.needs else None,
        "b_scale": getattr(call, "b_scale", None) if "a" in call.needs else None,
        "b_is_transposed": bool(call.b.stride(-2) == 1),
    }


def refuse(call: Call, operator: str, grad: Tensor, reason: str, *, peers_call: bool) -> NoReturn:
    """Raises in a backward pass, and makes the other ranks raise if it has a call on the group.

    A turn that the peers do not take would pair with their next call.
    """
    if peers_call and not _torch_compat.is_traced(grad):
        raise RuntimeError(_native.refuse(operator, call.group, reason))
    raise RuntimeError(f"shmem.{operator}: {reason}")


def begin(
    call: Call, operator: str, grad: Tensor, *, exchanges: bool = False
) -> tuple[dict[str, Tensor], Tensor]:
    """The bias's gradient by name, and the product's in the factors' type.

    ``exchanges`` says whether the gradient of ``a`` takes a call on the group.
    """
    for scale in sorted(call.needs & {"a_scale", "b_scale"}):
        reason = (
            f"{scale} requires a gradient, but a quantised call has one only "
            f"for its bias and a floating-point a: pass {scale}.detach()"
        )
        refuse(call, operator, grad, reason, peers_call=exchanges and "a" in call.needs)
    found = {"bias": local.rows(grad).sum(0)} if "bias" in call.needs else {}
    return found, grad.to(call.dtype) if call.dtype.is_floating_point else grad


def of_one_term(call: Call, grad: Tensor) -> Tensor:
    """The gradient of one rank's term in a sum or an average."""
    return grad / resolve(call.group).size if getattr(call, "reduce_op", "") == "avg" else grad


def keep_extremes(call: Call, result: Tensor) -> dict[str, Any]:
    """Only a maximum or a minimum needs anything, to tell where it came from."""
    return {"x": call.x, "result": result} if call.reduce_op in ("max", "min") else {"result": None}


def of_extreme(call: Call, result: Tensor, grad: Tensor) -> Tensor:
    """The gradient of one rank's term in a max or a min. Ties share it, as in `torch.amax`."""
    is_chosen = call.x == result
    ties: Tensor = shmem.all_reduce(is_chosen.float(), call.group)
    return torch.div(grad * is_chosen, ties.to(grad.dtype))


def grad_b(call: Call, a: Tensor, grad: Tensor) -> Tensor:
    """Laid out like ``b``, so that autograd can keep it without a transposing copy."""
    return local.outer(grad, a).t() if call.b_is_transposed else local.outer(a, grad)


def factor_gradients(
    call: Call, exchange: Exchange, grad: Tensor, **options: Any
) -> dict[str, Tensor | None]:
    """The gradients of ``a`` and ``b``, from what `keep_factors` kept."""
    group = getattr(call, "group", "")
    if call.b is not None and not call.b.is_floating_point():
        weight = QuantisedWeight(call.b, call.b_scale)
        options.pop("x_is_shard", None)
        return {"a": _quantised_backward(exchange, group, grad, weight, **options)}
    found = linear_backward(
        exchange,
        group,
        grad,
        call.a,
        None if call.b is None else call.b.t(),
        lambda grad, a: grad_b(call, a, grad),
        comm_turn=getattr(call, "comm_turn", 0),
        is_additive=True,
        **options,
    )
    return dict(zip("ab", found, strict=True))


def _quantised_backward(
    exchange: Exchange,
    group: str,
    grad: Tensor,
    weight: QuantisedWeight,
    dim: int = 0,
    grad_gathered: Tensor | None = None,
) -> Any:
    """The input's gradient as in `linear_backward`. A quantised weight has none of its own."""
    if exchange is Exchange.SCATTER_OUTPUT:
        grad = shmem.all_gather(grad, group, gather_dim=dim)
    elif exchange is Exchange.SUM_OUTPUT:
        grad = with_summed_gradient(grad, group)
    term = weight.input_gradient(grad)
    if exchange is Exchange.GATHER_INPUT:
        term = term if grad_gathered is None else term + grad_gathered
        return shmem.reduce_scatter(term, group, scatter_dim=dim)
    return shmem.all_reduce(term, group) if exchange is Exchange.SUM_INPUT_GRADIENT else term


def keep_arrivals(call: Call, _out: Tensor, arrivals: Tensor | None = None) -> dict[str, Any]:
    """The arrivals are kept in place of ``a``, if they were returned."""
    a = arrivals if arrivals is not None and call.exchange_output else call.a
    return keep_factors(call) | {"a": a if "b" in call.needs else None, "b": call.b}


def accumulate(found: dict[str, Tensor], name: str, term: Tensor) -> None:
    found[name] = found[name] + term if name in found else term


def side_by_side(call: Call, x: Tensor) -> Tensor:
    """An all-to-all whose arrivals are joined on the last dimension."""
    return torch.cat(shmem.all_to_all(x, call.group).tensor_split(resolve(call.group).size), -1)

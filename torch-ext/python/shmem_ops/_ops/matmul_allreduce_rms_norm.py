"""A matmul and its all-reduce, then a residual and a root-mean-square norm."""

import torch
from torch import Tensor

from shmem_ops._ops import _cases, local
from shmem_ops._ops._backward import begin, factor_gradients, keep_factors
from shmem_ops._ops._cases import Case, Shape
from shmem_ops._ops._linear_backward import Exchange
from shmem_ops._ops._operator import Operator, flops_before_exchange
from shmem_ops._ops._pipeline import multiply_and_reduce
from shmem_ops._ops._rules import Call, Named, shmem
from shmem_ops._runtime.collectives import Collectives
from shmem_ops._runtime.groups import GroupLike, in_step, name_of

_NAME = "matmul_allreduce_rms_norm"
_EPS = 1e-6


@in_step
def matmul_allreduce_rms_norm(
    a: Tensor,
    b: Tensor,
    residual: Tensor,
    gamma: Tensor,
    group: GroupLike = None,
    bias: Tensor | None = None,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    *,
    eps: float = _EPS,
) -> tuple[Tensor, Tensor]:
    """Returns ``(rms_norm(h, gamma, eps), h)``, where ``h = matmul_allreduce(a, b) + residual``.

    The norm is over the last dimension, in fp32, of the ``h`` that is returned. Both results have
    the type of ``residual``, which is the product's or float32. Ranks that give the same
    ``residual`` and ``gamma`` get the same bits. The other arguments are as in `matmul_allreduce`.
    """
    results: tuple[Tensor, Tensor] = shmem.matmul_allreduce_rms_norm.default(
        a, b, residual, gamma, name_of(_NAME, group), bias, a_scale, b_scale, eps=eps
    )
    return results


def rms_norm(hidden: Tensor, gamma: Tensor, eps: float) -> Tensor:
    """In torch's operators, rounded once."""
    wide = hidden.float()
    return (wide * _scale(wide, eps) * gamma).to(hidden.dtype)


def _scale(wide: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)


def _on_process_group(call: Call, collectives: Collectives, normed: Tensor, hidden: Tensor) -> None:
    dtype = call.a.dtype if call.a.is_floating_point() else hidden.dtype
    total = normed if normed.dtype == dtype else normed.new_empty(normed.shape, dtype=dtype)
    multiply_and_reduce(
        Call(**vars(call) | {"reduce_op": "sum", "comm_turn": 0}), collectives, total
    )
    torch.add(total, call.residual, out=hidden)
    normed.copy_(rms_norm(hidden, call.gamma, call.eps))


def _keep(call: Call, _normed: Tensor, hidden: Tensor) -> dict[str, object]:
    return keep_factors(call) | {"hidden": hidden, "gamma": call.gamma}


def _gradient(call: Call, grad_normed: Tensor | None, grad: Tensor | None) -> Named:
    found = {}
    if grad_normed is not None:
        wide = call.hidden.float()
        scale = _scale(wide, call.eps)
        unit, grad_normed = wide * scale, grad_normed.float()
        if "gamma" in call.needs:
            found["gamma"] = local.rows(grad_normed * unit).sum(0)
        grad_unit = grad_normed * call.gamma
        term = scale * (grad_unit - unit * (grad_unit * unit).mean(-1, keepdim=True))
        grad = (term if grad is None else term + grad).to(call.hidden.dtype)
    assert grad is not None
    of_bias, grad_product = begin(call, _NAME, grad)
    of_factors = factor_gradients(call, Exchange.SUM_OUTPUT, grad_product)
    return {**found, **of_bias, **of_factors, "residual": grad}


def _stock(a: Tensor, b: Tensor, residual: Tensor, gamma: Tensor) -> tuple[Tensor, Tensor]:
    hidden = _cases.all_reduce_in_place(torch.matmul(a, b)).add_(residual)
    return torch.nn.functional.rms_norm(hidden, gamma.shape, gamma, _EPS), hidden


def _case(shape: Shape, like: Tensor) -> Case:
    case, (m, _, n) = _cases.product_then("all_reduce", shape, like, _stock, passes=2), shape
    case.arguments.update(residual=_cases.random(like, m, n), gamma=like.new_ones(n))
    return case


Operator(
    matmul_allreduce_rms_norm,
    _on_process_group,
    _case,
    gradient=_gradient,
    keep=_keep,
    flops=flops_before_exchange,
    takes_one_row=True,
    explain_flags=["bias"],
).register()

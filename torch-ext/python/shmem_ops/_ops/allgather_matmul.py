"""An all-gather that feeds a matmul."""

import functools
import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shmem_ops._ops import _cases, local
from shmem_ops._ops._backward import begin, factor_gradients, keep_factors
from shmem_ops._ops._cases import Case, Shape
from shmem_ops._ops._linear_backward import Exchange, linear_backward
from shmem_ops._ops._operator import Operator, flops_after_exchange
from shmem_ops._ops._out import into
from shmem_ops._ops._pipeline import (
    ALL,
    by_rank,
    chunks,
    factor,
    is_int8,
    multiply,
    part,
    right_factor,
    scale,
    shards,
)
from shmem_ops._ops._rules import Call, Named, shmem
from shmem_ops._runtime.collectives import Collectives
from shmem_ops._runtime.groups import GroupLike, in_step, name_of


@in_step
def allgather_matmul(
    a: Tensor,
    b: Tensor,
    group: GroupLike = None,
    bias: Tensor | None = None,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    *,
    gather_dim: int = 0,
    gather_index: int = 0,
    gather_output: bool = True,
    comm_turn: int = 0,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns ``(g @ b + bias, g)``, where ``g`` is every rank's ``a`` joined on ``gather_dim``.

    Args:
        a: This rank's rows, ``[..., K]``.
        b: ``[K, N]``. Passing ``weight.t()`` costs no copy. With a floating-point ``a`` it may be
            quantised: int8, or uint8 ``[K / 2, N]`` with two 4-bit rows in each byte.
        group: A process group, its name, a 1-D mesh, or ``None`` for the default group.
        bias: One entry for each column of the result.
        a_scale: For int8 operands, in float32: one for each of this rank's rows, or one in all.
        b_scale: The same for the columns of ``b``. For a quantised ``b`` it is ``[N]``, ``[G, N]``
            for G groups of rows, or ``[G, N, 2]`` with a zero after each scale.
        gather_dim: Any dimension of ``a`` but the last.
        gather_index: With 1, ``g`` is every rank's ``b`` joined along columns, and the first
            result is ``a @ g + bias``.
        gather_output: With ``False``, ``g`` is never built and the second result is empty.
        comm_turn: How many chunks each rank's rows travel in. 0 lets the planner choose.
        out_dtype: The first result's type, if not the operands' (for int8, bfloat16).
        out: A tensor to hold the first result. It must share no memory with the inputs.
    """
    operator = shmem.allgather_matmul.default if out is None else into("allgather_matmul", out)
    results: tuple[Tensor, Tensor] = operator(
        a,
        b,
        name_of("allgather_matmul", group),
        bias,
        a_scale,
        b_scale,
        gather_dim=gather_dim,
        gather_index=gather_index,
        gather_output=gather_output,
        comm_turn=comm_turn,
        out_dtype=out_dtype,
    )
    return results


def _keep_gathered(call: Call, _out: Tensor, gathered: Tensor) -> dict[str, Any]:
    """The gathered factor is kept in place of its shard, if it was built."""
    kept, name = keep_factors(call), "ab"[call.gather_index]
    if call.gather_output and kept[name] is not None:
        kept[name] = gathered
    return kept


def _gradient(call: Call, grad: Tensor | None, grad_gathered: Tensor | None) -> Named:
    name, dim = ("b", 1) if call.gather_index == 1 else ("a", call.gather_dim)
    if not (call.gather_output and name in call.needs):
        grad_gathered = None
    if grad is None:
        if grad_gathered is None:
            return {}
        return {name: shmem.reduce_scatter(grad_gathered, call.group, scatter_dim=dim)}

    found, grad = begin(call, "allgather_matmul", grad, exchanges=True)
    options: dict[str, Any] = {"x_is_shard": not call.gather_output, "grad_gathered": grad_gathered}
    if name == "a":
        return found | factor_gradients(call, Exchange.GATHER_INPUT, grad, dim=dim, **options)
    # The transposed call is one that gathers its left factor.
    grad_b_t, grad_a = linear_backward(
        Exchange.GATHER_INPUT,
        call.group,
        local.rows(grad).t(),
        None if call.b is None else call.b.t(),
        None if call.a is None else local.rows(call.a),
        lambda grad_t, b_t: local.outer(grad_t, b_t).view(*grad.shape[:-1], b_t.shape[1]),
        x_is_shard=not call.gather_output,
        grad_gathered=None if grad_gathered is None else grad_gathered.t(),
        comm_turn=call.comm_turn,
    )
    return found | {"a": grad_a, "b": None if grad_b_t is None else grad_b_t.t()}


def _on_process_group(call: Call, collectives: Collectives, out: Tensor, gathered: Tensor) -> None:
    """Multiplies this rank's own shard while the others' chunks arrive, and then each of those."""
    ranks, rank, index, dim = collectives.size, collectives.rank, call.gather_index, call.gather_dim
    a, b = call.a, call.b
    b_scale = call.b_scale if is_int8(call) else None
    scales = [scale(call.a_scale, *a.shape[:-1], 1), scale(b_scale, 1, b.shape[1])]
    shape = a.shape[:-1]
    if index == 0:
        dim %= a.dim()
        length = max(math.prod(shape[:dim]), math.prod(shape[dim:]))
    else:
        length = b.shape[1]
    lines = (ranks - 1) * (length if index else math.prod(shape))
    cuts = chunks(call, collectives, length, lines, (ranks - 1) * (b if index else a).nbytes)
    if cuts == [ALL] and index == 0 and not is_int8(call):
        whole = gathered if call.gather_output else a.new_empty(*out.shape[:-1], a.shape[-1])
        collectives.gather(a, shards(whole, dim, ranks))()
        multiply(out, whole, right_factor(call, out.dtype), call.bias)
        return
    if index == 0:
        shard, b = by_rank(a, dim, 1)[0], right_factor(call, out.dtype)
        split = functools.partial(by_rank, dim=dim, ranks=ranks)
    else:
        shard, a, out = b, factor(a.flatten(0, -2), out.dtype), out.flatten(0, -2)
        scales[0] = scale(call.a_scale, len(a), 1)
        split = functools.partial(shards, dim=-1, ranks=ranks)
    # Both have the ranks first, and the dimension to cut third.
    whole = split(gathered) if call.gather_output else shard.new_empty(ranks, *shard.shape)
    products, scales_arrive = split(out), None
    if (own := scales[index]) is not None:
        own = own if index else by_rank(own, dim, 1)[0]
        scales[index] = all_scales = own.new_empty(ranks, *own.shape)
        scales_arrive = collectives.gather(own, all_scales)

    def multiply_part(sources: slice, cut: slice) -> None:
        if index == 0:
            at = (sources, ALL, cut)
            used = [part(scales[0], *at), scales[1]] if is_int8(call) else []
            multiply(products[at], whole[at], b, call.bias, used)
            return
        biases = None if call.bias is None else split(call.bias)
        for source in range(ranks)[sources]:
            used = [scales[0], part(scales[1], source, ALL, cut)] if is_int8(call) else []
            bias = part(biases, source, cut)
            multiply(products[source, :, cut], a, whole[source, :, cut], bias, used)

    arrivals = [collectives.gather(shard[:, cut], whole[:, :, cut]) for cut in cuts]
    if scales_arrive:
        scales_arrive()
    parts = [ALL]
    if cuts != [ALL]:
        whole[rank].copy_(shard)
        multiply_part(slice(rank, rank + 1), ALL)
        parts = [one for one in (slice(0, rank), slice(rank + 1, ranks)) if one.start < one.stop]
    for cut, arrive in zip(cuts, arrivals, strict=True):
        arrive()
        for sources in parts:
            multiply_part(sources, cut)


def stock(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    gathered = _cases.all_gather(a)
    return torch.matmul(gathered, b), gathered


def _case(shape: Shape, like: Tensor) -> Case:
    whole = _cases.random(like, *shape[:2])
    a = whole[: len(whole) // dist.get_world_size()]
    halves = (whole, "all_gather", a)
    return _cases.product(a, shape[2], stock, halves, _cases.to_peers(whole.nbytes))


Operator(
    allgather_matmul,
    _on_process_group,
    _case,
    gradient=_gradient,
    keep=_keep_gathered,
    flops=flops_after_exchange,
    is_dense=True,
    explain_flags=["bias", "comm_turn", "no_gather_output"],
).register()

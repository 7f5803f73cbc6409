"""The operators that the compiler pass emits: the fused call, or else its two halves in turn.

A rank's graph does not show the other ranks'. Their weights may have other shapes, they may lack a
bias, or they may have found no pair to fuse. The fused call then fails on every rank and leaves the
group usable.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import shmem_ops
from shmem_ops import _native, _torch_compat
from shmem_ops._layers import unfused
from shmem_ops._ops import local
from shmem_ops._ops._rules import library, shmem
from shmem_ops._ops.matmul_allreduce_rms_norm import rms_norm
from shmem_ops._torch_compat import compiler

_SHAPES_DIFFER = "a compiled matmul's shape differs between ranks"
_NO_PAIR = "another rank's compiled graph has no such pair"


def _allgather_matmul(
    a: Tensor, b: Tensor, bias: Tensor | None, dim: int, keep: bool, group: str
) -> tuple[Tensor, Tensor]:
    try:
        return shmem_ops.allgather_matmul(a, b, group, bias, gather_dim=dim, gather_output=keep)
    except RuntimeError:
        if _failure(a) != "shapes_differ":
            raise
    gathered = shmem_ops.all_gather(a, group, gather_dim=dim)
    unfused.note("allgather_matmul", _SHAPES_DIFFER)
    return local.matmul(gathered, b, bias), gathered if keep else gathered.new_empty(0)


def _matmul_reduce(
    a: Tensor, b: Tensor, bias: Tensor | None, reduce_op: str, dim: int | None, group: str
) -> Tensor:
    """A reduce-scatter on ``dim``, or else an all-reduce. Each rank's bias is inside the sum."""
    # An NPU's error would come too late to try again.
    if a.is_cpu:
        try:
            # The call shows whether all ranks have a bias, which they must know to sum it.
            zeros = None if bias is None else torch.zeros_like(bias)
            out = _fused_reduction(a, b, zeros, reduce_op, dim, group)
        except RuntimeError:
            if _failure(a) == "declined":
                unfused.note(_operator(dim), _NO_PAIR)
                return compiler.reduce_functionally(local.matmul(a, b, bias), reduce_op, dim, group)
            if _failure(a) != "shapes_differ":
                raise
        else:
            return out if bias is None else out.add_(_summed_bias(b, bias, reduce_op, group))
    total = _summed_bias(b, bias, reduce_op, group)
    try:
        return _fused_reduction(a, b, total, reduce_op, dim, group)
    except RuntimeError:
        if _failure(a) != "shapes_differ":
            raise
    part = local.matmul(a, b)
    if dim is None:
        out = shmem_ops.all_reduce(part, group, reduce_op=reduce_op)
    else:
        out = shmem_ops.reduce_scatter(part, group, scatter_dim=dim, reduce_op=reduce_op)
    unfused.note(_operator(dim), _SHAPES_DIFFER)
    return out.add_(total)


def _reduce(x: Tensor, reduce_op: str, dim: int | None, group: str) -> Tensor:
    """For a reduction that this rank cannot fuse, but that another rank may have."""
    if x.is_cpu:
        _native.take_turn(group, declines=True)
    return compiler.reduce_functionally(x, reduce_op, dim, group)


def _fused_reduction(
    a: Tensor, b: Tensor, bias: Tensor | None, reduce_op: str, dim: int | None, group: str
) -> Tensor:
    options = {} if dim is None else {"scatter_dim": dim}
    out: Tensor = getattr(shmem_ops, _operator(dim))(
        a, b, group, bias, reduce_op=reduce_op, **options
    )
    return out


def _fused_norm(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    residual: Tensor,
    gamma: Tensor,
    eps: float,
    group: str,
) -> tuple[Tensor, Tensor]:
    return shmem_ops.matmul_allreduce_rms_norm(a, b, residual, gamma, group, bias, eps=eps)


def _matmul_allreduce_rms_norm(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    residual: Tensor,
    gamma: Tensor,
    eps: float,
    group: str,
) -> tuple[Tensor, Tensor]:
    """Each rank's bias is inside the sum."""
    # An NPU's error would come too late to try again.
    if not a.is_cpu:
        return _fused_norm(a, b, _summed_bias(b, bias, "sum", group), residual, gamma, eps, group)
    try:
        # The call shows whether all ranks have a bias, which they must know to sum it.
        zeros = None if bias is None else torch.zeros_like(bias)
        normed, hidden = _fused_norm(a, b, zeros, residual, gamma, eps, group)
    except RuntimeError:
        if _failure(a) == "declined":
            unfused.note("matmul_allreduce", _NO_PAIR)
            total = compiler.reduce_functionally(local.matmul(a, b, bias), "sum", None, group)
        elif _failure(a) == "shapes_differ":
            total = matmul_reduce(a, b, bias, "sum", None, group)
        else:
            raise
        hidden = (total + residual).contiguous()
    else:
        if bias is None:
            return normed, hidden
        hidden += _summed_bias(b, bias, "sum", group)
    return rms_norm(hidden, gamma, eps), hidden


def _summed_bias(b: Tensor, bias: Tensor | None, reduce_op: str, group: str) -> Tensor:
    own = b.new_zeros(b.shape[1]) if bias is None else bias
    return shmem_ops.all_reduce(own, group, reduce_op=reduce_op)


def _operator(dim: int | None) -> str:
    return "matmul_allreduce" if dim is None else "matmul_reduce_scatter"


def _failure(a: Tensor) -> str | None:
    """Why the latest call failed. Unknown on an NPU, where an error belongs to an earlier call."""
    return _native.last_failure() if a.is_cpu else None


def _define(name: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """The last argument is a group as the graph has it: a name, or an object that has one."""

    def run(*args: Any) -> Any:
        return kernel(*args[:-1], compiler.group_name(args[-1]))

    def trace(*args: Any) -> Any:
        compiler.schedule_in_order(name)
        return fake(*args[:-1], compiler.group_name(args[-1]))

    library.define(name + schema)
    library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"shmem::{name}", trace, lib=library)
    _torch_compat.register_ordered_effect(library, name)
    return getattr(shmem, name).default


allgather_matmul = _define(
    "_try_allgather_matmul",
    "(Tensor a, Tensor b, Tensor? bias, int dim, bool keep, Any group) -> (Tensor, Tensor)",
    _allgather_matmul,
    _allgather_matmul,
)
matmul_reduce = _define(
    "_try_matmul_reduce",
    "(Tensor a, Tensor b, Tensor? bias, str reduce_op, int? dim, Any group) -> Tensor",
    _matmul_reduce,
    _fused_reduction,
)
reduce = _define(
    "_reduce_unfused",
    "(Tensor x, str reduce_op, int? dim, Any group) -> Tensor",
    _reduce,
    compiler.reduce_functionally,
)
matmul_allreduce_rms_norm = _define(
    "_try_matmul_allreduce_rms_norm",
    "(Tensor a, Tensor b, Tensor? bias, Tensor residual, Tensor gamma, float eps, Any group)"
    " -> (Tensor, Tensor)",
    _matmul_allreduce_rms_norm,
    _fused_norm,
)

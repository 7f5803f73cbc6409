"""The operators that the compiler pass emits: the fused call, or else its two halves in turn.

A rank's graph does not show whether the other ranks' weights have the same shape, as a fused call
requires. If they do not, the call fails on every rank and leaves the group usable.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import shmem_ops
from shmem_ops import _native
from shmem_ops._layers import unfused
from shmem_ops._ops import local
from shmem_ops._ops._rules import Call, by_name, empty_results, library, shapes


def _gather_then_multiply(call: Call) -> tuple[Tensor, Tensor]:
    gathered = shmem_ops.all_gather(call.a, call.group, gather_dim=call.gather_dim)
    out = local.matmul(gathered, call.b, call.bias)
    return out, gathered if call.gather_output else gathered.new_empty(0)


def _multiply_then_reduce(call: Call) -> Tensor:
    part, options = local.matmul(call.a, call.b), {"reduce_op": call.reduce_op}
    if hasattr(call, "scatter_dim"):
        out = shmem_ops.reduce_scatter(part, call.group, scatter_dim=call.scatter_dim, **options)
    else:
        out = shmem_ops.all_reduce(part, call.group, **options)
    return out if call.bias is None else out.add_(call.bias)


def _define(name: str, in_turn: Callable[[Call], Any]) -> Any:
    fused = getattr(torch.ops.shmem, name).default

    def attempt(*args: Any, **kwargs: Any) -> Any:
        try:
            return fused(*args, **kwargs)
        except RuntimeError:
            # A rank that is in another operator would not follow.
            if _native.last_failure() != "shapes_differ":
                raise
        call = Call(**by_name(name, args, kwargs))
        results = in_turn(call)
        unfused.note(name, "a compiled matmul's shape differs between ranks")
        return results

    own = library.define(str(fused._schema).replace("shmem::", "_try_", 1))
    library.impl(own, attempt, "CompositeExplicitAutograd")
    shapes(own)(functools.partial(empty_results, name))
    return getattr(torch.ops.shmem, own).default


allgather_matmul = _define("allgather_matmul", _gather_then_multiply)
matmul_reduce_scatter = _define("matmul_reduce_scatter", _multiply_then_reduce)
matmul_allreduce = _define("matmul_allreduce", _multiply_then_reduce)

"""`out=`: the first result goes into the caller's own tensor."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shmem_ops import _torch_compat
from shmem_ops._ops._rules import refuse_tangents, shmem


def into(operator: str, out: Tensor) -> Callable[..., Any]:
    """The operator, as one that returns ``out`` for its first result."""
    return functools.partial(_call, operator, out)


def _call(operator: str, out: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(out, Tensor):
        raise TypeError(f"out is {out!r}, but must be a tensor or None")
    tensors = [x for x in (out, *args) if isinstance(x, Tensor)]
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        raise RuntimeError("out was given, but must be None in a call that needs a gradient")
    if torch.compiler.is_compiling() or _torch_compat.is_intercepted(out):
        return _call_and_copy(operator, out, args, kwargs)
    if out.is_conj() or out.is_neg():
        raise RuntimeError("out is a conjugate or negative view, but must hold values as they are")
    refuse_tangents(operator, args)
    torch.autograd.graph.increment_version(out)
    second = getattr(shmem, f"_{operator}_out").default(out, *args, **kwargs)
    return out if second is None else (out, second)


def _call_and_copy(operator: str, out: Tensor, args: Any, kwargs: Any) -> Any:
    """For compilers and modes, which have rules only for the operator that writes to nothing."""
    kind = out.device.type
    # torch does not autocast a call that has `out`.
    with contextlib.nullcontext() if out.is_meta else torch.autocast(kind, enabled=False):
        results = getattr(shmem, operator).default(*args, **kwargs)
    first, *rest = results if isinstance(results, tuple) else [results]
    given, wanted = ((x.dtype, x.shape, x.device) for x in (out, first))
    if given != wanted:
        raise RuntimeError(
            f"shmem.{operator}: out is {given}, but must be {wanted} like the result"
        )
    out.copy_(first)
    return (out, *rest) if rest else out

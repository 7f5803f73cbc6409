"""Calls that a drop-in cannot fuse: how to know one, and how it is reported."""

import collections
from collections.abc import Callable

import torch
from torch import Tensor

from shmem_ops import _native, _torch_compat
from shmem_ops._ops import _fallback, local
from shmem_ops._ops._rules import library, shmem
from shmem_ops._torch_compat import modules

DECLINED = "another rank cannot fuse a layer"

counts: collections.Counter[str] = collections.Counter()


def operand_obstacle(x: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    """Why our operators cannot stand in for torch's on these local tensors."""
    for role, tensor in (("weight", weight), ("bias", bias), ("input", x)):
        if tensor is not None and not modules.is_plain_tensor(tensor):
            return f"a layer's {role} is a {type(tensor).__name__}"
    if weight.dtype not in local.FLOATS:
        return f"a layer's weight is {weight.dtype}"
    if x.device != weight.device:
        return "a layer's input is on another device than its weight"
    return "a TorchFunctionMode watches a layer" if modules.has_function_mode() else None


def decline(x: Tensor, group: str) -> None:
    """Tells the ranks that make a fused call to take torch's path, as this one is about to."""
    if _can_tell_peers(x):
        _native.take_turn(group, declines=True)


def unless_declined(
    x: Tensor, group: str | None, fused: Callable[[], Tensor | None]
) -> Tensor | None:
    """``fused()``, or ``None`` if a peer declines. Give the ``group`` if it makes no call on it."""
    if not _can_tell_peers(x):
        return fused()
    turns = _native.turns()
    try:
        if group is not None:
            _native.take_turn(group, declines=False)
        return fused()
    except RuntimeError:
        if _native.turns() == turns or _native.last_failure() != "declined":
            raise
    return None


def _can_tell_peers(x: Tensor) -> bool:
    """A traced call has no peers, and on an NPU the refusal would be raised by a later call."""
    return not torch.compiler.is_compiling() and x.is_cpu and not modules.is_faking()


def note(operator: str, reason: str) -> None:
    """Counts a call as serial, and warns the first time for ``reason``."""
    if torch.compiler.is_compiling():
        shmem._note_serial.default(torch.empty(0), operator, reason)
    else:
        _note_serial(None, operator, reason)


def _note_serial(_anchor: Tensor | None, operator: str, reason: str) -> None:
    counts[operator] += 1
    _fallback.warn_once(reason)


# An operator, so that it happens inside a compiled graph too. Dispatching takes a tensor.
library.define("_note_serial(Tensor anchor, str operator, str reason) -> ()")
library.impl("_note_serial", _note_serial, "CompositeExplicitAutograd")
library.impl("_note_serial", lambda *_: None, "Meta")
_torch_compat.register_ordered_effect(library, "_note_serial")

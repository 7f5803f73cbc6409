"""Calls that a drop-in cannot fuse: how to know one, and how it is reported."""

import collections

import torch
from torch import Tensor

from shmem_ops import _torch_compat
from shmem_ops._ops import local
from shmem_ops._ops._rules import library, shmem
from shmem_ops._runtime import fallback
from shmem_ops._torch_compat import modules

counts: collections.Counter[str] = collections.Counter()


def operand_obstacle(x: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    """Why our operators cannot take these local tensors."""
    for role, tensor in (("weight", weight), ("bias", bias), ("input", x)):
        if tensor is not None and not modules.is_plain_tensor(tensor):
            return f"a layer's {role} is a {type(tensor).__name__}"
    if weight.dtype not in local.FLOATS:
        return f"a layer's weight is {weight.dtype}"
    if x.device != weight.device:
        return "a layer's input is on another device than its weight"
    return None


def note(operator: str, reason: str) -> None:
    """Counts a call as serial, and warns the first time for ``reason``."""
    if torch.compiler.is_compiling():
        shmem._note_serial.default(torch.empty(0), operator, reason)
    else:
        _note_serial(None, operator, reason)


def _note_serial(_anchor: Tensor | None, operator: str, reason: str) -> None:
    counts[operator] += 1
    fallback.warn_once(reason)


# An operator, so that it happens inside a compiled graph too. Dispatching takes a tensor.
library.define("_note_serial(Tensor anchor, str operator, str reason) -> ()")
library.impl("_note_serial", _note_serial, "CompositeExplicitAutograd")
library.impl("_note_serial", lambda *_: None, "Meta")
_torch_compat.register_ordered_effect(library, "_note_serial")

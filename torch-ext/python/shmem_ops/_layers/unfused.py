"""Reports the calls that a drop-in could not fuse, as the operators report their own."""

import collections

import torch
from torch import Tensor

from shmem_ops._ops._rules import library, shapes
from shmem_ops._runtime import fallback

counts: collections.Counter[str] = collections.Counter()


def note(result: Tensor, group: str, operator: str, reason: str) -> None:
    """Counts the call that gave ``result`` as serial, and warns the first time for ``reason``."""
    torch.ops.shmem._note_serial.default(result.detach(), group, operator, reason)


def _note_serial(_result: Tensor, _group: str, operator: str, reason: str) -> None:
    counts[operator] += 1
    fallback.warn_once(reason)


# An operator, so that it happens inside a compiled graph too.
library.define("_note_serial(Tensor result, str group, str operator, str reason) -> ()")
library.impl("_note_serial", _note_serial, "CompositeExplicitAutograd")
shapes("_note_serial")(lambda _call: None)

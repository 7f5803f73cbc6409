"""Puts and gets of symmetric tensors' views on other hosts.

They go in pieces, of which a thread has only a window under way, so a transfer of any size takes
little extra memory.
"""

import collections
import importlib.util
import math
import threading
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from shmem_ops import _native

# Enough to fill a fast link. A small workspace lowers it.
_WINDOW_BYTES = 8 << 20
_PIECES_PER_WINDOW = 16
# What a put counts for at least, which limits how many small ones are under way.
_LEAST_PUT_BYTES = 16 << 10

# The `ucx` extra.
if (_spec := importlib.util.find_spec("libucx")) and _spec.origin:
    _native.set_fallback_ucx_home(Path(_spec.origin).parent)


class _Window:
    """Puts that may be under way, each of which holds a copy of its data."""

    def __init__(self) -> None:
        self.puts = collections.deque[tuple[_native.Receipt, int]]()
        self.size_bytes = 0

    def add(self, receipt: _native.Receipt, size_bytes: int) -> None:
        self.puts.append((receipt, size_bytes))
        self.size_bytes += size_bytes

    def shrink(self, function: str, most_bytes: int) -> None:
        while self.size_bytes > most_bytes:
            receipt, size_bytes = self.puts.popleft()
            self.size_bytes -= size_bytes
            receipt.wait(function)


class _Windows(threading.local):
    def __init__(self) -> None:
        self.by_group = collections.defaultdict[str, _Window](_Window)


_non_blocking = _Windows()


def put(
    function: str, segment: _native.Segment, dst: Tensor, src: Tensor, pe: int, group: str | None
) -> None:
    """Copies ``src``. Given a ``group``, it leaves the last pieces for `complete` to wait for."""
    window = _Window() if group is None else _non_blocking.by_group[group]
    window_bytes = min(_WINDOW_BYTES, segment.transfer_limit_bytes(function))
    for theirs, ours in _pieces(dst, src, window_bytes // _PIECES_PER_WINDOW):
        data = bytearray(theirs.nbytes)
        # Only torch can read any kind of tensor, such as a collective's pending result.
        _packed(data, theirs).copy_(ours)
        size_bytes = max(len(data), _LEAST_PUT_BYTES)
        window.shrink(function, window_bytes - size_bytes)
        window.add(segment.put(function, pe, _runs(theirs), data), size_bytes)
    if group is None:
        window.shrink(function, 0)


def get(segment: _native.Segment, dst: Tensor, src: Tensor, pe: int) -> None:
    window_bytes = min(_WINDOW_BYTES, segment.transfer_limit_bytes("get"))
    gets = collections.deque[tuple[_native.Receipt, Tensor]]()

    def unpack(most_left: int) -> None:
        while len(gets) > most_left:
            receipt, ours = gets.popleft()
            ours.copy_(_packed(receipt.wait("get"), ours))

    for theirs, ours in _pieces(src, dst, window_bytes // _PIECES_PER_WINDOW):
        unpack(_PIECES_PER_WINDOW - 1)
        gets.append((segment.get(pe, _runs(theirs)), ours))
    unpack(0)


def complete(function: str, group: str) -> None:
    """Waits for this thread's non-blocking puts."""
    _non_blocking.by_group[group].shrink(function, 0)
    del _non_blocking.by_group[group]


def has_puts() -> bool:
    return bool(_non_blocking.by_group)


def _pieces(theirs: Tensor, ours: Tensor, most_bytes: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Matching parts of both, in the order of the remote memory, which makes its runs longest."""
    order = sorted(range(theirs.dim()), key=lambda dim: -(theirs.stride()[dim] or math.inf))
    return _split(theirs.detach().permute(order), ours.detach().permute(order), most_bytes)


def _split(theirs: Tensor, ours: Tensor, most_bytes: int) -> Iterator[tuple[Tensor, Tensor]]:
    if theirs.nbytes <= most_bytes:
        yield theirs, ours
    elif rows := most_bytes // theirs[0].nbytes:
        for start in range(0, len(theirs), rows):
            yield theirs[start : start + rows], ours[start : start + rows]
    else:
        for row in range(len(theirs)):
            yield from _split(theirs[row], ours[row], most_bytes)


def _packed(data: bytearray, like: Tensor) -> Tensor:
    return torch.frombuffer(data, dtype=like.dtype).view(like.shape)


def _runs(x: Tensor) -> tuple[int, int, list[tuple[int, int]]]:
    """The start and the length of its first run of adjacent elements, and how that repeats."""
    dims = [(size, step * x.itemsize) for size, step in zip(x.shape, x.stride(), strict=True)]
    dims, run_bytes = [dim for dim in dims if dim[0] > 1], x.itemsize
    while dims and dims[-1][1] == run_bytes:
        run_bytes *= dims.pop()[0]
    return int(x.storage_offset()) * x.itemsize, run_bytes, dims

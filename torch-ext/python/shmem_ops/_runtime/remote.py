"""Puts and gets of symmetric tensors' views on other hosts, as runs of bytes."""

import collections
import ctypes
import threading

import torch
from torch import Tensor

from shmem_ops import _native

# Each holds a copy of its data, so a thread that has this many waits for the oldest.
_MOST_PUTS = 32


class _Unconfirmed(threading.local):
    """This thread's puts that may be under way, by group."""

    def __init__(self) -> None:
        self.puts = collections.defaultdict[str, list[_native.Receipt]](list)


_unconfirmed = _Unconfirmed()


def put(
    function: str, segment: _native.Segment, dst: Tensor, src: Tensor, pe: int
) -> _native.Receipt:
    """Starts to copy ``src``, which may be changed as soon as this returns."""
    packed = src.resolve_conj().resolve_neg().contiguous()
    data = bytes((ctypes.c_char * packed.nbytes).from_address(packed.data_ptr()))
    return segment.put(function, pe, _offsets_bytes(dst), data)


def get(segment: _native.Segment, src: Tensor, pe: int) -> Tensor:
    values = torch.empty(src.shape, dtype=src.dtype, device="cpu")
    data = segment.get(pe, _offsets_bytes(src), values.nbytes)
    ctypes.memmove(values.data_ptr(), data, len(data))
    return values


def defer(function: str, group: str, receipt: _native.Receipt) -> None:
    """Leaves a put for `settle` to wait for."""
    _unconfirmed.puts[group].append(receipt)
    settle(function, group, _MOST_PUTS)


def settle(function: str, group: str, most_left: int = 0) -> None:
    puts = _unconfirmed.puts.get(group, [])
    while len(puts) > most_left:
        puts.pop(0).wait(function)
    if not puts:
        _unconfirmed.puts.pop(group, None)


def is_settled() -> bool:
    return not _unconfirmed.puts


def _offsets_bytes(x: Tensor) -> list[int]:
    """Where each run of adjacent elements starts, in the order of a contiguous copy."""
    dims, run_elems = list(zip(x.shape, x.stride(), strict=True)), 1
    while dims and (dims[-1][0] == 1 or dims[-1][1] == run_elems):
        run_elems *= dims.pop()[0]
    starts = [int(x.storage_offset())]
    for size, stride in dims:
        starts = [start + index * stride for start in starts for index in range(size)]
    return [start * x.itemsize for start in starts]

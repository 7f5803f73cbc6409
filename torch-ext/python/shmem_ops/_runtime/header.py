"""Checks that all ranks make the same call, where only the process group joins them.

Collectives of different sizes would hang or abort, so none may start before the check. To save
small calls a round trip, their data travels in the same message as the header.
"""

import ctypes
import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shmem_ops._runtime.groups import GroupHandle, finish

_HEADER_BYTES = 1024
# Gloo lets a message be shorter than the buffer that receives it, so there the sizes may differ.
# That buffer has this much for a peer, and for all peers together.
_GLOO_DATA_BYTES, _GLOO_INBOX_BYTES = 1 << 20, 8 << 20
# How many kinds of message a group remembers the views for.
_LAYOUTS = 64


class HeadersDiffer(Exception):
    """Raised on all ranks, which stay in step. Its argument is each rank's validity and text."""


class Header:
    """Whether this rank's call is valid, with its fingerprint or else its error."""

    def __init__(self, group: GroupHandle, is_valid: bool, text: str, timeout: timedelta) -> None:
        self._group, self._timeout = group, timeout
        self._work: Any = None
        # Reading a device's answer would stall its stream on every call.
        self._is_done = group.size == 1 or group.cpu_backend is None
        room_bytes = min(_GLOO_DATA_BYTES, _GLOO_INBOX_BYTES // group.size // 16 * 16)
        self._data_bytes = room_bytes if group.cpu_backend == "gloo" else 0
        own = f"{is_valid:d}{text}".encode().replace(b"\0", b" ")
        if len(own) >= _HEADER_BYTES:
            end = f"... (digest {hashlib.sha256(own).hexdigest()[:16]})".encode()
            own = own[: _HEADER_BYTES - 1 - len(end)] + end
        # It ends in a zero, and leaves the data aligned for any type.
        self._own = own.ljust(
            len(own) // 16 * 16 + 16 if self._data_bytes else _HEADER_BYTES, b"\0"
        )

    def has_room_for(self, x: Tensor) -> bool:
        return not (self._is_done or self._work) and x.is_cpu and x.nbytes <= self._data_bytes

    def send(self, data: Sequence[Tensor] = ()) -> None:
        """Starts the exchange if it has not begun, with like tensors for each peer, or for none."""
        if self._is_done or self._work:
            return
        group, header_bytes = self._group, len(self._own)
        if group.header_layout is None:
            group.header_layout = _allocate(group, _HEADER_BYTES + self._data_bytes)
        dtype, shape = (data[0].dtype, data[0].shape) if data else (torch.uint8, (0,))
        self._layout = layout = group.header_layout(header_bytes, dtype, shape)
        for address in layout.sent_headers:
            ctypes.memmove(address, self._own, header_bytes)
        for place, own in zip(layout.sent_data, data, strict=False):
            place.copy_(own)
        self._work = group.process_group.alltoall_base(*layout.exchange)

    def check(self) -> None:
        """Waits for every rank's header, and raises `HeadersDiffer` unless all are this one."""
        if self._is_done:
            return
        self.send()
        finish(self._work, self._layout.exchange[0], self._group.process_group, self._timeout)
        self._is_done, slots = True, self._layout.received_headers
        headers = [ctypes.string_at(slot, _HEADER_BYTES).partition(b"\0")[0] for slot in slots]
        headers.insert(self._group.rank, self._own.rstrip(b"\0"))
        if len(set(headers)) > 1:
            raise HeadersDiffer([(x[:1] == b"1", x[1:].decode(errors="replace")) for x in headers])

    def received(self) -> list[Tensor]:
        """What each peer sent with its header, which holds until the group's next call."""
        self.check()
        return list(self._layout.received_data)


class _Layout(NamedTuple):
    """Where each peer's header is, by its address, and its data."""

    sent_headers: range
    sent_data: Sequence[Tensor]
    received_headers: range
    received_data: Sequence[Tensor]
    # The arguments of the all-to-all.
    exchange: tuple[Tensor, Tensor, list[int], list[int]]


def _allocate(group: GroupHandle, slot_bytes: int) -> Callable[..., _Layout]:
    """Buffers for a group to keep, with their views: those take as long as a small exchange."""
    # A call outside inference mode could not write to a tensor that was made within it.
    with torch.inference_mode(False):
        both = torch.empty(2, (group.size - 1) * slot_bytes, dtype=torch.uint8, device="cpu")
    return functools.lru_cache(_LAYOUTS)(functools.partial(_lay_out, both, group.rank, group.size))


def _lay_out(
    both: Tensor, rank: int, ranks: int, header_bytes: int, dtype: torch.dtype, shape: Sequence[int]
) -> _Layout:
    message_bytes = header_bytes + math.prod(shape) * dtype.itemsize
    outbox, inbox = both[0, : (ranks - 1) * message_bytes], both[1]

    def places(box: Tensor) -> tuple[range, Sequence[Tensor]]:
        slots = box.view(ranks - 1, -1)
        data = [slot[header_bytes:message_bytes].view(dtype).view(shape) for slot in slots]
        return range(box.data_ptr(), box.data_ptr() + box.nbytes, slots.shape[1]), data

    def sizes(box: Tensor) -> list[int]:
        return [0 if peer == rank else box.nbytes // (ranks - 1) for peer in range(ranks)]

    return _Layout(*places(outbox), *places(inbox), (inbox, outbox, sizes(inbox), sizes(outbox)))

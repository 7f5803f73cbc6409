"""Checks that all ranks make the same call, where only the process group joins them.

Collectives of different sizes would hang or abort, so none may start before the check. To save
small calls a round trip, their data travels in the same message as the header.
"""

import ctypes
import hashlib
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from shmem_ops._runtime.groups import GroupHandle, finish

_HEADER_BYTES = 1024
# Gloo lets a message be shorter than the buffer that receives it, so there the sizes may differ.
# That buffer has this much for a peer, and for all peers together.
_GLOO_DATA_BYTES, _GLOO_INBOX_BYTES = 1 << 20, 8 << 20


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
        """Starts the exchange if it has not begun, with some bytes for each peer, or for none."""
        if self._is_done or self._work:
            return
        group, peers = self._group, self._group.size - 1
        header = torch.frombuffer(bytearray(self._own), dtype=torch.uint8)
        messages = torch.cat([x for own in data for x in (header, own)] or [header] * peers)
        self._inbox = header.new_empty(peers, _HEADER_BYTES + self._data_bytes)
        sizes = [
            [0 if rank == group.rank else size_bytes for rank in range(group.size)]
            for size_bytes in (self._inbox.shape[1], messages.numel() // peers)
        ]
        self._work = group.process_group.alltoall_base(self._inbox.view(-1), messages, *sizes)

    def check(self) -> None:
        """Waits for every rank's header, and raises `HeadersDiffer` unless all are this one."""
        self.send()
        if self._is_done:
            return
        finish(self._work, self._inbox, self._group.process_group, self._timeout)
        self._is_done, start, step = True, self._inbox.data_ptr(), self._inbox.shape[1]
        slots = range(start, start + self._inbox.numel(), step)
        headers = [ctypes.string_at(slot, _HEADER_BYTES).partition(b"\0")[0] for slot in slots]
        headers.insert(self._group.rank, self._own.rstrip(b"\0"))
        if len(set(headers)) > 1:
            raise HeadersDiffer([(x[:1] == b"1", x[1:].decode(errors="replace")) for x in headers])

    def received(self, like: Tensor) -> list[Tensor]:
        """What each peer sent with its header, in the type and shape of ``like``."""
        self.check()
        data = self._inbox[:, len(self._own) : len(self._own) + like.nbytes].view(like.dtype)
        return list(data.view(len(data), *like.shape).unbind())

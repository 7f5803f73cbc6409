"""The process group's collectives as the fall-back uses them: asynchronous, and on bytes.

The back end only moves data. It knows only some types, and would sum in an order and a precision
of its own.
"""

import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shmem_ops import _native, _torch_compat
from shmem_ops._runtime.groups import GroupHandle, finish
from shmem_ops._runtime.header import Header

# Waits for a collective, and returns what each rank sent to this one.
Arrivals = Callable[[], Sequence[Tensor]]

# Gloo sends the peer its go-ahead behind its own data, so one direction of a link runs a message
# late. A pipeline therefore sends about this many messages in all, each of at least this size.
_MESSAGES, _MESSAGE_BYTES = 16, 32 << 10


class Collectives:
    """One call's collectives. All ranks start the same ones in the same order.

    ``into``, where it is given, is ``[ranks, ...]`` with any strides, and receives the arrivals.
    """

    def __init__(self, group: GroupHandle, is_serial: bool, header: Header | None = None) -> None:
        """Without a ``header`` to check, the ranks must be known to be making the same call."""
        self.rank, self.size = group.rank, group.size
        self._group, self._is_serial, self._header = group, is_serial, header
        self._process_group = group.process_group
        # How many messages each of two CPU ranks' exchanges is cut into.
        self._messages = 1

    def begin_pipeline(self, chunks: int, device: torch.device, is_asked_for: bool) -> bool:
        """Whether to cut the call into that many chunks, which is the same on all ranks."""
        if self._is_serial or self.size == 1:
            return False
        # On one host the cores that multiply also copy, so there is nothing to hide.
        if device.type == "cpu" and not is_asked_for and self.count_hosts() == 1:
            return False
        self._messages = -(-_MESSAGES // chunks)
        if self._header:
            # Alone, as the second chunk would otherwise have to wait for the first.
            self._header.send()
        return True

    def count_hosts(self) -> int:
        """How many hosts the group spans. The first time, this is a collective."""
        if self._group.hosts is None:
            own = torch.tensor([zlib.crc32(_native.host().encode())], device="cpu")
            self._group.hosts = len(set(map(int, self.gather(own)())))
        return self._group.hosts

    def check_header(self) -> None:
        if self._header:
            self._header.check()

    def gather(self, x: Tensor, into: Tensor | None = None) -> Arrivals:
        """Starts to send ``x`` to every rank."""
        return self._start([x] * self.size, x, _torch_compat.all_gather_single, into)

    def all_to_all(self, x: Tensor, into: Tensor | None = None) -> Arrivals:
        """Starts to send ``x[r]`` to rank ``r``."""
        return self._start(x.unbind(), x, dist.all_to_all_single, into)

    def all_to_all_v(
        self, x: Tensor, sent: list[int], received: list[int], out: Tensor | None = None
    ) -> Tensor:
        """Sends each rank its number of rows, and returns the arrivals, in a contiguous ``out``."""
        self.check_header()
        row_bytes = math.prod(x.shape[1:]) * x.itemsize
        arrivals = x.new_empty(sum(received), *x.shape[1:]) if out is None else out
        sizes = ([rows * row_bytes for rows in counts] for counts in (received, sent))
        self._finish(self._process_group.alltoall_base(_bytes(arrivals), _bytes(x), *sizes), x)
        return arrivals

    def _start(
        self,
        parts: Sequence[Tensor],
        x: Tensor,
        collective: Callable[..., Any],
        into: Tensor | None,
    ) -> Arrivals:
        """Sends each rank its part by the quickest way, of which one is ``collective`` on ``x``."""
        if self._header and self._header.has_room_for(parts[0]):
            return self._with_header(self._header, parts, into)
        self.check_header()
        if x.is_cpu and self.size == 2:
            return self._pairwise(parts, into)
        return self._collective(
            collective, x, x.new_empty(self.size, *parts[0].shape) if into is None else into
        )

    def _with_header(
        self, header: Header, parts: Sequence[Tensor], into: Tensor | None
    ) -> Arrivals:
        header.send([part for rank, part in enumerate(parts) if rank != self.rank])

        def wait() -> Sequence[Tensor]:
            arrivals = header.received()
            arrivals.insert(self.rank, parts[self.rank])
            if into is not None:
                for target, arrival in zip(into.unbind(), arrivals, strict=True):
                    target.copy_(arrival)
            return arrivals

        return wait

    def _pairwise(self, parts: Sequence[Tensor], into: Tensor | None) -> Arrivals:
        """Between two CPU ranks. It takes half the time of Gloo's all-gather, and copies less."""
        own, peer = parts[self.rank], 1 - self.rank
        is_direct = into is not None and into[peer].is_contiguous()
        arrival = into[peer] if into is not None and is_direct else own.new_empty(own.shape)
        count, works = max(1, min(self._messages, own.nbytes // _MESSAGE_BYTES)), []
        pieces = (_bytes(x).tensor_split(count) for x in (arrival, parts[peer]))
        for received, sent in zip(*pieces, strict=True):
            sizes = [sent.nbytes * (rank == peer) for rank in range(2)]
            works.append(self._process_group.alltoall_base(received, sent, sizes, sizes))
        if into is not None:
            into[self.rank].copy_(own)

        def wait() -> Sequence[Tensor]:
            for work in works:
                self._finish(work, own)
            if into is not None and not is_direct:
                into[peer].copy_(arrival)
            return (own, arrival) if peer else (arrival, own)

        return wait

    def _collective(self, collective: Callable[..., Any], x: Tensor, into: Tensor) -> Arrivals:
        if not x.numel():
            return into.unbind
        arrivals = into if into.is_contiguous() else into.new_empty(into.shape)
        work = collective(_bytes(arrivals), _bytes(x), group=self._process_group, async_op=True)

        def wait() -> Sequence[Tensor]:
            self._finish(work, x)
            return (into if arrivals is into else into.copy_(arrivals)).unbind()

        return wait

    def _finish(self, work: Any, x: Tensor) -> None:
        finish(work, x, self._process_group)


def _bytes(x: Tensor) -> Tensor:
    """A view of a contiguous tensor's memory, or else of a copy's."""
    return x.contiguous().as_strided([x.numel()], [1]).view(torch.uint8)

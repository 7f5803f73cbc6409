"""The process group's collectives as the fall-back uses them: asynchronous, and on bytes.

The back end only moves data. It knows only some types, and would sum in an order and a precision
of its own.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shmem_ops import _torch_compat
from shmem_ops._runtime.groups import GroupHandle, finish

# Waits for a collective, and returns what each rank sent to this one.
Arrivals = Callable[[], Sequence[Tensor]]


class Collectives:
    """One call's collectives. All ranks start the same ones in the same order.

    ``into``, where it is given, is ``[ranks, ...]`` with any strides, and receives the arrivals.
    """

    def __init__(self, group: GroupHandle, is_serial: bool) -> None:
        self.rank, self.size = group.rank, group.size
        self._process_group, self._is_serial = group.process_group, is_serial

    def can_overlap(self, device: torch.device, is_asked_for: bool) -> bool:
        """Whether a call is worth cutting into chunks. The answer is the same on all ranks."""
        return not self._is_serial and self.size > 1

    def gather(self, x: Tensor, into: Tensor | None = None) -> Arrivals:
        """Starts to send ``x`` to every rank."""
        if self._is_pairwise(x):
            return self._pairwise([x] * self.size, into)
        into = x.new_empty(self.size, *x.shape) if into is None else into
        return self._start(_torch_compat.all_gather_single, x, into)

    def all_to_all(self, x: Tensor, into: Tensor | None = None) -> Arrivals:
        """Starts to send ``x[r]`` to rank ``r``."""
        if self._is_pairwise(x[0]):
            return self._pairwise(x.unbind(), into)
        return self._start(
            dist.all_to_all_single, x, x.new_empty(x.shape) if into is None else into
        )

    def all_to_all_v(
        self, x: Tensor, sent: list[int], received: list[int], out: Tensor | None = None
    ) -> Tensor:
        """Sends each rank its number of rows, and returns the arrivals, in a contiguous ``out``."""
        row_bytes = math.prod(x.shape[1:]) * x.itemsize
        arrivals = x.new_empty(sum(received), *x.shape[1:]) if out is None else out
        sizes = ([rows * row_bytes for rows in counts] for counts in (received, sent))
        self._finish(self._process_group.alltoall_base(_bytes(arrivals), _bytes(x), *sizes), x)
        return arrivals

    def _is_pairwise(self, part: Tensor) -> bool:
        return part.is_cpu and self.size == 2

    def _pairwise(self, parts: Sequence[Tensor], into: Tensor | None) -> Arrivals:
        """Between two CPU ranks. It takes half the time of Gloo's all-gather, and copies less."""
        own, peer = parts[self.rank], 1 - self.rank
        is_direct = into is not None and into[peer].is_contiguous()
        arrival = into[peer] if into is not None and is_direct else own.new_empty(own.shape)
        sizes = [own.nbytes * (rank == peer) for rank in range(2)]
        work = self._process_group.alltoall_base(_bytes(arrival), _bytes(parts[peer]), sizes, sizes)
        if into is not None:
            into[self.rank].copy_(own)

        def wait() -> Sequence[Tensor]:
            self._finish(work, own)
            if into is not None and not is_direct:
                into[peer].copy_(arrival)
            return (own, arrival) if peer else (arrival, own)

        return wait

    def _start(self, collective: Callable[..., Any], x: Tensor, into: Tensor) -> Arrivals:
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

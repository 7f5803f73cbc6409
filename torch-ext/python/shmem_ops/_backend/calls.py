"""Decides how each of a group's calls runs: at once or queued, and as a plan or on Gloo."""

import atexit
import contextlib
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import profiler

from shmem_ops import _native
from shmem_ops._backend.work import FinishedWork, QueuedWork
from shmem_ops._torch_compat import process_group as compat

# A name, inputs, outputs, the name of a `ReduceOp`, a root, and the inputs' and outputs' splits.
Call = tuple[str, list[Tensor], list[Tensor], str, int, tuple[list[int], list[int]] | None]

NAMES = (
    *("all_reduce", "reduce", "reduce_scatter", "broadcast", "all_gather", "gather", "scatter"),
    *("all_to_all", "barrier", "send", "recv"),
)
_FINISHED = FinishedWork()
# Empty until there has been a group.
_serial_calls: Counter[str] = Counter()
_open: weakref.WeakSet["Calls"] = weakref.WeakSet()


def counts() -> dict[str, tuple[int, int]]:
    """The fused and the serial calls of each name."""
    return {name: (_native.fused_collectives(name), n) for name, n in _serial_calls.items()}


class Calls:
    """The calls of the group called ``name``. ``gloo`` has the same ranks."""

    def __init__(self, name: str, gloo: dist.ProcessGroup) -> None:
        self.name, self._gloo = name, gloo
        self._completer = ThreadPoolExecutor(1, "shmem-ops-futures", _native.mark_background)
        _open.add(self)
        _serial_calls.update(dict.fromkeys(NAMES, 0))

    def start(self, call: Call, opts: Any, method: str, *arguments: Any) -> dist.Work:
        """Makes a call, which on Gloo is ``method(*arguments, opts)``."""
        is_usual = not (opts.asyncOp or profiler._is_profiler_enabled)
        if is_usual and _native.run_collective(self.name, call, _timeout(opts)):
            return _FINISHED
        return self.start_with([call], call, opts, method, *arguments)

    def start_with(
        self, plans: list[Call], call: Call, opts: Any, method: str, *arguments: Any
    ) -> dist.Work:
        """The same for a call that takes any number of ``plans``. With none, it is for Gloo."""
        name, tensors = call[0], call[1] + call[2]
        timeout, is_inference = _timeout(opts), torch.is_inference_mode_enabled()

        def on_gloo() -> Any:
            return compat.collective(self._gloo, method)(*arguments, opts)

        def run() -> None:
            with torch.inference_mode(is_inference), torch.no_grad():
                self._run(name, plans, timeout, on_gloo)

        with _recorded(name):
            ticket = None
            if opts.asyncOp and len(plans) == 1:
                ticket = _native.start_collective(self.name, call, timeout)
            if not ticket and compat.is_traced(tensors):
                traced: dist.Work = on_gloo()
                return traced
            if not opts.asyncOp:
                _native.run_function(self.name, run)
                return _FINISHED
            if not ticket:
                ticket = _native.start_function(self.name, run, [*map(compat.awaited, tensors)])
        work = QueuedWork(ticket, call[2] or call[1], self._completer)
        compat.register_work(call[2], work)
        return work

    def point_to_point(self, name: str, tensors: list[Tensor], start: Callable[[], Any]) -> Any:
        """Starts one on Gloo, after any queued call that uses its tensors.

        It waits for no other, as the peer may be making the two in the opposite order.
        """
        queued, ticket = _native.queued(self.name)
        if queued and not set(map(compat.storage_id, queued)).isdisjoint(
            map(compat.storage_id, tensors)
        ):
            ticket.wait(None)
        _serial_calls[name] += 1
        return start()

    def in_turn_on_gloo(self, name: str, run: Callable[[], Any]) -> None:
        _native.run_function(self.name, run)
        _serial_calls[name] += 1

    def close(self, waits: bool) -> None:
        """Refuses later calls. The queued ones either finish, or fail."""
        if waits:
            self.drain()
        _open.discard(self)
        _native.release(self.name)
        self._completer.shutdown(wait=False)
        self.name = f"{self.name} (destroyed)"

    def drain(self) -> None:
        # The group is gone in a fork, and once it has been closed.
        with contextlib.suppress(RuntimeError):
            _native.queued(self.name)[1].wait(None)

    def _run(
        self, name: str, plans: list[Call], timeout: timedelta | None, on_gloo: Callable[[], Any]
    ) -> None:
        tensors = (x for call in plans for x in call[1] + call[2])
        # Gloo must not be left with a call of which a part has run.
        is_planned = len(plans) == 1 or all(compat.is_plain(compat.resolved(x)) for x in tensors)
        if plans and is_planned and all(self._run_plan(call, timeout) for call in plans):
            return
        _native.announce_serial(self.name, name)
        on_gloo().wait()
        _serial_calls[name] += 1

    def _run_plan(self, call: Call, timeout: timedelta | None) -> bool:
        """Says whether it could, once values that torch keeps lazily have been worked out."""
        name, inputs, outputs, *options = call
        plain_inputs, plain_outputs = ([*map(compat.resolved, x)] for x in (inputs, outputs))
        if not _native.run_collective(
            self.name, (name, plain_inputs, plain_outputs, *options), timeout
        ):
            return False
        for output, values in zip(outputs, plain_outputs, strict=True):
            if output.is_conj() or output.is_neg():
                output.detach().copy_(values)
        return True


@atexit.register
def _drain_all() -> None:
    """Peers may need the calls that are queued, unless the program is ending with an error."""
    if not hasattr(sys, "last_value"):
        for calls in list(_open):
            calls.drain()


def _timeout(opts: Any) -> timedelta | None:
    timeout: timedelta = opts.timeout
    return timeout if timeout.days >= 0 else None


def _recorded(name: str) -> contextlib.AbstractContextManager[Any]:
    is_wanted = profiler._is_profiler_enabled
    return profiler.record_function(f"shmem:{name}") if is_wanted else contextlib.nullcontext()

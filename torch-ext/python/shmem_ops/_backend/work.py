"""The `Work` objects that the back end's collectives return."""

import threading
from concurrent.futures import Executor
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from shmem_ops import _native

_NO_TIME = timedelta(0)
_completing = threading.local()


class FinishedWork(dist.Work):
    """What a blocking call returns."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return None

    def result(self) -> list[Tensor]:
        return []

    def get_future(self) -> Future[list[Tensor]]:
        future: Future[list[Tensor]] = Future()
        future.set_result(self.result())
        return future


class QueuedWork(FinishedWork):
    """A call in its group's queue. ``completer`` runs its future's callbacks."""

    def __init__(self, ticket: _native.Ticket, results: list[Tensor], completer: Executor) -> None:
        super().__init__()
        self._ticket, self._results, self._completer = ticket, results, completer
        self._future: Future[list[Tensor]] | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        """As in torch, a timeout of zero is none. After one has expired, the call goes on."""
        if not self._ticket.wait(timeout or None):
            raise RuntimeError(f"shmem.wait: timed out after {timeout}, and the call goes on")
        if failure := self._ticket.failure():
            raise failure
        return True

    def is_completed(self) -> bool:
        return self._ticket.wait(_NO_TIME)

    def exception(self) -> BaseException | None:
        return self._ticket.failure()

    def result(self) -> list[Tensor]:
        self.wait()
        return self._results

    def get_future(self) -> Future[list[Tensor]]:
        if self._future is None:
            # Only a callback can fail a future in a way that C++ sees. It must not hold this work,
            # as the garbage collector cannot follow it.
            duplicate = QueuedWork(self._ticket, self._results, self._completer)
            start: Future[Any] = torch.futures.Future()
            self._future = start.then(lambda _: duplicate.result())
            # A callback may wait for the future that it asks for, and so hold up its own thread.
            # And no executor takes work once the main thread has returned.
            if self.is_completed() or vars(_completing) or not threading.main_thread().is_alive():
                start.set_result(None)
            else:
                self._completer.submit(_complete, start)
        return self._future


def _complete(start: Future[Any]) -> None:
    _completing.is_completer = True
    start.set_result(None)

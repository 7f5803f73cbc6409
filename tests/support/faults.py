"""Ways to make a rank fail, and to time how the others take it."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import shmem_ops

# How soon a disagreement or a death must be reported, and Ctrl-C obeyed.
NOTICE_S = 2
INTERRUPT_S = 1


class SharedEvent:
    """When something happened on some rank. Make it before the ranks start."""

    def __init__(self):
        self._shared = multiprocessing.RawArray(ctypes.c_double, 2)

    def mark(self):
        self._shared[:] = time.monotonic(), os.getpid()

    def wait(self):
        """Returns the id of the process that marks it."""
        while not self._shared[1]:
            time.sleep(0.005)
        return int(self._shared[1])

    def age_s(self):
        return time.monotonic() - self._shared[0]

    def send(self, number, after_s=0):
        """Marks it by signalling this process, now or from a timer."""
        if after_s:
            threading.Timer(after_s, self.send, [number]).start()
        else:
            self.mark()
            os.kill(os.getpid(), number)

    def die(self, after_s=0):
        self.send(signal.SIGKILL, after_s)

    @contextlib.contextmanager
    def raises(self, match, kind=RuntimeError, within_s=NOTICE_S):
        """Expects an error soon after the moment, or after entry if that is later."""
        entry = time.monotonic()
        with pytest.raises(kind, match=match) as caught:
            yield caught
        assert min(time.monotonic() - entry, self.age_s()) < within_s


def raises_soon(match, within_s=NOTICE_S):
    return SharedEvent().raises(match, within_s=within_s)


def good_call(group=None):
    world = dist.get_world_size(group)
    y = shmem_ops.matmul_reduce_scatter(torch.ones(2 * world, 8), torch.ones(8, 4), group)
    assert torch.equal(y, torch.full((2, 4), 8.0 * world))


def long_call():
    """Minutes of arithmetic in short steps, none of which needs a peer until the first is done."""
    a, b = torch.ones(1, 1 << 14).expand(1 << 22, -1), torch.ones(1 << 14, 64)
    shmem_ops.matmul_reduce_scatter(a, b)


def call_that_plans_long(depth):
    """A row of that length takes no memory, and a message for each piece of it."""
    one = torch.ones(1, 1, dtype=torch.bfloat16)
    shmem_ops.allgather_matmul(one.expand(1, depth), one.expand(depth, 1), gather_output=False)


def assert_broken(cause, group=None):
    with raises_soon(f"unusable.*{cause}", within_s=0.5):
        good_call(group)


def descriptors():
    """What this process's descriptors are open on."""
    targets = []
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            targets.append(os.readlink(link))
    return targets


def open_handles():
    """The heaps and rendezvous sockets that this process has open or mapped."""
    sockets = [line.split() for line in Path("/proc/net/unix").read_text().splitlines()]
    ports = {f"socket:[{fields[6]}]" for fields in sockets if "@shmem-ops" in fields[-1]}
    mapped = Path("/proc/self/maps").read_text().splitlines()
    return [x for x in descriptors() + mapped if "memfd:shmem-ops" in x or x in ports]


def status_bytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))

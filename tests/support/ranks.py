"""Runs a test's body on real processes, with a deadline.

Ranks are forks of the test process, so they start at once and a body may be a closure. For that to
be safe, tests use torch's threads and autograd only inside a body.
"""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import signal
import socket
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import shmem_ops

_PR_SET_PDEATHSIG = 1


def run(
    world,
    body,
    *,
    env=None,
    threads=1,
    deadline_s=120,
    timeout_s=60,
    init=True,
    killed=(),
    enter=None,
    backend="gloo",
):
    """Calls `body(rank)` on `world` ranks, and returns what each returned.

    `env` holds settings without their `SHMEM_OPS_` prefix, or is a function from a rank to those.
    With `init=False` the body gets no process group, and can make one with `init_group`.
    The ranks in `killed` must end by SIGKILL, and give `None`.
    `enter(rank)` comes first, to move the process to another host.
    """
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        pending = {}
        for rank in range(world):
            settings = {"FOLDER": folder, "RANK": rank, "WORLD": world}
            own = (env(rank) if callable(env) else env) or {}
            variables = {f"TEST_{name}": value for name, value in settings.items()}
            variables |= {f"SHMEM_OPS_{name}": value for name, value in own.items()}
            reader, writer = context.Pipe(duplex=False)
            variables["TEST_BACKEND"] = backend
            arguments = (body, enter, rank, variables, threads, timeout_s if init else None, writer)
            process = context.Process(target=_rank_main, args=arguments)
            process.start()
            writer.close()
            for undo in (reader.close, process.join, process.kill):
                cleanup.callback(undo)
            pending[reader] = rank, process
        return _collect(pending, deadline_s, killed)


def init_group(name="store", timeout_s=60):
    dist.init_process_group(
        os.environ.get("TEST_BACKEND", "gloo"),
        init_method=Path(os.environ["TEST_FOLDER"], name).as_uri(),
        rank=int(os.environ["TEST_RANK"]),
        world_size=int(os.environ["TEST_WORLD"]),
        timeout=timedelta(seconds=timeout_s),
    )


def init_tcp_group(timeout_s=60):
    """As `init_group`, with a store that rank 0 serves on loopback."""
    rank, world = int(os.environ["TEST_RANK"]), int(os.environ["TEST_WORLD"])
    folder, timeout = Path(os.environ["TEST_FOLDER"]), timedelta(seconds=timeout_s)
    directory = dist.FileStore(str(folder / "port"), world)
    if rank == 0:
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        serving = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
        store = dist.TCPStore("127.0.0.1", port, world, True, timeout, **serving)
        directory.set("port", str(port))
    else:
        store = dist.TCPStore("127.0.0.1", int(directory.get("port")), world, False, timeout)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=timeout)


def calls(path):
    """How many of this process's calls ran on `path`, which is "fused" or "serial"."""
    return sum(counts[path] for counts in shmem_ops.stats().values())


def used(path="fused"):
    """The operators that ran on `path`, and how often."""
    return {name: counts[path] for name, counts in shmem_ops.stats().items() if counts[path]}


@contextlib.contextmanager
def expect_path(path, reason=""):
    """Asserts that a process's calls all ran on `path`, and if serially, with one warning."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    ours = [str(warning.message) for warning in caught if "shmem-ops" in str(warning.message)]
    assert len(ours) == (path == "serial")
    assert all(reason in message for message in ours)
    assert calls(path) > 0
    assert calls(path) == calls("fused") + calls("serial")


def assert_all_fused():
    assert calls("fused") > 0
    assert calls("serial") == 0


def _rank_main(body, enter, rank, variables, threads, timeout_s, writer):
    # No rank outlives a test run that is itself killed.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # A collection would otherwise visit, and so copy, all of the test process's objects.
    gc.freeze()
    for name in [name for name in os.environ if name.startswith("SHMEM_OPS_")]:
        del os.environ[name]
    os.environ.update({name: str(value) for name, value in variables.items()})
    # Connecting every pair of a large group takes Gloo a minute.
    os.environ.update(
        GLOO_SOCKET_IFNAME="lo", TORCH_GLOO_LAZY_INIT=str(int(variables["TEST_WORLD"] > 8))
    )
    torch.set_num_threads(threads)
    warnings.filterwarnings("error", "shmem-ops")
    try:
        if enter:
            enter(rank)
        if timeout_s is not None:
            init_group(timeout_s=timeout_s)
        writer.send((True, body(rank)))
    except BaseException:
        writer.send((False, traceback.format_exc()))
    # The parent ends all ranks together, so that none finds a finished peer gone.
    time.sleep(3600)


def _collect(pending, deadline_s, killed):
    results = [None] * len(pending)
    end = time.monotonic() + deadline_s
    while pending:
        ready = wait(list(pending), max(0, end - time.monotonic()))
        late = sorted(rank for rank, _ in pending.values())
        assert ready, f"ranks {late} were not done after {deadline_s} s"
        for reader in ready:
            rank, process = pending.pop(reader)
            try:
                passed, results[rank] = reader.recv()
            except EOFError:
                process.join()
                expected = rank in killed and process.exitcode == -signal.SIGKILL
                assert expected, f"rank {rank} exited with code {process.exitcode} and no result"
            else:
                assert passed, f"rank {rank} failed:\n{results[rank]}"
                assert rank not in killed, f"rank {rank} was to be killed, but finished"
    return results


on_both_paths = pytest.mark.parametrize("path", ["fused", "serial"])


def on_ranks(world, body, path="fused", env=None, **settings):
    """Runs `body` with the same seed on every rank, and checks which path its calls took."""

    def seeded(rank):
        torch.manual_seed(0)
        with expect_path(path):
            body(rank)

    def own_env(rank):
        own = (env(rank) if callable(env) else env) or {}
        return {**own, "BACKEND": "serial" if path == "serial" else "auto"}

    run(world, seeded, env=own_env, **settings)

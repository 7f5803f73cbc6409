"""Runs a command on several ranks: those of ``torchrun``, or new local processes."""

import argparse
import contextlib
import importlib.util
import os
import pickle
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessException, start_processes

from shmem_ops._runtime import npu

Body = Callable[[argparse.Namespace], None]


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def shape(text: str) -> tuple[int, int, int]:
    sides = [positive(side.strip()) for side in text.replace("x", ",").split(",")]
    if len(sides) != 3:
        raise argparse.ArgumentTypeError(f"{text!r} is not three sizes, such as 512,1024,2048")
    return sides[0], sides[1], sides[2]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ranks", type=positive, default=2, help="ranks to start, unless under torchrun (2)"
    )
    parser.add_argument("--threads", type=positive, default=1, help="threads for each rank (1)")


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", choices=["cpu", "npu"], default="cpu", help="where to run, one NPU a rank (cpu)"
    )


def is_twin() -> bool:
    return os.environ.get("SHMEM_OPS_BACKEND", "").strip().lower() == "twin"


def refuse_twin() -> None:
    """For the commands that print times."""
    if is_twin():
        raise SystemExit("SHMEM_OPS_BACKEND is twin, but the twin's times say nothing of an NPU's")


def rank_count(options: argparse.Namespace) -> int:
    return int(os.environ["WORLD_SIZE"]) if under_launcher() else int(options.ranks)


def under_launcher() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def on_ranks(body: Body, options: argparse.Namespace, mpiexec: Path | None = None) -> None:
    """Calls ``body`` on every rank, with the default process group ready.

    New ranks are started by ``mpiexec`` if it is given, so that they can use MPI too.
    """
    if _on_npus(options) and is_twin():
        raise SystemExit("--device is npu, but SHMEM_OPS_BACKEND=twin is for CPU tensors")
    if _on_npus(options) and not importlib.util.find_spec("torch_npu"):
        raise SystemExit("--device is npu, but torch_npu is not installed")
    if under_launcher():
        _rank_main(int(os.environ.get("LOCAL_RANK", os.environ["RANK"])), body, options, None)
        return
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        if mpiexec is not None:
            return _start_with(mpiexec, body, options, Path(folder))
        arguments = (body, options, Path(folder, "store"))
        try:
            # A fork need not import torch again, but cannot use a device's runtime.
            method = "spawn" if _on_npus(options) else "fork"
            start_processes(_rank_main, arguments, options.ranks, start_method=method)
        except ProcessException as failure:
            cause = str(failure).strip().splitlines()[-1]
            raise SystemExit(f"rank {failure.error_index} failed: {cause}") from None


def pipelined_group(device: str) -> str:
    """The name of a new group of all ranks, whose calls on the device take the pipelined path."""
    name: str = dist.new_group().group_name
    # A group reads the settings in its first call, which also gives its one warning.
    with mock.patch.dict(os.environ, SHMEM_OPS_BACKEND="pipelined"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.ops.shmem.all_gather(torch.zeros(1, device=device), name)
    return name


def say(text: str) -> None:
    """Prints once for all ranks."""
    if dist.get_rank() == 0:
        print(text, flush=True)


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """For libraries that announce themselves on standard output, which would spoil JSON."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)


def _on_npus(options: argparse.Namespace) -> bool:
    return vars(options).get("device") == "npu"


def _start_with(mpiexec: Path, body: Body, options: argparse.Namespace, folder: Path) -> None:
    (folder / "job").write_bytes(pickle.dumps((body, options)))
    script = f"from {__name__} import _mpi_rank_main; _mpi_rank_main({str(folder)!r})"
    command = [str(mpiexec), "-n", str(options.ranks), sys.executable, "-c", script]
    # mpiexec exits with 0 even if a rank crashes, so each rank writes its outcome to a file.
    subprocess.run(command, stdin=subprocess.DEVNULL)
    # The others fail because the first did.
    failures = sorted(folder.glob("failure-*"), key=lambda path: path.stat().st_mtime_ns)
    if failures:
        raise SystemExit(failures[0].read_text())
    if len(list(folder.glob("success-*"))) < options.ranks:
        raise SystemExit(f"a rank that {mpiexec.name} started was killed, or crashed")


def _mpi_rank_main(folder: str) -> None:
    index = int(os.environ["PMI_RANK"])
    try:
        body, options = pickle.loads(Path(folder, "job").read_bytes())
        _rank_main(index, body, options, Path(folder, "store"))
        Path(folder, f"success-{index}").touch()
    except KeyboardInterrupt:
        os._exit(130)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        Path(folder, f"failure-{index}").write_text(f"rank {index} failed: {cause}")
        # An orderly exit would wait in MPI for the others. This way mpiexec ends them.
        os._exit(1)


def _rank_main(index: int, body: Body, options: argparse.Namespace, store: Path | None) -> None:
    if _on_npus(options):
        npu.torch_npu().npu.set_device(index)
    else:
        # Before the process group starts its threads, which inherit the affinity.
        _pin(index, int(os.environ.get("LOCAL_WORLD_SIZE", rank_count(options))), options.threads)
    torch.set_num_threads(options.threads)
    own: dict[str, Any] = {}
    if store is not None:
        own = {"init_method": store.as_uri(), "rank": index, "world_size": options.ranks}
    with stdout_to_stderr():
        dist.init_process_group("cpu:gloo,npu:hccl" if _on_npus(options) else "gloo", **own)
    body(options)
    dist.barrier()
    dist.destroy_process_group()


def _pin(index: int, local_ranks: int, threads: int) -> None:
    """Gives the rank cores of its own, if there are enough."""
    cores = sorted(os.sched_getaffinity(0))
    if local_ranks * threads <= len(cores):
        os.sched_setaffinity(0, cores[index * threads : (index + 1) * threads])

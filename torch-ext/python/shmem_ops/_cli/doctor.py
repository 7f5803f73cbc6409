"""Say what this machine offers, and why anything would run serially.

It makes one real call on a group of one rank, under the present settings, and fails if that does.
"""

import argparse
import ctypes
import importlib.util
import itertools
import os
import platform
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

import shmem_ops
from shmem_ops import _native
from shmem_ops._cli import numa
from shmem_ops._runtime import npu

Row = tuple[str, str]


def add_arguments(_parser: argparse.ArgumentParser) -> None:
    pass


def run(_options: argparse.Namespace) -> None:
    found = _native.findings()
    failure, cpu_reason = _trial()
    library, npu_reason = _device_library(found["has_ascend"])
    devices, device_reason = _devices()
    by_engine = itertools.groupby(found["engines"], lambda pair: pair[1])
    engines = "; ".join(f"{name} for {', '.join(dict(pairs))}" for name, pairs in by_engine)
    settings = sorted(item for item in os.environ.items() if item[0].startswith("SHMEM_OPS_"))

    def verdict(reason: str | None) -> str:
        if failure:
            return f"FAILS: {failure}"
        return f"serial, because {cpu_reason or reason}" if cpu_reason or reason else "fused"

    sections = {
        "Software": [
            ("shmem-ops", f"{shmem_ops.__version__} ({Path(shmem_ops.__file__).parent})"),
            ("torch", torch.__version__),
            ("Python", f"{platform.python_version()} on {platform.platform()}"),
        ],
        "CPU": [
            ("engine", engines or "unknown, as a setting is invalid"),
            ("can run", ", ".join([*_native.engines(), "torch"])),
            ("threads", f"{torch.get_num_threads()} on {len(os.sched_getaffinity(0))} cores"),
            ("NUMA", numa.placement()),
        ],
        "Transports": [
            ("shared memory", f"with ranks whose host is {found['host']!r}"),
            ("UCX", found["ucx"] or "not found"),
            ("RDMA devices", _rdma_devices()),
        ],
        "Ascend": [*_cann(), ("device library", library), ("devices", devices)],
        "Settings": settings or [("all", "at their defaults")],
        "How calls would run": [
            ("CPUs, one host", verdict(None)),
            ("CPUs, several hosts", verdict(found["no_ucx"])),
            ("NPUs", verdict(npu_reason or device_reason)),
        ],
    }
    for title, rows in sections.items():
        width = max(len(name) for name, _ in rows)
        print(title, *(f"  {name:{width}}  {text}" for name, text in rows), "", sep="\n")
    print(
        "On NPUs, float32 matmuls are always serial. A real group can also fall back for reasons\n"
        "that only its other ranks show. It then warns once, and `shmem-ops selftest` tries that."
    )
    if failure:
        raise SystemExit(1)


def _trial() -> tuple[str | None, str | None]:
    """Why a small call fails, and why it runs serially."""
    # One rank needs no network, and the host's name may not resolve.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = dist.HashStore()  # type: ignore[attr-defined]
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    a = torch.arange(64.0).view(8, 8).remainder(3).bfloat16()
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = shmem_ops.matmul_allreduce(a, a)
    except RuntimeError as error:
        return str(error).removeprefix("shmem.matmul_allreduce: "), None
    finally:
        dist.destroy_process_group()
    if not torch.equal(result, a @ a):
        return "a small matmul gave a wrong result", None
    if shmem_ops.stats()["matmul_allreduce"]["fused"]:
        return None, None
    return None, "; ".join(str(warning.message).partition("serially: ")[2] for warning in caught)


def _cann() -> Iterator[Row]:
    for name, variable in {"CANN": "ASCEND_HOME_PATH", "SHMEM": "SHMEM_HOME_PATH"}.items():
        home = os.environ.get(variable)
        if not home:
            yield name, f"not found ({variable} is not set)"
        else:
            # The real path of a release usually has its version.
            yield name, str(Path(home).resolve()) if Path(home).is_dir() else f"{home} is missing"
    yield "bisheng", shutil.which("bisheng") or "not found"


def _device_library(has_executor: bool) -> tuple[str, str | None]:
    """What was found, and why it will not do."""
    try:
        path = npu.library(is_twin=False)
        ctypes.CDLL(str(path))
    except RuntimeError as error:
        return "not built", str(error)
    except OSError as error:
        return "cannot be loaded", f"{error} (source CANN's and SHMEM's set_env.sh)"
    return str(path), None if has_executor else "this build has no Ascend executor"


def _devices() -> tuple[str, str | None]:
    """The same for torch_npu's devices."""
    if not importlib.util.find_spec("torch_npu"):
        return "none, as torch_npu is not installed", "torch_npu is not installed"
    try:
        torch_npu = npu.torch_npu()
        names = [torch_npu.npu.get_device_name(i) for i in range(torch_npu.npu.device_count())]
    except Exception as error:  # Its import fails in many ways without a driver.
        return "unknown", f"torch_npu failed: {error}"
    kinds = ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))
    others = [name for name in names if not name.startswith(("Ascend910B", "Ascend910_93"))]
    reason = f"{others[0]} is not an Atlas A2 or A3" if others else None
    text = f"{kinds or 'none'} (torch_npu {torch_npu.__version__})"
    return text, reason if names else "torch_npu finds no device"


def _rdma_devices() -> str:
    try:
        return ", ".join(_native.rdma_devices())
    except RuntimeError as error:
        return f"none that UCX can use: {error}"

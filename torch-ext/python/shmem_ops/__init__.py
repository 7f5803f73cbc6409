"""Fused compute-communication operators for PyTorch.

Importing the package registers the operators under ``torch.ops.shmem``. The functions here are
the same operators, typed and documented. A group connects on its first use, and is released when
its process group is destroyed.
"""

import importlib
from types import ModuleType

import torch  # noqa: F401  # Loads libtorch, which the extension links to.

from shmem_ops import _native, symm
from shmem_ops._layers import unfused as _unfused
from shmem_ops._ops.all_gather import all_gather
from shmem_ops._ops.all_reduce import all_reduce
from shmem_ops._ops.all_to_all import all_to_all
from shmem_ops._ops.allgather_matmul import allgather_matmul
from shmem_ops._ops.alltoall_matmul import alltoall_matmul
from shmem_ops._ops.alltoallv_grouped_matmul import alltoallv_grouped_matmul
from shmem_ops._ops.grouped_matmul_alltoallv import grouped_matmul_alltoallv
from shmem_ops._ops.kv_shuffle import kv_shuffle
from shmem_ops._ops.matmul_allreduce import matmul_allreduce
from shmem_ops._ops.matmul_alltoall import matmul_alltoall
from shmem_ops._ops.matmul_reduce_scatter import matmul_reduce_scatter
from shmem_ops._ops.reduce_scatter import reduce_scatter

__version__ = _native.__version__
__all__ = [
    "all_gather",
    "all_reduce",
    "all_to_all",
    "allgather_matmul",
    "alltoall_matmul",
    "alltoallv_grouped_matmul",
    "grouped_matmul_alltoallv",
    "kv_shuffle",
    "matmul_allreduce",
    "matmul_alltoall",
    "matmul_reduce_scatter",
    "reduce_scatter",
    "stats",
    "symm",
]


def stats() -> dict[str, dict[str, int]]:
    """How this process's calls ran: ``{operator: {"fused": calls, "serial": calls}}``."""
    return {
        name: {"fused": fused, "serial": serial + _unfused.counts[name]}
        for name, fused, serial in _native.counts()
    }


def __getattr__(name: str) -> ModuleType:
    """Imports a drop-in on its first use, because some take seconds to load."""
    if name in {"inductor", "megatron", "nn", "npu_compat", "parallel", "transformers"}:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

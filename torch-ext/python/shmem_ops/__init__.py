"""Fused compute-communication operators for PyTorch.

Importing the package registers the operators under ``torch.ops.shmem``. The functions here are
the same operators, typed and documented. A group connects on its first use, and is released when
its process group is destroyed. The import also registers ``"shmem"`` as a back end of
``torch.distributed``.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

import torch  # noqa: F401  # Loads libtorch, which the extension links to.

from shmem_ops import _backend, _native, _ops
from shmem_ops import symm as symm
from shmem_ops._layers import symm_mem as _symm_mem  # noqa: F401  # It registers its kernels.
from shmem_ops._layers import unfused as _unfused
from shmem_ops._ops import *  # noqa: F403

__version__ = _native.__version__
if not TYPE_CHECKING:
    __all__ = [*_ops.OPERATORS, "stats", "symm"]


def stats() -> dict[str, dict[str, int]]:
    """How this process's calls ran: ``{operator: {"fused": calls, "serial": calls}}``.

    Once there has been a ``"shmem"`` process group, it has the other calls of c10d too.
    """
    counts = {name: _native.counts(name) for name in _ops.OPERATORS}
    for name, (fused, serial) in _backend.counts().items():
        own_fused, own_serial = counts.get(name, (0, 0))
        counts[name] = own_fused + fused, own_serial + serial
    return {
        name: {"fused": fused, "serial": serial + _unfused.counts[name]}
        for name, (fused, serial) in counts.items()
    }


def __getattr__(name: str) -> ModuleType:
    """Imports a drop-in on its first use, because some take seconds to load."""
    if name in {"inductor", "megatron", "nn", "npu_compat", "parallel", "transformers"}:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""MPICH through mpi4py, with torch's matmul, as a rival. Every call allocates its result."""

import importlib
import importlib.metadata
import importlib.util
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shmem_ops._cli import launch
from shmem_ops._cli.bench.weights import Contender

# A flat NumPy array. NumPy has no bfloat16, so 16-bit floats travel as integers.
Array = Any


def mpiexec() -> Path | None:
    """The launcher of the `mpich` package that forks ranks on this host, and opens no port."""
    try:
        files = importlib.metadata.files("mpich") or []
    except importlib.metadata.PackageNotFoundError:
        return None
    return next((Path(file.locate()) for file in files if file.name == "mpiexec.gforker"), None)


class Mpich:
    @staticmethod
    def is_installed() -> bool:
        return bool(mpiexec()) and all(map(importlib.util.find_spec, ["mpi4py", "numpy"]))

    @staticmethod
    def obstacle(ranks: int) -> str | None:
        return "its own launcher must start the ranks" if launch.under_launcher() else None

    def __init__(self) -> None:
        os.environ.setdefault("UCX_TLS", "self,sm")
        # Unlike torch, NumPy asks for huge pages, as we do for our results.
        self._empty = importlib.import_module("numpy").empty
        self._world = importlib.import_module("mpi4py.MPI").COMM_WORLD
        self._rank, self._ranks = self._world.rank, self._world.size
        # It would leave its file behind if a rank failed. All ranks have mapped it by now.
        self._world.Barrier()
        for name in re.findall(r"/dev/shm/mpich_shm_\w+", Path("/proc/self/maps").read_text()):
            Path(name).unlink(missing_ok=True)

    def contender(self, operator: str, a: Tensor, b: Tensor | None = None) -> Contender | None:
        """A call that does the operator's work. Plain collectives stay in NumPy, for speed."""
        dtype, x, steps = a.dtype, _array(a), self._collectives(a.dtype)
        if b is None:
            collective = steps.get(operator)
            return collective and (lambda: collective(x))
        k, n = b.shape

        def reduced(collective: Callable[[Array], Array]) -> Contender:
            return lambda: _tensor(collective(_array(torch.matmul(a, b))), dtype).view(-1, n)

        def allgather_matmul() -> Tensor:
            return torch.matmul(_tensor(self._all_gather(x), dtype).view(-1, k), b)

        return {
            "allgather_matmul": allgather_matmul,
            "matmul_reduce_scatter": reduced(steps["reduce_scatter"]),
            "matmul_allreduce": reduced(steps["all_reduce"]),
        }.get(operator)

    def _collectives(self, dtype: torch.dtype) -> dict[str, Callable[[Array], Array]]:
        moves = {"all_gather": self._all_gather, "all_to_all": self._all_to_all}
        if dtype == torch.float32:
            return {**moves, "reduce_scatter": self._reduce_scatter, "all_reduce": self._all_reduce}

        # MPICH cannot sum bfloat16, and sums float16 slowly. So it moves the parts, and torch adds.
        def reduce_scatter(x: Array) -> Array:
            return self._sum(x.reshape(self._ranks, -1), dtype)

        def all_reduce(x: Array) -> Array:
            if self._ranks <= 2:
                return self._sum([x] * self._ranks, dtype)
            return self._all_gather(reduce_scatter(x))

        return {**moves, "reduce_scatter": reduce_scatter, "all_reduce": all_reduce}

    def _all_gather(self, x: Array) -> Array:
        self._world.Allgather(x, out := self._empty(x.size * self._ranks, x.dtype))
        return out

    def _all_to_all(self, x: Array) -> Array:
        self._world.Alltoall(x, out := self._empty(x.size, x.dtype))
        return out

    def _reduce_scatter(self, x: Array) -> Array:
        self._world.Reduce_scatter_block(x, out := self._empty(x.size // self._ranks, x.dtype))
        return out

    def _all_reduce(self, x: Array) -> Array:
        self._world.Allreduce(x, out := self._empty(x.size, x.dtype))
        return out

    def _sum(self, parts: Array, dtype: torch.dtype) -> Array:
        """Sends each rank its part, and sums those for this one."""
        total = parts[self._rank]
        for step in range(1, self._ranks):
            to, source = (self._rank + step) % self._ranks, (self._rank - step) % self._ranks
            arrival = self._empty(total.size, total.dtype)
            self._world.Sendrecv(parts[to], to, 0, arrival, source)
            _tensor(arrival, dtype).add_(_tensor(total, dtype))
            total = arrival
        return total if self._ranks > 1 else total.copy()


def _array(x: Tensor) -> Array:
    return (x if x.dtype == torch.float32 else x.view(torch.int16)).numpy().ravel()


def _tensor(x: Array, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(x).view(dtype)

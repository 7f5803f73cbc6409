"""DeepSpeed's shared-memory all-reduce, with torch's matmul, as a rival."""

import importlib
import importlib.util
import os
import shutil
import sysconfig
import uuid
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from shmem_ops._cli.bench.weights import Contender

_SHM = Path("/dev/shm")
# Each rank's file there. A rank dies of SIGBUS if they do not fit.
_FILE_BYTES = 67 << 20


class DeepSpeed:
    @staticmethod
    def is_installed() -> bool:
        return importlib.util.find_spec("deepspeed") is not None

    @staticmethod
    def obstacle(ranks: int) -> str | None:
        if ranks != 2 or int(os.environ.get("LOCAL_WORLD_SIZE", ranks)) != ranks:
            return "it is raced on 2 ranks of one host only"
        if torch.backends.cpu.get_cpu_capability() == "AVX2":
            return "it needs AVX-512"
        if not _SHM.is_dir() or shutil.disk_usage(_SHM).free < ranks * _FILE_BYTES:
            return f"it needs {ranks * _FILE_BYTES >> 20} MiB in {_SHM}"
        return None

    def __init__(self) -> None:
        # It names its files after the job's address. With a made-up one, they are surely ours.
        names = [uuid.uuid4().hex]
        dist.broadcast_object_list(names)
        settings = {
            "DS_ACCELERATOR": "cpu",
            "LOCAL_SIZE": str(dist.get_world_size()),
            "MASTER_ADDR": names[0],
            # It compiles with ninja, which is here even if the environment is not activated.
            "PATH": os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]),
        }
        with mock.patch.dict(os.environ, settings):
            builders = importlib.import_module("deepspeed.ops.op_builder.cpu")
            library = builders.ShareMemCommBuilder().load(verbose=False)
            # It spins until the other rank's file is there.
            dist.barrier()
            try:
                library.initialize(dist.get_world_size(), dist.get_rank())
                dist.barrier()
            finally:
                # It never removes them. They are mapped by now, and so need no name.
                for path in _SHM.glob(f"deepspeed_allreduce_buffer_*_{names[0]}_*"):
                    path.unlink(missing_ok=True)

    def contender(self, operator: str, a: Tensor, b: Tensor | None = None) -> Contender | None:
        """A call that does the operator's work, if an all-reduce can."""
        if b is None:
            all_reduce = torch.ops.deepspeed.inference_all_reduce.default
            return (lambda: all_reduce(a)) if operator == "all_reduce" else None
        in_place = torch.ops.deepspeed.inference_all_reduce_.default
        rank, rows = dist.get_rank(), len(a) // dist.get_world_size()
        own = slice(rank * rows, (rank + 1) * rows)
        return {
            "matmul_allreduce": lambda: in_place(torch.matmul(a, b)),
            "matmul_reduce_scatter": lambda: in_place(torch.matmul(a, b))[own],
        }.get(operator)

"""Runs tests on the stand-in `npu` device, which is in tests/ascend/stand_in."""

import functools
import os
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

import shmem_ops
from shmem_ops._runtime import npu
from support import ranks
from support.commands import ROOT

STAND_IN = ROOT / "tests/ascend/stand_in"


def install(folder):
    """Lays the package out in `folder` as a build with CANN does, with the twin inside."""
    package = Path(folder, "shmem_ops")
    (package / "_device").mkdir(parents=True)
    for entry in Path(shmem_ops.__file__).parent.iterdir():
        if entry.name != "_device":
            (package / entry.name).symlink_to(entry)
    (package / "_device/libshmem_ops_ascend.so").symlink_to(npu.library(is_twin=True))
    return package


def run(world, body, *, variables=None, timeout_s=60, options=None, **settings):
    """As `ranks.run`, with an NPU for each rank, and HCCL alone as the default group's back end."""

    def on_device(rank):
        os.environ.update(variables or {})
        npu.__file__ = str(package / "_runtime/npu.py")
        sys.path.insert(0, str(STAND_IN))
        npu.torch_npu().npu.set_device(rank)
        store = Path(os.environ["TEST_FOLDER"], "store").as_uri()
        timeout = timedelta(seconds=timeout_s)
        dist.init_process_group("hccl", store, timeout, world, rank, pg_options=options)
        return body(rank)

    with tempfile.TemporaryDirectory() as folder:
        package = install(folder)
        return ranks.run(world, on_device, init=False, **settings)


def move_operands():
    """Makes this process's operators take and return CPU tensors, but run on copies on the NPU."""

    def moved(operator, *arguments, **options):
        def to_device(x):
            whole = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage()).npu()
            return whole.as_strided(x.shape, x.stride(), x.storage_offset())

        copies = tree_map_only(torch.Tensor, to_device, (arguments, options))
        results = operator(*copies[0], **copies[1])
        for given, copy in zip(tree_leaves((arguments, options)), tree_leaves(copies), strict=True):
            if isinstance(given, torch.Tensor) and 0 not in given.stride():
                given.copy_(copy)
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, results)

    for name in shmem_ops.stats():
        setattr(shmem_ops, name, functools.partial(moved, getattr(shmem_ops, name)))

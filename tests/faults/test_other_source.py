"""Ranks whose builds have one version number, but different source, find out when they connect."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import shmem_ops
from support import ranks
from support.faults import good_call

SCRIPT = """
import sys, torch, shmem_ops
store, rank = sys.argv[1], int(sys.argv[2])
torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
try:
    shmem_ops.all_reduce(torch.ones(1))
except RuntimeError as error:
    print(error)
torch.distributed.barrier()
"""


def source_hash():
    """Any disagreement about settings quotes it."""

    def body(_rank):
        with pytest.raises(RuntimeError) as caught:
            good_call()
        return re.search(r"source (\w{16})", str(caught.value))[1]

    return ranks.run(2, body, env=lambda rank: {"WORKSPACE_MB": 1 + rank})[0]


@pytest.mark.parametrize("differs", ["extension", "python"])
def test_both_ranks_name_both_builds(tmp_path, differs):
    ours = theirs = source_hash()
    package = shutil.copytree(Path(shmem_ops.__file__).parent, tmp_path / "other/shmem_ops")
    if differs == "python":
        (package / "_ops/patched.py").write_text("CHUNKS = 3\n")
    else:
        extension, theirs = package / Path(shmem_ops._native.__file__).name, "0" * 16
        extension.write_bytes(extension.read_bytes().replace(ours.encode(), theirs.encode()))

    def start(rank, **env):
        command = [sys.executable, "-c", SCRIPT, (tmp_path / "store").as_uri(), str(rank)]
        env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | env
        return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)

    processes = [start(0), start(1, PYTHONPATH=str(package.parent))]
    try:
        for process in processes:
            said = process.communicate(timeout=120)[0]
            assert re.search(f"ranks disagree: rank 0 .*{ours}.*, but rank 1 .*{theirs}", said)
    finally:
        for process in processes:
            process.kill()

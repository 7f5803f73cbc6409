"""`shmem-ops doctor`, in forks of this process."""

import contextlib
import importlib.machinery
import io
import os
import re
import sys
import types

from shmem_ops import _native
from shmem_ops._cli import main, numa
from shmem_ops._runtime import npu
from support import ranks


def doctor(prepare=lambda: None, **settings):
    """Its exit code, and its rows by name."""

    def body(_):
        prepare()
        sys.argv, code = ["shmem-ops", "doctor"], 0
        with contextlib.redirect_stdout(io.StringIO()) as output:
            try:
                main()
            except SystemExit as end:
                code = end.code
        return code, dict(re.findall(r"^  (.+?)  +(.*)$", output.getvalue(), re.MULTILINE))

    return ranks.run(1, body, env=settings, init=False)[0]


def test_it_names_what_it_found():
    code, rows = doctor(ISA="portable", HOST="attic")
    assert code == 0
    assert rows["engine"].startswith("portable for bfloat16")
    assert rows["can run"].startswith(_native.engines()[0])
    assert "'attic'" in rows["shared memory"]
    assert rows["SHMEM_OPS_ISA"] == "portable"
    assert rows["CPUs, one host"] == "fused"
    assert (rows["CPUs, several hosts"] == "fused") == (rows["UCX"] != "not found")
    assert rows["NPUs"].startswith("serial, because the device library")


def test_it_warns_of_a_rank_that_is_not_bound_to_a_numa_node(tmp_path, monkeypatch):
    monkeypatch.setattr(numa, "NODES", tmp_path)
    # The last has memory, but no cores.
    for node, cores in enumerate(["0-3,8\n", "4-7,9\n", "\n"]):
        (tmp_path / f"node{node}").mkdir()
        (tmp_path / f"node{node}" / "cpulist").write_text(cores)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {7, 9})
    assert doctor()[1]["NUMA"] == "bound to node 1 of 2"
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {8, 9})
    assert doctor()[1]["NUMA"].startswith("WARNING: not bound, so a rank may run on nodes 0, 1")


def test_it_says_why_calls_would_be_serial():
    code, rows = doctor(BACKEND="serial")
    assert code == 0
    assert rows["CPUs, one host"] == "serial, because SHMEM_OPS_BACKEND is serial on rank 0"


def test_a_bad_setting_fails_it():
    code, rows = doctor(WORKSPACE_MB="lots")
    assert code == 1
    assert rows["CPUs, one host"].startswith("FAILS")
    assert 'SHMEM_OPS_WORKSPACE_MB is "lots"' in rows["CPUs, one host"]


def test_it_looks_at_the_npus(tmp_path):
    def install(name, library):
        module = types.ModuleType("torch_npu")
        module.__spec__ = importlib.machinery.ModuleSpec("torch_npu", None)
        module.__version__ = "2.13"
        module.npu = types.SimpleNamespace(device_count=lambda: 2, get_device_name=lambda _: name)
        sys.modules["torch_npu"] = module
        npu.library = lambda is_twin: library

    twin = npu.library(is_twin=True)
    rows = doctor(lambda: install("Ascend910B4", twin))[1]
    assert (rows["devices"], rows["NPUs"]) == ("2 x Ascend910B4 (torch_npu 2.13)", "fused")
    assert "Ascend310P3 is not" in doctor(lambda: install("Ascend310P3", twin))[1]["NPUs"]
    (tmp_path / "bad.so").write_text("?")
    rows = doctor(lambda: install("Ascend910B4", tmp_path / "bad.so"))[1]
    assert rows["device library"] == "cannot be loaded"
    assert "bad.so" in rows["NPUs"]

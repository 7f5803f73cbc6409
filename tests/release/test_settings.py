"""Each released setting takes the values that it took, and does what it did."""

import contextlib
import io
import os
import re
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import shmem_ops
from shmem_ops._cli import main
from support import network, ranks
from support.faults import good_call

# Values that are accepted, and one that is not. An empty value is the default.
VALUES = {
    "WORKSPACE_MB": (["1", " 3 "], "0"),
    "TIMEOUT_S": (["30.5", "1e3", "inf"], "0"),
    "ISA": (["portable", "Torch"], "abacus"),
    "COMM_THREADS": (["0", "1"], "-1"),
    "RETRIES": (["0", "7"], "1.5"),
    "RETRY_INTERVAL_S": (["0", "0.25"], "-1"),
    "BACKEND": (["auto", "AUTO"], "fastest"),
}


def is_loaded(library):
    return library in Path("/proc/self/maps").read_text()


def test_accepted_and_refused_values():
    def body(_rank):
        for suffix, (accepted, refused) in VALUES.items():
            name = f"SHMEM_OPS_{suffix}"
            os.environ[name] = refused
            with pytest.raises(RuntimeError, match=name):
                good_call(dist.new_group())
            for value in [*accepted, ""]:
                os.environ[name] = value
                good_call(dist.new_group())
        ranks.assert_all_fused()

    ranks.run(1, body)


def test_the_workspace_is_in_mib_and_64_by_default():
    def body(_rank):
        with pytest.raises(RuntimeError, match=r"\b64 MiB.*\b3 MiB"):
            good_call()

    ranks.run(2, body, env=lambda rank: {"WORKSPACE_MB": 3} if rank else {})


def test_the_timeout_is_in_seconds_and_overrides_the_process_groups():
    def body(rank):
        if rank == 0:
            start = time.monotonic()
            with pytest.raises(RuntimeError, match="timed out"):
                good_call()
            assert time.monotonic() - start >= 0.5

    ranks.run(2, body, env={"TIMEOUT_S": 0.5}, timeout_s=3600, deadline_s=30)


@pytest.mark.parametrize("isa", ["torch", "portable"])
def test_the_isa_picks_what_multiplies(isa):
    def body(_rank):
        sys.argv = ["shmem-ops", "doctor"]
        with contextlib.redirect_stdout(io.StringIO()) as report:
            main()
        assert re.search(rf"engine +{isa} for", report.getvalue())

    ranks.run(1, body, env={"ISA": isa}, init=False)


@pytest.mark.parametrize("backend", ["auto", "serial", "twin"])
def test_the_backend_picks_the_path(backend):
    def body(_rank):
        with ranks.expect_path("serial" if backend == "serial" else "fused"):
            assert shmem_ops.all_reduce(torch.ones(1)) == 2
        assert is_loaded("libshmem_ops_twin") == (backend == "twin")

    ranks.run(2, body, env={"BACKEND": backend})


@pytest.mark.parametrize("retries", [0, 3])
def test_hosts_that_differ_use_the_network_and_retries_restore_a_link(retries):
    def body(rank):
        good_call()
        assert is_loaded("libucp")
        dist.barrier()
        assert rank == 0 or network.reset_connections() > 0
        dist.barrier()
        if retries:
            good_call()
        else:
            with pytest.raises(RuntimeError, match="link"):
                good_call()

    ranks.run(2, body, env=lambda rank: {"HOST": rank, "RETRIES": retries, "RETRY_INTERVAL_S": 0.1})


def test_the_trace_is_a_folder_of_timelines(tmp_path):
    def body(_rank):
        good_call()
        dist.destroy_process_group()

    ranks.run(2, body, env={"TRACE": tmp_path / "traces"})
    timelines = [path.read_text() for path in (tmp_path / "traces").glob("*.json")]
    assert timelines and all("matmul_reduce_scatter" in text for text in timelines)

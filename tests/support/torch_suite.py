"""Runs tests of the suite for back ends that ships in torch, on forks of this process.

The suite reads its back end when it is imported, so a process can run it on only one.
"""

import os
import sys
import tempfile
import unittest
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from support import ranks


class _Shmem(str):
    """Our name, which also passes the suite's checks for "gloo", so that no more is skipped."""

    def __eq__(self, other):
        return other in ("gloo", "shmem")

    def __ne__(self, other):
        return not self == other

    def __hash__(self):
        return hash("gloo")


def load(backend, world):
    """The suite's module, and its class of tests."""
    os.environ.update(BACKEND=backend, WORLD_SIZE=str(world))
    from torch.testing._internal.common_distributed import DistTestCases

    DistTestCases.backend_feature["plugin"].add("shmem")
    # The real one would turn the name into a plain string.
    environment = os.environ
    os.environ = dict(environment, BACKEND=_Shmem(backend) if backend == "shmem" else backend)  # noqa: B003
    try:
        from torch.testing._internal.distributed import distributed_test as suite
    finally:
        os.environ = environment  # noqa: B003

    class Tests(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
        pass

    return suite, Tests


def names(tests):
    return [name for name in dir(tests) if name.startswith("test_")]


def run(suite, tests, name):
    """Returns "passed" or "skipped", or raises."""
    world, method = int(os.environ["WORLD_SIZE"]), getattr(tests, name)
    if getattr(method, "__unittest_skip__", False):
        return "skipped"

    def body(rank):
        test = tests(name)
        test.rank, test.file_name = rank, str(Path(folder, "store"))
        timeout_s = suite.CUSTOM_PG_TIMEOUT.get(name, suite.default_pg_timeout)
        dist.init_process_group(
            str(suite.BACKEND), test.init_method, timedelta(seconds=timeout_s), world, rank
        )
        try:
            method(test)
        except (unittest.SkipTest, SystemExit) as end:
            # A test that lacks a GPU exits with a code that says so.
            assert isinstance(end, unittest.SkipTest) or end.code in skip_codes, end
            return "skipped"
        return "passed"

    skips = sys.modules["torch.testing._internal.common_distributed"].TEST_SKIPS
    skip_codes = {skip.exit_code for skip in skips.values()}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TEMP_DIR"] = folder
        for part in ("barrier", "test_dir", "init_dir"):
            Path(folder, part).mkdir()
        return max(ranks.run(world, body, init=False, env={"WORKSPACE_MB": 4}, deadline_s=90))
